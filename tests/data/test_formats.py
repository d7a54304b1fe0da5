"""The readers, against the libraries that wrote the files."""

import io
import itertools
import sys

import imagecodecs
import numpy as np
import pillow_heif
import pydicom
import pytest
import tifffile
from PIL import Image, ImageOps
from pydicom.pixels import apply_modality_lut, apply_voi_lut

import sslvit
from sslvit.data.images.decoder import Decoder, as_raster
from sslvit.data.images.formats import tiff
from sslvit.data.images.raster import Raster
from sslvit.data.images.reading import UnreadableImage, loaded, open_image
from sslvit.data.images.scenes import open_scenes
from sslvit.data.packing.pack import pack
from sslvit.data.sources.opening import open_data
from support import contents, tiny

TYPES = ["u1", "i1", "u2", "i2", "u4", "i4", "f2", "f4", "f8"]
PATIENT = "Doe^Jane"


def noise(dtype, *shape, seed=0):
    rng, dtype = np.random.default_rng([seed, *shape]), np.dtype(dtype)
    if dtype.kind == "f":
        return rng.normal(280, 20, shape).astype(dtype)
    return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def values_of(data):
    image = loaded(open_image(data)[0])
    return (image if isinstance(image, Raster) else as_raster(image)).values


def tif(values, **options):
    stream = io.BytesIO()
    tifffile.imwrite(stream, values, **options)
    return stream.getvalue()


@pytest.mark.slow
@pytest.mark.parametrize("dtype", TYPES)
def test_tiffs_of_every_layout_give_their_values_whole_and_box_by_box(dtype, tmp_path):
    layouts = itertools.product(
        (1, 3, 13), ("contig", "separate"), (None, "lzw", "zstd"), "<>", (None, (16, 32))
    )
    for bands, planar, compression, order, tile in layouts:
        values = noise(dtype, 37, 45, bands)
        stored = np.moveaxis(values, -1, 0) if planar == "separate" else values
        data = tif(
            stored.squeeze(),
            photometric="minisblack",
            planarconfig=planar if bands > 1 else None,
            compression=compression,
            byteorder=order,
            tile=tile,
            rowsperstrip=5,
        )
        np.testing.assert_array_equal(values_of(data), values)
        (tmp_path / "a.tif").write_bytes(data)
        with open_scenes(str(tmp_path / "a.tif")) as (scene,):
            for box in (np.s_[3:37, 17:45], np.s_[0:16, 0:9]):
                np.testing.assert_array_equal(scene.box(*box).values, values[box])
    raster = Raster(values, nodata=3.0, window=(-1.0, 7.5))
    back = open_image(tiff.encode(raster))[0]
    assert (back.nodata, back.window, back.values.tolist()) == (3, (-1, 7.5), values.tolist())


@pytest.mark.parametrize("flavour", [{"ome": True}, {"imagej": True}])
def test_channels_are_bands_and_other_axes_are_frames(flavour, tmp_path):
    stack = noise("u2", 2, 5, 9, 11)
    data = tif(stack, metadata={"axes": "ZCYX"}, photometric="minisblack", **flavour)
    first, reader = open_image(data)
    assert (first.bands, first.frames) == (5, 2)
    np.testing.assert_array_equal(
        [f.values for f in reader.frames(data)], np.moveaxis(stack, 1, -1)
    )
    tifffile.imwrite(tmp_path / "a.tif", stack[0], metadata={"axes": "CYX"}, **flavour)
    with open_scenes(str(tmp_path / "a.tif")) as (scene,):
        np.testing.assert_array_equal(scene.box(*np.s_[0:9, 0:11]).values, first.values)


@pytest.mark.parametrize("axis", [0, 2])
def test_an_array_saved_as_it_was_has_its_bands_on_the_shorter_axis(axis):
    values, stream = noise("f4", 20, 24, 6), io.BytesIO()
    np.save(stream, np.moveaxis(values, 2, axis))
    for data in (stream.getvalue(), tif(np.moveaxis(values, 2, axis))):
        np.testing.assert_array_equal(values_of(data), values)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation_comes_out_upright(orientation):
    values, exif, stream = noise("u1", 5, 7, 3), Image.Exif(), io.BytesIO()
    exif[274] = orientation
    Image.fromarray(values).save(stream, "png", exif=exif)
    expected = ImageOps.exif_transpose(Image.open(stream))
    for data in (stream.getvalue(), tif(values, extratags=[(274, "H", 1, orientation)])):
        np.testing.assert_array_equal(Decoder()(data), expected)


