"""Uncompressed TGA."""

import io

from PIL import Image

from sslvit.data.images.formats.base import ImageFormat


class Targa(ImageFormat):
    extensions = ("tga",)
    signature = rb"\0\0\x02\0"

    def open(self, data, resolution):
        return Image.open(io.BytesIO(data), formats=["TGA"])
