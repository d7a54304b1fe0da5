"""Finds the files that belong to a TIFF: the other parts of an OME-TIFF, and GDAL's `.msk`."""

import io
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

import tifffile

SIGNATURE = rb"II[*+]\0|MM\0[*+]"
_OTHER_FILE = re.compile(r"FileName\s*=|BinaryOnly")


class _Located(bytes):
    """A TIFF's bytes that remember their path, so that the files beside it can be found."""

    path: str


class Parts(NamedTuple):
    """What a file holds of an OME-TIFF that is spread over several."""

    xml: str  # of just its own images
    is_first: bool  # whether any image starts in it
    is_whole: bool  # whether no other file has planes of those images


class OpenTiff(NamedTuple):
    file: Any
    parts: Parts | None = None
    sidecar_mask: Any = None  # the page of a `.msk`


def located(data: bytes, path: str) -> bytes:
    """Return the same bytes. If they are a TIFF's, `open_tiff` will look beside `path`."""
    if not re.match(SIGNATURE, data):
        return data
    data = _Located(data)
    data.path = path
    return data


@contextmanager
def open_tiff(source: bytes | str) -> Iterator[OpenTiff]:
    """Open a TIFF's bytes or path, together with any files that belong to it."""
    path = source if isinstance(source, str) else getattr(source, "path", None)
    with ExitStack() as stack:
        stream = source if isinstance(source, str) else io.BytesIO(source)
        file = stack.enter_context(tifffile.TiffFile(stream))
        parts, mask = _parts(file, Path(path)) if path else None, None
        if path and parts:
            file = stack.enter_context(tifffile.TiffFile(path, omexml=parts.xml, is_mmstack=False))
        for sidecar in (f"{path}.msk", f"{path}.MSK") if path else ():
            if _is_file(Path(sidecar)):
                mask = stack.enter_context(tifffile.TiffFile(sidecar)).pages.first
        yield OpenTiff(file, parts, mask)


def parts_of(source: bytes | str) -> Parts | None:
    """Return None for all but a readable part of an OME-TIFF in several files."""
    with suppress(Exception):  # whoever reads the pixels reports a faulty file
        if isinstance(source, str | _Located):
            with open_tiff(source) as opened:
                return opened.parts
    return None


def is_further_part(source: bytes | str) -> bool:
    """Return whether all of a file's planes belong to images that start in another file."""
    parts = parts_of(source)
    return parts is not None and not parts.is_first


def _parts(file: Any, path: Path) -> Parts | None:
    if not (file.is_ome and _OTHER_FILE.search(file.ome_metadata)):
        return None
    try:
        root = ElementTree.fromstring(file.ome_metadata)
        own_uuid, pointer = root.attrib.pop("UUID", None), root.find("{*}BinaryOnly")
        if pointer is not None:
            root = ElementTree.fromstring(
                _metadata_in(path.parent / pointer.attrib["MetadataFile"])
            )
    except (ElementTree.ParseError, KeyError, OSError):  # then its pages are read as they are
        return None

    def files_of(image: ElementTree.Element) -> list[str]:
        uuids = image.findall("{*}Pixels/{*}TiffData/{*}UUID")
        names = (path.name if u.text == own_uuid else u.get("FileName", "") for u in uuids)
        return list(dict.fromkeys(names)) or [path.name]

    def first_of(names: list[str]) -> str:
        return next(name for name in names if name == path.name or _is_file(path.parent / name))

    files = {image: files_of(image) for image in root.findall("{*}Image")}
    shared = [image for image in files if path.name in files[image]]
    if not shared or (pointer is None and all(names == [path.name] for names in files.values())):
        return None
    started = [image for image in shared if first_of(files[image]) == path.name]
    # tifffile would open every file that the XML names, which may be a whole plate's.
    root[:] = [each for each in root if each not in files or each in (started or shared)]
    root.attrib = {"UUID": own_uuid} if own_uuid else {}
    namespace = root.tag.rpartition("}")[0].lstrip("{")
    for element in root.iter():  # tifffile knows the XML by its closing tag, without a prefix
        element.tag = element.tag.removeprefix(f"{{{namespace}}}")
    is_whole = all(len(files[image]) == 1 for image in shared)
    return Parts(ElementTree.tostring(root, "unicode"), bool(started), is_whole)


def _metadata_in(path: Path) -> str | bytes:
    if not _is_file(path):
        raise FileNotFoundError(path)
    if path.suffix.lower() in (".ome", ".xml"):
        return path.read_bytes()
    with tifffile.TiffFile(path) as file:
        return file.ome_metadata or ""


def _is_file(path: Path) -> bool:
    try:
        return path.is_file()
    except OSError:  # a name that is too long, say
        return False
