"""Shards on servers that these tests start on loopback, and gzipped ones."""

import errno
import gzip
import json
import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from email.utils import formatdate
from functools import partial

import fsspec
import pytest
from fsspec.callbacks import TqdmCallback
from fsspec.implementations.local import LocalFileSystem

import sslvit
from servers import bucket, serve
from sslvit import InputError, RunError
from sslvit.data.sources import cache, index, indexing, remote
from sslvit.data.sources.opening import open_data
from support import assert_bit_identical, contents, picture, tiny, write_tar

SECRET = "s3cr3t"


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(remote, "FIRST_WAIT", 0.001)
    monkeypatch.setattr(remote, "ATTEMPTS", 4)


@pytest.fixture
def server(shards, tmp_path):
    shutil.copytree(shards, tmp_path / "www" / "packed")
    shutil.copytree(shards, tmp_path / "www" / "loose", ignore=shutil.ignore_patterns("index*"))
    with serve(tmp_path / "www") as running:
        yield running


@pytest.mark.parametrize(
    "form", ["packed", "packed/", "packed/shard-{000000..000004}.tar", "loose", "loose/*.tar"]
)
def test_http_gives_the_local_samples_and_fetches_each_shard_once(server, shards, form):
    for _ in range(2):
        assert contents(open_data(f"{server.url}/{form}")) == contents(open_data(shards))
    assert server.sent == sum(tar.stat().st_size for tar in shards.glob("*.tar"))


@pytest.mark.slow
def test_s3_trains_as_the_local_data_does(server, shards, trained, tmp_path, monkeypatch):
    with bucket(tmp_path / "www", monkeypatch):
        more = ["data.workers=1", f"data.labelled={shards}"]
        run = sslvit.train("cifar/mae_vit", tiny("s3://data/packed", tmp_path / "run", *more))
        assert_bit_identical(run, trained)
        assert contents(open_data("s3://data/loose")) == contents(open_data(shards))
        with pytest.raises(InputError, match=r"s3://data/none\.tar is missing"):
            open_data("s3://data/none.tar")


def test_a_public_bucket_needs_no_credentials(server, shards, tmp_path, monkeypatch):
    monkeypatch.setattr(remote, "_unsigned", set())
    with bucket(tmp_path / "www", monkeypatch, public=True):
        assert contents(open_data("s3://data/packed")) == contents(open_data(shards))
        assert remote._file_system("s3://data").max_concurrency == 1


@pytest.mark.parametrize("scheme", ["gs", "az", "hf"])
def test_other_stores_go_through_their_file_systems(server, shards, tmp_path, monkeypatch, scheme):
    callbacks = set()

    class Store(LocalFileSystem):
        @classmethod
        def _strip_protocol(cls, path):
            return path.replace(f"{scheme}://", "/")

        def glob(self, pattern):
            return [path.lstrip("/") for path in super().glob(pattern)]

        def get_file(self, source, target, callback):
            callbacks.add(type(callback))
            shutil.copy(self._strip_protocol(source), target)

    monkeypatch.setattr(fsspec, "filesystem", {scheme: Store()}.get)
    for name in ("packed", "loose"):
        found = open_data(f"{scheme}:/{tmp_path}/www/{name}")
        assert contents(found) == contents(open_data(shards))
    assert (callbacks == {TqdmCallback}) == (scheme == "hf")  # with another, the hub reads ranges


def test_addresses_that_differ_only_in_their_query_are_different_shards(server, tmp_path):
    for part in range(3):
        tar = write_tar(tmp_path / "www" / f"{part}.tar", {f"{part}.png": picture(part)})
        os.utime(tar, (0, 0))
        server.routes[f"/get.tar?part={part}"] = server.routes[f"/get?{part}.tar"] = f"/{part}.tar"
    expected = {str(part): (picture(part), None) for part in range(3)}
    for pattern in ("get.tar?part={0..2}", "get?{0..2}.tar"):
        assert contents(open_data(f"{server.url}/{pattern}")) == expected


