"""Masks without `pack`, beside their images, in Parquet or COCO, with nodata, and under EXIF."""

import io
import json
import pickle
from collections import Counter

import numpy as np
import pyarrow as pa
import pytest
import tifffile
from PIL import ExifTags, Image
from pyarrow import parquet

from sslvit import InputError
from sslvit.data.labels.attach import with_labels
from sslvit.data.labels.options import LabelOptions
from sslvit.data.packing.pack import pack
from sslvit.data.sources.opening import open_data
from support import shared

STRIPES = np.repeat([0, 0, 1, 2], 8)[:, None] * np.ones(32, int)
IN_STRIPES = {"0": 512, "1": 256, "2": 256}


def photo(seed, shape=(32, 32, 3)):
    return np.random.default_rng(seed).integers(0, 256, shape)


def blocks(seed):
    return np.kron(photo(seed, (4, 4, 3)), np.ones((8, 8, 1)))


def write(root, files, **options):
    for name, values in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.uint8(values)).save(root / name, **options)
    return root


def masks_in(source):
    """By key: the name of each pixel's class."""
    targets = source.targets()
    names, known = np.array([*targets.names, *["void"] * 256]), np.flatnonzero(targets.known)
    masks = pickle.loads(pickle.dumps(targets.read_masks))(known.tolist())
    return {source.key(i): names[mask] for i, mask in zip(known, masks, strict=True)}


def pixels_in(source):
    return {key: Counter(mask.ravel().tolist()) for key, mask in masks_in(source).items()}


def attached(*folders, masks, **flags):
    return with_labels(list(map(open_data, folders)), LabelOptions(masks=masks, **flags))


@pytest.fixture
def masked(tmp_path):
    def masked(src, masks, **flags):
        """The folder with its masks, which must be those of its packed copy."""
        (plain,) = attached(src, masks=masks, **flags)
        pack(src, out := tmp_path / f"packed-{len(list(tmp_path.iterdir()))}", masks=masks, **flags)
        views = []
        for source in (plain, open_data(out)):
            labels = dict(zip(source.keys(), source.targets().values.tolist(), strict=True))
            views.append([source.targets().names, labels, masks_in(source)])
        np.testing.assert_equal(*views)
        return plain

    return masked


def test_a_folder_and_shards_get_what_packing_gives(masked, tmp_path):
    src = write(tmp_path / "src", {f"{name}.png": photo(i) for i, name in enumerate("abcde")})
    masks = {
        "a": STRIPES,
        "b_mask": 2 - STRIPES[::4, ::4],
        "c": 0 * STRIPES + 255,
        "d": STRIPES[:9],
    }
    folder = write(tmp_path / "masks", {f"{name}.png": mask for name, mask in masks.items()})
    source = masked(src, folder)
    assert source.targets().values.tolist() == [0, 2, -1, -1, -1]
    assert pixels_in(source) == {"a.png": IN_STRIPES, "b.png": {"2": 512, "1": 256, "0": 256}}
    pack(src, tmp_path / "bare")
    np.testing.assert_equal(masks_in(*attached(tmp_path / "bare", masks=folder)), masks_in(source))


@pytest.mark.parametrize("val", ["val", "Validation"])
def test_datasets_share_classes_and_folders_tell_equal_stems_apart(masked, tmp_path, capsys, val):
    write(tmp_path, {"train/0.png": photo(0), "train/1.png": photo(1), "val/0.png": photo(2)})
    files = {"train/0.png": STRIPES, "train/1.png": STRIPES, f"{val}/0.png": 3 * STRIPES}
    masks = write(tmp_path / "masks", files | {"test/0.png": STRIPES})
    first, second = attached(tmp_path / "train", tmp_path / "val", masks=masks)
    assert first.classes == second.classes == ["0", "1", "2", "3", "6"]
    assert pixels_in(first) == {"0.png": IN_STRIPES, "1.png": IN_STRIPES}
    assert pixels_in(second) == {"0.png": {"0": 512, "3": 256, "6": 256}}
    assert "without" not in capsys.readouterr().err
    assert pixels_in(masked(tmp_path / "val", masks)) == pixels_in(second)


