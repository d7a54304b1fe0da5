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

from sslvit.data.images.files import MAX_BYTES, extension, is_clutter, known_extensions
from sslvit.data.sources.source import UNLABELLED
from sslvit.errors import require
from sslvit.runtime import seeds

Row = tuple[int, int, int, int]  # an image's offset, size, crc32 and label
_LABEL_FIELDS = ("label", "cls", "class", "class_id", "category")
_MAX_HEADER_BYTES = 1 << 20


@dataclass
class Findings:
    classes: dict[str, str] = field(default_factory=dict)  # the name of each label number
    without_image: list[str] = field(default_factory=list)
    several_images: list[str] = field(default_factory=list)


def samples_in(stream: IO[bytes], name: str, findings: Findings) -> Iterator[tuple[str, Row]]:
    def content(member: tarfile.TarInfo) -> bytes:
        return os.pread(stream.fileno(), member.size, member.offset_data)

    for key, members in _groups(stream, name, findings):
        note = _as_dict(content(members["json"])) if "json" in members else {}
        ours = list(note) == ["file", "class"] and isinstance(note["file"], str)  # from `pack`
        given = next((note[tag] for tag in _LABEL_FIELDS if note.get(tag) is not None), None)
        if "cls" in members:
            label, text = _label(content(members["cls"]).decode(errors="replace"), key, name)
            text = str(given) if ours else text
        else:
            label, text = _label(str(given) if type(given) in (str, int) else "", key, name)
        if label != UNLABELLED and findings.classes.setdefault(str(label), text) != text:
            raise ValueError(f"label {label} is both {findings.classes[str(label)]} and {text}")
        image = members["image"]
        row = image.offset_data, image.size, zlib.crc32(content(image)), label
        yield note["file"] if ours else key, row


def _label(text: str, key: str, name: str) -> tuple[int, str]:
    """A class's number and name. A name gets a number that is the same in every shard."""
    text = text.strip()
    require(len(text) <= 1000, f"The label of {key} in {name} is too long for a class's name.")
    if text in ("", "-1"):
        return UNLABELLED, ""
    if text.isdecimal() and int(text) < 2**30:
        return int(text), str(int(text))
    return 2**30 + seeds.derive(text) % 2**30, text


class _Member(tarfile.TarInfo):
    def _proc_member(self, archive: tarfile.TarFile) -> tarfile.TarInfo:
        # Before tarfile reads a long name or an extended header of that size into memory.
        self._check(MAX_BYTES if self.isreg() else _MAX_HEADER_BYTES)
        member = super()._proc_member(archive)  # type: ignore[misc]
        member._check(MAX_BYTES)
        return member

    def _check(self, most: int) -> None:
        if self.size > most:
            raise ValueError(f"its member {self.name[:200]} is larger than {most >> 20} MB")


def _groups(stream: IO[bytes], name: str, findings: Findings) -> Iterator[tuple[str, Any]]:
    """Each sample's key, and its members by extension, with the image as `image`."""
    with tarfile.open(fileobj=stream, mode="r:", tarinfo=_Member) as archive:
        members = archive.getmembers()
        # tarfile takes a cut or damaged header for the end of the archive.
        if os.pread(stream.fileno(), tarfile.BLOCKSIZE, archive.offset) != bytes(tarfile.BLOCKSIZE):
            raise ValueError(f"it is cut or damaged at byte {archive.offset:,}")

    files = (
        {"fname": member.name, "data": member, "__url__": name}
        for member in members
        if member.isreg() and not any(map(is_clutter, PurePosixPath(member.name).parts))
    )
    for group in group_by_keys(files):
        key = group["__key__"]
        suffixes = [suffix for suffix in group if extension(suffix) in known_extensions()]
        if not suffixes:
            findings.without_image.append(key)
        elif plain := [suffix for suffix in suffixes if "." not in suffix]:  # not `x.mask.png`
            yield key, group | {"image": group[plain[0]]}
        else:  # WebDataset ends a key at its first dot, so it takes `x.1.jpg` and `x.2.jpg` for one
            if len(suffixes) > 1:
                findings.several_images.append(key)
            for suffix in suffixes:
                image = group[suffix]
                stem = suffix.rpartition(".")[0] + "."
                own = {other.removeprefix(stem): member for other, member in group.items()}
                yield image.name.rpartition(".")[0], own | group | {"image": image}


def _as_dict(data: bytes) -> dict[str, Any]:
    try:
        note = json.loads(data)
    except (ValueError, RecursionError):
        return {}
    return note if isinstance(note, dict) else {}
