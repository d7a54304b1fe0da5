"""Tells the pictures in a TIFF from its masks, overviews and thumbnails, and a slide's label."""

import re
from typing import Any
from xml.etree import ElementTree

from sslvit.data.images.tiff_files import OpenTiff, open_tiff

_EXTRA = r"(label|macro|thumbnail|overview|preview)"
_EXTRA_NAME = re.compile(rf"(\b|_|slide){_EXTRA}([ _-]?(image|img))?[\W\d_]*$", re.IGNORECASE)
_EXTRA_DESCRIPTION = re.compile(rf"^{_EXTRA}([ _]|\s*$)", re.IGNORECASE | re.MULTILINE)
_SLIDES_OF_ONE_PICTURE = "svs", "ndpi", "qpi", "bif", "philips"


def pictures_in(file: Any) -> list[Any]:
    """Return the series that are samples."""
    every = [series for series in file.series if not series.keyframe.is_mask] or file.series
    if len(every) == 1:
        return every
    macros = _leica_macros(file) if file.is_scn else []
    wanted = [series for series in every if not (_is_named_extra(series) or series in macros)]
    wanted = [series for series in wanted if not series.keyframe.is_reduced] or wanted
    wanted = wanted or [max(every, key=_area)]
    if any(getattr(file, f"is_{kind}") for kind in _SLIDES_OF_ONE_PICTURE):
        return wanted[:1]

    main = max(wanted, key=_area)
    # A microscope's OME-TIFF may well hold fields of one shape and several sizes.
    may_have_levels = main.keyframe.is_tiled or not file.is_ome
    levels = [series for series in wanted if may_have_levels and _is_reduction(series, main)]
    is_slide = main.is_pyramidal or (main.keyframe.is_tiled and levels)

    def is_unnamed_extra(series: Any) -> bool:
        page, main_page = series.keyframe, main.keyframe
        in_strips = main_page.is_tiled and not page.is_tiled
        is_icon = page.colormap is not None and main_page.colormap is None
        is_lesser = is_slide or in_strips or is_icon or page.is_subifd
        return bool(is_lesser) and not series.is_pyramidal and _area(series) < _area(main)

    return [series for series in wanted if not (series in levels or is_unnamed_extra(series))]


def masks_of(tiff: OpenTiff, series: Any) -> list[Any]:
    """Return the pages of GDAL's mask band for a picture, in which 0 marks a missing pixel."""
    inside = [page for each in tiff.file.series if each.keyframe.is_mask for page in each]
    pages = inside or ([] if tiff.sidecar_mask is None else [tiff.sidecar_mask])
    is_own = series.keyframe.is_mask
    return [page for page in pages if not is_own and _size(page) == _size(series)]


def can_be_copied(data: bytes) -> bool:
    """Return whether a TIFF needs no other file, and has no further page that may show a label."""
    with open_tiff(data) as tiff:
        if tiff.parts or tiff.sidecar_mask is not None:
            return False
        pictures = pictures_in(tiff.file)
        pages = sum(len(series) + len(masks_of(tiff, series)) for series in pictures)
        has_more = len(tiff.file.pages) > pages or any(s.keyframe.subifds for s in pictures)
        return tiff.file.is_geotiff or not has_more


def _size(series_or_page: Any) -> tuple[int, int]:
    return series_or_page.keyframe.imagewidth, series_or_page.keyframe.imagelength


def _area(series: Any) -> int:
    width, height = _size(series)
    return width * height


def _is_named_extra(series: Any) -> bool:
    page = series.keyframe
    description = "" if page.is_ome else page.description  # that XML is about all series
    return bool(_EXTRA_NAME.search(series.name or "") or _EXTRA_DESCRIPTION.search(description))


def _is_reduction(series: Any, main: Any) -> bool:
    """Return whether a series has the main one's shape, to within rounding, at half or less."""
    (width, height), (wide, high) = _size(series), _size(main)
    return 2 * width <= wide + 1 and abs(width * high - height * wide) < max(wide, high)


def _leica_macros(file: Any) -> list[Any]:
    """Return the series of an SCN file that view the whole slide, label included."""
    whole = []
    for slide in ElementTree.fromstring(file.pages.first.description).findall("{*}collection"):
        for view in slide.findall("{*}image/{*}view"):
            whole.append(all(view.get(side) == slide.get(side) for side in ("sizeX", "sizeY")))
    return [series for series, is_macro in zip(file.series, whole, strict=False) if is_macro]