def test_a_signed_address_is_sent_as_it_is(server, shards, tmp_path):
    query = "?sig=a%2Fb%3D%7E+c&x=%2c"
    (tmp_path / "www" / "loose").rename(tmp_path / "www" / "é b")
    for pattern in ("é b/*.tar", "é b", "%C3%A9%20b/shard-00000{0..4}.tar"):
        assert contents(open_data(f"{server.url}/{pattern}{query}")) == contents(open_data(shards))
    assert all(request.endswith(query) for request in server.requests + server.heads)


def test_double_colons_join_addresses_and_paths(server, shards, tmp_path):
    here, there = tmp_path / "www" / "loose", f"{server.url}/loose"
    data = f"{there}/shard-00000{{0..1}}.tar?k={SECRET}::{here}/shard-00000[23].tar"
    source = open_data(f"{data}::{there}/shard-000004.tar")
    assert contents(source) == contents(open_data(shards))
    assert SECRET not in source.name
    assert source.name.endswith("shard-000004.tar")
    assert remote.split("http://[::1]:80/a.tar::b[12].tar") == [
        "http://[::1]:80/a.tar",
        "b[12].tar",
    ]


@pytest.mark.parametrize(
    ("command", "address"),
    [
        ("aws s3 cp s3://b/{000..009}.tar -", "'s3://b/{000..009}.tar'"),
        (f"curl -H 'Authorization:{SECRET}' 'http://h/a.tar?k={SECRET}' || true", "http://h/a.tar"),
        ("cat /data/a.tar; touch ran", "/data/a.tar"),
    ],
)
def test_a_pipe_is_never_run_and_its_address_is_given(tmp_path, monkeypatch, command, address):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match="runs none") as refusal:
        sslvit.train("cifar/mae_vit", tiny(f"pipe:{command}", "run"))
    assert str(refusal.value).endswith(address)
    assert SECRET not in str(refusal.value)
    assert not list(tmp_path.iterdir())


def test_a_server_that_fails_for_a_while_is_outlasted(server, shards, monkeypatch):
    source = open_data(f"{server.url}/packed")
    monkeypatch.setattr(remote, "TIMEOUT", 1.0)
    server.faults = ["503", "cut", "stall"]
    assert contents(source) == contents(open_data(shards))
    assert server.faults == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "cause"),
    [("503", "HTTP status 503"), ("cut", "cut the body"), ("stall", "sent nothing")],
)
def test_a_server_that_keeps_failing_is_named_without_the_token(server, monkeypatch, fault, cause):
    source = open_data(f"{server.url}/packed?token={SECRET}")
    source.labels()
    monkeypatch.setattr(remote, "TIMEOUT", 0.5)
    server.faults = [fault] * 4
    with pytest.raises(RunError, match=rf"shard-000000\.tar in 4 attempts: .*{cause}") as failure:
        source.read(0)
    assert SECRET not in str(failure.value)
    assert contents(source)  # nothing half-fetched was kept


def test_retry_after_is_honoured_within_a_bound(server, shards, monkeypatch):
    source, waits = open_data(f"{server.url}/packed"), []
    monkeypatch.setattr(remote, "ATTEMPTS", 5)
    monkeypatch.setattr(remote, "Retrying", partial(remote.Retrying, sleep=waits.append))
    tomorrow = formatdate(time.time() + 86400, usegmt=True)
    server.faults = ["wait 7", "wait 99999", f"wait {tomorrow}", "wait soon"]
    assert contents(source) == contents(open_data(shards))
    assert waits == pytest.approx([7, remote.LONGEST_WAIT, remote.LONGEST_WAIT, 0], abs=0.1)


@pytest.mark.parametrize("folder", ["packed", "loose", "gz"])
def test_a_server_need_not_give_sizes(server, shards, tmp_path, monkeypatch, folder):
    (tmp_path / "www" / "gz").mkdir()
    for tar in shards.glob("*.tar"):
        (tmp_path / "www" / "gz" / f"{tar.name}.gz").write_bytes(gzip.compress(tar.read_bytes()))
    room = 2.5 * (shards / "shard-000000.tar").stat().st_size
    monkeypatch.setenv("SSLVIT_CACHE_GB", str(room / 1e9))
    server.gives_sizes = False
    source = open_data(f"{server.url}/{folder}")
    assert sum(path.stat().st_size for path in cache.home().glob("shards/*")) <= room
    assert contents(source) == contents(open_data(shards))
    indexing.write_shareable(source, tmp_path / "index")
    server.gives_sizes = True
    assert contents(open_data(tmp_path / "index")) == contents(open_data(shards))


