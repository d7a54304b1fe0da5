"""NumPy's arrays of [H, W] or [H, W, 3]."""

import io

import numpy as np
from PIL import Image

from sslvit.data.images.formats.base import ImageFormat


class Npy(ImageFormat):
    extensions = ("npy",)

    def open(self, data, resolution):
        if not data.startswith(np.lib.format.MAGIC_PREFIX):
            return None
        return Image.fromarray(np.load(io.BytesIO(data)))
