"""An attentive probe on frozen patches, whose training length held-out folds decide."""

import copy
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from sslvit.backbones.base import Backbone
from sslvit.backbones.build import with_head
from sslvit.backbones.layers.attentive import AttentivePool
from sslvit.data.loading.order import Ints
from sslvit.evaluation import splits
from sslvit.evaluation.examples import PatchExamples
from sslvit.runtime.console import Progress
from sslvit.runtime.storage import Json
from sslvit.tasks.base import Task

_BATCH = 32
_LEAST_STEPS, _EPOCHS = 300, 20
_MOST_EPOCHS = 90  # by which a few images have long been learned by heart
_STOPS = 10  # lengths that are tried
_ENOUGH_HELD_OUT = 200  # images
_EMA_DECAY = 0.9  # the momentum of the weights' running mean, which is what gets scored


class _Head(nn.Module):
    """Attention pooling and a linear layer, on standardised patches."""

    def __init__(self, some: Tensor, outputs: int) -> None:
        super().__init__()
        std, self.mean = torch.std_mean(some.flatten(0, 1), dim=0, correction=0)
        self.std = std.where(std > 1e-6 * std.max(), 1.0)
        self.pool = AttentivePool(len(std))
        self.weight = nn.Parameter(torch.zeros(outputs, len(std)))
        self.bias = nn.Parameter(torch.zeros(outputs))

    def forward(self, patches: Tensor) -> Tensor:
        return self.pool((patches - self.mean).div_(self.std)) @ self.weight.T + self.bias


class AttentiveProbe(NamedTuple):
    task: Task
    head: _Head
    temperature: float
    steps: int

    def __str__(self) -> str:
        return f"{self.steps:,} steps"

    def settings(self) -> Json:
        return {"head": "attentive", "steps": self.steps}

    def predict(self, val: PatchExamples) -> Tensor:
        logits = self.task.unscale(_logits(self.head, val) / self.temperature)
        return self.task.predict(logits)[None]

    @torch.no_grad()
    def attach_to(self, backbone: Backbone) -> Backbone:
        """Return a model with this head, its standardising folded in. Softmax ignores the shift."""
        head = self.head
        queries, values = head.pool.queries / head.std, head.pool.values / head.std
        bias = head.bias - head.weight @ (values @ head.mean).flatten()
        pooling = {"attentive.queries": queries.cpu(), "attentive.values": values.cpu()}
        weight, bias = ((each / self.temperature).cpu() for each in (head.weight, bias))
        weight, bias = self.task.unscale_head(weight, bias)
        return with_head(backbone, weight, bias, pooling, **self.task.head._asdict())


def fit(train: PatchExamples, device: torch.device) -> AttentiveProbe:
    task, count = train.labelled.task, len(train.labelled)
    folds = splits.for_tuning(train.labelled, enough=_ENOUGH_HELD_OUT)
    stride = math.ceil(max(_LEAST_STEPS, _EPOCHS * count / _BATCH) / _STOPS)
    # Fewer stops rather than earlier ones, among which so few images would choose badly.
    stops = min(_STOPS, _MOST_EPOCHS * math.ceil(count / _BATCH) // stride)
    parts = [(folds != fold, folds == fold) for fold in range(folds.max() + 1)]
    logits: list[list[Tensor]] = [[] for _ in range(stops)]
    with Progress("Fitting", (len(parts) + 1) * stops) as progress:
        for known, held in parts:
            heads = _training(train.subset(np.flatnonzero(known)), stride, device)
            for at_stop, head in zip(logits, heads, strict=False):
                at_stop.append(_logits(head, train.subset(np.flatnonzero(held))))
                progress.advance(1)

        stop, temperature = 1, 1.0
        if parts:
            truth = torch.cat([train.labelled.labels[held] for _, held in parts])
            losses = [_calibrated_loss(task, torch.cat(at_stop), truth) for at_stop in logits]
            stop = losses.index(min(losses))
            temperature = losses[stop][1]
        head = next(itertools.islice(_training(train, stride, device), stop, None))
        progress.advance(stops)
    return AttentiveProbe(task, head, temperature, (stop + 1) * stride)


def _calibrated_loss(task: Task, logits: Tensor, truth: Tensor) -> tuple[float, float]:
    """Return the loss once it is calibrated, and the temperature that does that."""
    temperature = task.temperature(logits, truth)
    losses = task.loss_and_gradient(logits[:, None] / temperature, truth)[0][:, 0]
    return float(task.weights(truth) @ losses.double()), temperature


def _training(train: PatchExamples, stride: int, device: torch.device) -> Iterator[_Head]:
    """Yield the head after every `stride` steps."""
    task, batches = train.labelled.task, _batches(train)
    some = train.patches(np.concatenate([next(batches) for _ in range(4)])).to(device)
    head = _Head(some, len(task.outputs)).to(device)
    average = copy.deepcopy(head)
    width = len(head.mean)  # Adam moves every weight alike, so a step's effect grows with it
    rates = {"pool.queries": 0.2 / width**0.5, "pool.values": 0.04 / width, "weight": 0.4 / width}
    groups = [{"params": p, "lr": rates.get(name, 0.01)} for name, p in head.named_parameters()]
    optimizer = torch.optim.Adam(groups, fused=device.type in ("cpu", "cuda"))
    for step, samples in enumerate(batches, 1):
        targets = task.targets(train.labelled.labels[samples]).to(device)
        with torch.enable_grad():
            logits = head(train.patches(samples).to(device))
            task.training_loss(logits, targets, 0.02).backward()
        optimizer.step()
        optimizer.zero_grad()
        for mean, now in zip(average.parameters(), head.parameters(), strict=True):
            mean.data.lerp_(now.data, 1 - _EMA_DECAY)
        if step % stride == 0:
            yield average


def _batches(train: PatchExamples) -> Iterator[Ints]:
    order = train.labelled.shuffle_keys.argsort()
    rng = np.random.default_rng(train.labelled.shuffle_keys[order[0]])
    while True:
        yield from np.array_split(rng.permutation(order), math.ceil(len(order) / _BATCH))


@torch.no_grad()
def _logits(head: _Head, val: PatchExamples) -> Tensor:
    return torch.cat([head(val.patches(part).to(head.mean.device)).cpu() for part in val.chunks()])