def test_without_a_size_a_cut_tar_is_fetched_again_and_a_huge_one_refused(server, monkeypatch):
    server.gives_sizes = False
    server.faults = [None, "cut"]  # the first request only asks for the size
    assert len(open_data(f"{server.url}/loose/shard-000000.tar")) == 10
    assert server.faults == []
    monkeypatch.setenv("SSLVIT_CACHE_GB", "1e-6")
    with pytest.raises(InputError, match="larger than the cache"):
        open_data(f"{server.url}/loose/shard-000001.tar")


def test_a_bad_copy_does_not_outlive_the_repair_of_its_shard(server, shards, tmp_path):
    tar = tmp_path / "www" / "packed" / "shard-000000.tar"
    whole = tar.read_bytes()
    tar.write_bytes(b"IDAX".join(whole.rsplit(b"IDAT", 1)))  # in its last image
    open_data(f"{server.url}/packed").shards[0].file.fetch()
    tar.write_bytes(whole)
    assert contents(open_data(f"{server.url}/packed")) == contents(open_data(shards))


def test_a_cache_that_cannot_take_a_shard_is_named(server, tmp_path, monkeypatch):
    source = open_data(f"{server.url}/loose")
    source.shards[0].file.forget()
    attempts = []

    def full(*_, **__):
        attempts.append(1)
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(remote._file_system(server.url), "get_file", full)
    with pytest.raises(RunError, match=r"No space left.*Set SSLVIT_CACHE"):
        source.read(0)
    assert attempts == [1]
    (tmp_path / "file").touch()
    monkeypatch.setenv("SSLVIT_CACHE", str(tmp_path / "file" / "cache"))
    for data in ("packed", "loose"):
        with pytest.raises(RunError, match="Set SSLVIT_CACHE"):
            open_data(f"{server.url}/{data}").read(0)


def test_a_tar_without_an_etag_or_date_is_not_taken_from_the_cache(server, tmp_path, monkeypatch):
    monkeypatch.setattr(remote, "_STAMPS", ())
    for label in "12":  # the size stays the same
        tar = write_tar(tmp_path / "www" / "a.tar", {"a.png": picture(0), "a.cls": label.encode()})
        server.sent = 0
        assert contents(open_data(f"{server.url}/a.tar")) == {"a": (picture(0), label)}
        assert server.sent == tar.stat().st_size


def test_ids_of_a_few_remote_images_need_at_most_their_shard(server, shards):
    samples = [52, 50]
    found = open_data(f"{server.url}/packed").sample_ids(samples)
    assert found.tolist() == open_data(shards).sample_ids(samples).tolist()
    assert {each for each in server.requests if ".tar" in each} <= {"/packed/shard-000004.tar"}


def test_a_remote_shard_that_is_missing_cut_or_changed_is_named(server, tmp_path):
    url, tar = f"{server.url}/packed", tmp_path / "www" / "packed" / "shard-000000.tar"
    source, whole = open_data(url), tar.read_bytes()
    tar.write_bytes(whole.replace(b"IDAT", b"IDAX"))
    with pytest.raises(InputError, match=r"000000\.tar has changed"):
        source.read(0)
    for content in (whole[:1024], whole * 2):
        tar.write_bytes(content)
        with pytest.raises(RunError, match="when indexed"):
            source.read(0)
        with pytest.raises(InputError, match="when indexed"):
            open_data(url)
    tar.unlink()
    with pytest.raises(InputError, match=r"000000\.tar is missing.*404"):
        open_data(url)


def test_no_token_reaches_the_output_or_the_run_folder(server, tmp_path, capfd):
    host = server.url.replace("//", f"//me:{SECRET}@")
    url = f"{host}/loose/shard-{{000000..000001}}.tar?key={SECRET}"
    more = [f"data.val={url}", "data.keep_leaks=true", "train.trackers=[tensorboard]"]
    run = sslvit.train("cifar/mae_vit", tiny(url, tmp_path / "run", *more))
    assert all(SECRET in request for request in server.requests)
    assert SECRET not in "".join(capfd.readouterr())
    files = [path for folder in (run, cache.home()) for path in folder.rglob("*") if path.is_file()]
    assert not any(SECRET.encode() in path.read_bytes() for path in files)
    with pytest.raises(InputError, match="would pass on"):
        indexing.write_shareable(open_data(url), tmp_path / "index")


