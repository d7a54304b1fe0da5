"""Compares an export's outputs with those of the model that it was made from."""

import torch
import torch.nn.functional as F
from torch import Tensor

from sslvit.backbones.base import Backbone
from sslvit.errors import RunError

TOLERANCE = 1e-4  # of the largest output
LEAST_COSINE = 0.98  # for int8: of the features, on average over the pictures
MOST_LOGIT_ERROR = 0.15  # for int8: root mean square, as a share of the logits' own


def pictures(backbone: Backbone, count: int) -> Tensor:
    """Normalised, with what photos have: shapes of many sizes, sharp edges, shading and grain."""
    spec, generator = backbone.spec, torch.Generator().manual_seed(0)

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


def close(ours: list[Tensor], theirs: list[Tensor]) -> str:
    """Likewise, for int8."""
    cosine = torch.cosine_similarity(ours[0], theirs[0]).mean().item()
    found = f"its features have a mean cosine of {cosine:.4f} to fp32's (bound {LEAST_COSINE})"
    error = 0.0
    if len(ours) > 1:
        size = ours[1].square().mean().sqrt().clamp_min(1)
        error = ((ours[1] - theirs[1]).square().mean().sqrt() / size).item()
        found += f", and its logits differ by {error:.1%} (bound {MOST_LOGIT_ERROR:.0%})"
    found = f"In int8, on {len(ours[0])} made-up pictures, {found}."
    if not (cosine >= LEAST_COSINE and error <= MOST_LOGIT_ERROR):
        raise RunError(f"{found} So nothing was written. Export this model without --int8.")
    return found
