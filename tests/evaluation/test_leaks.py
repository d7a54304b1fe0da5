"""No command scores an image that it has learned from, and none drops an image that is new."""

import shutil

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

import sslvit
from sslvit.data.sources.opening import open_data
from sslvit.features import duplicates
from sslvit.features.duplicates.descriptors import describe
from sslvit.features.extraction import Extractor
from sslvit.runtime import distributed
from support import shared, write_images


def found(queries, bank=None):
    extractor = Extractor(distributed.start(), "fp32", workers=0)
    queries, bank = open_data(queries), bank and open_data(bank)
    pairs = duplicates.find(queries, extractor, bank)
    return {(queries.key(one), (bank or queries).key(other)) for one, other in pairs.tolist()}


def save(path, pixels, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.clip(pixels, 0, 255).astype(np.uint8)).save(path, **options)


@pytest.fixture
def leaky(images, tmp_path):
    """Twelve new images, and then three that are in `images`."""
    clean = write_images(tmp_path / "clean", {"ant": 4, "bee": 4, "cat": 4}, seed=1)
    val = shutil.copytree(clean, tmp_path / "val")
    shutil.copy(images / "ant/0.png", val / "ant/renamed.png")
    Image.open(images / "bee/1.png").resize((64, 64)).save(val / "bee/large.jpg", quality=95)
    Image.open(images / "cat/2.png").save(val / "ant/relabelled.bmp")
    return clean, val


@pytest.mark.slow
@pytest.mark.parametrize("score", [sslvit.score_knn, sslvit.score_probe])
def test_copies_are_left_out_and_listed_unless_they_are_kept(trained, images, leaky, score, capsys):
    clean, val = leaky
    result = score(trained, images, val)
    assert "3 of the 15 images in" in capsys.readouterr().out
    assert result["per_class"] == score(trained, images, clean)["per_class"]
    assert result["leaks"]["pairs"] == [
        ["ant/relabelled.bmp", "cat/2.png"],
        ["ant/renamed.png", "ant/0.png"],
        ["bee/large.jpg", "bee/1.png"],
    ]
    kept = score(trained, images, val, keep_leaks=True)
    assert (kept["samples"], kept["leaks"]["images"], kept["leaks"]["left_out"]) == (15, 3, 0)


def test_a_val_set_of_nothing_but_copies_is_refused(trained, images, shards):
    with pytest.raises(sslvit.InputError, match="add --keep-leaks"):
        sslvit.score_probe(trained, images, shards)


@pytest.mark.slow
@pytest.mark.parametrize("side", [32, 256])
@pytest.mark.parametrize("differs_by", ["noise", "lighting", "a flaw"])
def test_parts_under_a_fixed_camera_are_told_from_their_copies(tmp_path, side, differs_by):
    rng = np.random.default_rng(0)
    coarse = Image.fromarray(rng.integers(40, 200, (6, 6, 3), np.uint8))
    part = np.asarray(coarse.resize((side, side), Image.Resampling.NEAREST))
    for i in range(40):
        shot = part + rng.normal(0, 2, part.shape)
        if differs_by == "lighting":
            shot += rng.uniform(-3, 3)
        if differs_by == "a flaw":
            top, left = 4 * np.array(divmod(i, 7))
            shot[top : top + 3, left : left + 3] += 50
        save(tmp_path / ("train" if i < 20 else "val") / f"{i}.png", shot)
    Image.open(tmp_path / "train/3.png").save(tmp_path / "val/copy.bmp")
    assert found(tmp_path / "val", tmp_path / "train") == {("copy.bmp", "3.png")}


def test_two_lone_shots_that_differ_by_a_small_flaw_are_not_copies(tmp_path):
    shot = np.add.outer(np.linspace(40, 120, 256), np.linspace(0, 80, 256))
    save(tmp_path / "good.png", shot)
    save(tmp_path / "good.jpg", shot, quality=80)
    shot[100:104, 50:54] += 40
    save(tmp_path / "flawed.png", shot)
    assert found(tmp_path) == {("good.png", "good.jpg")}


def test_many_copies_and_blank_pictures_are_all_linked(images, tmp_path):
    for i in range(20):
        shutil.copy(images / "ant/0.png", tmp_path / f"{i:02d}.png")
    for name, level in (("black.bmp", 0), ("black.png", 0), ("grey.png", 1)):
        save(tmp_path / name, np.full((8, 8), level))
    copies = {(f"{i:02d}.png", "00.png") for i in range(1, 20)}
    assert found(tmp_path) == copies | {("black.png", "black.bmp")}


@pytest.mark.slow
def test_real_photos_are_found_however_they_were_saved_again(tmp_path):
    photos = sorted(shared("photos").iterdir())[:24]
    for i, path in enumerate(photos):
        photo = Image.open(path).convert("RGB")
        resized = photo.resize([round(side * (0.5, 1, 1.5)[i % 3]) for side in photo.size])
        resized.save(tmp_path / f"{path.stem}.{('jpg', 'png')[i % 2]}", quality=75)
    pairs = found(tmp_path, shared("photos"))
    assert {(a.split(".")[0], b.split(".")[0]) for a, b in pairs} == {(p.stem,) * 2 for p in photos}


@pytest.mark.slow
def test_mirrored_and_lightly_cropped_photos_are_copies_and_their_parts_are_not(tmp_path):
    rng, photos = np.random.default_rng(0), sorted(shared("photos").iterdir())[:24]
    for i, path in enumerate(photos):
        photo = Image.open(path).convert("RGB")
        cuts = rng.uniform(0, 0.1, 4) * (2 * photo.size) * (i % 2)
        copy = ImageOps.crop(photo, tuple(cuts.astype(int)))
        (copy, ImageOps.mirror(copy), ImageOps.flip(copy))[i % 3].save(tmp_path / path.name)
        ImageOps.crop(photo, min(photo.size) // 4).save(tmp_path / f"part of {path.name}")
    assert found(tmp_path, shared("photos")) == {(path.name,) * 2 for path in photos}


def test_shots_of_one_part_that_has_shifted_under_the_camera_are_not_copies(tmp_path):
    rng = np.random.default_rng(0)
    part = np.asarray(Image.fromarray(rng.integers(40, 200, (8, 8), np.uint8)).resize((72, 72)))
    for i, (top, left) in enumerate(rng.integers(0, 5, (40, 2))):
        save(
            tmp_path / f"{i}.png",
            part[top : top + 64, left : left + 64] + rng.normal(0, 2, (64, 64)),
        )
    assert not found(tmp_path)


def test_the_order_of_the_images_does_not_change_who_is_proposed_as_a_copy():
    thumbnails = 255 * torch.rand(60, 3, 16, 16, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(describe(thumbnails.flip(0)), describe(thumbnails).flip(0))
