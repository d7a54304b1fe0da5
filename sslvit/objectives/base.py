"""What the trainer asks of a method."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor, nn

from sslvit.backbones.base import Backbone
from sslvit.backbones.spec import Size
from sslvit.data.images.decoder import Decoder
from sslvit.data.images.formats.base import Resolution
from sslvit.data.loading.batches import Batch, Companion, Transform
from sslvit.errors import InputError, require
from sslvit.objectives.parts.frozen import Frozen
from sslvit.objectives.parts.loss_batch import ON_EVERY_RANK
from sslvit.runtime.schedules import Step


@dataclass
class ObjectiveConfig:
    name: str = ""


class Objective(nn.Module, ABC):
    """A backbone with a method's heads and loss. It never calls backward or sees a device.

    Keep lasting state in parameters and buffers, which checkpoints hold. Only `transform` and
    `forward` must be written: everything else has a default.
    """

    Config: ClassVar[type[ObjectiveConfig]] = ObjectiveConfig
    supervised: ClassVar[bool] = False  # true for the subclasses of `parts.supervised.Supervised`
    reads_labels: ClassVar[bool] = True  # then remote tars are all indexed before the first step
    takes_tensors: ClassVar[bool] = False  # whether `transform` takes more than 8-bit PIL images
    takes_uint8: ClassVar[bool] = False  # whether it also takes a photo as a uint8 tensor
    loss_should_fall: ClassVar[bool] = True  # false if its targets move, as an EMA teacher's do
    knn_should_rise: ClassVar[bool] = True  # false if its last block is trained to draw pixels
    pretrains: ClassVar[bool] = False  # whether it masks patches, or crops to other sizes
    shardable: ClassVar[bool] = True  # by FSDP
    # Config keys that name a MODEL. Each reaches the constructor by that name, as a `Frozen`.
    # A key such as `teacher_size` beside one gives its image size.
    frozen_models: ClassVar[tuple[str, ...]] = ()
    initial_images: ClassVar[int] = 0  # that `initialise` needs
    # Config keys that a reused decoder brings along, since it was trained for their values.
    decoder_settings: ClassVar[tuple[str, ...]] = ()
    starts_from_probe = False  # whether a run first fits its head to the frozen features
    couples_images = False  # whether an image's loss depends on the rest of its micro-batch
    default_loss_batch_size: int | None = 256  # if it couples images. None is the whole batch.
    mixes_images = False  # whether it blends the images of a micro-batch, as Mixup does
    gathers: ClassVar[bool] = False  # whether it compares across ranks, through `loss_batch`
    loss_batch = ON_EVERY_RANK  # which the trainer sets

    def __init__(self, config: Any, backbone: Backbone) -> None:
        super().__init__()
        require(
            backbone.pretrains or not self.pretrains,
            f"{type(self).__name__} needs a plain or rotary ViT, a Swin or a SwinV2, and "
            f"{backbone.spec.architecture} is none. It can be fine-tuned, with objective.name="
            "classify: --config finetune/vit_b.",
        )
        self.config = config
        self.backbone = backbone

    @abstractmethod
    def transform(self) -> Transform:
        """A picklable map from one image to its named tensors, run in the data workers.

        The global generators of torch, NumPy and `random` are seeded for each sample.
        """

    def transform_at(self, size: Size) -> Transform:
        """`transform` with views of a smaller size than the backbone's, for `train.resolutions`."""
        raise InputError(f"{type(self).__name__} trains at one size. Set train.resolutions=null.")

    def needed_resolution(self) -> Resolution | None:
        """What `transform` needs of an image, if that may be less than all of its pixels."""
        return None

    def companion(self) -> Companion | None:
        """A picklable source of a second argument for `transform`. Blank images come without."""
        return None

    def initialise(self, batch: Batch) -> None:
        """Sets what depends on the data, before a new run. Every rank gets the same batch."""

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
        `frozen_until` leaves it and its moments untouched for that fraction of the run.
        A key that an override leaves out keeps its default.
        """
        return {"decay": parameter.ndim > 1}

    def encoder(self) -> Backbone:
        """The submodule that is scored and exported."""
        return self.backbone

    def image_decoder(self) -> Decoder:
        """From a file to what `transform` takes."""
        spec = self.backbone.spec
        require(
            self.takes_tensors or spec.channels in (1, 3),
            f"A PIL image cannot hold {spec.channels} bands. Choose three with data.bands, or set "
            "takes_tensors = True in the objective, whose transform then gets a tensor.",
        )
        return Decoder(
            **spec.decoding(),
            resolution=self.needed_resolution(),
            aspect=spec.image_size[1] / spec.image_size[0] if spec.stretch else None,
            as_pillow=not self.takes_tensors,
            as_uint8=self.takes_tensors and self.takes_uint8,
        )

    @staticmethod
    def diagnose(logged: Mapping[str, float]) -> str | None:
        """A warning, if recent medians of what it logs show that it has collapsed."""
        return None

    def list_blocks(self) -> list[nn.Module]:
        """What is compiled and sharded one by one: the children of any module named `...blocks`."""
        # A model that no family knows may keep anything under that name, so it stays whole.
        whole = set(self.backbone.modules()) if not self.backbone.pretrains else set()
        stacks = (module for name, module in self.named_modules() if name.endswith("blocks"))
        return [block for stack in stacks if stack not in whole for block in stack.children()]

    def is_hidden_matrix(self, name: str, parameter: Tensor) -> bool:
        """Whether Muon moves it: a block's linear layer, but no embedding or output layer."""
        return "blocks" in name.split(".") and name.endswith(".weight") and parameter.ndim == 2

    def network_of(self, name: str) -> str:
        """Whether a parameter is part of the `backbone`, and if not, of which head."""
        child, _, rest = name.partition(".")
        if not rest:  # such as a mask token
            return "backbone"
        if child == "backbone" and self.backbone.in_head(rest.removeprefix("net.")):
            return "classifier"
        several = isinstance(self.get_submodule(child), nn.ModuleDict)
        return f"{child}.{rest.partition('.')[0]}" if several else child

    def outside_backbones(self, tensors: Iterable[tuple[str, Tensor]]) -> dict[str, Tensor]:
        """Those of the named tensors that belong to no backbone: no student's and no teacher's."""
        modules = self.named_modules()
        inside = tuple(f"{name}." for name, module in modules if isinstance(module, Backbone))
        return {name: tensor for name, tensor in tensors if not name.startswith(inside)}

    def frozen_backbones(self) -> list[Backbone]:
        return [value.backbone for value in vars(self).values() if isinstance(value, Frozen)]
