"""Remote tars without an index, as a stream."""

import json
import shutil
import time
from collections import Counter

import numpy as np
import pytest

import sslvit
from ranks import Ranks
from servers import bucket, serve
from sslvit import InputError
from sslvit.data.loading.stream_order import WindowOrder, windows
from sslvit.data.sources import streamed
from sslvit.data.sources.source import Source
from sslvit.data.sources.streamed import StreamedTars
from sslvit.objectives.mae import MAE, MaskedView
from sslvit.run.monitoring import monitor
from sslvit.runtime.run_folder import RunFolder
from support import (
    CLASSES,
    assert_bit_identical,
    checks,
    losses,
    metrics,
    on_cpu_only,
    picture,
    tiny,
    train_until,
    write_tar,
)

RECIPE = "cifar/mae_vit"
TWO_EPOCHS = ["train.steps=null", "train.epochs=2", "train.checkpoint_every=10"]


def write_tars(folder, sizes, seed=0):
    for tar, size in enumerate(sizes):
        members = {}
        for i in range(size):
            members[f"{tar}-{i}.png"] = picture([seed, tar, i], i)
            members[f"{tar}-{i}.cls"] = b"%d" % (i % 3)
        write_tar(folder / f"{tar:05d}.tar", members)


def uneven(count):
    return np.random.default_rng(count).integers(2, 9, count).tolist()


@pytest.fixture
def server(tmp_path):
    write_tars(tmp_path / "www" / "set", uneven(30))
    with serve(tmp_path / "www") as running:
        running.data = f"{running.url}/set/{{00000..00029}}.tar"
        yield running


def stream_of(folder, ledger, seed=0):
    source = StreamedTars("tars", sorted(map(str, folder.glob("*.tar"))), seed)
    source.ledger = ledger
    return source


