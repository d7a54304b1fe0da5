"""Finds the masks that lie among a folder's images: by their names, and then by their pixels."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from sslvit.data.images.files import known_extensions, read_file
from sslvit.data.images.raster import Raster
from sslvit.data.images.reading import UnreadableImage, loaded, open_image, unreadable_on_error
from sslvit.data.sources import parallel
from sslvit.data.sources.mask_names import bare_stem, is_image_title, mask_words
from sslvit.errors import InputError, some_of
from sslvit.runtime.console import say

Names = Callable[[], Iterable[str]]  # gives the same names each time, so none need be in memory
Pairs = dict[str, str | None]  # each possible mask, with any image to compare it with
_LOSSLESS = {"png", "tif", "tiff", "bmp", "gif", "pgm", "npy"}
_SAMPLE = 8  # files that stand for all those named alike
_FEW_VALUES, _MAX_VALUES = 8, 1024  # a mask of instances has one for each
_SIDE = 512  # pixels that are looked at, along the longer side
_THREADS = 4


def find(root: Path, names: Names) -> list[str]:
    """Return those of the image files under `root` that are masks of the others."""
    marked: dict[str, tuple[str, ...]] = {}
    extensions = Counter[str]()
    for name in names():
        extensions[name[-4:]] += 1
        if words := mask_words(name):
            marked[name] = words
    images = _images_of(marked, names) if marked else {}
    # An ending of _L means "left" as often as "label", so it needs the same proof as none.
    pairs = {mask: image if marked[mask][-1] == "l" else None for mask, image in images.items()}
    if len(extensions) > 1:
        pairs = _of_one_stem(names, extensions.most_common(1)[0][0]) | pairs
    masks = _confirmed(root, pairs)
    if depths := [len(marked.get(images[mask], ())) for mask in masks if mask in images]:
        deepest = max(depths)  # the images too may lie in a folder such as segmentation/
        spare = (name for name, words in marked.items() if len(words) > deepest)
        masks += _confirmed(
            root, {n: None for n in spare if n not in pairs and "l" not in marked[n]}
        )
    return sorted(masks)


def say_left_out(name: str, masks: Sequence[str]) -> None:
    if masks:
        count = "1 mask is" if len(masks) == 1 else f"{len(masks):,} masks are"
        say(f"{count} left out of the images in {name}: {some_of(masks, 2)}. --masks reads them.")


def are_no_classes(subfolders: Sequence[str]) -> bool:
    """Return whether the subfolders that remain beside masks just hold the images."""
    return len(subfolders) == 1 or any(map(is_image_title, subfolders))


def looks_like_mask(path: str) -> bool:
    pixels = _pixels(path)
    return pixels is not None and _is_flat(pixels)


def _images_of(marked: dict[str, tuple[str, ...]], names: Names) -> dict[str, str]:
    """Pair each marked file with one of its stem whose name is less like a mask's."""
    stems = {name: bare_stem(name) for name in marked}
    plainest = dict.fromkeys(stems.values(), (np.inf, ""))
    for name in names():
        if (stem := stems.get(name) or bare_stem(name)) in plainest:
            plainest[stem] = min(plainest[stem], (len(marked.get(name, ())), name))
    best = {name: plainest[stem] for name, stem in stems.items()}
    return {name: image for name, (words, image) in best.items() if words < len(marked[name])}


def _of_one_stem(names: Names, commonest: str) -> Pairs:
    """Pair each lossless file with one that differs only in its extension, as a.png with a.jpg."""
    files = defaultdict(list)
    for name in names():
        if not name.endswith(commonest):
            files[_without_extension(name)].append(name)
    for name in names():
        if name.endswith(commonest) and (stem := _without_extension(name)) in files:
            files[stem].append(name)
    return {
        name: min(set(alike) - {name})
        for alike in files.values()
        if len(alike) > 1
        for name in alike
        if name.rpartition(".")[2].lower() in _LOSSLESS
    }


