import errno
import gzip
import json
import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

from sslvit import InputError
from sslvit.data.packing.pack import pack
from sslvit.data.sources import cache, index
from sslvit.data.sources.opening import open_data
from sslvit.runtime import storage
from support import contents, picture, write_images, write_tar


@pytest.fixture
def foreign(tmp_path):
    for shard, labels in enumerate([[7, 7, 7], [2], [10, 2]]):
        members = {}
        for i, label in enumerate(labels):
            stem = f"d/s{shard}_{i}"
            members[f"{stem}.cls"] = b"%d\n" % label
            members[f"d/._s{shard}_{i}.cls"] = b"macOS"
            members[f"{stem}.JPEG"] = picture([shard, i])
            members[f"{stem}.pkl"] = b"never opened"
        write_tar(tmp_path / "tars" / f"{shard:02d}.tar", members)
    return tmp_path / "tars"


def test_a_folder_its_pack_and_a_pattern_over_that_hold_the_same(images, shards):
    expected = contents(open_data(images))
    assert expected["bee/3.png"] == ((images / "bee/3.png").read_bytes(), "bee")
    assert contents(open_data(shards)) == expected
    assert contents(open_data(shards / "*.tar")) == expected
    assert contents(open_data(shards / "shard-{000001..000002}.tar")).items() < expected.items()


@pytest.mark.parametrize("form", ["", "*.tar", "{00..02}.tar", "{00,0[12]}.tar"])
def test_other_peoples_tars_work_as_they_are(foreign, form):
    source = open_data(foreign / form)
    assert (source.classes, source.shard_sizes) == (["2", "7", "10"], [3, 1, 2])
    assert contents(source)["d/s2_0"] == (picture([2, 0]), "10")
    assert len(list(foreign.iterdir())) == 3


def test_a_foreign_tar_is_scanned_once_until_it_changes(foreign, monkeypatch):
    before = open_data(foreign).fingerprint()
    write_tar(foreign / "01.tar", {"x.png": picture(9)})
    scanned, scan = [], index.scan
    monkeypatch.setattr(index, "scan", lambda *given: scanned.append(given[1]) or scan(*given))
    assert open_data(foreign).fingerprint() != before
    assert scanned == [str(foreign / "01.tar")]


@pytest.mark.parametrize("length", [0, 1024, 1100, 1540])
def test_a_cut_tar_is_refused_wherever_the_cut_is(foreign, length):
    tar = foreign / "00.tar"
    tar.write_bytes(tar.read_bytes()[:length])
    with pytest.raises(InputError, match=r"00\.tar"):
        open_data(foreign)


def test_moving_data_keeps_its_fingerprint(images, shards, tmp_path):
    for data in (images, shards):
        moved = shutil.copytree(data, tmp_path / data.name)
        assert open_data(moved).fingerprint() == open_data(data).fingerprint()


def test_damage_to_a_packed_set_is_named(shards, tmp_path):
    copy = shutil.copytree(shards, tmp_path / "copy")
    tar = copy / "shard-000001.tar"
    whole = tar.read_bytes()

    tar.write_bytes(whole.replace(b"IDAT", b"IDAX"))
    with pytest.raises(InputError, match=r"shard-000001\.tar has changed"):
        contents(open_data(copy))
    tar.write_bytes(whole[:-512])
    with pytest.raises(InputError, match=r"shard-000001\.tar has [\d,]+ bytes"):
        open_data(copy)
    tar.unlink()
    with pytest.raises(InputError, match=r"shard-000001\.tar is missing"):
        open_data(copy)

    listing = json.loads((copy / "index.json").read_text())
    (copy / "index.json").write_text(json.dumps(listing | {"version": 99}))
    with pytest.raises(InputError, match="Upgrade sslvit"):
        open_data(copy)
    (copy / "index.json").write_text(json.dumps(listing | {"shards": [{}]}))
    with pytest.raises(InputError, match=r"index\.json is damaged"):
        open_data(copy)
    (copy / "index.json").unlink()
    with pytest.raises(InputError, match=r"without its index\.json"):
        open_data(copy)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("nothing", "sslvit pack IMAGE_FOLDER"),
        ("tars/{00..03}.tar", r"No file matches .*03\.tar"),
        ("tars/{0..9999999}.tar", "over 1,000,000 shards"),
        ("tars/{00.tar", "braces do not match"),
        (".", "shards in subfolders"),
    ],
)
def test_wrong_paths_say_what_to_do(foreign, data, message):
    with pytest.raises(InputError, match=message):
        open_data(foreign.parent / data)


def test_packed_tars_keep_their_names_without_the_index_and_beside_another_set(
    images, shards, tmp_path
):
    pack(write_images(tmp_path / "more", {"bee": 1, "dog": 2}, seed=1), tmp_path / "a")
    shutil.copytree(shards, tmp_path / "b", ignore=shutil.ignore_patterns("index*"))
    assert contents(open_data(tmp_path / "b")) == contents(open_data(images))
    both = open_data(tmp_path / "{a,b}/*.tar")
    assert both.classes == ["ant", "bee", "cat", "dog"]
    assert all(key[:3] == name for key, (_, name) in contents(both).items())


