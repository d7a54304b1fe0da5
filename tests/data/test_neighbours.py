"""The tiles and frames of a lone file, on the two sides of a split."""

import re
from collections import Counter

import numpy as np
import pytest
import tifffile
from PIL import Image

import sslvit
from sslvit.data.sources.opening import open_data

SIDE = 8


def scene(path, *shape, **options):
    path.parent.mkdir(exist_ok=True)
    values = np.random.default_rng(list(path.name.encode())).integers(1, 9999, shape, np.uint16)
    tifffile.imwrite(path, values, **options)
    return path


def places(data):
    """Each sample's file, frame, y and x."""
    found = (
        re.fullmatch(r"(.+)#(?:frame=(\d+),?)?(?:y=(\d+),x=(\d+))?", key).groups("0")
        for key in open_data(data).keys()
    )
    return [(file, *map(int, numbers)) for file, *numbers in found]


def pixels(data):
    return {
        (file, y + i, x + j) for file, _, y, x in places(data) for i, j in np.ndindex(SIDE, SIDE)
    }


@pytest.mark.parametrize("shape", [(83, 77), (20, 27), (5, 203), (17, 9)])
def test_no_pixel_is_on_both_sides(tmp_path, shape):
    sslvit.pack(scene(tmp_path / "a.tif", *shape), tmp_path / "all", tile=SIDE)
    for seed in range(3):
        train, val = sslvit.split(tmp_path / "all", tmp_path / str(seed), seed=seed)
        assert not pixels(train) & pixels(val)
        if shape == (83, 77):
            assert len(open_data(val)) / 110 == pytest.approx(0.2, abs=0.05)


def test_a_scene_barely_larger_than_a_tile_cannot_be_split(tmp_path):
    sslvit.pack(scene(tmp_path / "a.tif", 11, 15), tmp_path / "all", tile=SIDE)
    with pytest.raises(sslvit.InputError, match="takes two groups"):
        sslvit.split(tmp_path / "all", tmp_path / "out")


def test_each_of_two_scenes_stays_on_one_side(tmp_path):
    for name in "ab":
        scene(tmp_path / "in" / f"{name}.tif", 35, 35)
    sslvit.pack(tmp_path / "in", tmp_path / "all", tile=SIDE)
    sides = sslvit.split(tmp_path / "all", tmp_path / "out")
    assert sorted("".join({file for file, *_ in places(side)}) for side in sides) == [
        "a.tif",
        "b.tif",
    ]


def test_blocks_suit_the_part_of_a_scene_that_is_not_empty(tmp_path):
    values = np.zeros((400, 400), np.uint16)
    values[:80, :80] = np.random.default_rng(0).integers(1, 9999, (80, 80))
    tifffile.imwrite(tmp_path / "a.tif", values)
    sslvit.pack(tmp_path / "a.tif", tmp_path / "all", tile=SIDE)
    assert list(Counter(open_data(tmp_path / "all").groups()).values()) == [4] * 25


def test_a_lone_scene_with_a_mask_is_cross_validated_by_blocks(trained, tmp_path):
    scene(tmp_path / "in" / "a.tif", 35, 35)
    (tmp_path / "masks").mkdir()
    Image.fromarray(np.tri(35, dtype=np.uint8)).save(tmp_path / "masks" / "a.png")
    sslvit.pack(tmp_path / "in", tmp_path / "all", masks=tmp_path / "masks", tile=SIDE)
    score = sslvit.score_knn(trained, tmp_path / "all")
    assert (score["samples"], score["groups"], score["folds"]) == (25, 4, 4)


@pytest.mark.parametrize(("side", "tile"), [(8, None), (11, SIDE)])
def test_frames_form_runs(tmp_path, side, tile):
    stack = scene(tmp_path / "a.tif", 40, side, side, imagej=True, metadata={"axes": "ZYX"})
    sslvit.pack(stack, tmp_path / "all", tile=tile)
    runs = [f"a.tif#frame={1 + (frame - 1) // 4 * 4}" for _, frame, *_ in places(tmp_path / "all")]
    assert open_data(tmp_path / "all").groups() == runs


def test_a_block_reaches_through_all_frames(tmp_path):
    stack = scene(tmp_path / "a.tif", 5, 35, 35, imagej=True, metadata={"axes": "ZYX"})
    sslvit.pack(stack, tmp_path / "all", tile=SIDE)
    train, val = sslvit.split(tmp_path / "all", tmp_path / "out")
    assert not pixels(train) & pixels(val)
