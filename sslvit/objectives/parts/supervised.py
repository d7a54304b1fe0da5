"""Objectives that learn from labels."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from sslvit.backbones.base import Backbone
from sslvit.data.images.decoder import Pixels
from sslvit.data.loading.batches import Batch
from sslvit.objectives.base import Objective
from sslvit.tasks.base import Task


class Supervised(Objective):
    """It gets only labelled images, and a backbone with a head for the task's outputs."""

    supervised = True
    takes_tensors = True

    def __init__(self, config: Any, backbone: Backbone, task: Task) -> None:
        super().__init__(config, backbone)
        self.task = task

    @abstractmethod
    def logits(self, images: Tensor) -> Tensor:
        """[B, outputs] for normalised images, to validate with."""


@dataclass(frozen=True)
class OneView:
    view: Any

    def __call__(self, image: Pixels) -> Batch:
        return {"images": self.view(image)}
