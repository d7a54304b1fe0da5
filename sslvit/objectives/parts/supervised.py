"""Objectives that learn from labels."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Any

from PIL import Image
from torch import Tensor

from sslvit.data.loading.batches import Batch
from sslvit.objectives.base import Objective


class Supervised(Objective):
    """It gets only labelled images, and a backbone whose spec names their classes."""

    supervised = True

    @abstractmethod
    def logits(self, images: Tensor) -> Tensor:
        """[B, classes] for normalised images, to validate with."""


@dataclass(frozen=True)
class OneView:
    view: Any

    def __call__(self, image: Image.Image) -> Batch:
        return {"images": self.view(image)}
