"""Reads DICOM. Its headers name patients, so only what scales the pixels leaves this module."""

import io
import logging
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from sslvit.data.images import dicom_codecs
from sslvit.data.images.formats.base import ImageFormat, Resolution, check_size, import_optional
from sslvit.data.images.raster import Raster, ValueRange
from sslvit.errors import InputError

_BESIDE_A_SLIDE = {"LABEL", "OVERVIEW", "THUMBNAIL"}


class DICOM(ImageFormat):
    extensions = ("dcm", "dicom")
    signature = rb".{128}DICM|\x08\0[\0\x05\x08\x16]\0"  # old files have no preamble
    has_private_header = True

    def open(self, data: bytes, resolution: Resolution | None) -> Raster | Image.Image:
        return next(self.frames(data)).simplified()

    def frames(self, data: bytes) -> Iterator[Raster]:
        pydicom = import_optional("pydicom", "pydicom python-gdcm", "DICOM")
        logging.getLogger("pydicom").disabled = True  # its messages quote the header
        try:
            with warnings.catch_warnings(action="ignore"):
                header = pydicom.dcmread(io.BytesIO(data), force=True)
                kinds = header.get("ImageType") or ()
                is_label = header.get("Modality") == "SM" and _BESIDE_A_SLIDE.intersection(kinds)
                rasters = _rasters(pydicom, header) if "Rows" in header and not is_label else None
        except (InputError, Image.DecompressionBombError):
            raise
        except Exception as error:
            raise ValueError(f"DICOM that pydicom cannot decode: {type(error).__name__}") from None
        if is_label:
            raise ValueError("a slide's label, overview or thumbnail, which may name a patient")
        if not rasters:
            raise ValueError("DICOM without an image")
        return iter(rasters)


def _rasters(pydicom: Any, header: Any) -> list[Raster]:
    count = int(header.get("NumberOfFrames") or 1)
    check_size(header.Columns, header.Rows, count * header.SamplesPerPixel)
    if "TransferSyntaxUID" not in header.file_meta:
        header.file_meta.TransferSyntaxUID = pydicom.uid.ImplicitVRLittleEndian
    dicom_codecs.register(pydicom)
    if not pydicom.pixels.get_decoder(header.file_meta.TransferSyntaxUID).is_available:
        import_optional("gdcm", "python-gdcm", "compressed DICOM")

    rasters = []
    window: ValueRange | None
    stack = header.pixel_array.reshape(count, header.Rows, header.Columns, -1)
    for frame, stored in enumerate(stack):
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
    """Return values in the modality's units (Hounsfield's, say), white highest, and a window."""
    padding = _padding(stored, header)
    if padding.any() and not padding.all():
        inside = stored[~padding]
        stored = np.where(padding, inside.max() if _is_inverted(header) else inside.min(), stored)
    modality = _group(header, frame, "PixelValueTransformationSequence")
    values = pixels.apply_modality_lut(stored, modality)
    voi = _group(header, frame, "FrameVOILUTSequence")
    values, window, mirror = _windowed(values, voi, header.file_meta.TransferSyntaxUID)
    if _is_inverted(header):
        if mirror is None:
            bits = header.get("BitsStored", 0)
            lowest = -(2 ** (bits - 1)) if header.get("PixelRepresentation") else 0
            ends = pixels.apply_modality_lut(np.array([lowest, lowest + 2**bits - 1]), modality)
            mirror = float(ends.astype(float).sum())
        values = mirror - values.astype(float)
        window = window and (mirror - window[1], mirror - window[0])
    return _narrowest(values, stored.dtype), window


def _padding(stored: NDArray, header: Any) -> NDArray:
    """Return which pixels lie from the padding value to its range limit, in either order."""
    kind = {"float32": "Float", "float64": "DoubleFloat"}.get(stored.dtype.name, "")
    stated = (header.get(f"{kind}PixelPadding{end}") for end in ("Value", "RangeLimit"))
    ends = np.array([end for end in stated if isinstance(end, int | float)])
    if not len(ends):
        return np.zeros(stored.shape, bool)
    if stored.dtype == np.int16:  # some writers state a negative value as unsigned
        ends = ends.astype(np.int16)
    return (ends.min() <= stored) & (stored <= ends.max())


def _voi_table(lut: Any, syntax: Any) -> NDArray:
    if not isinstance(lut.LUTData, bytes):
        return np.array(lut.LUTData, ndmin=1).astype(np.uint16)
    entries = lut.LUTDescriptor[0] or 2**16
    word = "<u2" if syntax.is_little_endian else ">u2"
    return np.frombuffer(lut.LUTData, word if len(lut.LUTData) >= 2 * entries else "u1", entries)


def _windowed(
    values: NDArray, voi: Any, syntax: Any
) -> tuple[NDArray, ValueRange | None, float | None]:
    """Return the values, the first window and, if that was applied, black plus white.

    A linear window is not applied, so that a given value range can replace it. Any other is.
    """
    if voi.get("VOILUTSequence"):
        lut = voi.VOILUTSequence[0]
        table = _voi_table(lut, syntax)
        # Many tables declare 16 bits and use fewer, so the entries decide.
        white = 2.0 ** max(int(table.max()).bit_length(), 8) - 1
        places = values.round().astype(np.int64) - lut.LUTDescriptor[1]
        return table.take(places, mode="clip").astype(np.uint16), (0, white), white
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
    """Return the dataset with a frame's settings: its own group, the shared one, or the header."""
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
