"""The resize and crop through which a backbone sees an image when it is scored."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import timm.data
from PIL import Image
from timm.data.transforms import str_to_interp_mode
from torch import Tensor
from torchvision.transforms import Compose
from torchvision.transforms.v2 import functional as tv

from sslvit.backbones.spec import BackboneSpec

_LONGEST = 64  # times the shorter side. Resizing a longer strip whole would take gigabytes.


def evaluation_view(spec: BackboneSpec) -> Callable[[Image.Image | Tensor], Tensor]:
    """Return the transform to [C, H, W] from 0 to 255 that matches the weights' own library."""
    if spec.view_by != "timm":
        view: Any = _TransformersView(spec)
    else:
        view = timm.data.create_transform(**spec.preprocessing(), normalize=False)
    return Compose([_middle_of_a_strip, view]) if spec.crop_mode == "center" else view


def _middle_of_a_strip(image: Any) -> Any:
    height, width = tv.get_size(image)
    longest = _LONGEST * min(height, width)
    if max(height, width) <= longest:
        return image
    return tv.center_crop(image, [min(height, longest), min(width, longest)])


@dataclass(frozen=True)
class _TransformersView:
    """transformers' view, which resizes tensors, not Pillow images, and rounds odd margins down."""

    spec: BackboneSpec

    def __call__(self, image: Image.Image | Tensor) -> Tensor:
        spec = self.spec
        height, width = spec.image_size
        full = [math.floor(side / spec.crop_pct) for side in spec.image_size]
        size = full[:1] if spec.crop_mode == "center" and height == width else full
        pixels = tv.pil_to_tensor(image) if isinstance(image, Image.Image) else image
        if spec.view_by == "dinov3":  # its processor does not round what it resizes
            pixels = pixels.float()
        pixels = tv.resize(pixels, size, str_to_interp_mode(spec.interpolation))
        top, left = (pixels.shape[1] - height) // 2, (pixels.shape[2] - width) // 2
        return pixels[:, top : top + height, left : left + width]
