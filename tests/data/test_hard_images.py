"""Mask bands, slides, OME-TIFF in several files, stacks with palettes, and awkward DICOM."""

import io
import shutil

import imagecodecs
import numpy as np
import pydicom
import pytest
import tifffile
from PIL import Image

import sslvit
from sslvit.data.images.decoder import Decoder, as_raster
from sslvit.data.images.raster import Raster
from sslvit.data.images.reading import UnreadableImage, loaded, open_image
from sslvit.data.packing.pack import pack
from sslvit.data.packing.writing import copy_samples
from sslvit.data.sources.opening import open_data
from sslvit.features.fitting import _checked_profile
from support import contents, notes, shared

X = np.tile(np.arange(32) / 31, (32, 1))
RGB = {"photometric": "rgb", "metadata": None}


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "in").mkdir()
    return tmp_path / "in"


def noise(*shape, top=200, dtype=np.uint8):
    return np.random.default_rng(shape).integers(0, top, shape, dtype)


def raster(data):
    image = loaded(open_image(data)[0])
    return image if isinstance(image, Raster) else as_raster(image)


def packed(folder, out, split=False, **options):
    """The bytes of each sample, as `pack` or `split` stores them."""
    if split:
        copy_samples(source := open_data(folder), range(len(source)), out)
    else:
        pack(folder, out, **options)
    return {key: data for key, (data, _) in sorted(contents(open_data(out)).items())}


def pixel(data):
    return Decoder()(data).getpixel((24, 8))


WAYS = [{}, {"tile": 32}, {"max_side": 32}, {"max_side": 999}, {"split": True}]


@pytest.mark.parametrize("way", WAYS, ids=str)
@pytest.mark.parametrize("kept", ["inside", "in strips", "beside"])
def test_a_mask_band_marks_missing_pixels(kept, way, folder, tmp_path):
    values, valid = 1000 + noise(64, 64, top=2, dtype=np.uint16) * 1000, np.ones((64, 64), bool)
    values[:40], valid[:40] = noise(40, 64), False
    layout = {"rowsperstrip": 7} if kept == "in strips" else {"tile": (16, 16)}
    with tifffile.TiffWriter(folder / "a.tif") as writer:
        writer.write(values, metadata=None, **layout)
        if kept != "beside":
            writer.write(valid, photometric="mask", subfiletype=4, metadata=None, **layout)
    if kept == "beside":
        tifffile.imwrite(folder / "a.tif.msk", valid * np.uint8(255), metadata=None)
    assert open_data(folder).survey().ranges == ((1000, 2000),)

    samples = packed(folder, tmp_path / "out", **way)
    assert open_data(tmp_path / "out").survey().ranges == ((1000, 2000),)
    missing = [np.isnan(raster(data).floats([0])).mean() for data in samples.values()]
    assert missing == ([0.25, 0.25] if "tile" in way else [0.625])


TISSUE, LABEL, MACRO = noise(64, 64, 3), *(np.full((32, n, 3), 251, np.uint8) for n in (32, 80))
SCN = (
    '<?xml version="1.0"?><scn xmlns="http://www.leica-microsystems.com/scn/2010/10/01">'
    '<collection sizeX="9" sizeY="9"><image><pixels><dimension ifd="0"/></pixels>'
    '<view sizeX="9" sizeY="9"/></image><image><pixels><dimension ifd="1"/></pixels>'
    '<view sizeX="2" sizeY="2"/></image></collection></scn>'
)
TILED = {"tile": (16, 16)}
SLIDES = {
    "ome": [(TISSUE, "tissue"), (LABEL, "label"), (MACRO, "macro")],
    "ome, label first": [(LABEL, "a.czi - Label Image"), (MACRO, "overview"), (TISSUE, "a.czi #1")],
    "aperio": [
        (TISSUE, {"description": "Aperio Image Library v12\n64x64", **TILED}),
        (LABEL[:16, :16], {"description": "Aperio Image Library v12\n64x64 -> 16x16"}),
        (LABEL, {"description": "Aperio Image Library v12\nlabel 32x32", "subfiletype": 1}),
        (MACRO, {"description": "Aperio Image Library v12\nmacro 80x32", "subfiletype": 9}),
    ],
    "ventana": [(MACRO, {"description": "Label_Image"}), (TISSUE, TILED)],
    "leica": [(MACRO, {"description": SCN}), (TISSUE, TILED)],
    "unnamed": [(TISSUE, TILED), (TISSUE[::2, ::2], TILED), (MACRO, {})],
    "thumbnail": [(TISSUE, {}), (LABEL[:9, :9], {})],
    "label shaped like a level": [(TISSUE, TILED), (LABEL, {"subfiletype": 1})],
}


