"""Colour jitter, grey, blur and solarising of a whole batch, on the device.

A worker draws each view's random numbers, so they depend on the sample's position alone. Applying
them is the same arithmetic for every view, with neutral values for what was not drawn.
"""

import math
import random
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

_LUMA = (0.2989, 0.587, 0.114)
_NEUTRAL = (1.0, 0.0, 0.0)
_BLENDS = 3  # brightness, contrast and saturation


@dataclass(frozen=True)
class Colour:
    jitter: tuple[float, ...]  # brightness, contrast, saturation, hue
    jitter_prob: float
    grey_prob: float
    blur_sigma: tuple[float, ...]  # least and greatest, in pixels

    def draw(self, blur_prob: float, solarize_prob: float) -> list[float]:
        """Draw one view's 22 numbers: 6 blends of 3 weights, then hue, grey, sigma and solarize."""
        before, after, hue = [], [], 0.0
        if random.random() < self.jitter_prob:
            b, c, s = (random.uniform(max(0, 1 - by), 1 + by) for by in self.jitter[:_BLENDS])
            # Each of the three is a weighted sum of a pixel, its grey and the image's mean grey.
            blends = random.sample([(b, 0.0, 0.0), (c, 0.0, 1 - c), (s, 1 - s, 0.0)], _BLENDS)
            place = random.randint(0, _BLENDS)
            before, after = blends[:place], blends[place:]
            hue = random.uniform(-self.jitter[3], self.jitter[3])
        # The first three slots come before the turn of hue, and the others after it.
        slots = [*before, *[_NEUTRAL] * (2 * _BLENDS - len(before) - len(after)), *after]
        grey = random.random() < self.grey_prob
        sigma = random.uniform(*self.blur_sigma) if random.random() < blur_prob else 0.0
        solarize = random.random() < solarize_prob
        return [*(weight for slot in slots for weight in slot), hue, grey, sigma, solarize]

    def apply(self, images: Tensor, draws: Tensor, blur: bool = True) -> Tensor:
        """Augment [B, C, H, W] by `draws` [B, 22], as floats. Only uint8 is held in 0 to 255."""
        *weights, hue, grey, sigma, solarize = draws.T[..., None, None, None]
        x = images.to(torch.float32, memory_format=torch.contiguous_format)
        for slot in range(2 * _BLENDS):
            if slot == _BLENDS and x.shape[1] == 3:
                x = turn_hue(x, hue)
            x = _blend(x, *weights[3 * slot : 3 * slot + 3])
            x = x if images.is_floating_point() else x.clamp_(0, 255)
        x = torch.lerp(x, _grey(x), grey)
        if blur:
            x = gaussian_blur(x, sigma, radius=math.ceil(2 * self.blur_sigma[1]))
        return torch.where((x >= 127.5) & (solarize > 0), 255 - x, x)


def _grey(x: Tensor) -> Tensor:
    if x.shape[1] != 3:
        return x.mean(dim=1, keepdim=True)
    return (_LUMA[0] * x[:, :1]).add_(x[:, 1:2], alpha=_LUMA[1]).add_(x[:, 2:], alpha=_LUMA[2])


def _blend(x: Tensor, of_pixel: Tensor, of_grey: Tensor, of_mean: Tensor) -> Tensor:
    grey = _grey(x)
    other = torch.addcmul(of_mean * grey.mean(dim=(2, 3), keepdim=True), of_grey, grey)
    return torch.addcmul(other, of_pixel, x)


def turn_hue(x: Tensor, turn: Tensor) -> Tensor:
    """Rotate the hue by `turn` of a circle, keeping each pixel's largest and smallest channel."""
    red, green, blue = x.split(1, dim=1)
    value = x.amax(dim=1, keepdim=True)
    chroma = value - x.amin(dim=1, keepdim=True)
    away_from_red = torch.where(value == green, 2 * chroma + blue - red, 4 * chroma + red - green)
    sixths = torch.where(value == red, green - blue, away_from_red) / chroma.clamp_min(1e-6)
    # A channel is full within one sixth of the circle from its own hue, and empty past two.
    own_hue = torch.arange(0, 6, 2, device=x.device)[:, None, None]
    around = (sixths + 6 * turn - own_hue) / 6
    distance = 6 * (around - around.round()).abs()
    return value - chroma * (distance - 1).clamp_(0, 1)


def gaussian_blur(x: Tensor, sigma: Tensor, radius: int) -> Tensor:
    """Blur each image with its own `sigma` [B, 1, 1, 1]. A sigma of 0 changes nothing."""
    height, width = x.shape[2:]
    radius = min(radius, height - 1, width - 1)
    taps = torch.arange(-radius, radius + 1, device=x.device)[:, None, None, None, None]
    kernel = (-0.5 * (taps / sigma.clamp_min(1e-3)) ** 2).softmax(dim=0)
    x = F.pad(x, [radius] * 4, mode="reflect")
    for dim, length in ((2, height), (3, width)):
        blurred = kernel[0] * x.narrow(dim, 0, length)
        for tap in range(1, 2 * radius + 1):
            blurred.addcmul_(kernel[tap], x.narrow(dim, tap, length))
        x = blurred
    return x