def test_an_alpha_band_is_transparency_only_if_it_looks_like_it():
    values = noise("u1", 8, 8, 4)
    assert open_image(tif(values))[0].bands == 4
    values[..., 3] = 255 * (np.arange(8) > 3)
    assert Decoder()(tif(values)).getpixel((0, 0)) == (255, 255, 255)
    assert Decoder(4)(tif(values))[3, 0].tolist() == values[0, :, 3].tolist()


@pytest.mark.parametrize("bands", [1, 3])
def test_png_and_jpeg_2000_keep_sixteen_bits(bands):
    values = noise("u2", 9, 11, bands)
    for data in (
        imagecodecs.png_encode(values),
        imagecodecs.jpeg2k_encode(values, level=0),
        imagecodecs.jpeg2k_encode(values, level=0, codecformat="j2k"),
    ):
        np.testing.assert_array_equal(values_of(bytes(data)), values)


def test_heic():
    picture, stream = Image.fromarray(noise("u1", 2, 2, 3)).resize((48, 32)), io.BytesIO()
    pillow_heif.from_pillow(picture).save(stream, quality=100, chroma=444)
    assert np.abs(np.asarray(Decoder()(stream.getvalue()), float) - picture).mean() < 2


def test_an_array_of_objects_is_never_unpickled():
    stream = io.BytesIO()
    np.save(stream, np.array([[print]]), allow_pickle=True)
    with pytest.raises(UnreadableImage, match="allow_pickle"):
        Decoder()(stream.getvalue())


def dicom(stored, photometric="MONOCHROME2", syntax=None, **tags):
    header = pydicom.Dataset()
    header.PatientName, header.SOPClassUID = PATIENT, pydicom.uid.SecondaryCaptureImageStorage
    header.set_pixel_data(stored, photometric, 12 if stored.itemsize == 2 else 8)
    header.update(tags)
    if syntax:
        header.compress(syntax)
    stream = io.BytesIO()
    header.save_as(stream, enforce_file_format=True)
    return stream.getvalue()


STORED = noise("u2", 12, 14) >> 4
RESCALE = {"RescaleSlope": 0.5, "RescaleIntercept": -1024}


@pytest.mark.parametrize("stored", [STORED, noise("i2", 12, 14) >> 4, noise("u1", 12, 14)])
@pytest.mark.parametrize("syntax", [None, pydicom.uid.RLELossless])
@pytest.mark.parametrize("tags", [{}, RESCALE])
def test_dicom_gives_the_modalitys_values(stored, syntax, tags):
    data = dicom(stored, syntax=syntax, **tags)
    header = pydicom.dcmread(io.BytesIO(data))
    expected = apply_modality_lut(header.pixel_array, header)
    np.testing.assert_array_equal(values_of(data)[..., 0], expected)


def table():
    lut = pydicom.Dataset()
    lut.LUTDescriptor = [4096, 0, 16]
    lut.add_new("LUTData", "US", np.linspace(0, 255.999, 4096).__pow__(2).astype(int).tolist())
    return {"VOILUTSequence": [lut]}


@pytest.mark.parametrize("photometric", ["MONOCHROME2", "MONOCHROME1"])
@pytest.mark.parametrize(
    "tags",
    [
        RESCALE | {"WindowCenter": [40, 600], "WindowWidth": [400, 90]},
        {"WindowCenter": 2000, "WindowWidth": 999, "VOILUTFunction": "LINEAR_EXACT"},
        {"WindowCenter": 2000, "WindowWidth": 200, "VOILUTFunction": "SIGMOID"},
        table(),
    ],
)
def test_dicom_windows_follow_pydicom_and_survive_packing(tags, photometric, tmp_path):
    stored = STORED.copy()
    stored[0, :2] = 0, 4095
    (tmp_path / "in").mkdir()
    (tmp_path / "in" / "IM0001").write_bytes(data := dicom(stored, photometric, **tags))
    header = pydicom.dcmread(io.BytesIO(data))
    shown = apply_voi_lut(apply_modality_lut(header.pixel_array, header), header).astype(float)
    expected = 255 * (shown - shown.min()) / np.ptp(shown)
    expected = 255 - expected if photometric == "MONOCHROME1" else expected

    pack(tmp_path / "in", tmp_path / "out")
    for file in (data, contents(open_data(tmp_path / "out"))["IM0001"][0]):
        found = Decoder(1, band_ranges=((0, 1),))(file)[0]
        np.testing.assert_allclose(found, expected, atol=0.01)


