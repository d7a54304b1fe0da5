"""Reads JPEG 2000 of any depth and number of bands."""

import struct

import imagecodecs
import numpy as np
from PIL import Image

from sslvit.data.images.colours import IN_ORDER
from sslvit.data.images.formats.base import ImageFormat, Resolution, check_size
from sslvit.data.images.raster import Raster, has_alpha_band

_CODESTREAM = b"\xff\x4f\xff\x51"  # its start, and the marker of the size
_SRGB = b"colr\x01\0\0\0\0\0\x10"  # the header's box that names this colour space


class JPEG2000(ImageFormat):
    extensions = ("jp2", "j2k", "jpx", "jpf")
    signature = rb"\0\0\0\x0cjP  |" + _CODESTREAM

    def open(self, data: bytes, resolution: Resolution | None) -> Raster | Image.Image:
        width, height, bands = struct.unpack_from(">8xII24xH", data, data.index(_CODESTREAM))
        check_size(width, height, bands)
        values = np.atleast_3d(imagecodecs.jpeg2k_decode(data))
        alpha = values.shape[2] in (2, 4) and has_alpha_band(values)
        is_rgb = values.shape[2] >= 3 and _SRGB in data[: data.index(_CODESTREAM)]
        return Raster(values, alpha=alpha, colours=IN_ORDER if is_rgb else None).simplified()
