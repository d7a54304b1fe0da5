"""Finding the images and labels in a WebDataset tar. No other member is ever decoded."""

import json
import os
import posixpath
import tarfile
import zlib
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import IO, NamedTuple

from webdataset.tariterators import base_plus_ext

from sslvit.data.images.files import MAX_BYTES, extension, is_clutter, is_sidecar, known_extensions
from sslvit.data.images.formats.pillow import Pillow
from sslvit.data.targets import UNLABELLED
from sslvit.errors import require
from sslvit.runtime import seeds
from sslvit.runtime.storage import Json

Row = tuple[int, int, int, int]  # an image's offset, size, crc32 and label
MASK = "mask.png"  # the member, in tars from `pack`
_LABEL_FIELDS = ("label", "cls", "class", "class_id", "category")
_MAX_HEADER_BYTES = 1 << 20
_MAX_LINKS = 8  # in a row
_PHOTOS = frozenset(Pillow.extensions) | {"tif", "tiff"}
Group = dict[str, tarfile.TarInfo]  # the members of one key, by what follows its first dot
Keyed = tuple[str, Group]  # a key and its members


@dataclass
class Findings:
    classes: dict[str, str] = field(default_factory=dict)  # the name of each label number
    remarks: dict[str, list[str]] = field(default_factory=dict)  # each warning's members
    has_masks: bool = False
    has_numbers: bool = False

    def note(self, remark: str, member: str) -> None:
        self.remarks.setdefault(remark, []).append(member)


class TarSample(NamedTuple):
    key: str
    row: Row
    group: str
    mask: Row  # of size 0, if it has none
    numbers: str  # see `encode_numbers`


def samples_in(stream: IO[bytes], name: str, findings: Findings) -> Iterator[TarSample]:
    """Yield the samples of an uncompressed tar, and note classes and oddities in `findings`."""

    def content(member: tarfile.TarInfo) -> bytes:
        return os.pread(stream.fileno(), member.size, member.offset_data)

    def row_of(member: tarfile.TarInfo | None, label: int) -> Row:
        if member is None:
            return 0, 0, 0, label
        return member.offset_data, member.size, zlib.crc32(content(member)), label

    def metadata_of(members: Group) -> tuple[Json, bool]:
        """Return a sample's JSON member, and whether `pack` wrote it."""
        meta = _json_object(content(members["json"])) if "json" in members else {}
        return meta, list(meta)[:2] == ["file", "class"] and isinstance(meta["file"], str)

    groups = _group_by_key(_list_files(stream, findings), findings)
    for _, members in groups:
        meta, packed = metadata_of(members) if MASK in members else ({}, False)
        if packed and isinstance(classes := meta.get("mask_classes"), list):
            members["our mask"] = members.pop(MASK)  # so that it is not taken for an image
            findings.classes.update((str(i), str(text)) for i, text in enumerate(classes))
            findings.has_masks = True

    for key, members in _find_samples(groups, findings):
        meta, packed = metadata_of(members)
        given = next((meta[field] for field in _LABEL_FIELDS if meta.get(field) is not None), None)
        if "cls" in members:
            label, text = _parse_label(content(members["cls"]).decode(errors="replace"), key, name)
            text = str(given) if packed else text
        elif isinstance(given, list | dict):
            label, text = UNLABELLED, ""
            findings.note("JSON labels that are no single value, and are not used", key)
        else:
            whole = isinstance(given, int | float) and float(given).is_integer()  # 2.0, true
            label, text = _parse_label(str(int(given) if whole else given or ""), key, name)  # type: ignore[arg-type]
        if label != UNLABELLED and findings.classes.setdefault(str(label), text) != text:
            raise ValueError(f"label {label} is both {findings.classes[str(label)]} and {text}")
        key, group = (meta["file"], str(meta.get("group", ""))) if packed else (key, "")
        mask = row_of(members.get("our mask"), label)
        numbers = meta.get("numbers") if packed else None
        findings.has_numbers |= bool(numbers)
        yield TarSample(
            key,
            row_of(members["image"], label),
            group,
            mask,
            json.dumps(numbers) if numbers else "",
        )


