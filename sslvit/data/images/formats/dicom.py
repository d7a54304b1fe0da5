"""DICOM. Its headers name patients, so nothing of them leaves this file but what scales pixels."""

import io
import logging
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from sslvit.data.images.formats.base import ImageFormat, Resolution, check_size, optional
from sslvit.data.images.raster import Raster, ValueRange
from sslvit.errors import InputError


class DICOM(ImageFormat):
    extensions = ("dcm", "dicom")
    signature = rb".{128}DICM|\x08\0[\0\x05\x08\x16]\0"  # old files have no preamble
    has_private_header = True

    def open(self, data: bytes, resolution: Resolution | None) -> Raster | Image.Image:
        return next(self.frames(data)).simplified()

    def frames(self, data: bytes) -> Iterator[Raster]:
        pydicom = optional("pydicom", "pydicom python-gdcm", "DICOM")
        logging.getLogger("pydicom").disabled = True  # its messages quote the header
        try:
            with warnings.catch_warnings(action="ignore"):
                header = pydicom.dcmread(io.BytesIO(data), force=True)
                rasters = _rasters(pydicom, header) if "Rows" in header else None
        except (InputError, Image.DecompressionBombError):
            raise
        except Exception as error:
            raise ValueError(f"DICOM that pydicom cannot decode: {type(error).__name__}") from None
        if not rasters:
            raise ValueError("DICOM without an image")
        return iter(rasters)


def _rasters(pydicom: Any, header: Any) -> list[Raster]:
    count = int(header.get("NumberOfFrames") or 1)
    check_size(header.Columns, header.Rows, count * header.SamplesPerPixel)
    if "TransferSyntaxUID" not in header.file_meta:
        header.file_meta.TransferSyntaxUID = pydicom.uid.ImplicitVRLittleEndian
    if not pydicom.pixels.get_decoder(header.file_meta.TransferSyntaxUID).is_available:
        optional("gdcm", "python-gdcm", "compressed DICOM")

    rasters = []
    window: ValueRange | None
    for frame, stored in enumerate(
        header.pixel_array.reshape(count, header.Rows, header.Columns, -1)
    ):
        if header.PhotometricInterpretation == "PALETTE COLOR":
            values = pydicom.pixels.apply_color_lut(stored[..., 0], header)[..., :3]
            window = None if values.dtype == np.uint8 else (0.0, 65535.0)
        elif header.SamplesPerPixel == 1:
            values, window = _grey(pydicom.pixels, stored, header, frame)
        else:
            values, window = stored, None
        rasters.append(Raster(values, window=window, frames=count))
    return rasters


def _grey(
    pixels: Any, stored: NDArray, header: Any, frame: int
) -> tuple[NDArray, ValueRange | None]:
    """In the modality's units, such as Hounsfield's, with white as the highest."""
    padding = stored == header.get("PixelPaddingValue")
    if padding.any() and not padding.all():
        inside = stored[~padding]
        stored = np.where(padding, inside.max() if _is_inverted(header) else inside.min(), stored)
    modality = _group(header, frame, "PixelValueTransformationSequence")
    values = pixels.apply_modality_lut(stored, modality)
    values, window, mirror = _windowed(pixels, values, _group(header, frame, "FrameVOILUTSequence"))
    if _is_inverted(header):
        if mirror is None:
            bits = header.get("BitsStored", 0)
            lowest = -(2 ** (bits - 1)) if header.get("PixelRepresentation") else 0
            ends = pixels.apply_modality_lut(np.array([lowest, lowest + 2**bits - 1]), modality)
            mirror = float(ends.astype(float).sum())
        values = mirror - values.astype(float)
        window = window and (mirror - window[1], mirror - window[0])
    return _narrowest(values, stored.dtype), window


def _windowed(
    pixels: Any, values: NDArray, voi: Any
) -> tuple[NDArray, ValueRange | None, float | None]:
    """The first window. A linear one is only noted, so that a given value range can replace it.

    Any other is applied, and then the sum of black and white comes third.
    """
    if voi.get("VOILUTSequence"):
        white = 2.0 ** voi.VOILUTSequence[0].LUTDescriptor[2] - 1
        return pixels.apply_voi(values.round().astype(np.int64), voi), (0, white), white
    if voi.get("WindowCenter") is None or voi.get("WindowWidth") is None:
        return values, None, None
    centre, width = (float(np.ravel(voi[key].value)[0]) for key in ("WindowCenter", "WindowWidth"))
    function = str(voi.get("VOILUTFunction") or "LINEAR").upper()
    if width <= 0:
        return values, None, None
    if function == "SIGMOID":
        return (1 + np.tanh(2 * (values - centre) / width)) / 2, (0, 1), 1
    if function != "LINEAR_EXACT":
        centre, width = centre - 0.5, max(width - 1, 1e-3)
    return values, (centre - width / 2, centre + width / 2), None


def _group(header: Any, frame: int, name: str) -> Any:
    """Where a frame's settings lie: in its own group, in that of all frames, or at the top."""
    own = header.get("PerFrameFunctionalGroupsSequence", [])[frame : frame + 1]
    for group in (*own, *header.get("SharedFunctionalGroupsSequence", [])):
        if group.get(name):
            return group.get(name)[0]
    return header


def _is_inverted(header: Any) -> bool:
    inverse = header.get("PresentationLUTShape") == "INVERSE"
    return header.PhotometricInterpretation == "MONOCHROME1" or inverse


def _narrowest(values: NDArray, stored: np.dtype) -> NDArray:
    for dtype in (stored, np.int16, np.float32):
        if np.array_equal(narrow := values.astype(dtype), values):
            return narrow
    return values
