"""Points out what is probably not as the user meant in a folder of images."""

import re
from collections.abc import Iterable, Sequence

from sslvit.data.images.files import is_sidecar
from sslvit.errors import some_of
from sslvit.runtime.console import warn

_SPLITS = {"train", "training", "val", "valid", "validation", "test"}
_MASK = re.compile(
    r"(^|/)(\w*[_-])?(masks?|labels|annotations|gt|ground_truth|segmentations?)/"
    r"|[_.-](mask|seg|segmentation|gt|label|labelids)\.\w+$",
    re.IGNORECASE,
)


def review(name: str, images: Iterable[str], others: Sequence[str], classes: Sequence[str]) -> None:
    """`classes` are its first level of subfolders, if those give the labels."""
    if left_out := [file for file in others if not is_sidecar(file)]:
        warn(f"Left out of {name}, as no image that sslvit can read: {some_of(left_out)}.")
    if classes and {subfolder.lower() for subfolder in classes} <= _SPLITS:
        warn(
            f"{name} has the subfolders {some_of(classes)}, which are used as one dataset. If they "
            "are splits, give each one on its own."
        )
    total, masks = 0, []
    for total, file in enumerate(images, 1):  # noqa: B007
        if _MASK.search(file):
            masks.append(file)
    if total / 20 < len(masks) < total:  # a stray ski_mask.jpg is a photo
        warn(
            f"Some images in {name} are named like masks, and are used like the others: "
            f"{some_of(masks, 3)}. If they are masks, move them out."
        )


def warn_if_several_splits(name: str, files: Sequence[str]) -> None:
    if len(set(re.findall(r"(?<![a-z])(train|val|test)", " ".join(files).lower()))) > 1:
        warn(
            f"{name} has files of several splits. To take one, give a pattern such as "
            "'*train*.tar', or put it in a folder of its own."
        )