@pytest.mark.parametrize("folder", ["{}/masks", "{}_labels"])
def test_each_split_may_have_a_folder_of_masks(masked, tmp_path, folder):
    sides, folders = [], []
    for seed, side in enumerate(["train", "val"]):
        sides.append(write(tmp_path / side / "images", {"0.png": photo(seed)}))
        folders.append(write(tmp_path / folder.format(side), {"0.png": STRIPES * (seed + 1)}))
    train, val = attached(*sides, masks=folders)
    assert pixels_in(train) == {"0.png": IN_STRIPES}
    assert pixels_in(val) == pixels_in(masked(sides[1], folders))
    assert pixels_in(val) == {"0.png": {"0": 512, "2": 256, "4": 256}}


def test_one_mask_never_serves_different_images(tmp_path):
    write(tmp_path, {"train/0.png": photo(0), "val/0.png": photo(1), "val/1.png": photo(2)})
    train, val = tmp_path / "train", tmp_path / "val"
    flat = write(tmp_path / "flat", {"0.png": STRIPES, "1.png": STRIPES})
    with pytest.raises(InputError, match=r"fits 0\.png in both .* different images"):
        attached(train, val, masks=flat)
    assert [list(masks_in(each)) for each in attached(train, train, masks=flat)] == [["0.png"]] * 2
    nested = write(tmp_path / "nested", {"train/0.png": STRIPES, "val/1.png": STRIPES})
    found = attached(train, val, masks=nested)
    assert [list(masks_in(each)) for each in found] == [["0.png"], ["1.png"]]


def test_only_a_dataset_with_masks_of_its_own_may_fit_none(tmp_path):
    write(tmp_path, {"train/a.png": photo(0), "m/a.png": STRIPES})
    val = write(tmp_path / "val", {"b.png": photo(1), "b_mask.png": 2 * STRIPES})
    with pytest.raises(InputError, match=r"No mask .* is named after an image of .*val"):
        attached(tmp_path / "train", val, masks=tmp_path / "m")
    pack(val, tmp_path / "packed", masks=val)
    found = attached(tmp_path / "train", tmp_path / "packed", masks=tmp_path / "m")
    assert [each.classes for each in found] == [["0", "1", "2"], ["0", "2", "4"]]


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("p{}.jpg", "p{}.png"),
        ("p{}.tif", "p{}.png"),
        ("p{}.jpg", "p{}.jpg.png"),
        ("p{}.png", "p{}_mask.png"),
        ("p{}_L.png", "p{}_L_mask.png"),
        ("{}_sat.jpg", "{}_mask.png"),
        ("image_{}.png", "mask_{}.png"),
        ("images/p{}.png", "masks/p{}.png"),
        ("JPEGImages/p{}.jpg", "SegmentationClass/p{}.png"),
        ("mri-segmentation/p{}.tif", "mri-segmentation/p{}_mask.tif"),
    ],
)
def test_masks_beside_their_images(masked, tmp_path, capsys, image, mask):
    images = {image.format(i): photo(i) for i in range(3)}
    src = write(tmp_path / "src", images | {mask.format(i): STRIPES for i in range(3)})
    pack(src, tmp_path / "out")
    for source in map(open_data, (src, tmp_path / "out")):
        assert (sorted(source.keys()), source.classes) == (list(images), [])
    printed = capsys.readouterr()
    assert (printed.out.count("3 masks are left out"), printed.err) == (2, "")
    assert len(open_data(src, listing=2)) == 6  # as a run from an earlier release resumes
    assert pixels_in(masked(src, src)) == dict.fromkeys(images, IN_STRIPES)


