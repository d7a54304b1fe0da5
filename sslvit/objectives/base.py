"""What the trainer asks of a method."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor, nn

from sslvit.backbones.base import Backbone
from sslvit.data.images.formats.base import Resolution
from sslvit.data.loading.batches import Batch, Transform
from sslvit.runtime.schedules import Step


@dataclass
class ObjectiveConfig:
    name: str = ""


class Objective(nn.Module, ABC):
    """A backbone with a method's heads and loss. It never calls backward or sees a device.

    Keep lasting state in parameters and buffers, which checkpoints hold. Keep transformer
    blocks in an `nn.Sequential` named `blocks`, which is what gets compiled.
    """

    Config: ClassVar[type[ObjectiveConfig]] = ObjectiveConfig
    supervised: ClassVar[bool] = False  # whether it trains a head on the labels of `data.train`
    couples_images = False  # whether an image's loss depends on the rest of its micro-batch
    reads_labels: ClassVar[bool] = True  # then remote tars are all indexed before the first step

    def __init__(self, config: Any, backbone: Backbone) -> None:
        super().__init__()
        self.config = config
        self.backbone = backbone

    @abstractmethod
    def transform(self) -> Transform:
        """A picklable map from one image to its named tensors, run in the data workers.

        The global generators of torch, NumPy and `random` are seeded for each sample.
        """

    def resolution(self) -> Resolution | None:
        """What `transform` needs of an image, if that may be less than all of its pixels."""
        return None

    @abstractmethod
    def forward(self, batch: Batch, step: Step) -> dict[str, Tensor]:
        """`loss` and anything else, each a mean over the micro-batch's images.

        Scalars are logged. Tensors with dimensions reach `after_step`.
        """

    def after_step(self, step: Step, means: dict[str, Tensor]) -> dict[str, Tensor] | None:
        """Runs after each optimizer step, for whatever is updated without gradients.

        `means` holds `forward`'s tensors with dimensions, averaged over the global batch.
        Any scalars that it returns are logged.
        """
        return None

    def pictures(self, batch: Batch) -> dict[str, Tensor]:
        """Titled rows for the report, each of normalised images [B, C, H, W]."""
        plain = "images" in batch and batch["images"].ndim == 4
        return {"View": self.backbone.normalize(batch["images"])} if plain else {}

    def param_options(self, name: str, parameter: nn.Parameter) -> dict[str, Any]:
        """How one parameter is trained, where that differs from the `optim` section.

        `decay`: false exempts it from weight decay. `lr_scale` multiplies its learning rate.
        `frozen_until` leaves it and its moments untouched for that share of the run.
        """
        return {"decay": parameter.ndim > 1}

    def encoder(self) -> Backbone:
        """The submodule that is scored and exported."""
        return self.backbone