def test_a_streams_ids_are_those_of_its_images(tmp_path):
    write_tars(tmp_path, [2, 3, 2, 4])
    source = stream_of(tmp_path, tmp_path / "ledger")
    identity = source.identity()
    source.count(range(4))
    samples = [10, 0, source.shard_sizes[0]]
    assert source.sample_ids(samples).tolist() == Source.sample_ids(source, samples).tolist()
    assert source.identity() == identity


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
def test_every_sample_comes_once_in_each_epoch(tmp_path, seed):
    rng = np.random.default_rng(seed)
    sizes = rng.integers(0 if seed % 2 else 1, 7, rng.integers(9, 50)).tolist()
    write_tars(tmp_path, sizes)
    source, total = stream_of(tmp_path, tmp_path / "ledger", seed), sum(sizes)
    order, size = (
        WindowOrder(source, seed, int(rng.choice([1, 3, 8, 128]))),
        int(rng.integers(1, 40)),
    )
    positions = np.concatenate([order.batch(step, size) for step in range(3 * total // size + 1)])
    samples = order.samples_at(np.sort(positions))[: 3 * total].reshape(3, total)
    assert (np.sort(samples) == np.arange(total)).all()
    assert len({tuple(epoch) for epoch in samples}) == 3
    expected = {f"{tar}-{i}" for tar, size in enumerate(sizes) for i in range(size)}
    assert {source.key(sample) for sample in range(total)} == expected
    assert order.epoch_size(total) == total


def test_the_order_never_changes(tmp_path):
    write_tars(tmp_path, [3, 1, 4, 1, 5, 9, 2, 6, 5, 3, 5, 8])
    source = stream_of(tmp_path, tmp_path / "ledger")
    samples = WindowOrder(source, 0, 4).samples_at(np.arange(0, 104, 9))
    assert (
        " ".join(map(source.key, samples)) == "0-2 7-0 7-5 10-3 10-2 5-8 4-1 11-7 5-1 8-1 7-4 9-1"
    )
    assert [len(window) for window in windows(500, 128)] == [8, 16, 32, 64, 128, 126, 126]


def seen_in(monkeypatch, *arguments):
    seen = Counter()

    def view(self, image, whole=MaskedView.__call__):
        seen[image.tobytes()] += image.size != (256, 256)  # not the trial's blank
        return whole(self, image)

    monkeypatch.setattr(MaskedView, "__call__", view)
    return sslvit.train(*arguments), +seen


@pytest.mark.slow
@pytest.mark.parametrize("stated", [None, "right", "wrong"])
def test_a_run_of_two_epochs_sees_each_image_twice(server, tmp_path, monkeypatch, stated):
    sizes = uneven(30)
    if stated:
        numbers = {f"{i:05d}.tar": n if stated == "right" else 1 for i, n in enumerate(sizes)}
        (tmp_path / "www" / "set" / "sizes.json").write_text(json.dumps(numbers))
    more = [*TWO_EPOCHS, "train.batch_size=2"]
    run, seen = seen_in(monkeypatch, RECIPE, tiny(server.data, tmp_path / "run", *more))
    assert Counter(seen.values()) == {2: sum(sizes)}
    assert server.sent == sum(tar.stat().st_size for tar in tmp_path.glob("www/set/*.tar"))
    totals = [round(line["step"] / line["progress"]) for line in metrics(run)]
    assert totals[-1] == len(totals) == sum(sizes)
    assert (set(totals) == {sum(sizes)}) == (stated == "right")


def test_the_wait_for_the_first_step_does_not_grow_with_the_tars(tmp_path, monkeypatch):
    write_tars(tmp_path / "www", [5] * 4)
    requests = []
    for count in (20, 2000):
        for number in range(4, count):
            if not (tar := tmp_path / "www" / f"{number:05d}.tar").exists():
                tar.symlink_to(f"{number % 4:05d}.tar")
        with serve(tmp_path / "www") as server:
            data = f"{server.url}/{{00000..{count - 1:05d}}}.tar"
            train_until(1, RECIPE, tiny(data, tmp_path / str(count), "train.report=true"))
            requests.append(
                (len({r for r in server.requests if ".tar" in r}), len(set(server.heads)))
            )
    assert [fetched for fetched, _ in requests] == [8, 8]
    assert max(described for _, described in requests) <= 10


@pytest.mark.slow
@on_cpu_only
def test_a_resumed_stream_is_exact_on_any_processes_and_from_any_place(
    server, tmp_path, monkeypatch
):
    def settings(name, *more, data=server.data):
        return tiny(data, tmp_path / name, *TWO_EPOCHS, "train.checkpoint_every=3", *more)

    whole = sslvit.train(RECIPE, settings("whole"))
    train_until(7, RECIPE, settings("run"))
    for name in ("ranks", "local", "forgetful"):
        shutil.copytree(tmp_path / "run", tmp_path / name)
    shutil.rmtree(RunFolder(tmp_path / "forgetful").ledger)

    monkeypatch.setenv("SSLVIT_CACHE", str(tmp_path / "empty cache"))
    assert_bit_identical(sslvit.train(RECIPE, settings("run", "data.workers=2")), whole)
    assert_bit_identical(sslvit.train(RECIPE, settings("forgetful")), whole)
    assert_bit_identical(sslvit.train(RECIPE, settings("local", data=tmp_path / "www/set")), whole)
    assert (
        "Resuming from step 6" in Ranks(3, "pretrain", "--config", RECIPE, *settings("ranks")).end()
    )
    assert losses(tmp_path / "ranks") == pytest.approx(losses(whole), abs=1e-4)


@pytest.mark.slow
@on_cpu_only
def test_a_run_that_began_on_indexed_tars_goes_on_so_at_an_address(server, tmp_path):
    whole = sslvit.train(RECIPE, tiny(tmp_path / "www/set", tmp_path / "whole"))
    train_until(6, RECIPE, tiny(tmp_path / "www/set", tmp_path / "run"))
    run = sslvit.train(RECIPE, tiny(server.data, tmp_path / "run"))
    assert losses(run) == losses(whole)


@pytest.mark.slow
@pytest.mark.parametrize("cache", [1.0, 0.25])
def test_two_machines_fetch_each_tar_about_once_in_the_first_epoch(tmp_path, cache):
    sizes = np.random.default_rng(0).integers(9, 13, 120).tolist()
    write_tars(tmp_path / "www", sizes)
    total = sum(tar.stat().st_size for tar in tmp_path.glob("www/*.tar"))
    prelude = f"""
import os
os.environ.update(LOCAL_RANK="0", LOCAL_WORLD_SIZE="1", SSLVIT_CACHE_GB="{cache * total / 1e9}")
os.environ["SSLVIT_CACHE"] += str(rank)
"""
    more = ["train.steps=null", "train.epochs=1", "train.batch_size=48", "train.monitor_images=0"]
    with serve(tmp_path / "www") as server:
        overrides = tiny(f"{server.url}/{{00000..00119}}.tar", tmp_path / "run", *more)
        Ranks(2, "pretrain", "--config", RECIPE, *overrides, prelude=prelude).end()
    assert len(losses(tmp_path / "run")) == -(-sum(sizes) // 48)
    assert 1 <= server.sent / total < 1.25


@pytest.mark.slow
def test_a_resumed_stream_checks_the_images_and_steps_that_it_would_have(
    server, shards, trained, tmp_path, monkeypatch
):
    monkeypatch.setattr(monitor, "_LEAST_IMAGES", {"to choose the best": 20})
    monkeypatch.setattr(monitor, "_SHARE", 0.3)  # so that the sample follows from the run's length
    more = [*TWO_EPOCHS, f"backbone.weights={trained}", f"data.labelled={shards}"]
    whole = sslvit.train(RECIPE, tiny(server.data, tmp_path / "whole", *more))
    train_until(21, RECIPE, tiny(server.data, tmp_path / "run", *more))
    run = sslvit.train(RECIPE, tiny(server.data, tmp_path / "run", *more))
    found = [[(line["step"], line["sample"]) for line in checks(each)] for each in (run, whole)]
    assert found[0] == found[1]
    assert 20 < checks(run)[0]["images"] < 53


def test_every_expected_tar_is_fetched_ahead_and_asked_about_once(server, tmp_path):
    tars = [f"{server.url}/set/{number:05d}.tar" for number in range(30)]
    first = stream_of(tmp_path / "www/set", tmp_path / "ledger")
    first.count(range(30))
    source = StreamedTars("tars", tars, 0)
    source.ledger = first.ledger
    assert source.has_counted(30)
    deadline = time.monotonic() + 60
    while len({request for request in server.requests if ".tar" in request}) < 30:
        source.prefetch(range(sum(source.shard_sizes)))
        assert time.monotonic() < deadline
        time.sleep(0.01)
    assert len(server.heads) <= 34  # the ends and the opening were also asked about at the start


def test_a_count_that_no_other_machine_gives_is_made_here(tmp_path, monkeypatch):
    write_tars(tmp_path, [2] * 12)
    monkeypatch.setenv("WORLD_SIZE", "4")
    monkeypatch.setattr(streamed, "PATIENCE", 0.1)
    source = stream_of(tmp_path, tmp_path / "ledger")
    source.count(range(12))
    assert source.shard_sizes == [2] * 12


def test_a_tar_that_changed_is_named_and_other_tars_are_refused(server, tmp_path):
    overrides = tiny(server.data, tmp_path / "run", *TWO_EPOCHS)
    train_until(21, RECIPE, overrides)
    with pytest.raises(InputError, match=r"data\.train holds other data"):
        sslvit.train(RECIPE, [*overrides, f"data.train={server.data.replace('00029', '00028')}"])
    changed = stream_of(tmp_path / "www/set", None).tars[20]
    write_tar(tmp_path / changed, {f"{i}.png": picture(i) for i in range(40)})
    with pytest.raises(InputError, match=rf"{changed[-9:]} holds other data than when"):
        sslvit.train(RECIPE, overrides)


def test_a_missing_tar_stops_the_run_which_goes_on_once_it_is_back(server, tmp_path):
    with pytest.raises(InputError, match=r"00030\.tar is missing"):
        sslvit.train(RECIPE, tiny(server.data.replace("00029}", "00030}"), tmp_path / "none"))
    assert not (tmp_path / "none").exists()

    late = [tar for tar in stream_of(tmp_path / "www/set", None).tars[20:] if tar[-6:-4] != "29"]
    tar = tmp_path / next(tar for tar in late if tar[-6:-4] != "00")
    overrides = tiny(server.data, tmp_path / "run", *TWO_EPOCHS)
    tar.rename(tmp_path / "away")
    with pytest.raises(InputError, match=rf"{tar.name} is missing"):
        sslvit.train(RECIPE, overrides)
    assert RunFolder(tmp_path / "run").latest_checkpoint()
    (tmp_path / "away").rename(tar)
    assert metrics(sslvit.train(RECIPE, overrides))[-1]["progress"] == 1


@pytest.mark.slow
def test_with_val_the_labels_are_read_at_the_end(server, tmp_path):
    overrides = tiny(server.data, tmp_path / "run", f"data.val={tmp_path}/www/set/00001.tar")
    overrides.append("data.keep_leaks=true")
    train_until(1, RECIPE, overrides)
    assert len({request for request in server.requests if ".tar" in request}) <= 12
    result = json.loads((sslvit.train(RECIPE, overrides) / "knn.json").read_text())
    assert result["train_samples"] == sum(uneven(30))


@pytest.mark.slow
def test_an_objective_that_reads_labels_gets_them(server, tmp_path, monkeypatch, capsys):
    labels = set()

    def forward(self, batch, step, whole=MAE.forward):
        labels.update(batch["labels"].tolist())
        return whole(self, batch, step)

    monkeypatch.setattr(MAE, "forward", forward)
    monkeypatch.setattr(MAE, "reads_labels", True)
    sslvit.train(RECIPE, tiny(server.data, tmp_path / "run"))
    assert labels == {0, 1, 2}
    assert "every tar is fetched first" in capsys.readouterr().out


def test_a_dry_run_fetches_a_few_tars(server, tmp_path):
    words = ["--dry-run", *tiny(server.data, tmp_path / "run", "train.batch_size=2")]
    assert "and exported" in Ranks(1, "pretrain", "--config", RECIPE, *words).end()
    assert len({request for request in server.requests if ".tar" in request}) <= 4
    assert [path.name for path in tmp_path.iterdir()] == ["www"]


@pytest.mark.parametrize("tool", ["timm", "timm, with braces", "img2dataset", "another"])
def test_stated_counts_are_read(server, tmp_path, tool):
    folder, sizes = tmp_path / "www" / "set", uneven(30)
    names = [f"{number:05d}.tar" for number in range(30)]
    if tool == "img2dataset":
        for number, size in enumerate(sizes):
            stats = {"count": 10000, "successes": size}
            (folder / f"{number:05d}_stats.json").write_text(json.dumps(stats))
    else:
        listed = "{00000..00029}.tar" if "braces" in tool else names
        splits = {"train": {"filenames": listed, "shard_lengths": sizes}}
        (folder / "_info.json").write_text(
            json.dumps({"splits": 5 if tool == "another" else splits})
        )
    found = streamed.stated_counts([f"{server.url}/set/{name}?key=1" for name in reversed(names)])
    assert list(found.values()) == ([] if tool == "another" else sizes[::-1])


@pytest.mark.slow
@on_cpu_only
def test_s3_streams_as_http_does(server, tmp_path, monkeypatch):
    (tmp_path / "www" / "set" / "00003_stats.json").write_text("{}")
    whole = sslvit.train(RECIPE, tiny(server.data, tmp_path / "http"))
    with bucket(tmp_path / "www", monkeypatch):
        run = sslvit.train(RECIPE, tiny("s3://data/set", tmp_path / "s3", "data.workers=1"))
    assert_bit_identical(run, whole)


def test_a_streams_folders_are_its_classes(images, tmp_path):
    for tar in range(10):
        members = {f"{CLASSES[i % 3]}/{tar}-{i}.png": picture([tar, i], i) for i in range(6)}
        write_tar(tmp_path / "www" / f"{tar}.tar", members)
    with serve(tmp_path / "www") as running:
        data = f"{running.url}/{{0..9}}.tar"
        run = sslvit.train(
            RECIPE, tiny(data, tmp_path / "run", f"data.val={images}", "train.steps=2")
        )
    assert json.loads(RunFolder(run).knn_score.read_text())["train_samples"] == 60
