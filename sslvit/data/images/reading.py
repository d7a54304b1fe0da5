"""Opens a file's bytes as an upright image: Pillow's for an 8-bit photo, else a `Raster`."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from PIL import ExifTags, Image
from PIL.JpegImagePlugin import JpegImageFile

from sslvit.data.images import formats
from sslvit.data.images.files import MAX_BYTES
from sslvit.data.images.formats.base import MAX_PIXELS, MAX_VALUES, ImageFormat, Resolution
from sslvit.data.images.raster import Raster
from sslvit.errors import InputError

_END_OF_JPEG = b"\xff\xd9"
_TRANSPOSE = Image.Transpose
_UPRIGHT = {
    2: _TRANSPOSE.FLIP_LEFT_RIGHT,
    3: _TRANSPOSE.ROTATE_180,
    4: _TRANSPOSE.FLIP_TOP_BOTTOM,
    5: _TRANSPOSE.TRANSPOSE,
    6: _TRANSPOSE.ROTATE_270,
    7: _TRANSPOSE.TRANSVERSE,
    8: _TRANSPOSE.ROTATE_90,
}


class UnreadableImage(Exception):
    """A file cannot be decoded. The message is a short reason, without the file's name."""


@contextmanager
def unreadable_on_error() -> Iterator[None]:
    try:
        yield
    except (InputError, UnreadableImage):  # the first names a package to install
        raise
    except Image.DecompressionBombError:
        raise UnreadableImage(
            f"more than {MAX_PIXELS // 10**6} million pixels or {MAX_VALUES // 10**6} million "
            "values; a TIFF scene can be packed with --tile"
        ) from None
    except Exception as error:  # decoders share no narrower base class
        raise UnreadableImage(str(error) or type(error).__name__) from None


def open_image(
    data: bytes, resolution: Resolution | None = None
) -> tuple[Image.Image | Raster, ImageFormat]:
    """Return the image and its format. A photo's pixels are not decoded until `loaded`."""
    if len(data) > MAX_BYTES:
        raise UnreadableImage(f"larger than {MAX_BYTES >> 20} MB")
    with unreadable_on_error():
        for reader in formats.available():
            tried = reader.is_last_resort or reader.recognises(data)
            if tried and (image := reader.open(data, resolution)) is not None:
                return image, reader
    raise UnreadableImage("not an image" if data else "empty file")


def loaded(image: Image.Image | Raster) -> Image.Image | Raster:
    """Decode a photo and apply its EXIF orientation. One past 8 bits becomes a `Raster`."""
    if isinstance(image, Raster):
        return image
    with unreadable_on_error():
        image.load()
    if (transpose := exif_orientation(image)) is not None:
        image = image.transpose(transpose)
        image.info.pop("exif", None)
    return Raster(np.atleast_3d(np.asarray(image))) if is_past_8_bits(image) else image


def is_plain_jpeg(image: Image.Image | Raster, data: bytes) -> bool:
    """Return whether libjpeg alone matches `loaded`: in colour, upright, whole and unreduced."""
    return (
        isinstance(image, JpegImageFile)
        and image.mode == "RGB"
        and image.decoderconfig in ((), (1, 0))  # the scale of a draft comes first
        and data.endswith(_END_OF_JPEG)  # libjpeg would fill a truncated file with grey
        and exif_orientation(image) is None
    )


def is_past_8_bits(image: Image.Image) -> bool:
    return image.mode == "F" or image.mode.startswith("I")


def exif_orientation(image: Image.Image) -> Image.Transpose | None:
    """Return the transpose that makes a photo upright, if its EXIF asks for one."""
    try:
        return _UPRIGHT.get(int(image.getexif().get(ExifTags.Base.Orientation, 1)))
    except Exception:  # faulty EXIF fails in many ways, and the pixels are sound
        return None
