"""What the decoder asks of an image format."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

from PIL import Image

MAX_PIXELS = 128_000_000


@dataclass(frozen=True)
class Resolution:
    """The least that a whole image must keep, for no view of it to be enlarged."""

    pixels: float
    side: int  # the shorter one

    def __or__(self, other: "Resolution") -> "Resolution":
        return Resolution(max(self.pixels, other.pixels), max(self.side, other.side))

    def size_for(self, width: int, height: int) -> tuple[int, int]:
        scale = max(math.sqrt(self.pixels / (width * height)), self.side / min(width, height))
        return math.ceil(scale * width), math.ceil(scale * height)


class ImageFormat(ABC):
    extensions: ClassVar[tuple[str, ...]]  # in lower case, without the dot

    @abstractmethod
    def open(self, data: bytes, resolution: Resolution | None) -> Image.Image | None:
        """The image in any of Pillow's modes, or None if the bytes are of another format.

        It may come at a reduced scale that keeps `resolution`. Any error marks it as unreadable.
        """


def check_size(width: int, height: int) -> None:
    """Call it before decoding any pixels."""
    if width * height > MAX_PIXELS:
        raise Image.DecompressionBombError
