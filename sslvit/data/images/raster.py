"""An image that is no ordinary 8-bit photo: any bands, in the type that its file has."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from sslvit.data.images.colours import Colours

ValueRange = tuple[float, ...]  # the stored values of black and white

_ABSURD = 1e30  # floats past this mark missing pixels, whether or not the file says so


@dataclass(frozen=True)
class Raster:
    values: NDArray  # [H, W, C]
    nodata: float | None = None
    alpha: bool = False  # whether the last of the C is transparency, and no band
    window: ValueRange | None = None  # black and white, if the file itself says
    frames: int = 1  # in its file, of which this is one
    colours: Colours | None = None  # its red, green and blue band, if the file says

    @classmethod
    def of_array(cls, array: NDArray) -> "Raster":
        """From [H, W], [H, W, C] or [C, H, W]. The image is two equal or longer sides."""
        if array.ndim not in (2, 3) or array.dtype.kind not in "buif" or not array.size:
            raise ValueError(f"an array of {array.dtype} and shape {array.shape} is no image")
        if array.ndim == 2:
            return cls(array[..., None])
        first, middle, last = array.shape
        bands_first = first != middle and (middle == last or first < last)
        return cls(np.moveaxis(array, 0, -1) if bands_first else array)

    @property
    def size(self) -> tuple[int, int]:
        """Width and height, as in Pillow."""
        return self.values.shape[1], self.values.shape[0]

    @property
    def bands(self) -> int:
        return self.values.shape[2] - self.alpha

    @property
    def own_range(self) -> ValueRange | None:
        """Black and white, where those do not depend on the dataset."""
        by_type = {"uint8": (0, 255), "bool": (0, 1)}
        return self.window or by_type.get(self.values.dtype.name)

    @property
    def usual_white(self) -> float:
        """What an image viewer takes for white."""
        return 1 if self.values.dtype.kind in "bf" else 255 if self.values.itemsize == 1 else 65535

    def floats(self, bands: Sequence[int]) -> NDArray:
        """Those bands, counted from 0, without loss and with NaN where there is no data."""
        stored = self.values.take(bands, axis=2)
        floats = stored.astype(np.result_type(stored.dtype, np.float32).newbyteorder("="))
        if stored.dtype.kind == "f":
            floats[np.abs(floats) > _ABSURD] = np.nan
        if self.nodata is not None and abs(self.nodata) <= _ABSURD:
            missing = stored == self.nodata
            if self.values.dtype == np.uint8:  # in 8 bits, pure colours have bands of 0 and 255
                missing = (self.values[..., : self.bands] == self.nodata).all(axis=2)
            floats[missing] = np.nan
        return floats

    def simplified(self) -> "Raster | Image.Image":
        """As Pillow's image, if that loses nothing."""
        plain = self.nodata is None and self.window is None and self.frames == 1
        if plain and self.values.dtype == np.uint8 and self.bands in (1, 3):
            return Image.fromarray(
                self.values[..., 0] if self.values.shape[2] == 1 else self.values
            )
        return self


def fits_usual_range(low: float, high: float, usual_white: float) -> bool:
    """Whether a viewer would show such values well enough."""
    slack = usual_white / 4
    return low >= -slack and high <= usual_white + slack and not low < 0 < high < slack


def is_mask(values: NDArray) -> bool:
    """Whether the last band of [H, W, C] is transparency. GDAL tags near infrared as that too."""
    last = values[..., -1]
    opaque = np.iinfo(last.dtype).max if last.dtype.kind in "iu" else 1
    return bool(((last == 0) | (last == opaque)).mean() > 0.9)
