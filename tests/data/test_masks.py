"""`pack --masks`, with masks as tools save them."""

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageFilter

from sslvit import InputError
from sslvit.data.packing.pack import pack
from sslvit.data.sources.opening import open_data
from sslvit.data.targets import UNLABELLED
from support import notes

BANDS = np.repeat([0, 1, 2], [24, 16, 8]) * np.ones((32, 1), int)  # 48 wide and 32 high
SPOT = (BANDS == 1).astype(int)
COLOURS = np.array([[0, 0, 0], [128, 0, 0], [0, 128, 255]], np.uint8)


def image_of(values, dtype=np.uint8):
    return Image.fromarray(np.asarray(values).astype(dtype))


def with_palette(values, colours):
    image = image_of(values)
    image.putpalette(np.uint8(colours).tobytes())
    return image


def save(path, image, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, **options)


@pytest.fixture
def packed(tmp_path):
    def packed(masks, images=("a.png",), exif=b"", **options):
        """By key: the name of each pixel's class."""
        for i, name in enumerate(images):
            noise = np.random.default_rng(i).integers(0, 256, (32, 48, 3))
            save(tmp_path / "src" / name, image_of(noise), exif=exif)
        for name, mask in masks.items():
            save(tmp_path / "src" / "masks" / name, mask)
        pack(tmp_path / "src", tmp_path / "out", masks=tmp_path / "src" / "masks", **options)
        source = open_data(tmp_path / "out")
        names, found = np.array([*source.classes, *["void"] * 256]), {}
        for sample, (key, label) in enumerate(zip(source.keys(), source.labels(), strict=True)):
            found[key] = None
            if label != UNLABELLED:
                mask = next(source.masks([sample]))
                assert label == np.bincount(mask[mask != 255]).argmax()
                found[key] = names[mask].tolist()
        return found

    return packed


def named(values, *names):
    return np.array(names)[values].tolist()


@pytest.mark.parametrize(
    ("name", "mask", "names", "options"),
    [
        ("a.png", image_of(BANDS), "012", {}),
        ("A_mask.PNG", with_palette(BANDS, COLOURS), "012", {}),
        ("deep/a_L.png", image_of(COLOURS[BANDS]), ["#000000", "#800000", "#0080ff"], {}),
        ("a.png.bmp", image_of(np.dstack([BANDS] * 3)), "012", {}),
        ("a_gt.png", image_of(BANDS * 500, np.uint16), ["0", "500", "1000"], {}),
        ("a.tif", image_of(np.choose(BANDS, [3, 1, np.nan]), np.float32), ["3", "1", "void"], {}),
        ("a.png", image_of(np.choose(BANDS, [0, 1, 255])), ["0", "1", "void"], {}),
        ("a.png", image_of(np.choose(BANDS, [0, 128, 255])), ["0", "128", "255"], {}),
        ("a.png", image_of(BANDS), ["void", "1", "2"], {"ignore_label": 0}),
        (
            "a.png",
            image_of(COLOURS[BANDS]),
            ["#000000", "void", "#0080ff"],
            {"ignore_label": "#800000"},
        ),
        ("a.png", image_of(BANDS[::2, ::2]), "012", {}),
    ],
)
def test_kinds_of_mask(packed, name, mask, names, options):
    assert packed({name: mask}, **options) == {"a.png": named(BANDS, *names)}


def test_every_black_and_white_mask_is_0_and_1_even_in_one_set(packed):
    masks = {
        "a.png": image_of(SPOT),
        "b.png": image_of(255 * SPOT),
        "c.png": image_of(SPOT, bool),
        "d.jpg": image_of(255 * SPOT),
        "e.png": image_of(np.dstack([255 * SPOT] * 3)),
        "f.gif": image_of(255 * SPOT),
        "g.png": with_palette(1 - SPOT, [[255] * 3, [0] * 3]),
    }
    found = packed(masks, [f"{name[0]}.png" for name in masks])
    assert list(found.values()) == [named(SPOT, "0", "1")] * len(masks)


