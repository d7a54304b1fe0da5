"""The interface of an image format, and the limits and helpers that formats share."""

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
    """The smallest size at which an image can be decoded without any view being enlarged."""

    pixels: float
    side: int  # the shorter one

    def __or__(self, other: "Resolution") -> "Resolution":
        return Resolution(max(self.pixels, other.pixels), max(self.side, other.side))

    def scaled(self, factor: float) -> "Resolution":
        """Return the resolution for views whose sides are `factor` times as long."""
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
        """Return the image or first frame, or None to pass it to the next matching format.

        It may come at a reduced scale that keeps `resolution`. Any error marks it as unreadable.
        """

    def frames(self, data: bytes) -> Iterator[Raster]:
        """Yield every frame. Only a format that can set `Raster.frames` above 1 needs this."""
        raise NotImplementedError


def check_size(width: int, height: int, bands: int = 3) -> None:
    """Refuse a huge image, before any pixel is decoded. `bands` counts those of all frames."""
    if width * height > MAX_PIXELS or width * height * bands > MAX_VALUES:
        raise Image.DecompressionBombError


def import_optional(module: str, package: str, what: str) -> Any:
    """Import an optional `module`, or name the `package` that reading `what` needs."""
    try:
        return importlib.import_module(module)
    except ImportError:
        raise InputError(f"Reading {what} needs another package: pip install {package}") from None
