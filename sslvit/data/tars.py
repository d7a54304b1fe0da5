"""Finding the images and labels in a WebDataset tar. No other member is ever decoded."""

import json
import os
import tarfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import IO, Any

from webdataset.tariterators import group_by_keys

from sslvit.data import images
from sslvit.data.source import UNLABELLED
from sslvit.errors import require

Row = tuple[int, int, int, int]  # an image's offset, size, crc32 and label


@dataclass
class Findings:
    classes: dict[str, str] = field(default_factory=dict)  # the name of each label number
    without_image: list[str] = field(default_factory=list)
    several_images: list[str] = field(default_factory=list)


def samples_in(stream: IO[bytes], name: str, findings: Findings) -> Iterator[tuple[str, Row]]:
    def content(member: tarfile.TarInfo) -> bytes:
        return os.pread(stream.fileno(), member.size, member.offset_data)

    for key, members in _groups(stream, name, findings):
        text = content(members["cls"]).strip() if "cls" in members else b"-1"
        require(
            text == b"-1" or (text.isdigit() and int(text) < 2**31),
            f"The label of {key} in {name} is {text[:20]!r}. A .cls member holds a class number.",
        )
        label, image = int(text), members["image"]
        ours = _as_packed(content(members["json"])) if "json" in members else {}
        if label != UNLABELLED:
            findings.classes[str(label)] = ours.get("class") or str(label)
        row = image.offset_data, image.size, zlib.crc32(content(image)), label
        yield ours.get("file", key), row


def _groups(stream: IO[bytes], name: str, findings: Findings) -> Iterator[tuple[str, Any]]:
    """Each sample's key, and its members by extension, with the picture as `image`."""
    with tarfile.open(fileobj=stream, mode="r:") as archive:
        members = archive.getmembers()
        # tarfile takes a cut or damaged header for the end of the archive.
        if os.pread(stream.fileno(), tarfile.BLOCKSIZE, archive.offset) != bytes(tarfile.BLOCKSIZE):
            raise ValueError(f"it is cut or damaged at byte {archive.offset:,}")

    files = (
        {"fname": member.name, "data": member, "__url__": name}
        for member in members
        if member.isreg() and not any(map(images.is_clutter, PurePosixPath(member.name).parts))
    )
    for group in group_by_keys(files):
        key = group["__key__"]
        fields = [each for each in group if images.extension(each) in images.EXTENSIONS]
        if not fields:
            findings.without_image.append(key)
        elif plain := [each for each in fields if "." not in each]:  # `x.jpg`, not `x.mask.png`
            yield key, group | {"image": group[plain[0]]}
        else:  # WebDataset ends a key at its first dot, so it takes `x.1.jpg` and `x.2.jpg` for one
            findings.several_images += [key] if len(fields) > 1 else []
            for each in fields:
                stem = each.rpartition(".")[0] + "."
                own = {other.removeprefix(stem): member for other, member in group.items()}
                yield group[each].name.rpartition(".")[0], own | group | {"image": group[each]}


def _as_packed(data: bytes) -> dict[str, Any]:
    """The file and class names that `pack` stores with a sample; nothing for other JSON."""
    try:
        note = json.loads(data)
    except (ValueError, RecursionError):
        return {}
    ours = isinstance(note, dict) and list(note) == ["file", "class"]
    return note if ours and all(isinstance(note[key] or "", str) for key in note) else {}