def test_a_smoothed_outline_is_thresholded(packed):
    y, x = np.mgrid[:32, :48]
    smooth = image_of(255 * (np.hypot(y - 16, x - 20) < 12)).filter(ImageFilter.GaussianBlur(1))
    assert packed({"a.png": smooth}) == {"a.png": named((np.array(smooth) > 127) * 1, "0", "1")}


def test_files_with_palettes_of_their_own_go_by_colour(packed):
    masks = {"a.png": with_palette(BANDS, COLOURS), "b.png": with_palette(2 - BANDS, COLOURS[::-1])}
    expected = named(BANDS, "#000000", "#800000", "#0080ff")
    assert packed(masks, list(masks)) == dict.fromkeys(masks, expected)


@pytest.mark.parametrize("drawn_upright", [False, True])
def test_a_mask_follows_its_photos_rotation(packed, drawn_upright):
    exif, upright = Image.Exif(), np.rot90(BANDS, -1)
    exif[ExifTags.Base.Orientation] = 6
    found = packed({"a.png": image_of(upright if drawn_upright else BANDS)}, ["a.jpg"], exif)
    assert found == {"a.jpg": named(upright, *"012")}


def test_shrinking_adds_no_class(packed):
    found = packed({"a.png": image_of(BANDS * 5)}, max_side=24)
    assert found == {"a.png": named(BANDS[::2, ::2], "0", "5", "10")}


def test_tiles_have_their_part_of_the_mask(packed):
    found = packed({"a.png": image_of(BANDS)}, ["a.tif"], tile=32)
    assert found == {f"a.tif#y=0,x={x}": named(BANDS[:, x : x + 32], *"012") for x in (0, 16)}


def test_equal_stems_go_by_subfolder_and_a_table_gives_groups(packed, tmp_path):
    (tmp_path / "t.csv").write_text("file,label,patient\np/img/0,x,1\nq/img/0,y,1\nq/img/1,y,2\n")
    masks = {"p/0.png": image_of(BANDS), "q/0.png": image_of(2 - BANDS)}
    images = ["p/img/0.png", "q/img/0.png", "q/img/1.png"]
    found = packed(masks, images, labels=tmp_path / "t.csv")
    expected = named(BANDS, *"012"), named(BANDS, *"210"), None
    assert found == dict(zip(images, expected, strict=True))
    assert sorted(open_data(tmp_path / "out").groups()) == ["1", "1", "2"]


def test_what_does_not_pair_up_is_noted(packed, tmp_path):
    masks = {f"{name}.png": image_of(BANDS) for name in "abz"} | {"c.png": image_of(BANDS.T)}
    found = packed(masks, [f"{name}.png" for name in "abcd"])
    assert sorted(key for key in found if found[key]) == ["a.png", "b.png"]
    for kind, files in {
        "unlabelled": "cd",
        "mask without an image": "z",
        "unusable mask": "c",
    }.items():
        assert [note["file"][0] for note in notes(tmp_path / "out", kind)] == list(files)


@pytest.mark.parametrize(
    ("masks", "message"),
    [
        ({"z.png": image_of(BANDS)}, "No mask .* is named after an image"),
        ({"a.png": image_of(BANDS.T)}, "32 x 48, and its image is 48 x 32"),
        ({"a.jpg": image_of(COLOURS[BANDS])}, "lossy, and not black and white"),
        ({"a.jpg": image_of(BANDS)}, "lossy, and not black and white"),
        ({"a.png": image_of(COLOURS[BANDS]).resize((192, 128))}, "smoothed"),
        ({"a.png": image_of(np.arange(1536).reshape(32, 48), np.uint16)}, "up to 255 classes"),
        ({"a_gt.png": image_of(BANDS), "a_seg.png": image_of(SPOT)}, "unclear which"),
    ],
)
def test_masks_that_cannot_be_right_are_refused(packed, masks, message):
    with pytest.raises(InputError, match=message):
        packed(masks)
