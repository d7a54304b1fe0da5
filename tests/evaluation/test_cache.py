import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import sslvit
from ranks import Ranks
from sslvit.data.sources import folder
from sslvit.evaluation import attentive_probe
from sslvit.evaluation.features import Extractor
from sslvit.runtime.run_folder import RunFolder
from support import picture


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


def test_a_second_command_embeds_only_what_the_first_did_not(trained, images, shards, embedded):
    sslvit.score_knn(trained, shards, images, label_fraction=0.5)
    assert embedded() == 26 + 53
    first = sslvit.score_probe(trained, shards, images)
    assert embedded() == 53 - 26
    assert sslvit.score_probe(trained, shards, images) == first
    features = sslvit.embed(trained, images)["features"]
    assert embedded() == 0
    for each in stored():
        each.unlink()
    np.testing.assert_array_equal(features, sslvit.embed(trained, images)["features"])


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
    assert embedded() == 2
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
    for count in (24, 0):
        result = sslvit.score_probe(trained, *sides, head="attentive")
        assert (result["top1"], embedded()) == (0, count)  # val has the classes the other way round


def test_an_image_that_could_not_be_read_is_tried_again(trained, images, monkeypatch, embedded):
    with monkeypatch.context() as patch:
        read = folder.read_file
        patch.setattr(folder, "read_file", lambda p: b"" if p.endswith("ant/3.png") else read(p))
        assert sslvit.embed(trained, images, workers=0)["unreadable"].tolist() == ["ant/3.png"]
    embedded()
    assert (len(sslvit.embed(trained, images)["keys"]), embedded()) == (53, 1)


def test_a_damaged_row_is_computed_again(trained, shards, embedded):
    before = sslvit.embed(trained, shards)["features"]
    with stored()[0].open("r+b") as file:
        file.write(b"torn")
    embedded()
    np.testing.assert_allclose(sslvit.embed(trained, shards)["features"], before, atol=1e-2)
    assert embedded() == 1


def test_the_cache_keeps_its_limit_and_may_be_absent(trained, shards, monkeypatch, tmp_path):
    monkeypatch.setenv("SSLVIT_CACHE_GB", "3e-5")
    for size in (8, 12, 20, 16):
        expected = sslvit.embed(trained, shards, image_size=size)["features"]
    assert [each.stat().st_size for each in stored()] == [53 * 65 * 4] * 2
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
