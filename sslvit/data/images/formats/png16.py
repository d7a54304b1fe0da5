"""Reads 16-bit PNG, of whose colours Pillow would keep only the upper 8 bits."""

import imagecodecs
import numpy as np

from sslvit.data.images.colours import IN_ORDER
from sslvit.data.images.formats.base import ImageFormat, Resolution, check_size
from sslvit.data.images.raster import Raster, has_alpha_band


class PNG16(ImageFormat):
    extensions = ("png",)
    signature = rb"\x89PNG.{20}\x10"

    def open(self, data: bytes, resolution: Resolution | None) -> Raster:
        check_size(int.from_bytes(data[16:20]), int.from_bytes(data[20:24]))
        values = np.atleast_3d(imagecodecs.png_decode(data))
        alpha = values.shape[2] in (2, 4) and has_alpha_band(values)
        return Raster(values, alpha=alpha, colours=IN_ORDER if values.shape[2] >= 3 else None)
