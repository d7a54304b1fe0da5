"""Shrinks and encodes the images whose own bytes `pack` cannot keep."""

import io
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image

from sslvit.data.images.formats import tiff
from sslvit.data.images.raster import Raster


def encode(image: Image.Image | Raster, lossy: bool = False) -> tuple[str, bytes]:
    """Return an extension and the encoded bytes. `lossy` applies only to photos."""
    if isinstance(image, Raster):
        return "tif", tiff.encode(image)
    image.info.clear()  # its colour profile may be that of another mode
    stream = io.BytesIO()
    image.save(stream, "jpeg" if lossy else "png", quality=95)
    return "jpg" if lossy else "png", stream.getvalue()


def shrink(image: Image.Image | Raster, side: int | None) -> Image.Image | Raster:
    """Shrink the longer side to at most `side`. A raster keeps its dtype, bands and nodata."""
    if not side or max(image.size) <= side:
        return image
    if isinstance(image, Image.Image):
        image.thumbnail((side, side), Image.Resampling.BICUBIC, reducing_gap=3.0)
        return image
    dtype, scale = image.values.dtype.newbyteorder("="), side / max(image.size)
    height, width = [max(1, round(scale * length)) for length in image.values.shape[:2]]
    bands = torch.from_numpy(image.floats(range(image.values.shape[2]))).movedim(-1, 0)
    # A pixel that covers a missing one is missing too, since NaN spreads through the mean.
    values = F.adaptive_avg_pool2d(bands, (height, width)).movedim(0, -1).numpy()
    missing = None if image.missing is None else np.isnan(values).all(axis=2)
    if dtype.kind != "f":
        values = np.nan_to_num(values.round(), nan=image.nodata or 0)
    return replace(image, values=values.astype(dtype), missing=missing)
