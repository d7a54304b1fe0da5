"""Probabilities that mean what they say."""

import math

import numpy as np
from scipy.optimize import minimize_scalar
from torch import Tensor

from sslvit.tasks.base import Task

_BINS = 15


def temperature(task: Task, logits: Tensor, labels: Tensor) -> float:
    """What to divide the logits by (Guo et al., 2017), fitted on images that did not train them.

    As in Platt's scaling, N labels never prove more certainty than (N + 1) / (N + 2).
    """
    doubt = 1 / (len(labels) + 2)
    logits, targets = logits.float(), task.smoothed(task.targets(labels).float(), doubt)
    found = minimize_scalar(
        lambda power: task.loss(logits / math.exp(power), targets).item(),
        bounds=(-12, 6),
        options={"xatol": 0.01},
    )
    return math.exp(found.x)


def error(confidences: np.ndarray, hits: np.ndarray) -> float:
    """The expected calibration error, over bins of equal width."""
    bins = np.clip(np.ceil(confidences * _BINS) - 1, 0, _BINS - 1).astype(int)
    return float(np.abs(np.bincount(bins, confidences - hits)).sum() / len(hits))