def test_a_value_range_replaces_a_window_and_monochrome1_is_inverted_once():
    window = {"WindowCenter": 40, "WindowWidth": 80}
    found = Decoder(1, (0, 4095), band_ranges=((0, 4095),))(dicom(STORED, **window))
    np.testing.assert_allclose(found[0], STORED * (255 / 4095), atol=1e-3)
    data = dicom(STORED, "MONOCHROME1", PresentationLUTShape="INVERSE")
    np.testing.assert_array_equal(values_of(data)[..., 0], 4095 - STORED)


def test_frames_become_samples_and_no_header_reaches_anything(tmp_path, capfd):
    scans, stack = tmp_path / "scans", noise("u2", 3, 16, 16) >> 4
    scans.mkdir()
    (scans / "series").write_bytes(dicom(stack))
    (scans / "cut.dcm").write_bytes(dicom(STORED)[:-99])
    (scans / "odd.jpg").write_bytes(
        dicom(STORED).replace(b"MONOCHROME2", PATIENT.encode() + b"123")
    )
    (scans / "colour.dcm").write_bytes(dicom(colour := noise("u1", 8, 8, 3), "RGB"))
    pack(scans, tmp_path / "out" / "packed")
    found = contents(open_data(tmp_path / "out" / "packed"))
    np.testing.assert_array_equal(values_of(found.pop("colour.dcm")[0]), colour)
    frames = [values_of(found[f"series#frame={i}"][0])[..., 0] for i in (1, 2, 3)]
    np.testing.assert_array_equal(frames, stack)

    more = ["train.report=true", "train.steps=1", "data.max_unreadable=1"]
    with pytest.raises(sslvit.InputError, match=r"up to 3 frames.*sslvit pack"):
        sslvit.train("cifar/mae_vit", tiny(scans, tmp_path / "out" / "never", *more))
    (scans / "series").write_bytes(dicom(stack[0]))
    sslvit.train("cifar/mae_vit", tiny(scans, tmp_path / "out" / "run", *more))
    said = "".join(capfd.readouterr())
    assert "cut.dcm (DICOM that pydicom cannot decode" in said
    written = [path.read_bytes() for path in (tmp_path / "out").rglob("*") if path.is_file()]
    assert not any(
        b"Doe" in content and b"Jane" in content for content in [said.encode(), *written]
    )


def test_a_missing_reader_gives_the_install_command(tmp_path, monkeypatch):
    (tmp_path / "a.dcm").write_bytes(dicom(STORED))
    monkeypatch.setitem(sys.modules, "pydicom", None)
    with pytest.raises(sslvit.InputError, match="pip install pydicom"):
        pack(tmp_path, tmp_path.parent / "never")


def test_a_pure_colour_is_no_missing_pixel_and_near_infrared_no_transparency():
    red = np.array([[[201, 0, 0], [0, 0, 0]]], np.uint8)
    decoder = Decoder(band_ranges=((0, 255),) * 3, mean=(0.2,) * 3)
    found = decoder(tif(red, extratags=[(42113, "s", 0, "0")]))
    np.testing.assert_allclose(found[:, 0].T, [[201, 0, 0], [51, 51, 51]])
    assert open_image(bytes(imagecodecs.png_encode(noise("u2", 8, 8, 4))))[0].bands == 4


@pytest.mark.parametrize("shape", [(16, 16, 40), (40, 16, 16)])
def test_a_square_cube_may_have_more_bands_than_pixels_along_a_side(shape):
    assert Raster.of_array(np.zeros(shape)).values.shape == (16, 16, 40)


def test_dicom_that_also_starts_like_a_tiff_is_tiled_as_dicom(tmp_path):
    (tmp_path / "a.dcm").write_bytes(b"II*\0" + dicom(STORED)[4:])
    with open_scenes(str(tmp_path / "a.dcm")) as (scene,):
        np.testing.assert_array_equal(scene.box(*np.s_[2:9, 3:8]).values[..., 0], STORED[2:9, 3:8])
