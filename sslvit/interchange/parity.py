"""Compares an export's outputs with those of the model that it was made from."""

import torch
import torch.nn.functional as F
from torch import Tensor

from sslvit.backbones.base import Backbone
from sslvit.errors import RunError, require, some_of

TOLERANCE = 1e-4  # of the largest output, or of a regression target's own scale
_SHARE_OF_BIAS = 0.01  # in that scale, so that adding the bias may round by about 8 ulps


def pictures(backbone: Backbone, count: int, seed: int = 0) -> Tensor:
    """Make up normalised images that have, like photos, shapes, sharp edges, shading and grain."""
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
    """Return the pooled features, and the logits if there is a head."""
    return [backbone(images).pooled, *([backbone.logits(images)] if backbone.spec.classes else [])]


def difference(backbone: Backbone, images: Tensor, theirs: list[Tensor]) -> float:
    """Return the largest difference, as a share of our largest output or of 1 if that is more.

    Each target of a regression has a unit of its own, and so a scale of its own.
    """
    ours = outputs(backbone, images)
    scales = [each.abs().max().clamp_min(1) for each in ours]
    if backbone.spec.task == "regression":
        scales[1] = _target_scales(backbone, images)
    rows = zip(ours, theirs, scales, strict=True)
    return torch.stack([((a - b).abs() / scale).max() for a, b, scale in rows]).max().item()


def check(backbone: Backbone, error: float, library: str) -> str:
    """Raise if the outputs differ by more than `TOLERANCE`, or say in a sentence by how much."""
    if not error <= TOLERANCE:
        raise RunError(
            f"Reloaded in {library}, its outputs differ by {error:.1e}, so nothing was "
            "written. That library cannot express this model: try another format."
        )
    scale = "their own scales" if backbone.spec.task == "regression" else "the largest"
    return f"Reloaded in {library}, its outputs differ by {error:.1e} of {scale}."


def check_finite(backbone: Backbone, images: Tensor) -> None:
    """Refuse a model with a NaN or an infinity in its weights, or in its outputs for `images`."""
    tensors = {name.removeprefix("net."): t for name, t in backbone.state_dict().items()}
    bad = [name for name, tensor in tensors.items() if not tensor.isfinite().all()]
    cure = "If its training diverged, export an earlier checkpoint."
    require(not bad, f"The model has NaN or infinite values in {some_of(bad)}. {cure}")
    require(
        all(each.isfinite().all() for each in outputs(backbone, images)),
        f"The model's weights are finite, but its outputs in fp32 are not. {cure}",
    )


def _target_scales(backbone: Backbone, images: Tensor) -> Tensor:  # [targets]
    """Return the size of the terms that the head sums for each target.

    The sum itself is no guide: its terms may cancel, or a large mean may dwarf them.
    """
    features, head = backbone(images), backbone.head_layers()[0]
    x = backbone.attentive(features.patches) if backbone.attentive else features.pooled
    terms = x[:, None].double() * head.weight.flatten(1)  # [B, targets, D]
    bias = 0 if head.bias is None else head.bias.abs()
    return (terms.norm(dim=2).amax(dim=0) + _SHARE_OF_BIAS * bias).clamp_min(1e-30).float()
