"""Lays a mask on its image: at any scale, and turned if it was drawn before the EXIF rotation."""

import io
from contextlib import suppress
from typing import NamedTuple

import tifffile
from PIL import ExifTags, Image

from sslvit.data.images.files import read_file
from sslvit.data.images.reading import (
    UnreadableImage,
    exif_orientation,
    open_image,
    unreadable_on_error,
)
from sslvit.data.images.scenes import open_scenes

Size = tuple[int, int]  # the width and height
_TURNS_SIDES = {Image.Transpose[n] for n in ("ROTATE_90", "ROTATE_270", "TRANSPOSE", "TRANSVERSE")}
_TIFF = b"II", b"MM"
_STACK = "its image is a stack of frames"


class Shape(NamedTuple):
    size: Size  # upright
    turn: Image.Transpose | None  # from the stored pixels to the upright ones


def shape_of_file(path: str) -> Shape:
    with unreadable_on_error():
        if read_file(path, 2) not in _TIFF:
            return shape_of(read_file(path))
        with open_scenes(path) as scenes:  # a TIFF may be too large to read
            if len(scenes) > 1:
                raise UnreadableImage(_STACK)
            return Shape((scenes[0].width, scenes[0].height), tiff_turn(path))


def shape_of(data: bytes) -> Shape:
    image = open_image(data)[0]
    if getattr(image, "frames", 1) > 1:
        raise UnreadableImage(_STACK)
    if data.startswith(_TIFF):  # which opens upright
        return Shape(image.size, tiff_turn(io.BytesIO(data)))
    turn = exif_orientation(image) if isinstance(image, Image.Image) else None
    return Shape(_turned(image.size, turn), turn)


def tiff_turn(file: str | io.BytesIO) -> Image.Transpose | None:
    blank = Image.new("L", (1, 1))
    with suppress(tifffile.TiffFileError), tifffile.TiffFile(file) as tiff:
        tag = ExifTags.Base.Orientation
        blank.getexif()[tag] = tiff.pages.first.tags.valueof(int(tag), 1)
    return exif_orientation(blank)


def orientations(size: Size, image: Shape, tagged: bool) -> tuple[str, ...]:
    """Return which of "upright" and "stored" a mask fits, or neither if that is no question.

    Args:
        tagged: Whether the mask's own orientation tag has made it upright.
    """
    upright = _same_shape(size, image.size)
    if upright and (tagged or image.turn is None):
        return ()
    stored = _same_shape(size, _turned(image.size, image.turn))
    if not (upright or stored):
        raise UnreadableImage("{} x {}, and its image is {} x {}".format(*size, *image.size))
    return ("upright",) * upright + ("stored",) * stored


def _turned(size: Size, turn: Image.Transpose | None) -> Size:
    return (size[1], size[0]) if turn in _TURNS_SIDES else size


def _same_shape(a: Size, b: Size) -> bool:
    """Return whether two sizes have one aspect ratio, to within the rounding of the smaller."""
    (width, height), (wide, high) = sorted([a, b])
    return abs(width * high - height * wide) < max(wide, high)