def test_jpeg_masks_and_those_without_an_image_are_left_out_too(tmp_path):
    disc = 255 * (np.hypot(*np.mgrid[-16:16, -16:16]) < 10)
    files = {f"cat/{i}.jpg": photo(i) for i in range(20)} | {"dog/ski_mask.jpg": photo(20)}
    write(tmp_path, files | {f"cat/{i}_mask.jpg": disc for i in range(21)})
    source = open_data(tmp_path)
    assert (set(source.keys()), source.classes) == (set(files), ["cat", "dog"])


SCAN = np.pad(photo(0, (8, 8)), 12)  # mostly black


@pytest.mark.parametrize(
    "files",
    [
        {"a.jpg": photo(0), "a.png": photo(1)},
        {"a.jpg": blocks(0), "a.png": blocks(0)},
        {"a.jpg": blocks(0), "a.png": blocks(1), "b.jpg": blocks(2), "b.png": blocks(3)},
        {"ski.jpg": photo(0), "ski_mask.jpg": photo(1)},
        {"a.png": SCAN, "a_L.png": SCAN.T},
        {"blurred/0.png": photo(0), "gt/0.png": photo(1)},
        {"ash/0.jpg": photo(0), "elm/0.png": STRIPES},
    ],
)
def test_pictures_that_are_named_like_masks_stay(tmp_path, files):
    assert open_data(write(tmp_path, files)).keys() == sorted(files)


def test_photos_among_masks_of_the_same_naming_stay(tmp_path):
    files = {f"{i}.jpg": photo(i) for i in range(20)} | {f"{i}.png": photo(i) for i in range(10)}
    write(tmp_path, files | {f"{i}.png": STRIPES for i in range(10, 20)})
    assert open_data(tmp_path).keys() == sorted(files)


def test_a_dataset_root_serves_as_the_masks_of_one_split(masked, tmp_path):
    for i, split in enumerate(("train", "val"), 1):
        write(tmp_path / "d" / split, {"images/0.png": photo(i), "masks/0.png": i * STRIPES})
    assert masked(tmp_path / "d/val/images", tmp_path / "d").classes == ["0", "2", "4"]


@pytest.mark.parametrize("name", ["same_stem", "suffix"])
def test_shared_masks_beside(masked, name):
    src = shared("hard-inputs-2") / "masks_beside" / name
    assert len(open_data(src)) == 4
    assert list(pixels_in(masked(src, src)).values()) == [IN_STRIPES] * 4


@pytest.mark.parametrize("name", ["label", "annotation", "pixel_values"])
def test_shared_parquet_masks(tmp_path, name):
    pack(shared("hard-inputs-2") / "parquet_masks" / f"{name}.parquet", tmp_path / "out")
    assert pixels_in(open_data(tmp_path / "out")) == {f"p{i}.png": IN_STRIPES for i in range(4)}


def png(values):
    Image.fromarray(np.uint8(values)).save(stream := io.BytesIO(), "png")
    return stream.getvalue()


def test_parquet_masks_beside_classes_are_named_and_can_be_chosen(tmp_path, capsys):
    columns = {"image": [png(photo(0)), png(photo(1))], "label": ["ash", "elm"]}
    columns |= {"seg_mask": [png(STRIPES), None], "gt": [png(photo(2))] * 2}
    parquet.write_table(pa.table(columns), file := tmp_path / "t.parquet")
    assert pack(file, tmp_path / "classes").classes == ["ash", "elm"]
    assert "left out: seg_mask, gt" in capsys.readouterr().err
    pack(file, tmp_path / "masks", label_column="seg_mask", ignore_label=0)
    expected = {"t.parquet#row=0": {"void": 512, "1": 256, "2": 256}}
    assert pixels_in(open_data(tmp_path / "masks")) == expected
    with pytest.raises(InputError, match="one of seg_mask, gt"):
        pack(file, tmp_path / "unclear", task="segmentation")
    with pytest.raises(InputError, match="--label-column none"):
        pack(file, tmp_path / "photos", label_column="gt")


