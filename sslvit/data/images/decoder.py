"""The one way from bytes to a picture, for packing, training and scoring."""

from dataclasses import dataclass

import numpy as np
from PIL import ExifTags, Image, ImageOps

from sslvit.data.images import formats
from sslvit.data.images.files import MAX_BYTES
from sslvit.data.images.formats.base import MAX_PIXELS, Resolution

ValueRange = tuple[float, ...]  # the stored values of black and white


class UnreadableImage(Exception):
    pass


@dataclass(frozen=True)
class Decoder:
    """Gives the upright 8-bit picture that a viewer would show."""

    channels: int = 3
    value_range: ValueRange | None = None  # of files with more than 8 bits
    resolution: Resolution | None = None  # lets a large image be decoded at a reduced scale

    def __call__(self, data: bytes) -> Image.Image:
        try:
            return self.convert(self._open(data))
        except Image.DecompressionBombError:
            raise UnreadableImage(f"more than {MAX_PIXELS // 10**6} million pixels") from None
        except Exception as error:  # decoders share no narrower base class
            raise UnreadableImage(str(error)) from None

    def _open(self, data: bytes) -> Image.Image:
        if len(data) > MAX_BYTES:
            raise ValueError(f"larger than {MAX_BYTES >> 20} MB")
        for reader in formats.available():
            if (image := reader.open(data, self.resolution)) is not None:
                return image
        raise ValueError("not an image" if data else "empty file")

    def convert(self, image: Image.Image) -> Image.Image:
        # Of 16-bit colour Pillow keeps the upper byte, and afterwards cannot tell that it did.
        raw_modes = str([tile.args for tile in getattr(image, "tile", ())])
        halved = self.value_range and ";16" in raw_modes
        image.load()
        if image.getexif().get(ExifTags.Base.Orientation, 1) != 1:  # transposing always copies
            image = ImageOps.exif_transpose(image)
        if image.mode == "F" or image.mode.startswith("I"):  # `convert` would clip these at 255
            usual_white = 1 if image.mode == "F" else 65535
            image = self._scale(np.asarray(image, dtype=np.float32), usual_white)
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
            outside = low < -slack or high > usual_white + slack
            around_zero = low < 0 < high < slack
            if high > low and (outside or around_zero):
                black, white = low, high  # on a scale of its own: show all of it
        levels = np.nan_to_num((values - black) * (255 / (white - black)))
        return Image.fromarray(levels.clip(0, 255).round().astype(np.uint8))
