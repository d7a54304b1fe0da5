"""The formats of ordinary photos."""

import io
import warnings

from PIL import Image, UnidentifiedImageError

from sslvit.data.images.formats.base import ImageFormat, Resolution, check_size

# Pillow's other formats include some that call outside programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "AVIF")
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # we have our own limit


class Pillow(ImageFormat):
    extensions = (
        *("jpg", "jpeg", "jpe", "jfif", "png", "webp", "avif"),
        *("tif", "tiff", "bmp", "gif", "ppm", "pgm"),
    )

    def open(self, data: bytes, resolution: Resolution | None) -> Image.Image | None:
        try:
            image = Image.open(io.BytesIO(data), formats=_FORMATS)
        except UnidentifiedImageError:
            return None
        check_size(*image.size)
        if resolution:  # a JPEG is then decoded at 1/2, 1/4 or 1/8
            image.draft(None, resolution.size_for(*image.size))
        return image
