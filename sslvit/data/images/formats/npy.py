"""NumPy's arrays."""

import io
import math

import numpy as np
from PIL import Image

from sslvit.data.images.formats.base import ImageFormat, Resolution, check_size
from sslvit.data.images.raster import Raster


class Npy(ImageFormat):
    extensions = ("npy",)
    signature = rb"\x93NUMPY"

    def open(self, data: bytes, resolution: Resolution | None) -> Raster | Image.Image:
        stream = io.BytesIO(data)
        major, _ = np.lib.format.read_magic(stream)
        header = (
            np.lib.format.read_array_header_1_0
            if major == 1
            else np.lib.format.read_array_header_2_0
        )
        check_size(1, 1, math.prod(header(stream)[0]))
        return Raster.of_array(np.load(io.BytesIO(data), allow_pickle=False)).simplified()
