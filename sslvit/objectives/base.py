"""What the trainer asks of a method."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor, nn

from sslvit.backbones.vit import ViT
from sslvit.data.stream import Batch, Transform
from sslvit.schedules import Step


@dataclass
class ObjectiveConfig:
    name: str = ""


class Objective(nn.Module, ABC):
    """A backbone with a method's heads and loss. It never calls backward or sees a device.

    Keep lasting state in parameters and buffers, which checkpoints hold. Keep transformer
    blocks in an `nn.Sequential` named `blocks`, which is what gets compiled.
    """

    Config: ClassVar[type[ObjectiveConfig]] = ObjectiveConfig

    def __init__(self, config: Any, backbone: ViT) -> None:
        super().__init__()
        self.config = config
        self.backbone = backbone

    @abstractmethod
    def transform(self) -> Transform:
        """A picklable map from one image to its named tensors, run in the data workers.

        The global generators of torch, NumPy and `random` are seeded for each sample.
        """

    @abstractmethod
    def forward(self, batch: Batch, step: Step) -> dict[str, Tensor]:
        """`loss` and any other scalars to log, each a mean over the micro-batch's images."""

    def param_groups(self) -> list[dict[str, Any]]:
        """For AdamW. A group may scale the learning rate with `lr_scale`."""
        trained = [parameter for parameter in self.parameters() if parameter.requires_grad]
        return [
            {"params": [parameter for parameter in trained if parameter.ndim > 1]},
            {
                "params": [parameter for parameter in trained if parameter.ndim <= 1],
                "weight_decay": 0.0,
            },
        ]

    def after_step(self, step: Step) -> None:
        """Runs after each optimizer step, for whatever is updated without gradients."""

    def encoder(self) -> ViT:
        """The submodule that is scored and exported."""
        return self.backbone
