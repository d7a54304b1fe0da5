"""Images, folders and tars that are easy to misread."""

import io
import itertools
import json
import os
import shutil
import tarfile

import numpy as np
import pyarrow as pa
import pytest
import tifffile
from PIL import Image
from pyarrow import parquet

import sslvit
from sslvit.backbones.preprocessing import evaluation_view
from sslvit.data.images.decoder import Decoder
from sslvit.data.packing.pack import pack
from sslvit.data.sources.opening import open_data
from sslvit.features import fitting
from support import build, contents, notes, picture, shared, write_images, write_tar

COLOUR, GREY = (197, 66, 58), (197, 197, 197)
TIFFS = {
    **dict.fromkeys(["rgb_nir_8bit", "bands13_planar_lzw", "channels3_imagej"], COLOUR),
    **dict.fromkeys(["rgb16_planar", "bands3_16bit", "bands3_float", "bands8_16bit"], COLOUR),
    **dict.fromkeys(["float_nodata", "signed_8bit", "int16_big_endian_zip", "float64"], GREY),
    **dict.fromkeys(["float_big_endian_lzw", "unsigned_32bit"], GREY),
    **dict.fromkeys(["white_is_zero_16bit", "white_is_zero_8bit"], (58, 58, 58)),
    "rgb16_to_3000": COLOUR,
}


@pytest.fixture(scope="module")
def spec():
    return build("mae_vit_b").backbone.spec


@pytest.mark.parametrize(("name", "pixel"), TIFFS.items())
def test_tiffs_as_an_rgb_model_sees_them(name, pixel, spec, tmp_path):
    data = (shared("hard-inputs") / "tiff" / f"{name}.tif").read_bytes()
    (tmp_path / "a.tif").write_bytes(data)
    source, bands = open_data(tmp_path), None
    if name in ("bands13_planar_lzw", "bands8_16bit"):  # which name no colours
        with pytest.raises(sslvit.InputError, match=r"which of their (13|8) bands .* --bands"):
            fitting.for_scoring(spec, source)
        bands = 1, 2, 3
    image = Decoder(**fitting.for_scoring(spec, source, bands).decoding())(data)
    levels = np.asarray(image) if isinstance(image, Image.Image) else image.movedim(0, -1).numpy()
    np.testing.assert_allclose(levels[8, 24], pixel, atol=1)
    assert len(np.unique(levels[8, :, 0])) == 32


def test_images_are_found_under_any_name_and_the_rest_is_named(trained, tmp_path, capsys):
    folder = shutil.copytree(shared("hard-inputs") / "other_names", tmp_path / "in")
    folder.chmod(0o755)
    names = sorted(os.listdir(folder))  # noqa: PTH208
    (folder / "scan.nii").write_bytes(b"\x5c\x01")
    (folder / "notes.txt").write_text("BM")
    (folder / "class").symlink_to("gone")
    pack(folder, tmp_path / "packed")
    for data in (folder, tmp_path / "packed"):
        assert sorted(sslvit.embed(trained, data)["keys"]) == names
    assert capsys.readouterr().err.count("can read: class, scan.nii.") == 2


def test_faulty_exif_spoils_no_picture():
    for path in (shared("hard-inputs") / "odd_exif").iterdir():
        assert Decoder()(path.read_bytes()).size == ((32, 48) if "rot6" in path.name else (48, 32))


def test_splits_masks_and_one_dataset_given_twice_are_noticed(
    trained, images, shards, tmp_path, capsys
):
    open_data(shared("hard-inputs") / "splits")
    assert "has the splits test, train" in capsys.readouterr().err
    open_data(write_images(tmp_path / "defects", {"images": 2, "masks": 2}))
    assert "named like masks, and are used like the others: masks/0.png" in capsys.readouterr().err
    for val in (images, shards):
        with pytest.raises(sslvit.InputError, match="--keep-leaks"):
            sslvit.score_knn(trained, images, val)


@pytest.mark.parametrize(
    ("name", "expected", "words"),
    [
        ("dotted_names", {"cat": "0", "cat.1": "1", "cat.2": "2", "dog.1": "3"}, ""),
        ("labels_after_images", dict(zip("0123", "0101", strict=True)), ""),
        ("class_folders", {f"{c}/{i}": c for c in ("cat", "dog") for i in (0, 1)}, ""),
        ("same_name_twice", {"a": None}, "come twice, each time as a sample: a.jpg"),
        ("same_stem", dict.fromkeys(["a", "a.png", "b"]), "each now a sample: a.png"),
        ("linked_images", {f"./000{i}": None for i in range(6)}, ""),
        ("hard_cls", {f"./000{i}": str(i % 2) for i in range(6)}, ""),
        ("json_labels", {"s0": "0", "s1": "1", "s2": None, "s3": "1"}, "not used: s2"),
    ],
)
def test_tars(name, expected, words, capsys):
    found = contents(open_data(shared("hard-inputs") / "tars" / f"{name}.tar"))
    assert {key: label for key, (_, label) in found.items()} == expected
    assert all(Decoder()(data).size for data, _ in found.values())
    assert words in capsys.readouterr().err


