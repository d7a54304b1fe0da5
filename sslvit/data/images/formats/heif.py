"""Reads HEIC, as phones save it."""

import io

import numpy as np
from PIL import Image

from sslvit.data.images.formats.base import ImageFormat, Resolution, check_size, import_optional
from sslvit.data.images.raster import Raster


class HEIF(ImageFormat):
    extensions = ("heic", "heif")
    signature = rb".{4}ftyp(he[iv][cxms]|m[is]f1.{4,16}he[iv][cx])"

    def open(self, data: bytes, resolution: Resolution | None) -> Raster | Image.Image:
        pillow_heif = import_optional("pillow_heif", "pillow-heif", "HEIC")
        image = pillow_heif.open_heif(io.BytesIO(data), convert_hdr_to_8bit=False)  # upright
        check_size(*image.size)
        return Raster(np.atleast_3d(np.array(image)), alpha=image.has_alpha).simplified()
