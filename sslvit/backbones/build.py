"""Builds a backbone of the right family, from a spec or from another backbone."""

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sslvit.backbones import families
from sslvit.backbones.base import Backbone, Weights
from sslvit.backbones.layers.mask_decoder import MaskDecoder
from sslvit.backbones.spec import BackboneSpec
from sslvit.errors import require

_POWER = 0.75  # 1 would give every direction the same variance, and noise its full share
_FLOOR = 1e-5  # of the largest variance, added to each
_MOST_PATCHES = 4096


def create(spec: BackboneSpec, weights: Weights | None = None) -> Backbone:
    """Build the backbone, with an untrained decoder if the spec asks for one."""
    family = families.AnyTimm if spec.pool == "own" else families.find(spec.architecture)
    backbone = family(spec, weights)
    backbone.decoder = _new_decoder(backbone) if spec.decoder else None
    return backbone


@torch.no_grad()
def _new_decoder(backbone: Backbone) -> MaskDecoder:
    spec = backbone.spec
    require(
        backbone.has_patches or hasattr(backbone.net, "forward_intermediates"),
        f"{spec.architecture} shows no feature maps, so it cannot learn masks. Use another model.",
    )
    maps = backbone.eval().feature_maps(torch.zeros(1, *spec.input_size))
    backbone.train()
    widths, stride = [x.shape[3] for x in maps], round(spec.image_size[0] / maps[0].shape[1])
    return MaskDecoder(spec.channels, widths, stride, len(spec.classes))


def reconfigure(backbone: Backbone, window: int | None = None, **changes: Any) -> Backbone:
    """Return the backbone with those spec fields changed. Other `classes` get a head of zeros."""
    size = changes.get("image_size", backbone.image_size)
    return with_spec(backbone, backbone.spec_at(size, window).changed(**changes))


def with_spec(backbone: Backbone, spec: BackboneSpec) -> Backbone:
    if spec == backbone.spec or (spec := backbone.check(spec)) == backbone.spec:
        return backbone
    if reused := backbone.reused_as(spec):
        return reused
    weights = backbone.weights_for(spec)
    if spec.channels != backbone.spec.channels:
        _change_channels(weights, backbone, spec)
    if (spec.classes, spec.decoder) != (backbone.spec.classes, backbone.spec.decoder):
        return create(replace(spec, attentive=False), backbone.with_blank_head(weights, spec))
    rebuilt = create(spec, weights | backbone.pooling_weights())
    if backbone.decoder and spec.channels == backbone.spec.channels:
        rebuilt.decoder = backbone.decoder
    return rebuilt


def with_head(
    backbone: Backbone, weight: Tensor, bias: Tensor, pooling: Weights | None = None, **changes: Any
) -> Backbone:
    """Return the backbone with this linear head [classes, D], behind any attentive `pooling`."""
    bare = reconfigure(backbone, classes=(), pool=changes.get("pool", backbone.spec.pool))
    spec = bare.check(bare.spec.changed(attentive=bool(pooling), **changes))
    headed = create(spec, bare.with_blank_head(bare.net.state_dict(), spec) | (pooling or {}))
    headed.set_head(weight, bias)
    return headed


def check_head(backbone: Backbone, on_patches: bool) -> None:
    """Refuse a backbone that `with_head` would refuse, before time is spent on fitting a head."""
    if backbone.spec.pool == "own":
        weight, task = torch.eye(2, backbone.dim), "masks" if on_patches else "classification"
        with_head(backbone, weight, torch.zeros(2), classes=("a", "b"), task=task)


def _change_channels(weights: Weights, backbone: Backbone, new: BackboneSpec) -> None:
    """Adapt the first layer's `weights`, in place, to the channels and normalisation of `new`.

    An added channel starts with a zero filter, so the features stay those of the first channels.
    With fewer channels, the last one stands for all that follow it, as grey does for RGB.
    """
    old = backbone.spec
    stems = {name: weights.get(f"{name}.weight", Tensor()) for name in backbone.first_convs}
    require(
        stems and all(each.ndim == 4 and each.shape[1] == old.channels for each in stems.values()),
        f"The first layer of {old.architecture} takes only {old.channels} channels. Choose as many "
        "with data.bands.",
    )
    for name, filters in stems.items():  # [D, C, p, p]
        widened = filters.new_zeros(len(filters), new.channels, *filters.shape[2:])
        shift = filters.new_zeros(len(filters))
        for channel in range(old.channels):
            source = min(channel, new.channels - 1)
            widened[:, source] += filters[:, channel] * (new.std[source] / old.std[channel])
            offset = (new.mean[source] - old.mean[channel]) / old.std[channel]
            shift += filters[:, channel].sum(dim=(1, 2)) * offset
        weights[f"{name}.weight"] = widened
        if f"{name}.bias" in weights:
            weights[f"{name}.bias"] = weights[f"{name}.bias"] + shift


@torch.no_grad()
def whiten_stem(backbone: Backbone, images: Tensor) -> None:
    """Make the stem give a random rotation of the leading principal components, partly whitened.

    Nearly all of a patch's variance is in its brightness and colour. Random filters pass on little
    else, and a short run is over before it has learned to see texture.
    """
    stem, size = backbone.net.patch_embed.proj, backbone.patch_size
    patches = F.unfold(images.cpu(), size, stride=size).mT.flatten(0, 1)  # [N, C·p·p]
    patches = patches[torch.randperm(len(patches))[:_MOST_PATCHES]].double()
    mean = patches.mean(dim=0)
    _, singular, directions = torch.linalg.svd(patches - mean, full_matrices=False)
    variances, directions = singular[: backbone.stem_dim] ** 2, directions[: backbone.stem_dim]
    if not variances.sum() > 1e-9:  # blank images show no direction
        return
    whitening = directions * (variances[:, None] + _FLOOR * variances[0]) ** (-_POWER / 2)
    rotation = nn.init.orthogonal_(whitening.new_empty(backbone.stem_dim, len(whitening)))
    filters = rotation @ whitening
    filters /= ((patches - mean) @ filters.T).std()
    stem.weight.copy_(filters.view_as(stem.weight))
    if stem.bias is not None:
        stem.bias.copy_(-filters @ mean)
