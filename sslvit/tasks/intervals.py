"""95% intervals, in percent, for images that come in groups. `groups` [N] numbers them."""

import math

import numpy as np
from scipy import stats

Z = 1.959964
_BLOCKS = 40


def effective_count(hits: np.ndarray, groups: np.ndarray) -> float:
    """As many independent images would tell as much about the mean (Korn and Graubard)."""
    rate, count = hits.mean(), len(np.unique(groups))
    if count in (1, len(hits)) or rate in (0, 1):
        return count
    margin = grouped_margin((hits - rate) / len(hits), groups)
    return min(len(hits), rate * (1 - rate) * (Z / max(margin, 1e-9)) ** 2)


def grouped_margin(residuals: np.ndarray, groups: np.ndarray) -> float:
    """Half the interval of a sum, from each image's deviation."""
    sums = np.bincount(np.unique(groups, return_inverse=True)[1], residuals)
    if len(sums) < 2:
        return math.inf
    return _t(len(sums)) * math.sqrt((sums**2).sum() * len(sums) / (len(sums) - 1))


def wilson(rate: float, count: float) -> list[float]:
    spread = Z * math.sqrt(rate * (1 - rate) / count + (Z / count / 2) ** 2)
    centre, shrink = rate + Z**2 / count / 2, 100 / (1 + Z**2 / count)
    return around(centre * shrink, spread * shrink)


def blocks(groups: np.ndarray) -> np.ndarray:
    """[K, N], false where the jackknife leaves an image out. A block is whole groups."""
    numbers = np.unique(groups, return_inverse=True)[1]
    return np.arange(min(_BLOCKS, numbers.max() + 1))[:, None] != numbers % _BLOCKS


def jackknife_error(replicates: np.ndarray) -> float:
    return math.sqrt((len(replicates) - 1) * np.var(replicates))


def jackknife(score: float, replicates: np.ndarray) -> list[float]:
    if len(replicates) < 2:
        return [0.0, 100.0]
    return around(score, _t(len(replicates)) * jackknife_error(replicates))


def around(centre: float, margin: float) -> list[float]:
    return np.clip([centre - margin, centre + margin], 0, 100).tolist()


def _t(groups: int) -> float:
    return float(stats.t.ppf(0.975, groups - 1))
