"""The nearest-neighbour graph of N images, whose clusters stand in for the missing labels.

Far from web photos, a ViT's middle blocks group images better than its last one, and near them
much worse. So the graph is built from whichever blend of the two has the clearest clusters.
"""

from typing import NamedTuple, TypeAlias

import numpy as np
import scipy.linalg
import torch
import torch.nn.functional as F
from scipy import sparse
from sklearn.utils.extmath import randomized_svd
from torch import Tensor

from sslvit.features.neighbours import nearest

WIDTH = 96  # of the projected features
MOST_IMAGES = 20_000  # More would gain little, and take minutes to link.
_MOST_NEIGHBOURS, _IMAGES_PER_NEIGHBOUR = 10, 50
_SHARES_OF_LAST = 0.15, 0.6, 1.0  # of the variance, in the blends that are tried
_TRIED_ON = 1500  # images
_COMPONENTS, _FIRST_COMPONENTS = 384, 128  # principal ones: that are searched, and linked by first
_RIDGE = 0.05
_CLUSTERS = 24  # whose separation is measured
_ROUNDS = 40  # of spreading

Graph: TypeAlias = sparse.csr_array  # [N, N] of symmetric weights


class Projection(NamedTuple):
    """A linear map from F features to the `WIDTH` directions in which neighbours agree most."""

    mean: Tensor  # [F]
    matrix: Tensor  # [F, WIDTH]

    def __call__(self, features: Tensor) -> Tensor:  # [N, F] to unit vectors [N, WIDTH]
        return F.normalize((features - self.mean) @ self.matrix)


def fit_projection(features: Tensor, last: int) -> Projection:
    """Fit it to features [N, F], whose `last` columns are the last block's. Others are earlier."""
    middle = features.shape[1] - last
    if not middle:
        return _locality_preserving(features, torch.ones(last))

    def blend(share: float) -> Tensor:  # [F]
        variances = torch.tensor([(1 - share) / middle, share / last])
        return variances.sqrt().repeat_interleave(torch.tensor([middle, last]))

    some = features[torch.linspace(0, len(features) - 1, min(len(features), _TRIED_ON)).long()]

    def separation(weights: Tensor) -> float:
        # A graph has an eigenvalue near 1 for each cluster that few links leave.
        graph = _normalised(link(_locality_preserving(some, weights)(some)))
        return float(torch.linalg.eigvalsh(torch.from_numpy(graph.toarray()))[-_CLUSTERS:].mean())

    return _locality_preserving(features, max(map(blend, _SHARES_OF_LAST), key=separation))


def _locality_preserving(features: Tensor, weights: Tensor) -> Projection:
    """Fit He and Niyogi's (2003) projection to standardised features [N, F] times `weights` [F]."""
    mean, deviation = features.mean(dim=0), features.std(dim=0, correction=0)
    scale = weights / deviation.clamp_min(1e-3 * float(deviation.mean()) + 1e-12)
    x = ((features - mean) * scale).numpy()
    left, values, right = randomized_svd(x, min(_COMPONENTS, *x.shape), n_iter=3, random_state=0)
    # Half whitened, so that no single component decides who is a neighbour.
    graph = link(torch.from_numpy(left * np.sqrt(values))[:, :_FIRST_COMPONENTS])

    z = (left * values).astype(np.float64)
    z /= (spread := z.std() + 1e-12)
    degrees = graph.sum(axis=1)
    shared = z.T @ (graph @ z) / degrees.sum()  # the covariance of an image with its neighbours
    total = (z.T * degrees) @ z / degrees.sum() + _RIDGE * np.eye(z.shape[1])
    correlations, directions = scipy.linalg.eigh(shared, total)
    correlations = correlations[-WIDTH:].clip(0.01, 0.995)
    directions = directions[:, -WIDTH:] * np.sqrt(correlations / (1 - correlations))
    matrix = scale[:, None] * torch.from_numpy(right.T @ directions / spread).float()
    return Projection(mean, F.pad(matrix, (0, WIDTH - matrix.shape[1])))


def neighbours_among(images: int) -> int:
    """Return how many neighbours each image gets. Among few images, a class has few."""
    return min(max(images // _IMAGES_PER_NEIGHBOUR, 2), _MOST_NEIGHBOURS)


def link(features: Tensor) -> Graph:
    """Tie each image to its nearest ones, by their cosine cubed."""
    count, own = len(features), torch.arange(len(features))
    k = min(neighbours_among(count), count - 1)
    similarity, index = nearest(features, features, k, own.device, quiet=True, groups=(own, own))
    weights = similarity.clamp_min(1e-3).pow(3).flatten().numpy()
    ends = own.repeat_interleave(k).numpy(), index.flatten().numpy()
    graph = sparse.csr_array((weights, ends), shape=(count, count))
    return graph + graph.T


def neighbour_means(graph: Graph, values: Tensor) -> Tensor:  # [N, ...]
    return torch.from_numpy(graph @ values.numpy() / graph.sum(axis=1)[:, None])


def spread(graph: Graph, sources: Tensor, alpha: float) -> Tensor:
    """Spread `sources` [N, C] as Zhou et al. (2004) do. Each link passes on the share `alpha`."""
    step, start = alpha * _normalised(graph), sources.numpy()
    values = start
    for _ in range(_ROUNDS):
        values = step @ values + start
    return torch.from_numpy(values).float()


def _normalised(graph: Graph) -> Graph:
    scale = sparse.diags_array(graph.sum(axis=1) ** -0.5)
    return (scale @ graph @ scale).tocsr()