@pytest.mark.parametrize("name", ["polygons", "rle"])
def test_shared_coco(masked, name):
    folder, expected = shared("hard-inputs-2") / "coco", np.full((32, 32), "background")
    expected[2:10, 4:16], expected[16:28, 18:28] = "pond", "roof"
    source = masked(folder / "images", folder / f"{name}.json")
    assert source.classes == ["background", "pond", "roof"]
    np.testing.assert_equal(masks_in(source), {"p0.png": expected, "p1.png": expected})


def square(side, category=2, image=0, **more):
    corners = [0, 0, side, 0, side, side, 0, side]
    return {"image_id": image, "category_id": category, "segmentation": [corners]} | more


def write_coco(root, annotations, files=("a.png",)):
    coco = {
        "images": [
            {"id": i, "file_name": f, "width": 32, "height": 32} for i, f in enumerate(files)
        ],
        "categories": [{"id": 10, "name": "ant"}, {"id": 2, "name": "leaf"}],
        "annotations": annotations,
    }
    (root / "coco.json").write_text(json.dumps(coco))
    return root / "coco.json"


@pytest.mark.parametrize("file", ["{}/_annotations.coco.json", "instances_{}2017.json"])
def test_each_split_may_have_a_coco_file_with_its_own_ids(masked, tmp_path, file):
    sides, files = [], []
    for seed, (side, names) in enumerate({"train": ["ant", "bee"], "valid": ["bee"]}.items()):
        images = {"a.png": photo(seed), "b.png": photo(seed + 2)}
        sides.append(write(tmp_path / side, images))
        coco = {
            "images": [{"id": i, "file_name": name} for i, name in enumerate(images)][: len(names)],
            "categories": [{"id": i + 1, "name": name} for i, name in enumerate(names)],
            "annotations": [square(8, category=1)],
        }
        files.append(tmp_path / file.format(side))
        files[-1].write_text(json.dumps(coco))
    train, val = attached(*sides, masks=files)
    assert train.classes == val.classes == ["background", "ant", "bee"]
    assert pixels_in(train)["a.png"] == {"ant": 64, "background": 960}
    for source in (val, masked(sides[1], files)):  # b.png is only in the file of train
        assert pixels_in(source) == {"a.png": {"bee": 64, "background": 960}}
    with pytest.raises(InputError, match="and not both"):
        attached(*sides, masks=[files[0], sides[1]])


def test_coco_overlaps_crowds_boxes_and_empty_images(masked, tmp_path):
    src = write(tmp_path / "train", {f"{name}.png": photo(i) for i, name in enumerate("abc")})
    crowd = square(0, 10, iscrowd=1, segmentation={"size": [32, 32], "counts": [992, 32]})
    box = square(0, segmentation=[], bbox=[20, 20, 2, 3])
    objects = [square(4, 10), square(8), crowd, box, square(16, image=2)]
    coco = write_coco(
        tmp_path, objects, ["data\\train\\a.png", "data/train/b.png", "data/val/a.png"]
    )
    source = masked(src, coco)
    assert source.classes == ["background", "leaf", "ant"]
    assert pixels_in(source) == {
        "a.png": {"ant": 16 + 32, "leaf": 48, "void": 6, "background": 922},
        "b.png": {"background": 1024},
    }
    for given, classes in [("leaf", ["background", "ant"]), ("0", ["leaf", "ant"])]:
        assert masked(src, coco, ignore_label=given).classes == classes


