import errno
import os
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import sslvit
from ranks import Ranks
from sslvit.data.images.decoder import Decoder
from sslvit.data.sources import folder
from sslvit.data.sources.opening import open_data
from sslvit.evaluation import attentive_probe
from sslvit.features import embedding
from sslvit.features.extraction import Extractor
from sslvit.features.row_file import RowFile
from sslvit.runtime import distributed
from sslvit.runtime.run_folder import RunFolder
from support import picture, timm_folder


@pytest.fixture
def embedded(monkeypatch):
    """Called, it gives the number of images that were read since the last time."""
    counts, run = [], Extractor.run
    monkeypatch.setattr(
        Extractor, "run", lambda s, w, source, k: counts.append(len(source)) or run(s, w, source, k)
    )
    return lambda: sum(counts.pop() for _ in range(len(counts)))


def stored():
    return list(Path(os.environ["SSLVIT_CACHE"]).rglob("*.features"))


def test_an_image_is_embedded_once_wherever_it_lies(trained, images, shards, tmp_path, embedded):
    def by_key(data):
        found = sslvit.embed(trained, data)
        return dict(zip(found["keys"], found["features"].tolist(), strict=True))

    first = by_key(images)
    assert embedded() == 53
    data = shutil.copytree(images, tmp_path / "moved")
    (data / "ant/0.png").rename(data / "bee/renamed.png")
    assert by_key(data)["bee/renamed.png"] == first["ant/0.png"]
    assert by_key(shards) == first
    assert by_key(data / "cat")["3.png"] == first["cat/3.png"]
    assert embedded() == 0
    for name in ("new.png", "copy.png"):
        (data / "cat" / name).write_bytes(picture(1000))
    found = by_key(data)
    assert embedded() == 1
    assert found["cat/new.png"] == found["cat/copy.png"] not in first.values()


@pytest.mark.slow
def test_cached_results_are_those_without_a_cache(trained, shards, monkeypatch, capsys):
    def results():
        patches = sslvit.embed(trained, shards, patches=True)["patches"]
        return sslvit.score_probe(trained, shards), patches.tolist()

    first = results()
    assert "Reusing" not in capsys.readouterr().out
    assert results() == first
    assert capsys.readouterr().out.count("Reusing") == 2  # once for each command
    for each in stored():
        each.unlink()
    monkeypatch.setenv("SSLVIT_CACHE_GB", "0")
    assert results() == first
    assert not stored()


def test_one_line_counts_the_cached_and_the_embedded(trained, images, capsys):
    sslvit.embed(trained, images / "ant")
    sslvit.embed(trained, images)
    (line,) = (line for line in capsys.readouterr().out.splitlines() if "Reusing" in line)
    assert line == f"Reusing the cached features of 20 images in {images}, and embedding 33 more."


@pytest.mark.slow
@pytest.mark.parametrize("pools", [("cls", "mean"), ("mean", "cls")])
@pytest.mark.parametrize("name", ["vit_small_patch14_reg4_dinov2", "vit_small_patch16_dinov3"])
def test_one_pass_serves_both_poolings(images, tmp_path, embedded, name, pools):
    shape = {"img_size": 16, "patch_size": 4, "embed_dim": 16, "depth": 1, "num_heads": 2}
    timm_folder(tmp_path, name, num_classes=0, **shape)
    for pool in pools:
        found = sslvit.embed(tmp_path, images, pool=pool, precision="fp32", workers=0)
        model, transform = sslvit.load(tmp_path, pool=pool)  # timm's own forward pass
        expected = model(transform(images / found["keys"][5])[None])[0].detach()
        np.testing.assert_allclose(found["features"][5], expected, atol=1e-4)
    assert embedded() == 53


def test_thumbnails_are_cached_by_their_side(images, shards, embedded):
    extractor = Extractor(distributed.start(), "fp32", workers=0, cached=True)
    source, fresh = open_data(images), replace(extractor, cached=False)
    expected = {side: embedding.thumbnails(source, Decoder(), side, fresh) for side in (4, 8)}
    embedded()
    for side in (4, 8, 4, 8):
        found = embedding.thumbnails(source, Decoder(), side, extractor)
        assert torch.equal(found.values, expected[side].values)
    embedding.thumbnails(open_data(shards), Decoder(), 8, extractor)
    assert embedded() == 2 * 53


def test_whatever_changes_the_features_misses_the_cache(trained, images, tmp_path, embedded):
    data = shutil.copytree(images, tmp_path / "data")
    before = sslvit.embed(trained, data, precision="fp32")["features"]
    changes = {"image_size": 8}, {"pool": "mean"}, {"bands": [3, 2, 1]}, {"precision": "bf16"}
    for change in changes:
        found = sslvit.embed(trained, data, **{"precision": "fp32"} | change)["features"]
        assert not np.array_equal(found, before)
    earlier = RunFolder(trained).saved_checkpoints()[0]
    assert not np.array_equal(sslvit.embed(earlier, data, precision="fp32")["features"], before)

    files, size = [data / "ant/0.png", data / "ant/1.png"], 9000
    for seeds in ((0, 1), (1, 1)):  # the second time, names and sizes stay as they are
        for file, seed in zip(files, seeds, strict=True):
            file.write_bytes(picture(seed).ljust(size, b"\0"))
        embedded()
        after = sslvit.embed(trained, data, precision="fp32")["features"]
    assert embedded() == 0  # both now hold an image that it has seen
    np.testing.assert_allclose(after[0], after[1], atol=1e-6)


