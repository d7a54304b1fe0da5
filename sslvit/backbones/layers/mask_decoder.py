"""A light decoder from a backbone's feature maps, and the image itself, to each pixel's logits.

The maps say what lies in each patch. A few convolutions on the pixels say where in the patch it
lies, and see what is thinner than one. B images of H x W pixels, K classes.
"""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_MAPS = 4  # that it reads, at most
_FUSED, _CONTEXT = 192, 48  # widths: of the summed maps, and of what those tell each 4 x 4 pixels
_FULL, _HALF, _QUARTER = 16, 32, 64  # widths of the convolutions, by their share of the resolution


class MaskDecoder(nn.Module):
    """A U-Net of three levels, whose deepest is joined by the backbone's maps.

    Args:
        widths: Of the feature maps, of which the first is the finest.
        stride: The pixels along the side of one of its cells.
    """

    def __init__(self, channels: int, widths: Sequence[int], stride: int, classes: int) -> None:
        super().__init__()
        self.lateral = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(width), nn.Linear(width, _FUSED)) for width in widths
        )
        self.patch_head = nn.Linear(_FUSED, classes)
        self.context = nn.Sequential(
            nn.GELU(), _sub_pixel(_FUSED, _CONTEXT, max(round(stride / 4), 1))
        )
        self.down_to_half = nn.Sequential(
            _conv(channels, _FULL), _conv(_FULL, _HALF, stride=2), _conv(_HALF, _HALF)
        )
        self.down_to_quarter = nn.Sequential(
            _conv(_HALF, _CONTEXT, stride=2), _conv(_CONTEXT, _CONTEXT)
        )
        self.up_to_half = nn.Sequential(
            _conv(2 * _CONTEXT, _QUARTER), _conv(_QUARTER, _QUARTER), _sub_pixel(_QUARTER, _HALF, 2)
        )
        self.join = _conv(2 * _HALF, _HALF)
        self.pixel_head = _sub_pixel(_HALF, classes, 2)

    def forward(self, images: Tensor, maps: Sequence[Tensor]) -> Tensor:
        """Return the logits [B, K, H, W] of normalised images, given their maps [B, h, w, D]."""
        first, *others = (layer(x) for layer, x in zip(self.lateral, maps, strict=True))
        fused = first.permute(0, 3, 1, 2)
        for x in others:
            fused = fused + _resized(x.permute(0, 3, 1, 2), fused)
        # The patches' own logits learn as fast as a probe does, and the rest only corrects them.
        coarse = self.patch_head(fused.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)

        half = self.down_to_half(images.contiguous(memory_format=torch.channels_last))
        quarter = self.down_to_quarter(half)
        x = self.up_to_half(torch.cat([_resized(self.context(fused), quarter), quarter], dim=1))
        x = self.pixel_head(self.join(torch.cat([_resized(x, half), half], dim=1)))
        return _resized(x, images).float() + _resized(coarse.float(), images)


def for_decoder(maps: list[Tensor]) -> list[Tensor]:
    """Choose among timm's maps [B, D, h, w], and put their channels last."""
    if maps[0].shape[2:] == maps[-1].shape[2:]:  # of blocks, and not of stages
        maps = [maps[number] for number in evenly_spaced(len(maps))]
    return [x.permute(0, 2, 3, 1) for x in maps[-_MAPS:]]


def evenly_spaced(depth: int) -> list[int]:
    """Return the numbers of the blocks that a decoder reads, such as 2, 5, 8 and 11 of 12."""
    return sorted({math.ceil(depth * (i + 1) / _MAPS) - 1 for i in range(_MAPS)})


def _conv(inputs: int, outputs: int, stride: int = 1) -> nn.Sequential:
    """Return a convolution with a norm that, unlike a GroupNorm, is the same for every window."""
    kernel = 2 + stride  # an even one keeps its output centred on the pixels that it stands for
    conv = nn.Conv2d(inputs, outputs, kernel, stride, padding=1, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))


@torch.no_grad()
def _sub_pixel(inputs: int, outputs: int, factor: int) -> nn.Sequential:
    """Return a learned enlargement, which starts without a chequerboard (Aitken et al., 2017)."""
    conv = nn.Conv2d(inputs, outputs * factor**2, 1)
    conv.weight.copy_(conv.weight[:outputs].repeat_interleave(factor**2, dim=0))
    nn.init.zeros_(conv.get_parameter("bias"))
    return nn.Sequential(conv, nn.PixelShuffle(factor))


def _resized(x: Tensor, like: Tensor) -> Tensor:
    if x.shape[2:] == like.shape[2:]:
        return x
    return F.interpolate(x, like.shape[2:], mode="bilinear")
