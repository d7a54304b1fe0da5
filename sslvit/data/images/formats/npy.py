"""Reads NumPy arrays as images."""

import io
import math

import numpy as np
from numpy.lib.format import read_array_header_1_0, read_array_header_2_0, read_magic
from PIL import Image

from sslvit.data.images.formats.base import ImageFormat, Resolution, check_size
from sslvit.data.images.raster import Raster


class Npy(ImageFormat):
    extensions = ("npy",)
    signature = rb"\x93NUMPY"

    def open(self, data: bytes, resolution: Resolution | None) -> Raster | Image.Image:
        stream = io.BytesIO(data)
        major, _ = read_magic(stream)
        read_header = read_array_header_1_0 if major == 1 else read_array_header_2_0
        check_size(1, 1, math.prod(read_header(stream)[0]))
        return Raster.of_array(np.load(io.BytesIO(data), allow_pickle=False)).simplified()
