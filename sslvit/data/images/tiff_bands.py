"""Reads what GDAL, OME and ImageJ write into a TIFF about its bands."""

import functools
from contextlib import suppress
from typing import Any
from xml.etree import ElementTree

import tifffile

from sslvit.data.images import colours
from sslvit.data.images.colours import IN_ORDER, BandInfo, Colours, colour_name

STORED_COLOURS = "sslvit_colours"  # in the description of a TIFF that `pack` wrote
_GDAL_METADATA = 42112
_GDAL_WAVELENGTHS = "central_wavelength_um", "wavelength", "center_wavelength"
_AS_RGB = tifffile.PHOTOMETRIC.RGB, tifffile.PHOTOMETRIC.YCBCR


def colours_of(file: Any, page: Any, count: int) -> Colours | None:
    """Return the red, green and blue band among the `count` bands of a series' first `page`."""
    if count < 3:
        return None
    if stored := (file.shaped_metadata or [{}])[0].get(STORED_COLOURS):
        return tuple(stored)
    bands: tuple[BandInfo, ...] = ()
    # Faulty metadata names no colours, and spoils no pixels.
    with suppress(ElementTree.ParseError, ValueError, TypeError, IndexError, OverflowError):
        if gdal := page.tags.valueof(_GDAL_METADATA):
            bands = _gdal_bands(gdal, count)
        elif file.is_ome:
            bands = _ome_bands(file.ome_metadata)
        elif file.is_imagej:
            bands = _imagej_bands(file.imagej_metadata, count)
    bands = bands if len(bands) == count else ()
    # GDAL tags any three or four 8-bit bands as RGB, so their descriptions come first.
    tagged_rgb = page.photometric in _AS_RGB and not colours.contradicts_rgb(bands)
    return colours.find_colours(bands) or (IN_ORDER if tagged_rgb else None)


@functools.lru_cache(16)  # the files of a dataset often say the same
def _gdal_bands(xml: str, count: int) -> tuple[BandInfo, ...]:
    items: list[dict[str, str]] = [{} for _ in range(count)]
    for item in ElementTree.fromstring(xml).iter("Item"):
        if (sample := item.get("sample")) is not None:
            items[int(sample)][item.get("name", "").lower()] = item.text or ""
    return tuple(
        BandInfo(
            name=band.get("description") or band.get("bandname", ""),
            shown_as=band.get("colorinterp", ""),
            wavelength=_nanometres(next(filter(None, map(band.get, _GDAL_WAVELENGTHS)), None)),
        )
        for band in items
    )


def _ome_bands(xml: str) -> tuple[BandInfo, ...]:
    channels = ElementTree.fromstring(xml).findall("{*}Image[1]/{*}Pixels/{*}Channel")
    return tuple(
        BandInfo(
            name=channel.get("Name", ""),
            shown_as=colour_name(*(int(channel.get("Color", -1)) % 2**32).to_bytes(4)[:3]),
            wavelength=_nanometres(channel.get("EmissionWavelength")),
        )
        for channel in channels
    )


def _imagej_bands(metadata: dict[str, Any], count: int) -> tuple[BandInfo, ...]:
    names = [*metadata.get("Labels", ()), *[""] * count]
    shown = [colour_name(*table[:, -1].tolist()) for table in metadata.get("LUTs", ())]
    shown += [""] * count
    return tuple(BandInfo(names[band], shown[band]) for band in range(count))


def _nanometres(text: str | None) -> float | None:
    """Read a wavelength. One under 100 is in micrometres, whatever unit the file names."""
    with suppress(ValueError, IndexError):
        length = float((text or "").split()[0])
        return 1000 * length if length < 100 else length
    return None
