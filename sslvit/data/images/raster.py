"""An image that is not an ordinary 8-bit photo: any number of bands, in its file's own dtype."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from sslvit.data.images.colours import Colours

ValueRange = tuple[float, ...]  # the stored values of black and white

_MAX_VALID = 1e30  # floats past this mark missing pixels, whether or not the file says so


@dataclass(frozen=True)
class Raster:
    values: NDArray  # [H, W, C]
    nodata: float | None = None
    alpha: bool = False  # whether the last of the C is transparency, and no band
    window: ValueRange | None = None  # black and white, if the file itself says
    frames: int = 1  # in its file, of which this is one
    colours: Colours | None = None  # its red, green and blue band, if the file says
    missing: NDArray | None = None  # [H, W], true where a mask band marks a pixel as invalid

    @classmethod
    def of_array(cls, array: NDArray) -> "Raster":
        """Wrap [H, W], [H, W, C] or [C, H, W]. H and W are the two equal or longer sides."""
        if array.ndim not in (2, 3) or array.dtype.kind not in "buif" or not array.size:
            raise ValueError(f"an array of {array.dtype} and shape {array.shape} is no image")
        if array.ndim == 2:
            return cls(array[..., None])
        first, middle, last = array.shape
        bands_first = first != middle and (middle == last or first < last)
        return cls(np.moveaxis(array, 0, -1) if bands_first else array)

    @property
    def size(self) -> tuple[int, int]:
        """The width and height, as in Pillow."""
        return self.values.shape[1], self.values.shape[0]

    @property
    def bands(self) -> int:
        return self.values.shape[2] - self.alpha

    @property
    def own_range(self) -> ValueRange | None:
        """The values of black and white, if they do not depend on the dataset."""
        by_type = {"uint8": (0, 255), "bool": (0, 1)}
        return self.window or by_type.get(self.values.dtype.name)

    @property
    def usual_white(self) -> float:
        """The value that an image viewer shows as white."""
        return 1 if self.values.dtype.kind in "bf" else 255 if self.values.itemsize == 1 else 65535

    def floats(self, bands: Sequence[int]) -> NDArray:
        """Return those bands (from 0) as floats, without loss and with NaN for missing data."""
        stored = self.values.take(bands, axis=2)
        floats = stored.astype(np.result_type(stored.dtype, np.float32).newbyteorder("="))
        if stored.dtype.kind == "f":
            floats[np.abs(floats) > _MAX_VALID] = np.nan
        if self.nodata is not None and abs(self.nodata) <= _MAX_VALID:
            missing = stored == self.nodata
            if self.values.dtype == np.uint8:  # in 8 bits, pure colours have bands of 0 and 255
                missing = (self.values[..., : self.bands] == self.nodata).all(axis=2)
            floats[missing] = np.nan
        if self.missing is not None:
            floats[self.missing] = np.nan
        return floats

    def without_data(self, floats: NDArray | None = None) -> NDArray[np.bool_]:
        """Return which pixels [H, W] are transparent, or missing in every band of `floats`."""
        floats = self.floats(range(self.bands)) if floats is None else floats
        missing = np.isnan(floats).all(axis=2)
        return missing | (self.values[..., -1] == 0) if self.alpha else missing

    def masked(self, missing: NDArray | None) -> "Raster":
        """Return the raster with just those pixels [H, W] marked as missing."""
        return replace(self, missing=missing if missing is not None and missing.any() else None)

    def at(self, rows: slice | NDArray, columns: slice | NDArray) -> "Raster":
        """Return the pixels that these indices choose."""
        part = replace(self, values=self.values[rows, columns])
        return part.masked(None if self.missing is None else self.missing[rows, columns])

    def simplified(self) -> "Raster | Image.Image":
        """Return a Pillow image if that loses nothing, and else this raster."""
        complete = self.nodata is None and self.missing is None
        plain = complete and self.window is None and self.frames == 1
        if plain and self.values.dtype == np.uint8 and self.bands in (1, 3):
            values = self.values[..., 0] if self.values.shape[2] == 1 else self.values
            return Image.fromarray(values)
        return self


def fits_usual_range(low: float, high: float, usual_white: float) -> bool:
    """Return whether a viewer would show values from `low` to `high` well enough."""
    slack = usual_white / 4
    return low >= -slack and high <= usual_white + slack and not low < 0 < high < slack


def has_alpha_band(values: NDArray) -> bool:
    """Return whether the last band of [H, W, C] is alpha. GDAL tags near infrared as that too."""
    last = values[..., -1]
    opaque = np.iinfo(last.dtype).max if last.dtype.kind in "iu" else 1
    return bool(((last == 0) | (last == opaque)).mean() > 0.9)
