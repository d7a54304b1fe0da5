"""What the objectives share that compare several views of an image."""

import operator
from functools import reduce

import torch
from torch import Tensor

from sslvit.backbones.base import Backbone
from sslvit.backbones.spec import Size
from sslvit.data.images.formats.base import Resolution
from sslvit.data.loading.batches import Batch, Transform
from sslvit.objectives.base import Objective, ObjectiveConfig
from sslvit.objectives.parts.fused import Fused
from sslvit.objectives.parts.multicrop import MultiCrop, MultiCropConfig


class MultiView(Objective):
    reads_labels = False
    takes_tensors = takes_uint8 = True

    def __init__(self, config: ObjectiveConfig, backbone: Backbone, crops: MultiCropConfig) -> None:
        super().__init__(config, backbone)
        self.multicrop = MultiCrop(crops, backbone)
        self.colour = Fused(self.multicrop.colour.apply)

    def transform(self) -> Transform:
        return self.transform_at(self.backbone.image_size)

    def transform_at(self, size: Size) -> Transform:
        return MultiCrop(self.multicrop.config, self.backbone, size)

    def needed_resolution(self) -> Resolution:
        return reduce(operator.or_, (crop.resolution for crop in self.multicrop.crops.values()))

    def views(self, batch: Batch) -> list[Tensor]:
        """The global views [B·2, C, H, W], then any local ones; an image's views are adjacent."""
        coloured = (self.colour(*crops) for crops in self.multicrop.crops_in(batch))
        return [self.backbone.normalize(views) for views in coloured]

    def pictures(self, batch: Batch) -> dict[str, Tensor]:
        large, *small = (by_image([views], len(batch["global"])) for views in self.views(batch))
        rows = {"First global view": large[:, 0], "Second global view": large[:, 1]}
        return rows | ({"A local view": small[0][:, 0]} if small else {})


def by_image(parts: list[Tensor], images: int) -> Tensor:
    """[B·2, ...] of the global views and [B·n, ...] of the local ones as [B, 2 + n, ...]."""
    return torch.cat([part.unflatten(0, (images, -1)) for part in parts], dim=1)
