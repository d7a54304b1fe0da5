"""Finds and checks the masks of datasets, and reads them as class numbers when they are needed."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

import numpy as np
from PIL import Image

from sslvit.data.images.reading import UnreadableImage
from sslvit.data.labels import mask_shapes
from sslvit.data.labels.coco import CocoMasks
from sslvit.data.labels.mask_classes import MaskStats, Numbering
from sslvit.data.labels.mask_sets import MaskFolder, MaskSet
from sslvit.data.labels.mask_shapes import Shape
from sslvit.data.labels.notes import Notes
from sslvit.data.labels.options import LabelOptions
from sslvit.data.sources import parallel
from sslvit.data.sources.folder import ImageFolder
from sslvit.data.sources.source import Source, Subset
from sslvit.data.targets import UNLABELLED, Mask, Targets, commonest_class
from sslvit.errors import InputError, RunError, require, some_of
from sslvit.runtime import hardware
from sslvit.runtime.console import Progress

R = TypeVar("R")
_BATCH = 256


@dataclass
class Images:
    """A dataset's images, each known by its place in `names`."""

    root: Path
    names: list[str]
    files: list[str] | Source  # their paths, or else what holds their bytes
    pairs: dict[int, str] = field(default_factory=dict)  # the name of each one's mask


@dataclass(frozen=True)
class Reader:
    """Reads the masks of one dataset. It holds no pixels, and can be sent to a worker."""

    masks: MaskSet
    numbering: Numbering
    placed: dict[int, tuple[str, Shape]]  # each image's mask, with the size and turn that it needs

    def __call__(self, samples: Sequence[int]) -> Iterator[Mask]:
        return (np.array(self._at_image_size(sample)) for sample in samples)

    def upright(self, image: int) -> Image.Image:
        """Return an image's mask, at the scale at which it was drawn."""
        name, (size, turn) = self.placed[image]
        try:
            mask = Image.fromarray(self.numbering(self.masks.read(name, size)))
        except UnreadableImage as error:
            raise RunError(
                f"The mask {name} in {self.masks.name} can no longer be read: {error}. Restore it."
            ) from None
        return mask if turn is None else mask.transpose(turn)

    def commonest_class(self, image: int) -> int:
        return commonest_class(self._at_image_size(image).histogram())

    def _at_image_size(self, image: int) -> Image.Image:
        return self.upright(image).resize(self.placed[image][1].size, Image.Resampling.NEAREST)


def targets_of(sources: Sequence[Source], options: LabelOptions) -> Sequence[Targets | None]:
    """Return each source's masks, or None for one that none fits and that has masks of its own."""
    datasets, notes = list(map(_images_of, sources)), Notes()
    masks = open_masks(datasets, options)
    _give_shared_masks_one_owner(masks, sources, datasets)
    for source, images in zip(sources, datasets, strict=True):
        if not (images.pairs or (source.has_masks and any(each.pairs for each in datasets))):
            raise no_mask_fits(masks, images)
    found: list[Targets | None] = []
    for source, reader in zip(sources, check(masks, datasets, options, notes), strict=True):
        if not reader.placed:
            found.append(None)
            continue
        labels, masked = np.full(len(source), UNLABELLED, np.int64), sorted(reader.placed)
        labels[masked] = list(in_threads("Numbering masks", reader.commonest_class, masked))
        without = (key for sample, key in enumerate(source.keys()) if sample not in reader.placed)
        notes.files("unlabelled", without, f"Images in {source.name} without a mask or label")
        found.append(Targets.from_labels(source.name, reader.numbering.classes, labels, reader))
    return found


def open_masks(datasets: Sequence[Images], options: LabelOptions) -> MaskSet:
    """Open the masks that `options` name, and enter each dataset's `pairs`."""
    paths = options.mask_paths
    ours = [_outside(images, paths) for images in datasets]
    masks: MaskSet
    if paths[0].is_dir():
        files = set[str]()
        for images, names in zip(datasets, ours, strict=True):
            root = images.root.resolve()
            files.update(f"{root}/{name}" for name in names.values())
        masks = MaskFolder.listed(paths, files, options.ignore_label)
    else:
        masks = CocoMasks(paths, options.ignore_label)
    for images, names in zip(datasets, ours, strict=True):
        places, pairs = list(names), masks.pair(list(names.values()), images.root)
        images.pairs = {places[image]: mask for image, mask in pairs.items()}
    return masks


def no_mask_fits(masks: MaskSet, images: Images) -> InputError:
    is_cut = any("#y=" in name or "#frame=" in name for name in images.names[:1])
    cure = "Tiles get their masks from pack --tile --masks." if is_cut else "Give both one stem."
    return InputError(
        f"No mask in {masks.name} is named after an image of {images.root}. The images are called "
        f"{some_of(images.names, 2)}, and the masks {some_of(masks.names, 2)}. {cure}"
    )


def check(
    masks: MaskSet, datasets: Sequence[Images], options: LabelOptions, notes: Notes
) -> list[Reader]:
    """Check every mask that has an image, number the classes, and return a reader per dataset."""
    stats, unusable = MaskStats(), dict[str, str]()
    fitted = [_fit(masks, images, stats, unusable) for images in datasets]
    numbering = masks.numbering(stats)
    notes.reasons("unusable mask", dict(sorted(unusable.items())), "Masks that are left out")
    notes.files(
        "mask without an image", _spare(masks, datasets), f"Masks in {masks.name} without an image"
    )

    # Masks that fit in only one way tell how the others were drawn.
    votes = Counter(ways for fits in fitted for _, ways in fits.values())
    likelier = "stored" if votes["stored",] > votes["upright",] else "upright"
    chosen, doubtful, readers = options.mask_orientation or likelier, [], []
    for images, fits in zip(datasets, fitted, strict=True):
        placed = {}
        for image, (shape, ways) in sorted(fits.items()):
            is_stored = "stored" in ways and (len(ways) == 1 or chosen == "stored")
            placed[image] = images.pairs[image], shape if is_stored else shape._replace(turn=None)
            doubtful += [images.names[image]] * (len(ways) > 1)
        readers.append(Reader(masks, numbering, placed))
    if not options.mask_orientation:
        notes.files("doubtful orientation", sorted(doubtful), _doubt(chosen))
    return readers