@pytest.mark.parametrize(
    ("annotation", "flag", "message"),
    [
        (square(4), "labels", "COCO .* --masks"),
        (square(4, segmentation=[], bbox=[0, 0, 4, 4]), "masks", "only boxes"),
        (square(4, category=7), "masks", "categories 7"),
        (square(4, segmentation={"size": [32, 32], "counts": [5, 5]}), "masks", "do not fill"),
        ({"image_id": 0, "segments_info": []}, "masks", "panoptic"),
        ({"segmentation": [[0, 0, 4, 4, 0, 4]]}, "masks", "'category_id' is missing"),
    ],
)
def test_coco_files_that_are_refused(tmp_path, annotation, flag, message):
    src = write(tmp_path / "src", {"a.png": photo(0)})
    with pytest.raises(InputError, match=message):
        pack(src, tmp_path / "out", **{flag: write_coco(tmp_path, [annotation])})


@pytest.mark.parametrize(
    ("name", "expected", "said"),
    [
        ("nodata_0", dict.fromkeys(["void", "1", "2", "3"], 256), True),
        ("nodata_255", dict.fromkeys(["void", "10", "40", "80"], 256), True),
        ("nodata_minus_9999", dict.fromkeys(["void", "1", "2", "3"], 256), False),
        ("two_values_nodata_0", {"0": 768, "1": 256}, False),
    ],
)
def test_shared_nodata(masked, capsys, name, expected, said):
    folder = shared("hard-inputs-2") / "mask_nodata"
    source = masked(folder / "images", folder / name)
    assert list(pixels_in(source).values()) == [expected] * 2
    assert source.classes == [key for key in expected if key != "void"]
    assert ("as nodata" in capsys.readouterr().out) == said


@pytest.mark.parametrize("kind", ["palette", "uint16", "float32", "mask band"])
def test_missing_pixels_of_a_geotiff_are_ignored(masked, tmp_path, kind):
    src, path = write(tmp_path / "src", {"a.png": photo(0)}), tmp_path / "src/a_mask.tif"
    if kind == "mask band":
        tifffile.imwrite(path, np.uint8(STRIPES), metadata=None)
        tifffile.imwrite(
            path, STRIPES > 0, append=True, photometric="mask", subfiletype=4, metadata=None
        )
    else:
        colours = np.uint16(photo(0, (3, 256)) * 257) if kind == "palette" else None
        values = STRIPES.astype(kind.replace("palette", "uint8"))
        tifffile.imwrite(path, values, colormap=colours, extratags=[(42113, "s", 0, "0", True)])
    source = masked(src, src)
    assert source.classes == ["1", "2"]
    assert pixels_in(source) == {"a.png": {"void": 512, "1": 256, "2": 256}}


@pytest.mark.parametrize(
    ("name", "flag", "warns"),
    [
        ("upright", None, True),
        ("tagged", None, False),
        ("stored", None, True),
        ("upright", "upright", False),
        ("tagged", "stored", False),
        ("stored", "stored", False),
    ],
)
def test_shared_exif_masks(masked, capsys, name, flag, warns):
    folder = shared("hard-inputs-2") / "exif_masks"
    found = masks_in(masked(folder / "images", folder / f"masks_{name}", mask_orientation=flag))
    assert [((m == "1").sum(), (m[:16, :16] == "1").sum()) for m in found.values()] == [
        (256, 256)
    ] * 3
    assert (": half_turn.jpg, square_quarter_turn.jpg." in capsys.readouterr().err) == warns


@pytest.mark.parametrize("name", ["a.jpg", "a.tif"])
def test_without_evidence_a_mask_is_upright_unless_the_flag_says_stored(
    masked, tmp_path, capsys, name
):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 3
    src = write(tmp_path / "src", {name: photo(0)}, exif=exif)
    masks = write(tmp_path / "masks", {"a.png": STRIPES})
    assert masks_in(masked(src, masks))[name][0, 0] == "0"
    assert "--mask-orientation stored" in capsys.readouterr().err
    assert masks_in(masked(src, masks, mask_orientation="stored"))[name][0, 0] == "2"
    with pytest.raises(InputError, match="upright or stored"):
        attached(src, masks=masks, mask_orientation="raw")
