"""The interface of a set of masks, and the usual one: a folder of files named after the images."""

import os
import re
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Self

from sslvit.data.images.files import extension, is_image_file
from sslvit.data.labels import mask_classes
from sslvit.data.labels.mask_classes import MaskStats, Numbering
from sslvit.data.labels.mask_files import MaskFile, read_mask
from sslvit.data.labels.mask_shapes import Size
from sslvit.data.sources import masks_beside
from sslvit.data.sources.folder import split_of, walk
from sslvit.data.sources.mask_names import IMAGE_AFFIX, LAST_MASK_AFFIX, MASK_AFFIXES, stem
from sslvit.errors import InputError, require, some_of

_NO_AFFIX = re.compile("^")
# What is cut from the stems of masks and of images, in each round of matching.
_ROUNDS = (
    (_NO_AFFIX, _NO_AFFIX),
    (LAST_MASK_AFFIX, _NO_AFFIX),  # the mask of eye_L.png is eye_L_mask.png
    (MASK_AFFIXES, _NO_AFFIX),
    (MASK_AFFIXES, IMAGE_AFFIX),
)


class MaskSet(ABC):
    name: str  # for messages
    path: Path
    names: list[str]  # of the masks, with any folders

    @abstractmethod
    def pair(self, images: list[str], root: Path) -> dict[int, str]:
        """Return the masks of the images under `root` that have one, by place in `images`."""

    @abstractmethod
    def read(self, name: str, size: Size) -> MaskFile:
        """Return a mask or raise `UnreadableImage`. `size` is that of its image."""

    @abstractmethod
    def numbering(self, stats: MaskStats) -> Numbering:
        """Return the classes that the values in `stats` stand for."""

    def closeness(self, masks: Iterable[str], images: list[str], root: Path) -> dict[str, int]:
        """Rate how well each mask's folders go with `root`. Another split's are below zero."""
        here, there = root.resolve(), self.path.resolve()
        below = here.relative_to(os.path.commonpath([here, there])).as_posix()
        folders = {name.rpartition("/")[0] for name in images}
        ours = _folder_words(below) - set().union(*map(_folder_words, folders))
        splits = {word for word in ours if word.startswith("/")}

        def rate(folder: str) -> int:
            words = _folder_words(folder)
            theirs = {word for word in words if word.startswith("/")}
            return -1 if splits and theirs and not splits & theirs else len(words & ours)

        folder_of = {mask: mask.rpartition("/")[0] for mask in masks}
        rates = {folder: rate(folder) for folder in set(folder_of.values())}
        return {mask: rates[folder] for mask, folder in folder_of.items()}


class MaskFolder(MaskSet):
    def __init__(self, name: str, path: Path, names: list[str], ignore_label: str | None) -> None:
        self.name, self.path, self.names = name, path, names
        self._ignored = mask_classes.parse_ignore_label(ignore_label)

    @classmethod
    def listed(cls, paths: list[Path], images: Collection[str], ignore_label: str | None) -> Self:
        """List the masks under `paths`, without any photos, or the `images` (by resolved path)."""
        parent, prefixes = common_parent(paths)
        names = {
            prefix + name
            for path, prefix in zip(paths, prefixes, strict=True)
            for name in _list_masks(path, images)
        }
        return cls(" and ".join(map(str, paths)), parent, sorted(names), ignore_label)

    def read(self, name: str, size: Size) -> MaskFile:
        return read_mask(f"{self.path}/{name}")

    def numbering(self, stats: MaskStats) -> Numbering:
        return mask_classes.number_classes(stats, self._ignored, self.name)

    def pair(self, images: list[str], root: Path) -> dict[int, str]:
        masks = {name: stem(name) for name in self.names}
        if len(set(masks.values())) < len(masks):  # then a stem alone proves nothing
            rates = self.closeness(masks, images, root)
            best = max(0, *rates.values())
            masks = {name: masks[name] for name in masks if rates[name] == best}
        waiting = dict(enumerate(map(stem, images)))
        pairs: dict[int, str] = {}
        for mask_affix, image_affix in _ROUNDS:
            sides: dict[str, tuple[dict[int, str], list[str]]] = defaultdict(lambda: ({}, []))
            for image, text in waiting.items():
                sides[image_affix.sub("", text)][0][image] = images[image]
            for mask, text in masks.items():
                sides[mask_affix.sub("", text)][1].append(mask)
            for ours, theirs in sides.values():
                if ours and theirs:
                    for image, mask in self._pair_by_folder(ours, theirs).items():
                        pairs[image] = mask
                        del waiting[image], masks[mask]
        return pairs

    def _pair_by_folder(self, images: dict[int, str], masks: list[str]) -> dict[int, str]:
        """Pair the images and masks of one stem by the names of their folders."""
        if len(images) == len(masks) == 1:
            return dict(zip(images, masks, strict=True))
        ours = {image: name.split("/")[:-1] for image, name in images.items()}
        theirs = {mask: mask.split("/")[:-1] for mask in masks}
        shared = set().union(*ours.values()) & set().union(*theirs.values())
        sides: dict[tuple[str, ...], tuple[list[int], list[str]]] = defaultdict(lambda: ([], []))
        for image, parts in ours.items():
            sides[tuple(part for part in parts if part in shared)][0].append(image)
        for mask, parts in theirs.items():
            sides[tuple(part for part in parts if part in shared)][1].append(mask)
        pairs: dict[int, str] = {}
        for numbers, names in sides.values():
            if numbers and names and len(numbers) + len(names) > 2:
                raise InputError(
                    f"It is unclear which of the masks {some_of(names, 3)} in {self.name} belongs "
                    f"to which of the images {some_of(sorted(images[i] for i in numbers), 3)}. "
                    "Give each image one mask, in subfolders of the same names."
                )
            pairs |= dict(zip(numbers, names, strict=False))
        return pairs


def common_parent(paths: list[Path]) -> tuple[Path, list[str]]:
    """Return the folder that holds several paths, and the prefix that each gives its masks."""
    if len(paths) == 1:
        return paths[0], [""]
    absolute = [path.resolve() for path in paths]
    parent = Path(os.path.commonpath(absolute))
    return parent, ["".join(f"{x}/" for x in path.relative_to(parent).parts) for path in absolute]


def _list_masks(path: Path, images: Collection[str]) -> list[str]:
    files, others = list[str](), list[str]()
    for name, entry in walk(path):
        (files if is_image_file(entry.path) else others).append(name)
    if beside := masks_beside.find(path, lambda: files):
        rest = sorted(set(files) - set(beside))
        if not all(masks_beside.looks_like_mask(f"{path}/{name}") for name in rest[:3]):
            files = beside
    real = path.resolve()
    masks = [name for name in files if f"{real}/{name}" not in images]
    coco = sorted(f"{path}/{name}" for name in others if extension(name) == "json")
    hint = f" For COCO annotations, give their file, such as {coco[0]}." if coco else ""
    require(
        masks,
        f"Found no masks in {path}. Give --masks a folder that holds only them, or name each "
        f"after its image, as a_mask.png is after a.jpg.{hint}",
    )
    return masks


def _folder_words(folder: str) -> set[str]:
    """Return the parts of a path, and after a slash any split, which val and Validation share."""
    parts = [part for part in folder.split("/") if part not in ("", ".")]
    return {part.casefold() for part in parts} | {f"/{s}" for s in map(split_of, parts) if s}
