"""What the decoder asks of an image format."""

import importlib
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

from PIL import Image

from sslvit.data.images.raster import Raster
from sslvit.errors import InputError

MAX_PIXELS = 128_000_000
MAX_VALUES = 4 * MAX_PIXELS


@dataclass(frozen=True)
class Resolution:
    """The least that a whole image must keep, for no view of it to be enlarged."""

    pixels: float
    side: int  # the shorter one

    def __or__(self, other: "Resolution") -> "Resolution":
        return Resolution(max(self.pixels, other.pixels), max(self.side, other.side))

    def scaled(self, factor: float) -> "Resolution":
        """For views whose sides are that many times as long."""
        return Resolution(self.pixels * factor**2, math.ceil(self.side * factor))

    def size_for(self, width: int, height: int) -> tuple[int, int]:
        scale = max(math.sqrt(self.pixels / (width * height)), self.side / min(width, height))
        return math.ceil(scale * width), math.ceil(scale * height)


class ImageFormat(ABC):
    extensions: ClassVar[tuple[str, ...]]  # in lower case, without the dot
    signature: ClassVar[bytes]  # a regular expression for how its files start
    is_last_resort: ClassVar[bool] = False
    has_private_header: ClassVar[bool] = False  # then `pack` keeps only the pixels

    def recognises(self, data: bytes) -> bool:
        return re.match(self.signature, data, re.DOTALL) is not None

    @abstractmethod
    def open(self, data: bytes, resolution: Resolution | None) -> Image.Image | Raster | None:
        """The image or first frame; None leaves the file to the next format that recognises it.

        It may come at a reduced scale that keeps `resolution`. Any error marks it as unreadable.
        """

    def frames(self, data: bytes) -> Iterator[Raster]:
        """All of them, for a format whose rasters may say that they have several."""
        raise NotImplementedError


def check_size(width: int, height: int, bands: int = 3) -> None:
    """Call it before decoding any pixels. `bands` counts those of all frames."""
    if width * height > MAX_PIXELS or width * height * bands > MAX_VALUES:
        raise Image.DecompressionBombError


def optional(module: str, package: str, what: str) -> Any:
    """Imports what only some users need."""
    try:
        return importlib.import_module(module)
    except ImportError:
        raise InputError(f"Reading {what} needs another package: pip install {package}") from None