@pytest.mark.parametrize("way", WAYS, ids=str)
@pytest.mark.parametrize("kind", SLIDES)
def test_only_a_slides_tissue_reaches_a_shard(kind, way, folder, tmp_path):
    with tifffile.TiffWriter(folder / "a.tif", ome=kind.startswith("ome")) as writer:
        for values, how in SLIDES[kind]:
            writer.write(values, **RGB | ({"metadata": {"Name": how}} if type(how) is str else how))
    assert _checked_profile(open_data(folder), None).survey.frames == 1

    samples = packed(folder, tmp_path / "out", **way)
    assert len(samples) == (4 if "tile" in way else 1)
    assert not any(bytes([251] * 64) in tar.read_bytes() for tar in tmp_path.glob("out/*.tar"))
    first = raster(next(iter(samples.values()))).values
    assert first.max() < 251
    if way != {"max_side": 32}:
        np.testing.assert_array_equal(first, TISSUE[: len(first), : len(first)])


def test_fields_of_several_sizes_are_all_samples(folder, tmp_path):
    with tifffile.TiffWriter(folder / "a.ome.tif") as writer:
        for side, name in [(32, "label-free"), (16, "macrophages")]:
            writer.write(noise(side, side), metadata={"Name": name})
    assert len(packed(folder, tmp_path / "out")) == 2


def write_channel_files(folder, planes, companion=False):
    """`planes` is [C, Z, H, W]."""
    channels, depth, height, width = planes.shape
    start = '<?xml version="1.0"?><OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06"'
    data = "".join(
        f'<TiffData FirstC="{c}" IFD="0" PlaneCount="{depth}">'
        f'<UUID FileName="c{c}.ome.tif">urn:uuid:{c}</UUID></TiffData>'
        for c in range(channels)
    )
    body = (
        f'<Image ID="Image:0"><Pixels DimensionOrder="XYZCT" Type="uint16" SizeX="{width}" '
        f'SizeY="{height}" SizeC="{channels}" SizeZ="{depth}" SizeT="1">{data}</Pixels></Image>'
    )
    if companion:
        (folder / "a.companion.ome").write_text(f'{start} UUID="urn:uuid:a">{body}</OME>')
        body = '<BinaryOnly MetadataFile="a.companion.ome" UUID="urn:uuid:a"/>'
    for c, stack in enumerate(planes):
        xml = f'{start} UUID="urn:uuid:{c}">{body}</OME>'
        tifffile.imwrite(folder / f"c{c}.ome.tif", stack, description=xml, metadata=None)


@pytest.mark.parametrize("way", [{}, {"tile": 32}, {"split": True}], ids=str)
@pytest.mark.parametrize(("depth", "companion"), [(1, False), (2, False), (1, True)])
def test_channels_in_several_files_are_one_image(depth, companion, way, folder, tmp_path):
    write_channel_files(folder, planes := noise(5, depth, 32, 32, dtype=np.uint16), companion)
    samples = packed(folder, tmp_path / "out", **way)
    found = [raster(data).values for data in samples.values()]
    np.testing.assert_array_equal(found, np.moveaxis(planes, 0, -1))
    assert open_data(tmp_path / "out").survey().bands == 5
    with pytest.raises(sslvit.InputError, match=r"several files.*sslvit pack"):
        _checked_profile(open_data(folder), None)


