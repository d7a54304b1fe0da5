"""Compares an export's outputs with those of the model that it was made from."""

import torch
import torch.nn.functional as F
from torch import Tensor

from sslvit.backbones.base import Backbone
from sslvit.errors import RunError, require, some_of

TOLERANCE = 1e-4  # of the largest output


def pictures(backbone: Backbone, count: int, seed: int = 0) -> Tensor:
    """Normalised, with what photos have: shapes of many sizes, sharp edges, shading and grain."""
    spec, generator = backbone.spec, torch.Generator().manual_seed(seed)

    def noise(channels: int, cells: int) -> Tensor:
        coarse = torch.randn(count, channels, cells, cells, generator=generator)
        return F.interpolate(coarse, spec.image_size, mode="bicubic")

    x = 0.5 + 0.15 * noise(spec.channels, 2)
    for cells in (3, 5, 9, 17):
        colour = 0.5 + 0.2 * noise(1, 2) + 0.1 * noise(spec.channels, 2)
        x = torch.where(noise(1, cells) + noise(1, 3) > cells**0.3, colour, x)
    x += sum(0.03 * noise(1, cells) for cells in (8, 32, 128))
    return backbone.normalize(255 * x.clamp(0, 1))


def outputs(backbone: Backbone, images: Tensor) -> list[Tensor]:
    """The features, and any logits."""
    return [backbone(images).pooled, *([backbone.logits(images)] if backbone.spec.classes else [])]


def difference(ours: list[Tensor], theirs: list[Tensor]) -> float:
    """The largest, as a share of the largest output."""
    pairs = zip(ours, theirs, strict=True)
    shares = [(a - b).abs().max() / a.abs().max().clamp_min(1) for a, b in pairs]
    return torch.stack(shares).max().item()


def exact(ours: list[Tensor], theirs: list[Tensor], library: str) -> str:
    """What is proved, as a sentence."""
    error = difference(ours, theirs)
    if not error <= TOLERANCE:
        raise RunError(
            f"Reloaded in {library}, its outputs differ by {error:.1e}, so nothing was "
            "written. That library cannot express this model: try another format."
        )
    return f"Reloaded in {library}, its outputs differ by {error:.1e} of the largest."


def check_finite(backbone: Backbone, images: Tensor) -> None:
    """Refuse a model with a NaN or an infinity in its weights, or in its outputs for `images`."""
    tensors = backbone.net.state_dict() | backbone.pooling_weights()
    bad = [name for name, tensor in tensors.items() if not tensor.isfinite().all()]
    cure = "If its training diverged, export an earlier checkpoint."
    require(not bad, f"The model has NaN or infinite values in {some_of(bad)}. {cure}")
    require(
        all(each.isfinite().all() for each in outputs(backbone, images)),
        f"The model's weights are finite, but its outputs in fp32 are not. {cure}",
    )
