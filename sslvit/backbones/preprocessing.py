"""How a backbone sees an image when it is scored."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import timm.data
from PIL import Image
from timm.data.transforms import str_to_interp_mode
from torch import Tensor
from torchvision.transforms.v2 import functional as tv

from sslvit.backbones.spec import BackboneSpec


def evaluation_view(spec: BackboneSpec) -> Callable[[Image.Image], Tensor]:
    """To [C, H, W] uint8, with the very pixels that the weights' own library would give."""
    if spec.view_by == "transformers":
        return _TransformersView(spec)
    return timm.data.create_transform(**spec.preprocessing(), normalize=False)


@dataclass(frozen=True)
class _TransformersView:
    """It resizes tensors, where timm has Pillow do it, and rounds an odd margin down."""

    spec: BackboneSpec

    def __call__(self, image: Image.Image) -> Tensor:
        spec = self.spec
        height, width = spec.image_size
        full = [math.floor(side / spec.crop_pct) for side in spec.image_size]
        size = full[:1] if spec.crop_mode == "center" and height == width else full
        pixels = tv.resize(tv.pil_to_tensor(image), size, str_to_interp_mode(spec.interpolation))
        top, left = (pixels.shape[1] - height) // 2, (pixels.shape[2] - width) // 2
        return pixels[:, top : top + height, left : left + width]
