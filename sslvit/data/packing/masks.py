"""Gives each listed image its mask, staged as a PNG of class numbers."""

from sslvit.data.labels import masking
from sslvit.data.labels.mask_sets import MaskFolder, MaskSet
from sslvit.data.labels.masking import Images
from sslvit.data.labels.notes import Notes
from sslvit.data.labels.options import LabelOptions
from sslvit.data.packing.listing import Listing
from sslvit.errors import InputError


def add_masks(listing: Listing, flags: LabelOptions, notes: Notes) -> list[str]:
    """Enter the masks of `--masks`, or else those that came with the images. Return the classes."""
    images = Images(listing.root, listing.in_order(), listing.paths_in_order())
    if flags.mask_paths:
        masks = masking.open_masks([images], flags)
        if not images.pairs:
            raise masking.no_mask_fits(masks, images)
        return _stage(listing, masks, images, flags, notes)
    images.pairs = listing.masks()
    names = list(images.pairs.values())
    masks = MaskFolder(str(listing.root), listing.raw_masks, names, flags.ignore_label)
    try:
        return _stage(listing, masks, images, flags, notes)
    except InputError as error:
        raise InputError(f"{error} To pack only the images, give --label-column none.") from None


def _stage(
    listing: Listing, masks: MaskSet, images: Images, flags: LabelOptions, notes: Notes
) -> list[str]:
    (reader,) = masking.check(masks, [images], flags, notes)

    def stage(image: int) -> tuple[int, str]:
        staged = f"{listing.scratch}/mask-{image}.png"
        reader.upright(image).save(staged)
        return image, staged

    listing.fill("mask", dict(masking.in_threads("Numbering masks", stage, sorted(reader.placed))))
    listing.fill("class", {})  # subfolders are no classes then
    title = "Images without a mask, packed without a label"
    notes.files("unlabelled", listing.without("mask"), title)
    return reader.numbering.classes
