"""The one way from bytes to a picture, for packing, training and scoring."""

import io
import math
import warnings
from dataclasses import dataclass
from pathlib import PurePath

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

MAX_BYTES = 256 << 20
MAX_PIXELS = 128_000_000
# Pillow's other formats include some that call outside programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "AVIF")
EXTENSIONS = frozenset(
    {"jpg", "jpeg", "jpe", "jfif", "png", "webp", "tif", "tiff", "bmp", "gif", "ppm", "pgm", "avif"}
)
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # we have our own limit

ValueRange = tuple[float, ...]  # the stored values of black and white


class UnreadableImage(Exception):
    pass


def extension(name: str) -> str:
    return name.rpartition(".")[2].lower()


def is_image_name(name: str) -> bool:
    return extension(name) in EXTENSIONS and "." in name and not is_clutter(PurePath(name).name)


def is_clutter(name: str) -> bool:
    """Files and folders that systems leave among a user's own."""
    return name.startswith(".") or name in ("__MACOSX", "@eaDir")


def read_file(path: str) -> bytes:
    """Past the limit it reads just enough for `Decoder` to refuse it."""
    with open(path, "rb") as stream:  # noqa: PTH123 (a Path per image costs a tenth of a CIFAR read)
        size = stream.seek(0, io.SEEK_END)
        stream.seek(0)
        return stream.read(min(size, MAX_BYTES + 1))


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


@dataclass(frozen=True)
class Decoder:
    """Gives the upright 8-bit picture that a viewer would show."""

    channels: int = 3
    value_range: ValueRange | None = None  # of files with more than 8 bits
    resolution: Resolution | None = None  # lets a large JPEG be decoded at 1/2, 1/4 or 1/8

    def __call__(self, data: bytes) -> Image.Image:
        try:
            if len(data) > MAX_BYTES:
                raise ValueError(f"larger than {MAX_BYTES >> 20} MB")
            image = Image.open(io.BytesIO(data), formats=_FORMATS)
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            if self.resolution:
                image.draft(None, self.resolution.size_for(*image.size))
            return self.convert(image)
        except UnidentifiedImageError:
            raise UnreadableImage("not an image" if data else "empty file") from None
        except Image.DecompressionBombError:
            raise UnreadableImage(f"more than {MAX_PIXELS // 10**6} million pixels") from None
        except Exception as error:  # Pillow's decoders share no narrower base class
            raise UnreadableImage(str(error)) from None

    def convert(self, image: Image.Image) -> Image.Image:
        # Of 16-bit colour Pillow keeps the upper byte, and afterwards cannot tell that it did.
        halved = self.value_range and ";16" in str(
            [tile.args for tile in getattr(image, "tile", ())]
        )
        image.load()
        if image.getexif().get(ExifTags.Base.Orientation, 1) != 1:  # transposing always copies
            image = ImageOps.exif_transpose(image)
        if image.mode == "F" or image.mode.startswith("I"):  # `convert` would clip these at 255
            image = self._scale(
                np.asarray(image, dtype=np.float32), 1 if image.mode == "F" else 65535
            )
        elif halved and image.mode in ("RGB", "RGBA"):
            scaled = self._scale(257 * np.asarray(image, dtype=np.float32)[..., :3], 65535)
            image = Image.merge(image.mode, (*scaled.split(), *image.split()[3:]))
        if image.has_transparency_data:
            page = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(page, image.convert("RGBA"))
        mode = "RGB" if self.channels == 3 else "L"
        return image if image.mode == mode else image.convert(mode)

    def _scale(self, values: np.ndarray, usual_white: int) -> Image.Image:
        black, white = self.value_range or (0, usual_white)
        finite = values[np.isfinite(values)]
        if self.value_range is None and len(finite):
            low, high, slack = float(finite.min()), float(finite.max()), usual_white / 4
            if high > low and (
                low < -slack or high > usual_white + slack or low < 0 < high < slack
            ):
                black, white = low, high  # on a scale of its own: show all of it
        levels = np.nan_to_num((values - black) * (255 / (white - black)))
        return Image.fromarray(levels.clip(0, 255).round().astype(np.uint8))