def _parse_label(text: str, key: str, name: str) -> tuple[int, str]:
    """Return a class's number and name. A name gets the same number in every shard."""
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


def _list_files(stream: IO[bytes], findings: Findings) -> list[tuple[str, tarfile.TarInfo]]:
    """Return each file's name and the member that holds its bytes: for a link, its target."""
    with tarfile.open(fileobj=stream, mode="r:", tarinfo=_Member) as archive:
        members = archive.getmembers()
        # tarfile takes a cut or damaged header for the end of the archive.
        if os.pread(stream.fileno(), tarfile.BLOCKSIZE, archive.offset) != bytes(tarfile.BLOCKSIZE):
            raise ValueError(f"it is cut or damaged at byte {archive.offset:,}")

    by_name, files = {posixpath.normpath(member.name): member for member in members}, []
    for member in members:
        if member.isdir() or any(map(is_clutter, PurePosixPath(member.name).parts)):
            continue
        target: tarfile.TarInfo | None = member
        for _ in range(_MAX_LINKS):
            if target and (target.islnk() or target.issym()):
                folder = posixpath.dirname(target.name) if target.issym() else ""
                target = by_name.get(posixpath.normpath(posixpath.join(folder, target.linkname)))
        if target and target.isreg():
            files.append((member.name, target))
        else:
            findings.note("links that lead to no file in it, which are left out", member.name)
    return files


def _group_by_key(files: list[tuple[str, tarfile.TarInfo]], findings: Findings) -> list[Keyed]:
    """Group members by WebDataset's key, which ends at the first dot, even if they lie apart."""
    groups, latest = list[Keyed](), dict[str, Group]()
    for name, member in files:
        key, suffix = base_plus_ext(name)
        if key is None:
            if not is_sidecar(name):
                findings.note("members without an extension, which are left out", name)
            continue
        middle, dot, last = suffix.rpartition(".")
        suffix = middle + dot + last.lower()  # the middle may be part of a sample's key
        repeated = suffix in latest.get(key, ())
        if repeated:
            findings.note("names that come twice, each time as a sample", name)
        if repeated or key not in latest:
            latest[key] = {}
            groups.append((key, latest[key]))
        latest[key][suffix] = member
    return groups


def _find_samples(groups: list[Keyed], findings: Findings) -> Iterator[Keyed]:
    """Yield each sample's key and members, with its image under "image"."""
    # What every key has beside its image, as in x.jpg with x.png, is a mask or the like.
    everywhere = set.intersection(*(set(group) for _, group in groups)) if groups else set()
    for key, group in groups:
        images = [suffix for suffix in group if extension(suffix) in known_extensions()]
        plain = sorted((s for s in images if "." not in s), key=lambda s: s not in _PHOTOS)
        if not images:
            findings.note("entries without an image, which are left out", key)
        if plain:
            yield key, group | {"image": group[plain[0]]}
        by_middle: dict[str, Group] = defaultdict(dict)  # x.1.jpg and x.1.cls belong together
        for suffix, member in group.items():
            middle, _, last = suffix.rpartition(".")
            by_middle[middle][last] = member
        for suffix in images:
            if suffix in plain[:1]:
                continue
            middle = suffix.rpartition(".")[0]
            own = by_middle[middle] if middle else {}
            is_sample = middle.isdecimal() or "cls" in own or (not middle and suffix in _PHOTOS)
            if plain and (suffix in everywhere or not is_sample) and "cls" not in own:
                findings.note(
                    "files beside an image of the same key, which are left out", f"{key}.{suffix}"
                )
                continue
            if len(images) > 1:
                findings.note("several images under one key, each now a sample", f"{key}.{suffix}")
            yield f"{key}.{middle or suffix}", by_middle[""] | own | {"image": group[suffix]}


def _json_object(data: bytes) -> Json:
    try:
        content = json.loads(data)
    except (ValueError, RecursionError):
        return {}
    return content if isinstance(content, dict) else {}