def _without_extension(name: str) -> str:
    stem = name.rpartition(".")[0] or name
    first, _, last = stem.rpartition(".")  # the mask of a.jpg may be a.jpg.png
    return first if first and last.lower() in known_extensions() else stem


def _confirmed(root: Path, pairs: Pairs) -> list[str]:
    """Return the files with a mask's pixels. Of those named alike, a sample that agrees decides."""

    def values_of(name: str) -> set[int] | None:
        """Return a mask's values, none for a picture, or None for an unreadable file."""
        if (pixels := _pixels(f"{root}/{name}")) is None:
            return None
        is_mask = _is_flat(pixels)
        if is_mask and pairs[name] and (image := _pixels(f"{root}/{pairs[name]}")) is not None:
            is_mask = _is_plainer(pixels, image)
        return set(np.unique(_codes(pixels)).tolist()) if is_mask else set()

    groups = defaultdict(list)
    for name in sorted(pairs):
        groups[mask_words(name), name.rpartition(".")[2].lower()].append(name)
    masks = []
    for group in groups.values():
        sample = group[:: -(-len(group) // _SAMPLE)]
        seen = [v for v in parallel.in_threads(values_of, sample, _THREADS) if v is not None]
        # Drawings are flat too, but unlike masks they have colours of their own.
        distinct = len(set().union(*seen))
        unrelated = sum(map(bool, seen)) > 1 and _FEW_VALUES < distinct == sum(map(len, seen))
        if unrelated or not any(seen):
            continue
        if all(seen):
            masks += group
        else:
            verdicts = parallel.in_threads(lambda name: bool(values_of(name)), group, _THREADS)
            masks += [name for name, is_mask in zip(group, verdicts, strict=True) if is_mask]
    return masks


def _pixels(path: str) -> NDArray | None:  # [h, w, bands]
    try:
        with unreadable_on_error():
            image = loaded(open_image(read_file(path))[0])
            values = image.values if isinstance(image, Raster) else np.asarray(image.convert("RGB"))
    except (UnreadableImage, InputError):
        return None
    step = -(-max(values.shape[:2]) // _SIDE)
    return np.nan_to_num(values[::step, ::step, :3].astype(float), posinf=0, neginf=0)


def _codes(pixels: NDArray) -> NDArray:  # [h, w], equal where the pixels are
    return pixels @ 256.0 ** np.arange(pixels.shape[2])


def _is_flat(pixels: NDArray) -> bool:
    """Return whether an image has few values, which fill areas, or else is black and white."""
    codes = _codes(pixels)
    values, counts = np.unique(codes, return_counts=True)
    if len(values) <= _FEW_VALUES:
        return True
    # Without the commonest value, since a scan may be mostly black.
    inner = codes[:-1, :-1]
    even = ((inner == codes[1:, :-1]) & (inner == codes[:-1, 1:]))[inner != values[counts.argmax()]]
    if len(values) <= _MAX_VALUES and even.sum() > 0.6 * even.size:
        return True
    # Smoothing or JPEG leaves greys along the outlines.
    white = (pixels.min(axis=2) >= 215).mean()
    grey = 1 - white - (pixels.max(axis=2) <= 40).mean()
    is_colourless = np.ptp(pixels, axis=2).max() < 16
    return (
        is_colourless and np.ptp(pixels) <= 255 and pixels.max() == 255 and grey < min(white, 0.1)
    )


def _is_plainer(pixels: NDArray, image: NDArray) -> bool:
    """Return whether `pixels` have fewer values than `image`, and are no copy of it."""
    if pixels.shape == image.shape:
        weights = [0.299, 0.587, 0.114] if image.shape[2] == 3 else np.ones(image.shape[2])
        ours, theirs = pixels @ weights, image @ weights  # JPEG keeps brightness best
        if np.abs(ours - theirs).mean() < 0.15 * ours.std():
            return False
    return len(np.unique(_codes(pixels))) < len(np.unique(_codes(image)))
