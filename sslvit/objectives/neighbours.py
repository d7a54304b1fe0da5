"""Mean shift (Koohpayegani et al., 2021) towards an image's neighbours under the starting weights.

A frozen copy of the start first embeds a bank of M images. Each step, it looks up the neighbours of
one view, and the student learns their mean from another. No image is pushed away from any other, so
a class stays together. The pooled and patch features are also held near the start's own.
"""

import random
from dataclasses import dataclass, field, replace
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sslvit.backbones.base import Backbone
from sslvit.data.images.decoder import Pixels
from sslvit.data.images.formats.base import Resolution
from sslvit.data.loading.batches import Batch
from sslvit.data.sources.source import Subset
from sslvit.data.sources.streamed import StreamedTars
from sslvit.data.transforms.crops import RandomCrop
from sslvit.errors import require
from sslvit.features import graph
from sslvit.features.extraction import ample_resolution
from sslvit.objectives.base import Objective, ObjectiveConfig, RunContext
from sslvit.objectives.parts.masks import Visible
from sslvit.objectives.parts.self_distillation import EMATeacher
from sslvit.runtime import distributed
from sslvit.runtime.console import say
from sslvit.runtime.ranges import BelowOne, Count, FractionInterval, NonNegative
from sslvit.runtime.schedules import Step

MASKED_UNTIL = 0.85  # of the run. The rest sees all patches.
_START_AREA = 0.9, 1.0  # The start's view is nearly whole, as those in the bank are.
_SAME_VIEW = 0.25  # of the images show both networks one view, so that their patches compare
_LEAST_IMAGES = 4


@dataclass
class NeighboursConfig(ObjectiveConfig):
    """The settings of learning from neighbours.

    Attributes:
        bank_size: The most images among which neighbours are found.
        anchor_weight: The weight of an image's former features in its target, beside 1 for its
            neighbours.
        patch_weight: The weight of holding the patch features to the former ones.
    """

    bank_size: Count[int] = 4096
    anchor_weight: NonNegative[float] = 0.25
    patch_weight: NonNegative[float] = 1.0
    mask_ratio: BelowOne[float] = 0.4
    crop_area: FractionInterval = field(default_factory=lambda: [0.7, 1.0])
    flip: bool = True
    turns: bool = False

    def for_dry_run(self) -> Self:
        return replace(self, bank_size=min(self.bank_size, 32))


class Neighbours(Objective):
    Config = NeighboursConfig
    config: NeighboursConfig
    reads_labels = False
    takes_tensors = True

    def __init__(self, config: NeighboursConfig, backbone: Backbone) -> None:
        super().__init__(config, backbone)
        require(
            backbone.middle_dim,
            "objective.name=neighbours needs a plain or rotary ViT of two or more blocks. For a "
            f"{backbone.family}, use the recipe adapt.",
        )
        self.start = EMATeacher(backbone, nn.ModuleDict())  # which is never updated
        self.bank = Bank(config.bank_size, backbone.middle_dim, backbone.dim)
        self.crop = RandomCrop(
            backbone.image_size, config.crop_area, config.flip, turns=config.turns
        )
        self.visible = Visible.of(backbone, config.mask_ratio if backbone.drops_patches else 0)

    def before_training(self, run: RunContext) -> None:
        if not run.resumed:
            require(
                not isinstance(run.data, StreamedTars),
                "A stream cannot be sampled for neighbours. Run sslvit index, or the recipe adapt.",
            )
            start = self.start.backbone
            images = Subset(run.data, run.data.pick(self.config.bank_size))
            say(f"Finding the neighbours among {len(images):,} images.")
            extractor = replace(run.extractor, whole=True, resolution=ample_resolution(start))
            features = extractor.outputs(start, images, lambda x: start.with_middle(x)[0]).values
            require(
                len(features) >= _LEAST_IMAGES,
                f"objective.name=neighbours needs {_LEAST_IMAGES} or more images in its bank.",
            )
            filled = distributed.on_main(extractor.world, lambda: self.bank.fitted_to(features))
            self.bank.load_state_dict(filled)
        self.bank.neighbours = graph.neighbours_among(int(self.bank.is_filled.sum()))

    def transform(self) -> "TwoCrops":
        return TwoCrops(self.crop, self.visible)

    def needed_resolution(self) -> Resolution:
        return self.crop.resolution

    def forward(self, batch: Batch, step: Step) -> dict[str, Tensor]:
        backbone, config = self.backbone, self.config
        with torch.no_grad():
            features, start = self.start.backbone.with_middle(backbone.normalize(batch["start"]))
            anchor = F.normalize(start.pooled.float())
            targets = self.bank.neighbour_mean(features) + config.anchor_weight * anchor

        images, patches = backbone.normalize(batch["images"]), start.patches
        # The first step is whole too, since it tries how many images the memory holds.
        if not self.visible.is_all and 0 < step.progress < MASKED_UNTIL:
            ours = backbone.forward_kept(images, batch["keep"])
            patches = patches.take_along_dim(batch["keep"][..., None], dim=1)
        else:
            ours = backbone(images)
        pooled_loss = _cosine_distance(ours.pooled, targets).mean()
        drift = _cosine_distance(ours.patches, patches).mean(dim=1)  # [B]
        patches_loss = (drift * batch["same"]).mean() / _SAME_VIEW
        loss = pooled_loss + config.patch_weight * patches_loss
        return {"loss": loss, "pooled_loss": pooled_loss, "patches_loss": patches_loss}

    def pictures(self, batch: Batch) -> dict[str, Tensor]:
        views = {"The start's view": batch["start"], "The student's view": batch["images"]}
        return {title: self.backbone.normalize(view) for title, view in views.items()}


