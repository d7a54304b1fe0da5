"""The score of a model with a head, and the temperature that calibrates it."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from sslvit.backbones.base import Backbone
from sslvit.evaluation.features import Extractor
from sslvit.evaluation.labels import Labelled
from sslvit.tasks import calibration
from sslvit.tasks.base import Score

Head = Callable[[Tensor], Tensor]  # from normalised images to logits

_LOGITS_AT_ONCE = 1 << 26


def score(backbone: Backbone, head: Head, val: Labelled, extractor: Extractor) -> Score:
    """With the `temperature` that suits these images, which changes no top-1 or mAP."""
    parts, task = math.ceil(len(val) * len(val.task.outputs) / _LOGITS_AT_ONCE), val.task
    answers, samples, unreadable, temperature = [], [], [], 0.0
    for part in (np.arange(first, len(val), parts) for first in range(parts)):
        found = extractor.outputs(backbone, val.part(part).source, head)
        samples.append(part[found.samples])
        labels = val.labels[samples[-1]]
        temperature = temperature or calibration.temperature(task, found.values, labels)
        answers.append(task.answers(found.values / temperature))
        unreadable += found.unreadable
    read = np.concatenate(samples)
    val, in_order = val.part(np.sort(read)), torch.cat(answers)[read.argsort()]
    facts = {"temperature": temperature, "unreadable": {"val": unreadable}}
    return val.score(in_order) | task.of_a_head(in_order, val.labels) | facts
