"""A start for a fresh patch embedding, from the images that it will see.

Nearly all of a patch's variance is in its brightness and colour. Random filters pass on little
else, and a short run is over before it has learned to see texture.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sslvit.backbones.base import Backbone

_POWER = 0.75  # 1 would give every direction the same variance, and noise its full share
_FLOOR = 1e-5  # of the largest variance, added to each
_MOST_PATCHES = 4096


@torch.no_grad()
def whiten_stem(backbone: Backbone, images: Tensor) -> None:
    """Its outputs become a random rotation of the leading principal components, partly whitened."""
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
