import errno
import json
import os
import shutil
import unicodedata

import numpy as np
import pytest
import webdataset
from PIL import ExifTags, Image

from sslvit import InputError, RunError
from sslvit.data.images.decoder import Decoder
from sslvit.data.packing.pack import pack
from sslvit.data.sources import index
from sslvit.data.sources.opening import open_data
from support import contents, notes, picture, write_images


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
    found = dict(
        zip(
            source.keys(),
            zip(source.iterate(range(len(source))), source.labels(), strict=True),
            strict=True,
        )
    )
    assert found == {name: (picture(i), -1) for i, name in enumerate(names)}
    assert capsys.readouterr().err == ""


def test_unreadable_files_are_left_out_by_name(tmp_path, capsys):
    src = write_images(tmp_path / "src", {"a": 2})
    (src / "a" / "cut.png").write_bytes(picture(0)[:90])
    (src / "a" / "gone.png").symlink_to(tmp_path / "nowhere")
    (src / "a" / "phone.HEIC").write_bytes(b"")
    packed = pack(src, tmp_path / "out", shard_samples=1)
    assert (packed.samples, packed.shards, len(open_data(tmp_path / "out"))) == (2, 2, 2)
    listed = [note["file"] for note in notes(tmp_path / "out", "unreadable")]
    assert sorted(listed) == ["a/cut.png", "a/gone.png", "a/phone.HEIC"]
    warnings = capsys.readouterr().err
    assert all(name in warnings for name in ("a/cut.png", "a/gone.png", "a/phone.HEIC"))


def test_a_sound_image_is_not_left_out_for_want_of_an_open_file(images, tmp_path, monkeypatch):
    def read_file(_):
        raise OSError(errno.EMFILE, "Too many open files")

    monkeypatch.setattr("sslvit.data.packing.shard_writer.read_file", read_file)
    with pytest.raises(RunError, match="ulimit -n"):
        pack(images, tmp_path / "out")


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
    with pytest.raises(InputError, match="does not exist"):
        pack(tmp_path / "none", tmp_path / "out")
    with pytest.raises(InputError, match="None of the 1 images"):
        pack(tmp_path, tmp_path / "out")
    with pytest.raises(InputError, match="Cannot make the folder"):
        pack(images, tmp_path / "bad.jpg" / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["bad.jpg"]


def test_duplicates_are_named_and_the_mean_and_deviation_are_numpys(tmp_path, capsys):
    src = write_images(tmp_path / "src", {"a": 3, "b": 2})
    shutil.copy(src / "a" / "1.png", src / "b" / "copy.png")
    packed = pack(src, tmp_path / "out")
    assert notes(tmp_path / "out", "duplicates")[0]["files"] == ["a/1.png", "b/copy.png"]
    assert "a/1.png = b/copy.png" in capsys.readouterr().err
    pixels = [np.asarray(Image.open(path)).reshape(-1, 3) / 255 for path in src.rglob("*.png")]
    mean, square = (np.mean([(x**power).mean(axis=0) for x in pixels], axis=0) for power in (1, 2))
    assert packed.mean == pytest.approx(mean, abs=1e-4)
    assert packed.std == pytest.approx(np.sqrt(square - mean**2), abs=1e-4)


def test_large_photos_are_shrunk_upright_and_small_ones_keep_their_bytes(tmp_path):
    src, turned = write_images(tmp_path / "src", {"a": 1}), Image.Exif()
    turned[ExifTags.Base.Orientation] = 6
    Image.linear_gradient("L").resize((400, 200)).save(src / "a" / "big.jpg", exif=turned)
    pack(src, tmp_path / "out", max_side=100)
    found = contents(open_data(tmp_path / "out"))
    assert found["a/0.png"][0] == (src / "a" / "0.png").read_bytes()
    expected = Decoder()((src / "a" / "big.jpg").read_bytes()).resize((50, 100))
    assert np.abs(np.asarray(Decoder()(found["a/big.jpg"][0]), float) - expected).mean() < 2
