import json
import os
import shutil
import unicodedata

import pytest
import webdataset

from sslvit import InputError
from sslvit.data import index
from sslvit.data.locate import open_data
from sslvit.data.pack import pack
from support import picture, write_images


def test_stock_webdataset_reads_the_original_bytes_and_labels(images, shards):
    tars = sorted(str(tar) for tar in shards.glob("*.tar"))
    samples = list(webdataset.WebDataset(tars, shardshuffle=False))
    names = [json.loads(sample["json"])["file"] for sample in samples]
    assert len(tars) == 5
    assert sorted(names) == sorted(p.relative_to(images).as_posix() for p in images.rglob("*.png"))
    for name, sample in zip(names, samples, strict=True):
        assert sample["png"] == (images / name).read_bytes()
        assert ["ant", "bee", "cat"][int(sample["cls"])] == name.split("/")[0]
    for tar in tars:  # shuffled across shards
        assert len({sample["cls"] for sample in samples if sample["__url__"] == tar}) > 1


def test_packing_again_gives_the_same_files(images, shards, tmp_path):
    pack(images, tmp_path / "again", shard_samples=12)
    for path in (*shards.glob("*.tar"), shards / "index.json"):
        assert (tmp_path / "again" / path.name).read_bytes() == path.read_bytes()
    assert [path.name for path in tmp_path.iterdir()] == ["again"]


def test_any_file_name_survives_and_clutter_is_ignored_quietly(tmp_path, capsys):
    names = ["a.v1.png", "a.v2.png", "UP.PNG", "写真 #1 (copy).png", "x" * 200 + ".png", "[b].png"]
    names.append(os.fsdecode(b"caf\xe9.png"))
    src = tmp_path / "src"
    (src / ".ipynb_checkpoints").mkdir(parents=True)
    for i, name in enumerate([*names, "._a.png", ".ipynb_checkpoints/a.png", "notes.txt"]):
        (src / name).write_bytes(picture(i))
    pack(src, tmp_path / "out")
    source = open_data(tmp_path / "out")
    assert source.classes == []
    found = dict(zip(source.keys(), source.read(range(len(source))), strict=True))
    assert found == {name: (picture(i), -1) for i, name in enumerate(names)}
    assert capsys.readouterr().err == ""


def test_unreadable_files_are_left_out_by_name(tmp_path, capsys):
    src = write_images(tmp_path / "src", {"a": 2})
    (src / "a" / "cut.png").write_bytes(picture(0)[:90])
    (src / "a" / "gone.png").symlink_to(tmp_path / "nowhere")
    (src / "a" / "phone.HEIC").write_bytes(b"")
    packed = pack(src, tmp_path / "out", shard_samples=1)
    assert (packed.samples, packed.shards, len(open_data(tmp_path / "out"))) == (2, 2, 2)
    listed = json.loads((tmp_path / "out" / "index.json").read_text())["unreadable"]
    assert sorted(listed) == ["a/cut.png", "a/gone.png"]
    warnings = capsys.readouterr().err
    assert all(name in warnings for name in ("a/cut.png", "a/gone.png", "a/phone.HEIC"))


def test_linked_folders_count_and_accents_have_one_spelling(tmp_path):
    src = write_images(tmp_path / "src", {unicodedata.normalize("NFD", "café"): 1})
    (src / "linked").symlink_to(write_images(tmp_path / "far", {"b": 2}) / "b")
    (src / "loop").symlink_to(src)
    packed = pack(src, tmp_path / "out")
    assert (packed.classes, packed.samples) == (["café", "linked"], 3)


def test_a_pack_that_fails_leaves_nothing(images, tmp_path, monkeypatch):
    def interrupted(*_, **__):
        assert not (tmp_path / "out").exists()  # so a kill here would leave no set either
        raise KeyboardInterrupt

    monkeypatch.setattr(index, "write_index", interrupted)
    with pytest.raises(KeyboardInterrupt):
        pack(images, tmp_path / "out")
    assert list(tmp_path.iterdir()) == []


def test_what_a_killed_pack_left_is_cleared(images, shards, tmp_path):
    shutil.copytree(shards, tmp_path / ".out.sslvit-partial")
    pack(images, tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["out"]
    assert len(list((tmp_path / "out").glob("*.tar"))) == 1


def test_refusals(images, tmp_path):
    (tmp_path / "bad.jpg").write_text("<html>")
    with pytest.raises(InputError, match="already exists"):
        pack(images, tmp_path)
    with pytest.raises(InputError, match="not a folder"):
        pack(tmp_path / "none", tmp_path / "out")
    with pytest.raises(InputError, match="None of the 1 images"):
        pack(tmp_path, tmp_path / "out")
    with pytest.raises(InputError, match="Cannot make the folder"):
        pack(images, tmp_path / "bad.jpg" / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["bad.jpg"]


def test_splits_taken_for_classes_are_pointed_out(tmp_path, capsys):
    pack(write_images(tmp_path / "src", {"train/a": 1, "Val/a": 1}), tmp_path / "out")
    assert "pack each one on its own" in capsys.readouterr().err
