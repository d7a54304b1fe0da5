"""The peer of `masks.py`: a U-Net on ResNet-18. It needs segmentation-models-pytorch.

It gets sslvit's loss, and its crops around rare classes, but nothing is pasted.
"""

import math
import random
import sys
import time
from pathlib import Path

import numpy as np
import segmentation_models_pytorch as smp
import torch
import torch.nn.functional as F
from PIL import Image
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torchvision.transforms.v2.functional import normalize, pil_to_tensor

from sslvit.data.transforms.paired import Pair, PairedCrop
from sslvit.objectives.segment import losses
from sslvit.runtime import hardware
from sslvit.tasks.segmentation import pixels_by_class

STEP_PIXELS, WARM_UP = 100_000, 0.05


class Pairs:
    """Images in memory, drawn by class as `sslvit.data.transforms.paired.Pairs` does."""

    def __init__(self, images: list[Path], masks: list[np.ndarray], shares: np.ndarray) -> None:
        photos = (Image.open(image).convert("RGB") for image in images)
        self.all, self.chances = list(map(Pair.of, photos, masks)), shares**-0.5

    def draw_by_class(self) -> tuple[Pair, list[float]]:
        (label,) = random.choices(range(len(self.chances)), self.chances)
        pair = random.choice([pair for pair in self.all if label in pair.points])
        return pair, random.choice(pair.points[label]).tolist()


def logits(model: torch.nn.Module, pixels: torch.Tensor) -> torch.Tensor:
    x = normalize(pixels / 255, IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD)
    with torch.autocast("cpu", torch.bfloat16, enabled=hardware.cpu_has_bf16()):
        return model(x.contiguous(memory_format=torch.channels_last)).float()


def train(
    images: list[Path], masks: list[np.ndarray], classes: int, side: int, lr: float, seconds: float
) -> torch.nn.Module:
    random.seed(0)
    torch.manual_seed(0)
    hardware.keep_freed_memory()
    pixels = pixels_by_class(masks, classes).sum(axis=0)
    shares = pixels / pixels.sum()
    pairs, weights = Pairs(images, masks, shares), torch.from_numpy(shares**-0.25).float()
    has_no_up = shares[0] > 0.5  # the textures, and not the streets
    crop = PairedCrop((side, side), 1, 1.35, 0.2, True, has_no_up, (0, 0, 0), 0.5, pairs=pairs)
    model = smp.Unet("tu-resnet18.a1_in1k", encoder_weights=True, classes=classes)
    model = model.to(memory_format=torch.channels_last).train()
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.05, fused=True)

    began, steps, batch = time.monotonic(), 0, min(max(round(STEP_PIXELS / side**2), 4), 16)
    while (progress := (time.monotonic() - began) / seconds) < 1:
        schedule = min(progress / WARM_UP, (1 + math.cos(math.pi * progress)) / 2)
        optimizer.param_groups[0]["lr"] = lr * schedule
        crops = torch.utils.data.default_collate(
            list(map(crop, random.choices(pairs.all, k=batch)))
        )
        terms = losses(logits(model, crops["images"]), crops["masks"].long(), weights)
        sum(terms.values()).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        steps += 1
    print(f"{steps:,} steps of {batch}", file=sys.stderr)
    return model.eval()


@torch.no_grad()
def predict(model: torch.nn.Module, image: Path) -> np.ndarray:
    pixels = pil_to_tensor(Image.open(image).convert("RGB"))[None].float()
    height, width = pixels.shape[2:]
    padded = F.pad(pixels, (0, -width % 32, 0, -height % 32), mode="reflect")
    return logits(model, padded)[0, :, :height, :width].max(dim=0).indices.byte().numpy()
