"""Red, green and blue by a file's metadata. The GDAL items are as GDAL 3 writes them."""

import io

import imagecodecs
import numpy as np
import pytest
import tifffile

from sslvit.data.images.reading import open_image
from sslvit.data.packing.pack import pack
from sslvit.data.sources.opening import open_data
from sslvit.data.sources.profile import Profile

SENTINEL = [f"B{number}" for number in (*range(1, 9), "8A", *range(9, 13))]


def noise(bands, dtype="u2"):
    return np.random.default_rng(0).integers(1, 200, (16, 16, bands)).astype(dtype)


def tif(values, **options):
    stream = io.BytesIO()
    tifffile.imwrite(stream, values, **{"photometric": "minisblack"} | options)
    return stream.getvalue()


def gdal(item, texts, **options):
    items = (f'<Item name="{item}" sample="{i}">{text}</Item>' for i, text in enumerate(texts))
    tag = 42112, "s", 0, f"<GDALMetadata>{''.join(items)}</GDALMetadata>"
    return tif(noise(len(texts)), planarconfig="contig", extratags=[tag], **options)


def channels(count, flavour, **metadata):
    planes = np.moveaxis(noise(count), -1, 0)
    return tif(planes, metadata={"axes": "CYX", **metadata}, **{flavour: True})


def tables(*colours):
    return [np.outer(colour, np.arange(256)).astype(np.uint8) for colour in colours]


FILES = {
    "interpretation": (gdal("COLORINTERP", ["Blue", "Green", "Red", "Undefined"]), (3, 2, 1)),
    "names": (
        gdal("DESCRIPTION", ["coastal_blue", "Blue", "green_i", "green", "red edge", "B6 (red)"]),
        (6, 4, 2),
    ),
    "names over the RGB tag": (gdal("DESCRIPTION", "BGRN", photometric="rgb"), (3, 2, 1)),
    "names against the RGB tag": (
        gdal("DESCRIPTION", ["NIR", "Red", "Green", "SWIR"], photometric="rgb"),
        None,
    ),
    "micrometres": (gdal("CENTRAL_WAVELENGTH_UM", [0.443, 0.49, 0.56, 0.665, 0.705]), (4, 3, 2)),
    "a cube": (gdal("wavelength", range(400, 900, 5)), (52, 32, 17)),
    "nanometres in names": (
        gdal("DESCRIPTION", ["842 nm", "665 nm", "560nm", "490 nm"]),
        (2, 3, 4),
    ),
    "infrared": (gdal("wavelength", [560, 665, 842, 1610]), None),
    "Sentinel-2": (gdal("DESCRIPTION", SENTINEL), (4, 3, 2)),
    "Sentinel-2 at 10 m": (gdal("DESCRIPTION", ["B02", "B03", "B04", "B08"]), (3, 2, 1)),
    "Landsat 7 or 8": (gdal("DESCRIPTION", [f"SR_B{i}" for i in (1, 2, 3, 4, 5, 7)]), None),
    "Himawari": (gdal("DESCRIPTION", [f"B{i:02}" for i in range(1, 17)]), None),
    "faulty XML": (gdal("DESCRIPTION", ["<", "red", "green", "blue"]), None),
    "RGB and more": (tif(noise(5), photometric="rgb", planarconfig="contig"), (1, 2, 3)),
    "nothing": (tif(noise(5), planarconfig="contig"), None),
    "OME colours": (
        channels(4, "ome", Channel={"Color": [65535, 16711935, -16711681, -16776961]}),
        (4, 2, 1),
    ),
    "OME names": (
        channels(4, "ome", Channel={"Name": ["DAPI", "Red", "Green", "Blue"]}),
        (2, 3, 4),
    ),
    "OME stains": (channels(4, "ome", Channel={"Name": ["DAPI", "GFP", "RFP", "Cy5"]}), None),
    "ImageJ": (
        channels(4, "imagej", LUTs=tables((1, 1, 1), (0, 0, 1), (1, 0, 0), (0, 1, 0))),
        (3, 4, 2),
    ),
    "PNG": (bytes(imagecodecs.png_encode(noise(4))), (1, 2, 3)),
    "JPEG 2000": (
        bytes(imagecodecs.jpeg2k_encode(noise(4), colorspace=imagecodecs.JPEG2K.CLRSPC.SRGB)),
        (1, 2, 3),
    ),
}


@pytest.mark.parametrize("kind", FILES)
def test_the_colours_are_read_or_unknown(kind):
    data, colours = FILES[kind]
    assert open_image(data)[0].colours == colours


@pytest.mark.parametrize("options", [{}, {"tile": 8}, {"max_side": 8}])
@pytest.mark.parametrize("kind", ["Sentinel-2", "OME colours", "PNG"])
def test_a_pack_keeps_them(tmp_path, kind, options):
    data, colours = FILES[kind]
    (tmp_path / "scene").write_bytes(data)
    pack(tmp_path / "scene", tmp_path / "out", **options)
    assert Profile.of(open_data(tmp_path / "out"), None).colours == colours


def test_files_that_disagree_name_none(tmp_path):
    (tmp_path / "a.tif").write_bytes(gdal("DESCRIPTION", "BGRN"))
    (tmp_path / "b.tif").write_bytes(gdal("DESCRIPTION", "RGBN"))
    assert Profile.of(open_data(tmp_path), None).colours is None