def in_threads(title: str, job: Callable[[int], R], images: list[int]) -> Iterator[R]:
    with Progress(title, len(images)) as progress:
        for start in range(0, len(images), _BATCH):
            batch = images[start : start + _BATCH]
            yield from parallel.in_threads(job, batch, min(hardware.cores(), 8))
            progress.advance(len(batch))


def _images_of(source: Source) -> Images:
    whole, names = source, source.keys()
    while isinstance(whole, Subset):
        whole = whole.whole
    if type(whole) is ImageFolder:
        return Images(whole.root, names, [f"{whole.root}/{name}" for name in names])
    return Images(
        whole.root if isinstance(whole, ImageFolder) else Path(source.name), names, source
    )


def _outside(images: Images, masks: list[Path]) -> dict[int, str]:
    """Return the images' names, without those that lie in a subfolder that was given as masks."""
    root, folders = images.root.resolve(), (path.resolve() for path in masks)
    inner = tuple(f"{f.relative_to(root).as_posix()}/" for f in folders if root in f.parents)
    return {image: name for image, name in enumerate(images.names) if not name.startswith(inner)}


def _give_shared_masks_one_owner(
    masks: MaskSet, sources: Sequence[Source], datasets: Sequence[Images]
) -> None:
    """Let the folders decide where a mask fits different images of two datasets, or refuse."""
    for later in range(len(sources)):
        for earlier in range(later):
            both = earlier, later
            owners = [{mask: i for i, mask in datasets[n].pairs.items()} for n in both]
            if not (
                shared := sorted(owners[0].keys() & owners[1].keys(), key=owners[1].__getitem__)
            ):
                continue
            ids = [
                sources[n].sample_ids([owner[mask] for mask in shared])
                for n, owner in zip(both, owners, strict=True)
            ]
            rates = [masks.closeness(shared, datasets[n].names, datasets[n].root) for n in both]
            for mask in (shared[i] for i in np.flatnonzero(ids[0] != ids[1])):
                require(
                    rates[0][mask] != rates[1][mask],
                    f"{mask} in {masks.name} fits {datasets[later].names[owners[1][mask]]} in both "
                    f"{sources[earlier].name} and {sources[later].name}, which are different "
                    "images. Put each dataset's masks under its folder's name, as in train/0.png, "
                    "or pack each with its own masks.",
                )
                loser = int(rates[0][mask] > rates[1][mask])
                del datasets[both[loser]].pairs[owners[loser][mask]]


def _fit(
    masks: MaskSet, images: Images, stats: MaskStats, unusable: dict[str, str]
) -> dict[int, tuple[Shape, tuple[str, ...]]]:
    """Return each usable mask's image's shape and `orientations`. Add to `stats` and `unusable`."""
    paired, files, fits, faults = sorted(images.pairs), images.files, {}, {}
    shapes = {}
    if isinstance(files, Source):  # which is read in order, and by one thread
        with Progress("Measuring images", len(paired)) as progress:
            for image, data in zip(paired, files.iterate(paired), strict=True):
                try:
                    shapes[image] = mask_shapes.shape_of(data)
                except UnreadableImage as error:
                    faults[images.pairs[image]] = str(error)
                progress.advance(1)
        paired = list(shapes)

    def fit(image: int) -> MaskStats:
        try:
            if isinstance(files, list):
                shapes[image] = mask_shapes.shape_of_file(files[image])
            shape = shapes[image]
            mask = masks.read(images.pairs[image], shape.size)
            height, width = mask.values.shape
            fits[image] = shape, mask_shapes.orientations((width, height), shape, mask.tagged)
            return MaskStats.of(mask)
        except UnreadableImage as error:
            faults[images.pairs[image]] = str(error).partition("; a TIFF scene")[0]
            return MaskStats()

    for mask_stats in in_threads("Checking masks", fit, paired):
        stats.add(mask_stats)
        if len(stats.pixels) > 1 << 16:  # they will be refused, so memory need not fill
            break
    reasons = some_of([f"{name} ({why})" for name, why in sorted(faults.items())], 3)
    require(
        len(fits) > len(faults) or not faults,
        f"Most masks in {masks.name} cannot be used: {reasons}.",
    )
    unusable |= faults
    return fits


def _spare(masks: MaskSet, datasets: Sequence[Images]) -> list[str]:
    """Return the masks without an image, apart from those of another split."""
    spare = set(masks.names).difference(*(images.pairs.values() for images in datasets))
    rates = [masks.closeness(spare, images.names, images.root) for images in datasets]
    return sorted(mask for mask in spare if any(rate[mask] >= 0 for rate in rates))


def _doubt(chosen: str) -> str:
    if chosen == "stored":
        taken, other = "the stored pixels, as other masks here do", "upright"
    else:
        taken, other = "the upright picture", "stored"
    return (
        "Some masks fit their photos both before and after the EXIF rotation, and are taken to "
        f"follow {taken}. If they do not, give --mask-orientation {other}. The photos"
    )