def test_folders_of_the_same_names_and_sizes_keep_their_own_features(
    trained, tmp_path, monkeypatch, embedded
):
    monkeypatch.setattr(attentive_probe, "_LEAST_STEPS", 20)
    sides, rng = (tmp_path / "train", tmp_path / "val"), np.random.default_rng(0)
    for side, shades in zip(sides, ((0, 150), (150, 0)), strict=True):
        for name, shade in zip("ab", shades, strict=True):
            (side / name).mkdir(parents=True)
            for i in range(6):
                pixels = rng.integers(0, 50, (16, 16, 3), np.uint8) + shade
                Image.fromarray(pixels).save(side / name / f"{i}.bmp")
    for count in (48, 0):  # a thumbnail of each, and its patches
        result = sslvit.score_probe(trained, *sides, head="attentive")
        assert (result["top1"], embedded()) == (0, count)  # val has the classes the other way round


def test_an_image_that_could_not_be_read_is_tried_again(trained, images, monkeypatch, embedded):
    with monkeypatch.context() as patch:
        read = folder.read_file
        patch.setattr(folder, "read_file", lambda p: b"" if p.endswith("ant/3.png") else read(p))
        assert sslvit.embed(trained, images, workers=0)["unreadable"].tolist() == ["ant/3.png"]
    embedded()
    assert (len(sslvit.embed(trained, images)["keys"]), embedded()) == (53, 1)


def test_a_file_that_changes_during_the_pass_is_not_cached_as_what_it_was(
    trained, images, tmp_path, monkeypatch
):
    data, run = shutil.copytree(images, tmp_path / "data"), Extractor.run
    with monkeypatch.context() as patch:
        change = (data / "ant/0.png").write_bytes
        patch.setattr(Extractor, "run", lambda *given: change(picture(1000)) and run(*given))
        assert sslvit.embed(trained, data)["unreadable"].tolist() == ["ant/0.png"]
    found = sslvit.embed(trained, images)["features"]
    monkeypatch.setenv("SSLVIT_CACHE_GB", "0")
    np.testing.assert_allclose(found, sslvit.embed(trained, images)["features"], atol=1e-2)


def test_rows_that_a_full_cache_refuses_go_to_a_temporary_file(trained, shards, monkeypatch):
    expected, write = sslvit.embed(trained, shards, patches=True), os.pwrite
    stored()[0].unlink()
    has_room = [lambda descriptor: not os.fstat(descriptor).st_nlink]

    def full(descriptor, *more):
        if not has_room[0](descriptor):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return write(descriptor, *more)

    monkeypatch.setattr(os, "pwrite", full)
    found = sslvit.embed(trained, shards, patches=True)
    np.testing.assert_array_equal(found["patches"], expected["patches"])
    has_room[0] = lambda descriptor: False
    np.testing.assert_array_equal(sslvit.embed(trained, shards)["features"], expected["features"])
    with pytest.raises(sslvit.RunError, match=r"No space left.*SSLVIT_CACHE"):
        sslvit.embed(trained, shards, patches=True)


def test_a_row_that_is_damaged_while_in_use_is_never_returned(monkeypatch):
    monkeypatch.setattr("sslvit.features.row_file._PAUSES", [0])
    rows = RowFile.temporary(3, 2)
    rows.write(torch.arange(6.0).view(3, 2))
    os.pwrite(rows.records.files[0].fileno(), b"torn", 0)
    assert rows[1:].read().tolist() == [[2, 3], [4, 5]]
    with pytest.raises(sslvit.RunError, match="SSLVIT_CACHE"):
        rows.read()


def test_a_damaged_row_is_computed_again(trained, shards, embedded):
    before = sslvit.embed(trained, shards)["features"]
    with stored()[0].open("r+b") as file:
        file.seek(-20, os.SEEK_END)
        file.write(b"torn")
    embedded()
    np.testing.assert_allclose(sslvit.embed(trained, shards)["features"], before, atol=1e-2)
    assert embedded() == 1


def test_the_cache_keeps_its_limit_and_may_be_absent(trained, shards, monkeypatch, tmp_path):
    monkeypatch.setenv("SSLVIT_CACHE_GB", "3.3e-5")
    for size in (8, 12, 20, 16):
        expected = sslvit.embed(trained, shards, image_size=size)["features"]
    assert [each.stat().st_size for each in stored()] == [53 * (16 + 64 * 4 + 4)] * 2
    (tmp_path / "file").touch()
    monkeypatch.setenv("SSLVIT_CACHE", str(tmp_path / "file" / "cache"))
    found = sslvit.embed(trained, shards, patches=True)
    np.testing.assert_allclose(found["features"], expected, atol=1e-5)


def test_patches_are_timms_from_two_ranks_and_skip_unreadable_images(trained, images, tmp_path):
    data = shutil.copytree(images, tmp_path / "data")
    (data / "ant/0.png").write_bytes(b"no")
    flags = "--patches", "--image-size", "128x64", "--precision", "fp32"
    Ranks(2, "embed", trained, data, tmp_path / "out.npz", *flags).end()
    found = np.load(tmp_path / "out.npz")
    assert (found["patches"].shape, found["unreadable"].tolist()) == (
        (52, 32, 16, 32),
        ["ant/0.png"],
    )
    model, transform = sslvit.load(trained, image_size="128x64")
    tokens = model.forward_features(transform(data / found["keys"][-1])[None])[0].detach()
    np.testing.assert_allclose(found["patches"][-1].reshape(-1, 32), tokens[1:], atol=1e-4)
    np.testing.assert_allclose(found["features"][-1], tokens[0], atol=1e-4)
    mapped = sslvit.embed(trained, data, patches=True, image_size=(128, 64), precision="fp32")
    np.testing.assert_array_equal(mapped["patches"], found["patches"])
    assert len(stored()) == 1  # which the ranks shared
