"""What the trainer asks of a method. B images in a micro-batch, of C channels, H x W pixels."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Self, TypedDict

import torch
from torch import Tensor, nn

from sslvit.backbones.base import Backbone, Features
from sslvit.backbones.spec import Size
from sslvit.data.images.decoder import Decoder, Pixels
from sslvit.data.images.formats.base import Resolution
from sslvit.data.loading.batches import Batch, ExtraInput, SampleReader, Transform
from sslvit.data.sources.source import Source
from sslvit.errors import InputError, require
from sslvit.features.extraction import Extractor
from sslvit.runtime import distributed
from sslvit.runtime.schedules import Step
from sslvit.tasks.base import Task


@dataclass(frozen=True)
class LossBatch:
    """The images that a loss compares, as one rank sees them."""

    spread: bool  # whether the other ranks hold some of them
    before: int = 0  # images on the lower ranks
    after: int = 0  # images on the higher ranks

    def gather(self, x: Tensor) -> Tensor:  # [B, ...] to [before + B + after, ...]
        """Join the rows of all ranks, with gradient."""
        if not (self.before or self.after):
            return x
        lower, higher = (x.new_zeros(count, *x.shape[1:]) for count in (self.before, self.after))
        mean, ranks = distributed.mean_over_ranks(torch.cat([lower, x, higher]).float(), 1)
        return mean * ranks

    def mean(self, mean: Tensor, count: int) -> tuple[Tensor, Tensor | int]:
        """Turn this rank's mean of `count` images into the mean of all, and their number."""
        return distributed.mean_over_ranks(mean, count) if self.spread else (mean, count)

    def reduce(self, tensor: Tensor, how: Literal["sum", "max"]) -> Tensor:
        """Reduce in place, without gradient, over the ranks that hold the images."""
        return distributed.all_reduce(tensor, how) if self.spread else tensor


# For runs that began without a `train.loss_batch_size`: their statistics cover one micro-batch of
# every rank, and they gather no features.
ON_EVERY_RANK = LossBatch(spread=True)


class Frozen:
    """A fixed backbone. As it is no `nn.Module`, optimizers, DDP, FSDP and checkpoints skip it."""

    def __init__(self, backbone: Backbone) -> None:
        self.backbone = backbone.requires_grad_(False).eval()

    @torch.no_grad()
    def __call__(self, images: Tensor) -> Features:
        """Return the features of pixels [B, C, H, W] from 0 to 255, which it normalises itself."""
        return self.backbone(self.backbone.normalize(images))


