"""The description of a backbone apart from its weights, which is stored with them."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import Tensor, nn

from sslvit.errors import InputError, require, some_of

Size = tuple[int, int]  # height, width
# `mean_norm` has its final norm after the mean. `own` is whatever timm's head does, and marks a
# model that no special family takes.
Pool = Literal["cls", "mean", "mean_norm", "own"]
PositionResize = Literal["bicubic", "offset", "antialias", "geometric"]

MAX_SIDE = 8192  # pixels
SCALE_FIELDS = ("value_range", "bands", "band_ranges", "band_colours")  # how a file is read


@dataclass(frozen=True)
class BackboneSpec:
    architecture: str  # a timm name
    args: dict[str, Any]  # for timm's constructor, where they differ from the name's
    image_size: Size
    pool: Pool
    mean: tuple[float, ...] = IMAGENET_DEFAULT_MEAN
    std: tuple[float, ...] = IMAGENET_DEFAULT_STD
    crop_pct: float = 0.875
    crop_mode: str = "center"
    interpolation: str = "bicubic"
    value_range: tuple[float, ...] | None = None  # of black and white in files past 8 bits
    bands: tuple[int, ...] | None = None  # of a file, from 1, if not its first
    band_ranges: tuple[tuple[float, ...], ...] | None = None  # black and white of each channel
    # "red", "green", "blue" or "" for each band of the files that those two were fitted to.
    band_colours: tuple[str, ...] | None = None
    eight_bit: bool = False  # stored at version 1, when every image was seen in 8 bits
    stretch: bool = False  # whether training images are stretched to the shape of `image_size`
    view_by: Literal["timm", "transformers", "dinov3"] = "timm"  # they round differently
    position_resize: PositionResize = "bicubic"
    eps: float | None = None  # of the norms, where it is not the architecture's
    classes: tuple[str, ...] = ()  # of the head, if it has one
    task: str = "classification"  # the name of the head's `Task`, such as "tags" or "masks"
    attentive: bool = False  # whether the head pools the patches by an attention of its own
    decoder: bool = False  # whether the head is a `MaskDecoder`, for windows of `image_size`
    zoom: float = 1.0  # by which a decoder's windows are enlarged
    min_region: int = 1  # pixels, under which a decoder's regions are dropped

    @property
    def channels(self) -> int:
        return len(self.mean)

    @property
    def input_size(self) -> tuple[int, int, int]:
        return self.channels, *self.image_size

    @property
    def predicts_masks(self) -> bool:
        return self.task == "masks"

    @property
    def linear_outputs(self) -> int:
        """The outputs of timm's own head, which a model with a decoder goes without."""
        return 0 if self.decoder else len(self.classes)

    def changed(self, **changes: Any) -> "BackboneSpec":
        """Return a copy with those fields replaced, and refuse a mean or std that does not fit."""
        spec = replace(self, **changes)
        if not spec.classes:  # the task is the head's, and goes with it
            spec = replace(spec, task=BackboneSpec.task, decoder=False)
        spec = spec if spec.decoder else replace(spec, zoom=1.0, min_region=1)
        channels = len(changes.get("band_ranges") or self.mean)
        require(
            len(spec.mean) == len(spec.std) == channels,
            f"backbone.mean and backbone.std need one number per channel, and this model has "
            f"{channels}.",
        )
        return spec

    def seen_whole(self) -> "BackboneSpec":
        """Return a copy whose evaluation view stretches the image and crops nothing."""
        return replace(self, crop_mode="squash", crop_pct=1.0)

    def with_scale_of(self, other: "BackboneSpec") -> "BackboneSpec":
        """Return a copy that reads the same bands as `other`, with the same black and white."""
        return replace(self, **{key: getattr(other, key) for key in SCALE_FIELDS})

    def decoding(self) -> dict[str, Any]:
        """Return the arguments of the `Decoder` that turns a file into this model's pixels."""
        keys = ("channels", "value_range", "bands", "band_ranges", "mean")
        return {key: getattr(self, key) for key in keys}

    def preprocessing(self) -> dict[str, Any]:
        """Return the evaluation view as arguments of timm's `create_transform`."""
        return {
            "input_size": self.input_size,
            "interpolation": self.interpolation,
            "crop_pct": self.crop_pct,
            "crop_mode": self.crop_mode,
            "mean": self.mean,
            "std": self.std,
        }


def height_and_width(size: int | str | list[int] | Size) -> Size:
    """Parse and check an image size: one number, a pair, or text such as 224 or 224x320."""
    if isinstance(size, str):
        sides = re.fullmatch(r"\s*(-?\d+)(?:\s*[xX\u00d7]\s*(-?\d+))?\s*", size)
        if sides is None:
            raise InputError(f"An image size is N or HxW, such as 224 or 224x320, not {size!r}.")
        size = int(sides[1]), int(sides[2] or sides[1])
    height, width = (size, size) if isinstance(size, int) else size
    require(min(height, width) > 0, f"The image size must be positive, not {size}.")
    require(max(height, width) <= MAX_SIDE, f"The image size is at most {MAX_SIDE:,}, not {size}.")
    return height, width


def load_strictly(net: nn.Module, given: dict[str, Tensor]) -> None:
    needed = net.state_dict()
    misshapen = [name for name, t in needed.items() if given.get(name, t).shape != t.shape]
    faults = {
        "Missing": sorted(needed.keys() - given.keys()),
        "Left over": sorted(given.keys() - needed.keys()),
        "Of the wrong shape": misshapen,
    }
    details = [f"{fault}: {some_of(names)}." for fault, names in faults.items() if names]
    require(not details, " ".join(["The weights do not fit their architecture.", *details]))
    net.load_state_dict(given)


def check_side(side: int, works: Callable[[int], bool], why: str, cure: str = "") -> None:
    """Refuse an image side for which `works` is false, and name the nearest that work."""
    if not works(side):
        smaller, larger = range(side, 0, -1), range(side, side + 4096)
        nearest = [next(filter(works, sides), None) for sides in (smaller, larger)]
        choices = " or ".join(str(choice) for choice in nearest if choice)
        raise InputError(f"An image size of {side} {why}. Use {choices}{cure}.")
