"""Reads the formats of ordinary photos through Pillow."""

import io
import logging
import warnings

from PIL import Image, UnidentifiedImageError

from sslvit.data.images.formats.base import ImageFormat, Resolution, check_size

# Pillow's other formats include some that call outside programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "AVIF")
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # we have our own limit
logging.getLogger("PIL").setLevel(logging.CRITICAL)  # it logs each TIFF of many bands as an error


class Pillow(ImageFormat):
    extensions = (
        *("jpg", "jpeg", "jpe", "jfif", "png", "webp", "avif"),
        *("bmp", "gif", "ppm", "pgm", "pnm"),
    )
    signature = (
        rb"\xff\xd8\xff|\x89PNG|RIFF.{4}WEBP|.{4}ftyp(avi[fs]|m[is]f1)|II[*+]\0|MM\0[*+]"
        rb"|BM.{12}[\x0c-\x7c]\0\0\0|GIF8[79]a|P[1-6]\s+[#\d]"
    )
    is_last_resort = True

    def open(self, data: bytes, resolution: Resolution | None) -> Image.Image | None:
        try:
            image = Image.open(io.BytesIO(data), formats=_FORMATS)
        except UnidentifiedImageError:
            return None
        check_size(*image.size)
        if resolution:  # a JPEG is then decoded at 1/2, 1/4 or 1/8
            image.draft(None, resolution.size_for(*image.size))
        return image
