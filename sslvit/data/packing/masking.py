"""Finds each image's mask, checks it, and stages it as a PNG of class numbers."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

from PIL import Image

from sslvit.data.images.files import is_image_file, is_image_name, read_file
from sslvit.data.images.reading import UnreadableImage, open_image, turn_of, unreadable_on_error
from sslvit.data.packing import mask_classes
from sslvit.data.packing.listing import Listing
from sslvit.data.packing.mask_classes import Census
from sslvit.data.packing.mask_files import read_mask
from sslvit.data.packing.notes import Notes
from sslvit.data.packing.scenes import open_scenes
from sslvit.data.sources import parallel
from sslvit.data.sources.folder import walk
from sslvit.errors import InputError, require, some_of
from sslvit.runtime import hardware
from sslvit.runtime.console import Progress

R = TypeVar("R")
_MASK_WORDS = r"masks?|l|gt|seg|segmentation|labels?|labelids|anno?t?|annotation|gtfine_labelids"
_MASK_AFFIX = re.compile(rf"([_. -]({_MASK_WORDS}))+$|^(mask|gt|seg|label)[_-]")
_IMAGE_AFFIX = re.compile(r"[_. -](image|img|sat|rgb|leftimg8bit)$|^(image|img)[_-]")
_TURNS_SIDES = {Image.Transpose[n] for n in ("ROTATE_90", "ROTATE_270", "TRANSPOSE", "TRANSVERSE")}
_AT_ONCE = 256


def add_masks(listing: Listing, folder: Path, ignore: int | str | None, notes: Notes) -> list[str]:
    """Returns the classes."""
    ignored = mask_classes.ignored_value(ignore)
    names = listing.in_order()
    root, below = listing.root.resolve(), folder.resolve()
    images = {f"{root}/{name}" for name in names}  # which may lie inside the folder of masks
    files = (name for name, entry in walk(folder) if is_image_file(entry.path))
    masks = sorted(name for name in files if f"{below}/{name}" not in images)
    pairs = _pairs(names, masks, folder)
    require(
        pairs,
        f"No mask in {folder} is named after an image. The images are called {some_of(names, 2)}, "
        f"and the masks {some_of(masks, 2) or 'are missing'}. Give both the same stem.",
    )
    paths = listing.paths_in_order()
    turns: dict[int, Image.Transpose | None] = {}  # for each mask that can be used
    unusable: dict[str, str] = {}

    def look(image: int) -> Census:
        try:
            mask = read_mask(f"{folder}/{pairs[image]}")
            turns[image] = _turn_to_fit(mask.values.shape[::-1], paths[image])
            return Census.of(mask)
        except UnreadableImage as error:
            unusable[pairs[image]] = str(error).partition("; a TIFF scene")[0]
            return Census()

    census = Census()
    for found in _each("Checking masks", look, sorted(pairs)):
        census.add(found)
        if len(census.pixels) > 1 << 16:  # they will be refused, so memory need not fill
            break
    unusable = dict(sorted(unusable.items()))
    reasons = some_of([f"{name} ({why})" for name, why in unusable.items()], 3)
    require(len(turns) > len(unusable), f"Most masks in {folder} cannot be used: {reasons}.")
    numbering = mask_classes.numbering(census, ignored, str(folder))

    def stage(image: int) -> tuple[int, str]:
        mask = Image.fromarray(numbering(read_mask(f"{folder}/{pairs[image]}")))
        staged, turn = f"{listing.scratch}/mask-{image}.png", turns[image]
        (mask if turn is None else mask.transpose(turn)).save(staged)
        return image, staged

    notes.reasons("unusable mask", unusable, "Masks that are left out")
    spare = sorted(set(masks) - set(pairs.values()))
    notes.files("mask without an image", spare, f"Masks in {folder} without an image")
    listing.fill("mask", dict(_each("Numbering masks", stage, sorted(turns))))
    title = "Images without a mask, packed without a label"
    notes.files("unlabelled", listing.without("mask"), title)
    return numbering.classes


def _each(title: str, job: Callable[[int], R], images: list[int]) -> Iterator[R]:
    with Progress(title, len(images)) as progress:
        for start in range(0, len(images), _AT_ONCE):
            some = images[start : start + _AT_ONCE]
            yield from parallel.in_threads(job, some, min(hardware.cores(), 8))
            progress.advance(len(some))


def _pairs(images: list[str], masks: list[str], folder: Path) -> dict[int, str]:
    """By stem: as it is, then without a mask's affix, then without an image's too."""
    pairs: dict[int, str] = {}
    for step in range(3):
        used = set(pairs.values())
        sides: dict[str, tuple[list[int], list[str]]] = defaultdict(lambda: ([], []))
        for image in set(range(len(images))) - set(pairs):
            stem = _stem(images[image])
            sides[_IMAGE_AFFIX.sub("", stem) if step > 1 else stem][0].append(image)
        for mask in sorted(set(masks) - used):
            sides[_MASK_AFFIX.sub("", _stem(mask)) if step else _stem(mask)][1].append(mask)
        for some, theirs in sides.values():
            if some and theirs:
                pairs |= _by_folders({image: images[image] for image in some}, theirs, folder)
    return pairs


def _stem(name: str) -> str:
    stem = unicodedata.normalize("NFC", name.rpartition("/")[2]).casefold()
    while is_image_name(stem):  # the mask of a.jpg may be a.jpg.png
        stem = stem.rpartition(".")[0]
    return stem


def _by_folders(images: dict[int, str], masks: list[str], folder: Path) -> dict[int, str]:
    """Among files of one stem, those belong together whose folders are the same."""
    if len(images) == len(masks) == 1:
        return dict(zip(images, masks, strict=True))
    folders = [{name: name.split("/")[:-1] for name in side} for side in (images.values(), masks)]
    known = set.intersection(
        *({part for parts in side.values() for part in parts} for side in folders)
    )
    sides: dict[tuple[str, ...], tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
    for number, side in enumerate(folders):
        for name, parts in side.items():
            sides[tuple(part for part in parts if part in known)][number].append(name)
    mask_of: dict[str, str] = {}
    for some, theirs in sides.values():
        if some and theirs and len(some) + len(theirs) > 2:
            raise InputError(
                f"It is unclear which of the masks {some_of(theirs, 3)} in {folder} belongs to "
                f"which of the images {some_of(sorted(some), 3)}. Give each image one mask, in "
                "subfolders of the same names."
            )
        mask_of |= dict(zip(some, theirs, strict=False))
    return {image: mask_of[name] for image, name in images.items() if name in mask_of}


def _turn_to_fit(size: tuple[int, ...], path: str) -> Image.Transpose | None:
    """A mask may have been drawn on a photo as it is stored, and not as it is shown."""
    (width, height), turn = _stored_size(path)
    upright = (height, width) if turn in _TURNS_SIDES else (width, height)
    if _same_shape(size, upright):
        return None
    if _same_shape(size, (width, height)):
        return turn
    raise UnreadableImage(f"{size[0]} x {size[1]}, and its image is {upright[0]} x {upright[1]}")


def _stored_size(path: str) -> tuple[tuple[int, int], Image.Transpose | None]:
    with unreadable_on_error():
        if not read_file(path, 2).startswith((b"II", b"MM")):  # a TIFF may be too large to read
            image = open_image(read_file(path))[0]
            if isinstance(image, Image.Image):
                return image.size, turn_of(image)
        with open_scenes(path) as scenes:
            if len(scenes) > 1:
                raise UnreadableImage("its image is a stack of frames")
            return (scenes[0].width, scenes[0].height), None


def _same_shape(a: tuple[int, ...], b: tuple[int, ...]) -> bool:
    """At any scale, to within the rounding of the smaller."""
    (width, height), (wide, high) = sorted([a, b])
    return abs(width * high - height * wide) < max(wide, high)