class Bank(nn.Module):
    """The images among which neighbours are found. With too few, the last rows stay empty."""

    mean: Tensor
    matrix: Tensor
    keys: Tensor
    values: Tensor
    rotation: Tensor
    is_filled: Tensor

    def __init__(self, size: int, middle_dim: int, dim: int) -> None:
        super().__init__()
        self.neighbours = 1
        self.register_buffer("mean", torch.zeros(middle_dim + dim))
        self.register_buffer("matrix", torch.zeros(middle_dim + dim, graph.WIDTH))
        self.register_buffer("keys", torch.zeros(size, graph.WIDTH))
        self.register_buffer("values", torch.zeros(size, graph.WIDTH))
        self.register_buffer("rotation", torch.zeros(graph.WIDTH, dim))
        self.register_buffer("is_filled", torch.zeros(size, dtype=torch.bool))

    def fitted_to(self, features: Tensor) -> dict[str, Tensor]:
        """Return the buffers for the start's `Backbone.with_middle` features [M, F]."""
        dim, empty = self.rotation.shape[1], len(self.keys) - len(features)
        projection = graph.fit_projection(features, last=dim)
        keys = projection(features)
        values = F.normalize(graph.neighbour_means(graph.link(keys), keys))
        # Procrustes: turn the values towards the pooled features, so that those move little.
        pooled = F.normalize(features[:, -dim:])
        left, _, right = torch.linalg.svd(values.T @ (pooled - pooled.mean(0)), full_matrices=False)
        rows = {"keys": keys, "values": values}
        return projection._asdict() | {
            **{name: F.pad(each, (0, 0, 0, empty)) for name, each in rows.items()},
            "rotation": left @ right,
            "is_filled": torch.arange(len(self.keys)) < len(features),
        }

    def neighbour_mean(self, features: Tensor) -> Tensor:  # [B, F] to unit vectors [B, D]
        with torch.autocast(features.device.type, enabled=False):
            similarity = graph.Projection(self.mean, self.matrix)(features) @ self.keys.T
            nearest = similarity.where(self.is_filled, -2).topk(self.neighbours).indices
            return F.normalize(self.values[nearest].mean(dim=1) @ self.rotation)


@dataclass(frozen=True)
class TwoCrops:
    crop: RandomCrop
    visible: Visible

    def __call__(self, image: Pixels) -> Batch:
        start, same = replace(self.crop, area=_START_AREA)(image), random.random() < _SAME_VIEW
        views = {"start": start, "images": start if same else self.crop(image)}
        return views | {"same": torch.tensor(same), "keep": self.visible.draw()}


def _cosine_distance(ours: Tensor, targets: Tensor) -> Tensor:
    return 1 - F.cosine_similarity(ours.float(), targets.float(), dim=-1)