class Fused(nn.Module):
    """A function that is compiled with the blocks, and anew if a non-tensor argument changes."""

    def __init__(self, function: Callable[..., Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *inputs: Any) -> Tensor:
        return self.function(*inputs)


@dataclass
class ObjectiveConfig:
    name: str = ""

    def for_dry_run(self) -> Self:
        """Return settings that skip any long preparation."""
        return self


class ParamOptions(TypedDict, total=False):
    decay: bool  # whether weight decay applies. By default it does to matrices.
    lr_scale: float  # multiplies the learning rate
    frozen_until: float  # the fraction of the run in which the parameter and its moments stay fixed


@dataclass(frozen=True)
class RunContext:
    """What an objective may know of its run before the first step."""

    data: Source
    bands: list[int] | None  # `data.bands`
    extractor: Extractor
    resumed: bool
    views: int  # the images that all steps draw, unless `minutes` sets the run's length
    minutes: float | None


class Objective(nn.Module, ABC):
    """A backbone with a method's heads and loss. It never calls backward or sees a device.

    Keep lasting state in parameters and buffers, which checkpoints hold. Only `transform` and
    `forward` must be written: everything else has a default.

    Args:
        config: The `objective.*` settings, as an instance of `Config`.
        backbone: The network to train.
    """

    Config: ClassVar[type[ObjectiveConfig]] = ObjectiveConfig
    supervised: ClassVar[bool] = False  # true for the subclasses of `Supervised`
    dense: ClassVar[bool] = False  # whether it learns masks, and so gets a backbone with a decoder
    reads_labels: ClassVar[bool] = True  # then remote tars are all indexed before the first step
    takes_tensors: ClassVar[bool] = False  # whether `transform` takes more than 8-bit PIL images
    takes_uint8: ClassVar[bool] = False  # whether it also takes a photo as a uint8 tensor
    loss_should_fall: ClassVar[bool] = True  # false if its targets move, as an EMA teacher's do
    knn_should_rise: ClassVar[bool] = (
        True  # false if its last block is trained to reconstruct pixels
    )
    pretrains: ClassVar[bool] = False  # whether it masks patches, or crops to other sizes
    shardable: ClassVar[bool] = True  # whether FSDP can shard it
    # Config keys that name a MODEL. Each reaches the constructor by that name, as a `Frozen`.
    # A key such as `teacher_size` beside one gives its image size.
    frozen_models: ClassVar[tuple[str, ...]] = ()
    initial_images: ClassVar[int] = 0  # the size of the batch that `initialise` needs
    # Config keys that a reused decoder brings along, since it was trained for their values.
    decoder_settings: ClassVar[tuple[str, ...]] = ()
    starts_from_probe = False  # whether a run first fits its head to the frozen features
    couples_images = False  # whether an image's loss depends on the rest of its micro-batch
    default_loss_batch_size: int | None = 256  # if it couples images. None is the whole batch.
    mixes_images = False  # whether it blends the images of a micro-batch, as Mixup does
    thread_safe = False  # whether `forward` changes no state, and draws only by `seeds.rand`
    gathers: ClassVar[bool] = False  # whether it compares across ranks, through `loss_batch`
    loss_batch = ON_EVERY_RANK  # set by the trainer
    blank_label: object = 0  # any one image's `labels`, for a trial step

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
        """Return the augmentation: a picklable map from one image to named tensors or numbers.

        It runs in the data workers, which seed torch, NumPy and `random` for each sample.
        """

    def transform_at(self, size: Size) -> Transform:
        """Return `transform` for smaller views, which `train.resolutions` uses in every step.

        Args:
            size: The views' height and width in pixels, at most the backbone's.
        """
        raise InputError(f"{type(self).__name__} trains at one size. Set train.resolutions=null.")

    def needed_resolution(self) -> Resolution | None:
        """Return the least resolution that `transform` needs, or None for all of an image's."""
        return None

    def extra_input(self) -> ExtraInput | None:
        """Return a picklable source of the transform's second argument. Blank images get none."""
        return None

    def sample_reader(self) -> SampleReader | None:
        """Return a picklable reader of the transform's argument, to use in place of the decoder."""
        return None

    def before_training(self, run: RunContext) -> None:
        """Prepare what no checkpoint holds, such as a cache. A resumed run calls it again."""

    def initialise(self, batch: Batch) -> None:
        """Set what depends on the data, before a new run. Every rank gets the same batch."""

    @abstractmethod
    def forward(self, batch: Batch, step: Step) -> dict[str, Tensor]:
        """Return `loss` and any other outputs, each a mean over the micro-batch's images.

        Scalars are logged. Tensors with dimensions reach `after_step`.

        Args:
            batch: The transform's outputs, stacked on the device, with `labels` and `unreadable`.
            step: The optimizer step's `index`, the run's `total`, and the `progress` from 0 to 1.
        """

    def after_step(self, step: Step, means: dict[str, Tensor]) -> dict[str, Tensor] | None:
        """Update whatever has no gradient after an optimizer step, and return any scalars to log.

        Args:
            step: As in `forward`, with `applied`: a boolean tensor, false for a skipped step.
                Buffers are then restored, but multiply any change to parameters by it.
            means: The tensors with dimensions from `forward`, averaged over the global batch.
        """
        return None

    def pictures(self, batch: Batch) -> dict[str, Tensor]:
        """Return rows of normalised images [B, C, H, W] for the report, by title.

        Args:
            batch: As in `forward`. By default its `images` are shown.
        """
        plain = "images" in batch and batch["images"].ndim == 4
        return {"View": self.backbone.normalize(batch["images"])} if plain else {}

    def param_options(self, name: str, parameter: nn.Parameter) -> ParamOptions:
        """Return any of `decay`, `lr_scale` and `frozen_until`. The others keep their defaults.

        Args:
            name: The parameter's name in `named_parameters`, such as `head.weight`.
            parameter: The parameter itself.
        """
        return {"decay": parameter.ndim > 1}

    def encoder(self) -> Backbone:
        """Return the submodule that is scored and exported."""
        return self.backbone

    def image_decoder(self) -> Decoder:
        """Return the decoder from an image file to what `transform` takes."""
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
        """Return a warning if the recent medians of the logged scalars show a collapse."""
        return None

    def list_blocks(self) -> list[nn.Module]:
        """List what is compiled and sharded one by one: the children of any `...blocks` module."""
        # A model that no family knows may keep anything under that name, so it stays whole.
        whole = set(self.backbone.modules()) if not self.backbone.pretrains else set()
        stacks = (module for name, module in self.named_modules() if name.endswith("blocks"))
        return [block for stack in stacks if stack not in whole for block in stack.children()]

    def is_hidden_matrix(self, name: str, parameter: Tensor) -> bool:
        """Return whether Muon moves a parameter: a block's matrix, but no embedding or head."""
        return "blocks" in name.split(".") and name.endswith(".weight") and parameter.ndim == 2

    def network_of(self, name: str) -> str:
        """Return the network that a parameter belongs to: `backbone`, or the name of a head."""
        child, _, rest = name.partition(".")
        if not rest:  # such as a mask token
            return "backbone"
        if child == "backbone" and self.backbone.in_head(rest.removeprefix("net.")):
            return "classifier"
        several = isinstance(self.get_submodule(child), nn.ModuleDict)
        return f"{child}.{rest.partition('.')[0]}" if several else child

    def outside_backbones(self, tensors: Iterable[tuple[str, Tensor]]) -> dict[str, Tensor]:
        """Return the named tensors that belong to no backbone, a student's or a teacher's."""
        modules = self.named_modules()
        inside = tuple(f"{name}." for name, module in modules if isinstance(module, Backbone))
        return {name: tensor for name, tensor in tensors if not name.startswith(inside)}

    def frozen_backbones(self) -> list[Backbone]:
        return [value.backbone for value in vars(self).values() if isinstance(value, Frozen)]


class Supervised(Objective):
    """An objective that gets only labelled images, and a backbone with a head for the task."""

    supervised = True
    takes_tensors = True

    def __init__(self, config: Any, backbone: Backbone, task: Task) -> None:
        super().__init__(config, backbone)
        self.task, self.blank_label = task, task.blank_label()

    @abstractmethod
    def logits(self, images: Tensor) -> Tensor:
        """Return the logits [B, outputs] of normalised images, for validation."""

    def set_head(self, weight: Tensor, bias: Tensor) -> None:
        """Start the head as a probe of [outputs, D] and [outputs], which gives those logits."""
        self.backbone.set_head(weight, bias)

    def param_options(self, name: str, parameter: nn.Parameter) -> ParamOptions:
        positions = ("_token", "pos_embed", "bias_table")
        return {"decay": parameter.ndim > 1 and not name.endswith(positions)}


@dataclass(frozen=True)
class OneView:
    view: Any

    def __call__(self, image: Pixels) -> Batch:
        return {"images": self.view(image)}