@pytest.mark.parametrize("way", [{}, {"tile": 32}], ids=str)
def test_an_absent_channel_is_never_made_up(way, folder, tmp_path):
    write_channel_files(folder, planes := noise(3, 1, 32, 32, dtype=np.uint16))
    alone = raster((folder / "c1.ome.tif").read_bytes())
    np.testing.assert_array_equal(alone.values, planes[1, 0, ..., None])
    (folder / "c0.ome.tif").unlink()
    tifffile.imwrite(folder / "other.tif", planes[0, 0])
    assert len(packed(folder, tmp_path / "out", **way)) == 1
    assert "lacks some channels" in str(notes(tmp_path / "out", "unreadable"))


GREEN = np.outer([0, 256, 0], range(256)).astype(np.uint16)


@pytest.mark.parametrize("way", [{}, {"tile": 32}, {"split": True}], ids=str)
@pytest.mark.parametrize("kind", ["imagej", "one page", "channels", "P", "1", "CMYK"])
def test_every_frame_of_a_stack_with_a_palette_is_read(kind, way, folder, tmp_path):
    stack, path = noise(4, 32, 32), folder / "a.tif"
    if kind == "channels":
        stack = stack.reshape(2, 2, 32, 32)
        tifffile.imwrite(path, stack, imagej=True, colormap=GREEN, metadata={"axes": "ZCYX"})
        expected = np.moveaxis(stack, 1, -1)
    elif kind in ("imagej", "one page"):
        options = {"truncate": kind == "one page", "metadata": {"axes": "ZYX"}}
        tifffile.imwrite(path, stack, imagej=True, colormap=GREEN, **options)
        expected = stack[..., None] * [0, 1, 0]
    else:
        frames = [Image.fromarray(frame).convert(kind) for frame in noise(4, 32, 32, 3)]
        frames[0].save(path, save_all=True, append_images=frames[1:])
        expected = [as_raster(frame).values for frame in frames]
    found = [raster(data).values for data in packed(folder, tmp_path / "out", **way).values()]
    np.testing.assert_array_equal(found, expected)


def test_a_stack_stops_a_plain_folder_but_not_a_run_that_began_earlier(folder, capfd):
    tifffile.imwrite(folder / "a.tif", noise(5, 8, 8), imagej=True, metadata={"axes": "ZYX"})
    _checked_profile(open_data(folder, listing=2), None)
    assert "5 frames, of which only the first" in "".join(capfd.readouterr())
    for number in range(200):
        Image.new("L", (8, 8)).save(folder / f"{number}.png")
    with pytest.raises(sslvit.InputError, match=r"5 frames.*sslvit pack"):
        _checked_profile(open_data(folder), None)


def dicom(stored, photometric="MONOCHROME2", compressed=None, **tags):
    header, stream = pydicom.Dataset(), io.BytesIO()
    header.SOPClassUID = pydicom.uid.SecondaryCaptureImageStorage
    header.set_pixel_data(stored, photometric, 8 * stored.itemsize)
    header.update(tags)
    if compressed:
        header.file_meta.TransferSyntaxUID, frame = compressed
        header.PixelData = pydicom.encaps.encapsulate([bytes(frame)])
    header.save_as(stream, enforce_file_format=True)
    return stream.getvalue()


@pytest.mark.parametrize(("photometric", "level"), [("MONOCHROME2", 224), ("MONOCHROME1", 31)])
@pytest.mark.parametrize(("declared", "used"), [(16, 12), (16, 8), (12, 12), (12, 16), (8, 8)])
@pytest.mark.parametrize("as_words", [False, True])
def test_a_voi_tables_entries_give_its_white(declared, used, as_words, photometric, level):
    lut, table = pydicom.Dataset(), (np.linspace(0, 1, 4096) ** 0.5 * (2**used - 1)).round()
    lut.LUTDescriptor, table = [4096, 0, declared], table.astype("<u2")
    lut.add_new("LUTData", *("OW", table.tobytes()) if as_words else ("US", table.tolist()))
    data = dicom((4095 * X).astype(np.uint16), photometric, VOILUTSequence=[lut])
    assert pixel(data) == (level,) * 3


