"""What a file's name says of whether it is a mask, and of which image."""

import functools
import re
import unicodedata

from sslvit.data.images.files import known_extensions

_WORDS = r"masks?|l|gt|seg|segmentation|labels?|labelids|anno?t?|annotation|gtfine_labelids"
_PREFIXES = tuple(word + mark for word in ("mask", "gt", "seg", "label") for mark in "_-")
LAST_MASK_AFFIX = re.compile(rf"[_. -]({_WORDS})$")
MASK_AFFIXES = re.compile(rf"([_. -]({_WORDS}))+$|^({'|'.join(_PREFIXES)})")
IMAGE_AFFIX = re.compile(r"[_. -](image|img|sat|rgb|leftimg8bit)$|^(image|img)[_-]")
_ENDING = re.compile(rf"[_. -]((?:{_WORDS})(?:[_. -](?:{_WORDS}))*|mask_\d)\.\w+$")
_MASK_TITLE = re.compile(
    r"(?<![a-z])(masks?|labels?|ann|annots?|annotations?|gts?|gtfine|ground.?truths?|trimaps?"
    r"|segs?|segmentations?|segmaps?|labelmaps?)(?![a-z])"
)
_IMAGE_TITLE = re.compile(r"(?<![a-z])(images?|imgs?|photos?|pixel.?values)(?![a-z])")


def stem(name: str) -> str:
    text = unicodedata.normalize("NFC", name.rpartition("/")[2]).casefold()
    # The mask of a.jpg may be a.jpg.png.
    while (parts := text.rpartition("."))[0] and parts[2] in known_extensions():
        text = parts[0]
    return text


def bare_stem(name: str) -> str:
    """Return the stem that an image and its mask share."""
    return IMAGE_AFFIX.sub("", MASK_AFFIXES.sub("", stem(name)))


def mask_words(name: str) -> tuple[str, ...]:
    """Return the folders and affixes in a file's relative name that are usual for masks."""
    folder, _, file = name.rpartition("/")
    words, file = _mask_folders(folder), file.lower()
    if ending := _ENDING.search(file):
        words += tuple(re.split(r"[_. -]", ending[1]))
    return (*words, "prefix") if file.startswith(_PREFIXES) else words


def is_mask_title(title: str) -> bool:
    """Return whether a folder or column is called like masks, or like SegmentationClass."""
    return bool(_MASK_TITLE.search(spaced(title)))


def is_image_title(title: str) -> bool:
    return bool(_IMAGE_TITLE.search(spaced(title)))


def spaced(title: str) -> str:
    """Return a title in lower case, with a space between the words of camel case."""
    return re.sub(r"(?<=[a-zA-Z])(?=[A-Z][a-z])|(?<=[a-z])(?=[A-Z])", " ", title).lower()


@functools.lru_cache(4096)
def _mask_folders(folder: str) -> tuple[str, ...]:
    if not re.search("mask|label|ann|gt|truth|trimap|seg", folder.lower()):  # for speed alone
        return ()
    return tuple(f"{part}/" for part in folder.split("/") if is_mask_title(part))
