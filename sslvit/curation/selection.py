"""Chooses the images that are most worth labelling. N images, of which the first L have a label.

Without labels, the choices cover the images. With them, most go to the classes whose labelled
examples stand worst for the class, which the rare ones do. There are C classes.
"""

import numpy as np
import torch
import torch.nn.functional as F
from sklearn.linear_model import LogisticRegression
from torch import Tensor

from sslvit.curation.features import draw, principal_components, project
from sslvit.data.loading.order import Ints
from sslvit.features import graph, neighbours

_EXPLORED = 0.25  # the share of a later round that goes on covering, and so finds new classes
_NEIGHBOURS = 10  # whose distance tells how rare an image's kind is
_C = 15.0  # scikit-learn's
_KERNEL_WIDTH = 0.7  # of the median distance
_PAIRS_AT_ONCE = 1 << 21


def choose(rows: Tensor, dim: int, classes: Ints, is_free: Tensor, count: int) -> list[int]:
    """Return `count` of the images that are free [N], best first. The others get a label anyway.

    Args:
        rows: Features [N, F], whose last `dim` are the pooled ones.
        classes: The labels [L].
    """
    if not count or len(rows) == 1:
        return [0] * count
    points = project(rows, dim)
    whitened = principal_components(rows[:, -2 * dim :], 0.5)  # so that no few of them decide alone
    # The projection tells the clusters apart, but a rare class stands out more before it.
    rarity = _isolation(points) * _isolation(whitened).square()
    taken, is_free = (~is_free).nonzero()[:, 0].tolist(), is_free.clone()
    if len(np.unique(classes)) < 2:
        picks = torch.tensor(cover(points, rarity, taken, is_free, count))
        # Sorted without the others, which may come late, so that any first part covers too.
        is_picked = torch.isin(torch.arange(len(rows)), picks)
        return cover(points, rarity, taken[: len(classes)], is_picked, count)

    model = LogisticRegression(C=_C, class_weight="balanced", max_iter=1000)
    model.fit(points[: len(classes)].numpy(), classes)
    probabilities = torch.from_numpy(model.predict_proba(points.numpy())).float()
    first, second = probabilities.topk(2).values.T
    doubt = 1 - (first - second)
    explored = cover(points, rarity * doubt, taken, is_free, round(_EXPLORED * count))
    is_free[explored] = False
    known = torch.from_numpy(np.searchsorted(model.classes_, classes))
    matched = match_means(whitened, probabilities, known, is_free, count - len(explored))
    return interleave(matched, explored)


def cover(
    points: Tensor, weights: Tensor, taken: list[int], is_free: Tensor, count: int
) -> list[int]:
    """Return the points that, in turn, add most to the weighted likeness of all to a taken one.

    This is MaxHerding (Bae et al., 2024) on unit vectors [N, D]. A point's gain only ever falls,
    so an old one is a bound, and few are computed again (Minoux, 1978).
    """
    which = draw(torch.arange(len(points)), graph.MOST_IMAGES)
    targets, weights, some = points[which], weights[which], draw(points, 1000)
    width = max(_KERNEL_WIDTH * float((1 - some @ some.T).median()), 1e-3)
    at_once, covered = max(_PAIRS_AT_ONCE // len(targets), 1), torch.zeros(len(targets))

    def likeness(chosen: Tensor) -> Tensor:  # [n, targets]
        return (points[chosen] @ targets.T).sub_(1).div_(width).exp_()

    for part in torch.tensor(taken).split(at_once) if taken else ():
        covered = covered.maximum(likeness(part).amax(dim=0))
    gains, picks = torch.where(is_free, torch.inf, -torch.inf), list[int]()
    while len(picks) < count:
        is_stale = gains > -torch.inf
        while is_stale[best := int(gains.argmax())]:
            most = min(at_once, int(is_stale.sum()))
            part = gains.where(is_stale, -torch.inf).topk(most).indices
            gains[part] = likeness(part).sub_(covered).relu_() @ weights
            is_stale[part] = False
        picks.append(best)
        covered, gains[best] = covered.maximum(likeness(torch.tensor([best]))[0]), -torch.inf
    return picks


def match_means(
    x: Tensor, probabilities: Tensor, known: Tensor, is_free: Tensor, count: int
) -> list[int]:
    """Return the images that, in turn, bring each class's labelled mean nearest to its whole one.

    This is herding (Welling, 2009) on features [N, D], class by class. `probabilities` [N, C] stand
    in for the labels that are not `known` [L], and were fitted as if all classes were as common.
    """
    members = F.one_hot(known, probabilities.shape[1]).float()
    probabilities = torch.cat([members, probabilities[len(known) :]])
    means = F.normalize(probabilities, p=1, dim=0).T @ x  # [C, D]
    counts, sums = members.sum(dim=0), members.T @ x[: len(known)]
    # An image is likelier to be of a class that has turned up more often.
    guesses = F.normalize(probabilities.square() * counts, p=1)
    lengths, picks, is_free = x.square().sum(dim=1, keepdim=True), list[int](), is_free.clone()
    with_means, with_sums = x @ means.T, x @ sums.T  # [N, C]
    while len(picks) < count:
        # With one more image x, a class's error is |wanted - x|² / (n + 1)².
        wanted, errors = (counts[:, None] + 1) * means - sums, means - sums / counts[:, None]
        after = wanted.square().sum(dim=1) - 2 * ((counts + 1) * with_means - with_sums) + lengths
        gains = errors.square().sum(dim=1) - after / (counts + 1) ** 2
        best = int((guesses * gains).sum(dim=1).where(is_free, -torch.inf).argmax())
        picks.append(best)
        is_free[best], counts = False, counts + guesses[best]
        sums.addr_(guesses[best], x[best])
        with_sums.addr_(x @ x[best], guesses[best])
    return picks


def interleave(first: list[int], second: list[int]) -> list[int]:
    """Merge two lists so that any beginning has each in proportion."""
    places = np.r_[*((np.arange(len(each)) + 0.5) / max(len(each), 1) for each in (first, second))]
    return np.array(first + second, np.int64)[places.argsort(kind="stable")].tolist()


def _isolation(points: Tensor) -> Tensor:
    """Return the mean squared distance [N] to the neighbours, as a share of that of all points."""
    squares = neighbours.among(points, _NEIGHBOURS)[0].square().mean(dim=1) + 1e-12
    return squares / squares.mean()
