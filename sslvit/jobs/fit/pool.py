"""Labels the unlabelled images of `sslvit fit` by spreading, and mixes them with the labelled.

There are L labelled images, N in all, and C classes. Nothing assumes the pool's class shares.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from sslvit.backbones.base import Backbone
from sslvit.data.loading.order import Ints
from sslvit.data.sources.source import Joined, Relabelled, Source, Subset
from sslvit.evaluation import leaks
from sslvit.evaluation.labels import Labelled
from sslvit.features import duplicates, graph
from sslvit.features.extraction import Extractor
from sslvit.runtime import distributed

_FAR, _NEAR = 0.98, 0.8  # what a link passes on: of the labels, and of the model's own answers
_LEAST_REACH = 0.1  # of the mean. An image that gets less is likely of no known class.
_LABELLED_SHARE = 1 / 8  # of a run's views, at least
_DRAWS = 2  # for each image, in an epoch


class PseudoLabels(NamedTuple):
    samples: Tensor  # [n] of the pool, ascending
    probabilities: Tensor  # [n, C]


def choose(
    data: Source, count: int, labelled: Source, val: Source | None, extractor: Extractor
) -> Ints:
    """Return up to `count` samples of `data`, without labelled or val pictures, or val's groups."""
    known = [labelled, val] if val else [labelled]
    samples = data.pick(count + sum(map(len, known)))
    if val:
        samples = samples[~leaks.in_groups_of(val, Subset(data, samples))]
    for images in known:
        if len(samples):
            copies = duplicates.find(Subset(data, samples), extractor, among=images)[:, 0]
            samples = np.delete(samples, copies)
    return thinned(samples, count)


def thinned(samples: Ints, count: int) -> Ints:
    """Return at most `count` of the samples, evenly spaced."""
    count = min(count, len(samples))
    return samples[np.arange(count) * len(samples) // max(count, 1)]


def pseudo_labels(
    model: Backbone, train: Labelled, data: Source, pool: Ints, extractor: Extractor
) -> PseudoLabels:
    """Label those `pool` samples of `data` that the labels reach, with a fine-tuned `model`."""

    def features_and_logits(images: Tensor) -> Tensor:
        features, output = model.with_middle(images)
        return torch.cat([features, model.apply_head(output.pooled)], dim=1)

    both = Joined(train.source, Subset(data, pool))
    found, labelled = extractor.outputs(model, both, features_and_logits), len(train)
    model.cpu()
    known = found.samples[found.samples < labelled]
    features, logits = found.values.tensor_split([-len(train.task.outputs)], dim=1)

    def label() -> PseudoLabels:
        links = graph.link(graph.fit_projection(features, last=model.dim)(features))
        labels = train.labels[known]
        answers, is_reached = spread_labels(links, labels, train.task.weights(labels), logits)
        samples = torch.from_numpy(pool[found.samples[len(known) :] - labelled])
        return PseudoLabels(samples[is_reached], answers[is_reached])

    return distributed.on_main(extractor.world, label)


def spread_labels(
    links: graph.Graph, labels: Tensor, weights: Tensor, logits: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the probabilities [N - L, C] of the unlabelled images, and which the labels reach.

    The first L images have `labels` [L], which count by `weights` [L]. The labels' own spread is
    multiplied by the model's `logits` [N, C], smoothed, since the two make different mistakes.
    """
    labelled, answers = len(labels), logits.softmax(dim=1)
    answers[:labelled] = F.one_hot(labels, logits.shape[1]).float()
    sources = torch.zeros_like(answers)
    sources[:labelled] = answers[:labelled] * weights[:, None]

    arrived = graph.spread(links, sources, _FAR)
    reach = graph.spread(links, sources.sum(dim=1, keepdim=True).sign(), _FAR)[labelled:, 0]
    # A class gets no more say for having its labels at well-linked places.
    arrived *= sources.sum(dim=0) / arrived.sum(dim=0).clamp_min(1e-12)
    product = (arrived * graph.spread(links, answers, _NEAR))[labelled:]
    is_reached = (reach > _LEAST_REACH * reach.mean()) & (product.sum(dim=1) > 0)
    return F.normalize(product, p=1, eps=1e-30), is_reached


def training_set(train: Labelled, data: Source, pseudo: PseudoLabels) -> Source:
    """Return labelled and pool images, so repeated that the classes keep the labels' shares."""
    samples, labelled = pseudo.samples.numpy(), len(train)
    targets = torch.cat([train.task.targets(train.labels), pseudo.probabilities]).numpy()
    classes, weights = targets.argmax(axis=1), np.ones(len(targets))
    weights[:labelled] = max(_LABELLED_SHARE / (1 - _LABELLED_SHARE) * len(samples) / labelled, 1)
    weights *= train.targets.counts()[classes] / np.bincount(classes, weights)[classes]

    ends, count = weights.cumsum(), _DRAWS * len(targets)
    drawn = np.searchsorted(ends, (np.arange(count) + 0.5) / count * ends[-1])
    drawn = np.sort(np.r_[drawn, np.setdiff1d(np.arange(labelled), drawn)])  # no label is lost
    images = Subset(Joined(train.source, Subset(data, samples)), drawn)
    everywhere = train.targets.subset(np.zeros_like(drawn))  # all have a label
    return Relabelled(images, replace(everywhere, values=targets[drawn]))