def test_readers_share_one_fetch_and_the_cache_keeps_its_bound(server, shards, monkeypatch):
    size = (shards / "shard-000000.tar").stat().st_size
    monkeypatch.setenv("SSLVIT_CACHE_GB", str(2.5 * size / 1e9))
    sources = [open_data(f"{server.url}/packed") for _ in range(4)]
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda source: source.read(0), sources))
        assert server.sent == size
        assert all(each == contents(open_data(shards)) for each in threads.map(contents, sources))
    assert sum(path.stat().st_size for path in (cache.home() / "shards").iterdir()) <= 2.5 * size

    monkeypatch.setenv("SSLVIT_CACHE_GB", str(0.5 * size / 1e9))
    with pytest.raises(InputError, match="Raise SSLVIT_CACHE_GB"):
        contents(sources[0])


def test_an_expected_shard_is_fetched_before_it_is_read(server):
    source = open_data(f"{server.url}/packed")
    source.prefetch([52])
    deadline = time.monotonic() + 60
    while not source.shards[-1].file.keep():
        assert time.monotonic() < deadline
        time.sleep(0.01)
    assert [request for request in server.requests if ".tar" in request] == [
        "/packed/shard-000004.tar"
    ]


def test_gzipped_tars_here_and_there_and_a_bomb(server, shards, tmp_path, monkeypatch):
    (folder := tmp_path / "www" / "gz").mkdir()
    for tar in shards.glob("*.tar"):
        (folder / f"{tar.name}.gz").write_bytes(gzip.compress(tar.read_bytes()))
    for data in (folder, f"{server.url}/gz"):
        assert contents(open_data(data)) == contents(open_data(shards))

    first = folder / "shard-000000.tar.gz"
    first.write_bytes(first.read_bytes()[:-100])
    with pytest.raises(InputError, match=r"000000\.tar\.gz is cut"):
        open_data(first)
    monkeypatch.setenv("SSLVIT_CACHE_GB", "0.002")
    first.write_bytes(gzip.compress(bytes(20_000_000)))
    with pytest.raises(InputError, match="unpacks to more"):
        open_data(first)


@pytest.mark.parametrize("place", ["here", "there"])
def test_a_shared_index_spares_everyone_the_scan(server, tmp_path, monkeypatch, place):
    for i, name in enumerate(["owl", "cat"]):
        note = json.dumps({"label": name}).encode()
        write_tar(
            tmp_path / "www" / "own" / f"{i}.tar", {f"{i}.png": picture(i), f"{i}.json": note}
        )
    source = open_data(tmp_path / "www" / "own" if place == "here" else f"{server.url}/own")
    indexing.write_shareable(source, tmp_path / "www" / "index")
    monkeypatch.setenv("SSLVIT_CACHE", str(tmp_path / "another"))
    monkeypatch.setattr(index, "scan", None)
    moved = shutil.copytree(tmp_path / "www", tmp_path / "moved")
    for data in (moved / "index", f"{server.url}/index"):
        assert contents(open_data(data)) == {"0": (picture(0), "owl"), "1": (picture(1), "cat")}


@pytest.mark.parametrize("data", ["ftp://127.0.0.1/a.tar", "zip::file://a.tar"])
def test_only_known_protocols_are_used(data):
    with pytest.raises(InputError, match=r"No data at|Use http, https, s3, gs, az, hf"):
        open_data(data)


def test_redacting_keeps_ports_and_revisions():
    for url in ("https://me:pa::ss@host/a.tar", "https://host/a.tar?sig=a::b"):
        assert (remote.split(url), remote.redact(url)) == ([url], "https://host/a.tar")
    assert remote.split("http://[::1]/a.tar") == ["http://[::1]/a.tar"]
    assert remote.redact("https://me:a/b@host:80/x.tar?k=1") == "https://host:80/x.tar"
    for url in ("hf://datasets/org/name@main/x.tar", "http://host:80/a@b.tar", "a?b@c"):
        assert remote.redact(url) == url