def test_file_names_with_dots_stay_separate_samples(tmp_path, capsys):
    members = {"a.v1.png": picture(1), "a.v1.cls": b"1", "a.v2.png": picture(2), "a.v2.cls": b"2"}
    members |= {"b.mask.png": picture(3), "b.png": picture(4), "c.txt": b""}
    found = contents(open_data(write_tar(tmp_path / "0.tar", members)))
    assert found == {"a.v1": (picture(1), "1"), "a.v2": (picture(2), "2"), "b": (picture(4), None)}
    said = capsys.readouterr().err
    for words in (r"left out: c\.", r"each now a sample: a\.v1", r"left out: b\.mask\.png"):
        assert re.search(words, said)


def test_a_key_keeps_its_letter_case_after_its_first_dot(tmp_path):
    members = {"scan.L.JPG": picture(0), "scan.L.cls": b"0", "scan.l.jpg": picture(1)}
    source = open_data(write_tar(tmp_path / "a.tar", members | {"scan.l.cls": b"1"}))
    assert contents(source) == {"scan.L": (picture(0), "0"), "scan.l": (picture(1), "1")}


def test_images_beside_tars_are_ambiguous_and_an_array_is_not(foreign):
    np.save(foreign / "labels.npy", np.arange(6))
    assert len(open_data(foreign)) == 6
    (foreign / "a.png").write_bytes(picture(0))
    with pytest.raises(InputError, match="both images and tars"):
        open_data(foreign)


@pytest.mark.parametrize(
    ("members", "name"),
    [
        ({"json": b'{"label": 7, "width": 3}'}, "7"),  # timm's
        ({"json": b'{"class": "owl", "url": "x"}', "txt": b"a caption"}, "owl"),  # img2dataset's
        ({"json": b'{"caption": "x", "label": null}'}, None),
        ({"json": b"[" * 100_000}, None),
        ({"cls": "h\u00e9ron\n".encode()}, "h\u00e9ron"),
    ],
)
def test_labels_in_other_layouts(tmp_path, members, name):
    members = {f"0.{kind}": data for kind, data in (members | {"webp": picture(0)}).items()}
    write_tar(tmp_path / "$(touch x) #1?.tar", members)
    (tmp_path / "index.json").write_text("[1]")  # another tool's
    assert contents(open_data(tmp_path)) == {"0": (picture(0), name)}


def test_two_splits_in_one_folder_are_pointed_out(tmp_path, capsys):
    for split in ("train", "validation"):
        write_tar(tmp_path / f"in1k-{split}-00.tar", {"0.png": picture(0)})
    open_data(tmp_path)
    assert "several splits" in capsys.readouterr().err


def test_a_set_that_is_packed_anew_under_a_reader_is_noticed(tmp_path):
    pack(write_images(tmp_path / "old", {"cat": 2, "dog": 2}), tmp_path / "data")
    source = open_data(tmp_path / "data")
    shutil.rmtree(tmp_path / "data")
    pack(write_images(tmp_path / "new", {"car": 2, "ship": 2}), tmp_path / "data")
    with pytest.raises(InputError, match="it has changed"):
        source.read(0)


def test_a_tar_that_is_rewritten_with_the_same_size_and_mtime_is_scanned_again(tmp_path):
    tar = write_tar(tmp_path / "0.tar", {"a.png": picture(0), "a.cls": b"1"})
    before = tar.stat()
    assert open_data(tar).classes == ["1"]
    while tar.stat().st_ctime_ns == before.st_ctime_ns:
        write_tar(tar, {"a.png": picture(0), "a.cls": b"2"})
    os.utime(tar, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert open_data(tar).classes == ["2"]


@pytest.mark.parametrize("files", ["index/*.npz", "index/*.json", "*/*"])
@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: b"[1]",
        lambda data: b"\xff" * len(data),
        lambda data: (
            data.replace(b'"7"\n', b'"8"\n').replace(b"IDAT", b"IDAX").replace(b"s0", b"s9")
        ),
    ],
)
def test_damaged_files_in_the_cache_are_remade_silently(foreign, capsys, files, damage):
    for tar in foreign.glob("0[01].tar"):
        tar.with_suffix(".tar.gz").write_bytes(gzip.compress(tar.read_bytes()))
        tar.unlink()
    source = open_data(foreign)
    expected = contents(source), source.identity(), source.sample_ids().tolist()
    for reopen in (False, True):
        for path in cache.home().glob(files):
            path.write_bytes(damage(path.read_bytes()))
        source = open_data(foreign) if reopen else source
        assert (contents(source), source.identity(), source.sample_ids().tolist()) == expected
    assert capsys.readouterr() == ("", "")


def test_a_mended_index_is_kept(foreign, monkeypatch):
    source = open_data(foreign)
    Path(source.shards[0].table).unlink()
    expected = contents(source)
    monkeypatch.setattr(index, "scan", None)
    assert contents(open_data(foreign)) == expected


@pytest.mark.parametrize("fault", ["unwritable", "full"])
def test_local_tars_need_no_cache(foreign, tmp_path, monkeypatch, fault):
    expected, flush = contents(open_data(foreign)), storage._flush

    def full(path):
        if path.is_relative_to(cache.home()):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        flush(path)

    if fault == "full":
        monkeypatch.setattr(storage, "_flush", full)
    else:
        (tmp_path / "other").touch()
    monkeypatch.setenv("SSLVIT_CACHE", str(tmp_path / "other" / "cache"))
    source = open_data(foreign)
    monkeypatch.setattr(index, "scan", None)
    assert contents(source) == expected