def test_what_every_key_has_beside_its_photo_is_no_sample(tmp_path):
    members = {
        f"{key}.{kind}": picture(i) for key in "ab" for i, kind in enumerate(["npy", "jpg", "png"])
    }
    found = contents(open_data(write_tar(tmp_path / "0.tar", members)))
    assert found == dict.fromkeys("ab", (picture(1), None))


def test_keys_that_repeat_are_told_apart_and_brackets_are_no_pattern(trained, tmp_path):
    for tar in "ab":
        write_tar(
            tmp_path / "set [2024]" / f"{tar}.tar", {"0.png": picture(1), f"{tar}.png": picture(2)}
        )
    keys = sslvit.embed(trained, f"{tmp_path}/set [2024]/*.tar")["keys"]
    assert keys.tolist() == ["a.tar#0/0", "a", "b.tar#0/0", "b"]


def test_a_pipe_is_left_out_and_a_strip_is_not_enlarged_whole(spec, tmp_path, monkeypatch):
    os.mkfifo(write_images(tmp_path / "in", {"": 2}) / "p.jpg")
    assert pack(tmp_path / "in", tmp_path / "out").samples == 2
    assert notes(tmp_path / "out", "unreadable")[0]["why"] == "not a regular file"

    sizes, resize = [], Image.Image.resize
    monkeypatch.setattr(
        Image.Image, "resize", lambda *a, **k: sizes.append(a[1]) or resize(*a, **k)
    )
    assert evaluation_view(spec)(Image.new("RGB", (1, 50_000))).shape == (3, 16, 16)
    assert max(map(max, sizes)) < 2000


def test_parquet_is_packed_and_nothing_else_blames_the_file(tmp_path):
    folder = shared("hard-inputs") / "labels"
    with pytest.raises(sslvit.InputError, match="Parquet file: give it to sslvit pack"):
        open_data(folder / "images.parquet")
    pack(folder / "images.parquet", tmp_path / "out")
    found = sorted(contents(open_data(tmp_path / "out")).items())
    assert [label for _, (_, label) in found] == list("012012")
    assert found[0][1][0] == (folder / "images" / "p0.png").read_bytes()


def test_parquet_as_the_hub_stores_it_has_its_class_names(tmp_path):
    features = {"info": {"features": {"label": {"names": ["ash", "elm"], "_type": "ClassLabel"}}}}
    cells = [{"bytes": picture(i), "path": path} for i, path in enumerate([None, "../b.png", None])]
    rows = pa.table(
        {"img": cells, "label": [1, 0, -1]}, metadata={"huggingface": json.dumps(features)}
    )
    (tmp_path / "data").mkdir()
    parquet.write_table(rows, tmp_path / "data" / "train-0.parquet")
    pack(tmp_path / "data", tmp_path / "out")
    assert contents(open_data(tmp_path / "out")) == {
        "train-0.parquet#row=0": (picture(0), "elm"),
        "../b.png": (picture(1), "ash"),
        "train-0.parquet#row=2": (picture(2), None),
    }
    assert sorted(path.name for path in tmp_path.iterdir()) == ["data", "out"]


def test_tiles_cover_a_scene_remember_their_place_and_skip_what_is_empty(tmp_path):
    scene = np.random.default_rng(0).integers(1, 9999, (70, 50, 5), np.uint16)
    scene[:32, :32] = 0
    (tmp_path / "in" / "forest").mkdir(parents=True)
    options = {"planarconfig": "contig", "tile": (16, 16), "extratags": [(42113, "s", 0, "0")]}
    tifffile.imwrite(tmp_path / "in/forest/a.tif", scene, photometric="minisblack", **options)
    glass = np.random.default_rng(0).integers(238, 243, (32, 64, 3), np.uint8)
    glass[:, 40:] //= 2
    tifffile.imwrite(tmp_path / "in/slide.svs", glass, tile=(16, 16), compression="jpeg")
    pack(tmp_path / "in", tmp_path / "out", tile=32)

    found = contents(open_data(tmp_path / "out"))
    data, label = found.pop("slide.svs#y=0,x=32")
    assert np.abs(np.asarray(Decoder()(data), float) - glass[:, 32:]).mean() < 3
    places = set(itertools.product((0, 32, 38), (0, 18))) - {(0, 0)}
    assert set(found) == {f"forest/a.tif#y={y},x={x}" for y, x in places}
    for y, x in places:
        data, label = found[f"forest/a.tif#y={y},x={x}"]
        np.testing.assert_array_equal(
            tifffile.imread(io.BytesIO(data)), scene[y : y + 32, x : x + 32]
        )
        assert label == "forest"
    with tarfile.open(tmp_path / "out" / "shard-000000.tar") as tar:
        assert {"scene", "y", "x"} < set(json.load(tar.extractfile("000000000.json")))
    assert len(notes(tmp_path / "out", "empty tiles")) == 2