@pytest.mark.parametrize("ends", [(-3000, -2300), (-2300, -3000), (4025, 4095)])
def test_a_range_of_padding_is_black(ends):
    stored = (1000 * X).astype(np.int16)
    expected = np.where(np.arange(32)[:, None] < 8, 0, stored)
    stored[:8] = np.linspace(*ends, 8)[:, None]
    data = dicom(stored, PixelPaddingValue=ends[0], PixelPaddingRangeLimit=ends[1])
    np.testing.assert_array_equal(raster(data).values[..., 0], expected)


def test_12_bit_jpeg_in_dicom():
    stored = (4095 * X).astype(np.uint16)
    frame = imagecodecs.jpeg8_encode(stored, level=100, bitspersample=12)
    data = dicom(stored, compressed=(pydicom.uid.JPEGExtended12Bit, frame), BitsStored=12)
    np.testing.assert_allclose(raster(data).values[..., 0], stored, atol=1)


@pytest.mark.parametrize(
    "stored", [noise(32, 32, top=4096, dtype=np.int16) - 2000, noise(32, 32), noise(32, 32, 3)]
)
def test_htj2k_in_dicom(stored):
    compressed = pydicom.uid.HTJ2KLossless, imagecodecs.htj2k_encode(stored, reversible=True)
    data = dicom(stored, "RGB" if stored.ndim == 3 else "MONOCHROME2", compressed)
    np.testing.assert_array_equal(raster(data).values, np.atleast_3d(stored))


def test_a_dicom_slides_label_is_not_read():
    data = dicom(LABEL, "RGB", Modality="SM", ImageType=["ORIGINAL", "PRIMARY", "LABEL", "NONE"])
    with pytest.raises(UnreadableImage, match="slide's label"):
        open_image(data)


@pytest.mark.parametrize(
    ("name", "pixels"),
    [
        ("voi_lut_bits", [224, 224, 31]),
        ("dicom_codecs", [197] * 3),
        ("dicom_padding", [197] * 2),
        ("ome/channel_files", [(197, 66, 58)]),
        ("imagej_lut", [(0, n, 0) for n in (64, 114, 164, 214)] + [64, 114, 164, 214]),
    ],
)
def test_the_pixels_of_the_sample_files(name, pixels, tmp_path):
    samples = packed(shared(f"hard-inputs-2/{name}"), tmp_path / "out")
    ranges = open_data(tmp_path / "out").survey().ranges
    decoder = Decoder(band_ranges=ranges and ranges[:1] * 3, as_pillow=True)
    found = [decoder(data).getpixel((24, 8)) for data in samples.values()]
    np.testing.assert_allclose(found, [np.broadcast_to(each, 3) for each in pixels], atol=1)


def test_the_sample_slide_and_mask_bands(folder, tmp_path):
    root = shared("hard-inputs-2")
    (slide,) = packed(root / "ome/slide", tmp_path / "slide").values()
    assert raster(slide).size == (64, 64)
    assert len(packed(root / "ome/slide", tmp_path / "tiles", tile=32)) == 4
    tiles = packed(root / "cog_mask_band/colours.tif", tmp_path / "colours", tile=32)
    assert list(tiles) == ["colours.tif#y=32,x=0", "colours.tif#y=32,x=32"]
    shutil.copy(root / "cog_mask_band/heights.tif", folder)
    (heights,) = packed(folder, tmp_path / "heights").values()
    assert raster(heights).missing.sum() == 2048
    assert open_data(tmp_path / "heights").survey().ranges == ((1000, 2000),)
