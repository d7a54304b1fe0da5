"""Fine-tuning on masks: the backbone and a light decoder, on crops near the images' own scale."""

from dataclasses import dataclass, replace
from typing import Annotated

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from sslvit.backbones.base import Backbone
from sslvit.data.images.decoder import Decoder
from sslvit.data.loading.batches import Batch, SampleReader, Transform
from sslvit.data.targets import IGNORED
from sslvit.data.transforms.paired import PairedCrop, Pairs
from sslvit.objectives.base import ObjectiveConfig, RunContext, Supervised
from sslvit.runtime.ranges import BelowOne, Count, Form, Fraction, NonNegative
from sslvit.runtime.schedules import Step
from sslvit.tasks.base import Task
from sslvit.tasks.segmentation import pixels_by_class

_COUNTED_MASKS = 2000  # in which the classes' shares are measured, and rare ones are looked for
_CHANCE_POWER = 0.5  # a class is looked for in proportion to its share to minus this power
_DECODER = "backbone.decoder."

Zoom = Annotated[float | None, Form("from 0.01 to 8", lambda zoom: 0.01 <= zoom <= 8)]
Factor = Annotated[float, Form("from 1 to 4", lambda factor: 1 <= factor <= 4)]


@dataclass
class SegmentConfig(ObjectiveConfig):
    """The settings of segmentation.

    Attributes:
        zoom: The factor by which images are enlarged, in training and in use: 1, or the model's.
        min_region: A predicted region of fewer pixels gets the first class.
        scale_jitter: Half of the crops are enlarged or shrunk by up to this factor.
        light_jitter: The largest change of brightness and of contrast.
        by_class: The share of the crops that are cut around a class, rare ones more often.
        pastes: How often a crop has an even chance to get another's regions pasted in.
        prior_correction: In training, logits lose this times the log of their class's share. More
            finds fewer regions, true and false.
        class_weight_power: In the cross-entropy, a class counts by its share to minus this power.
        dice_weight: The weight of the Dice loss, beside 1 for the cross-entropy.
    """

    zoom: Zoom = None
    min_region: Count[int | None] = None
    scale_jitter: Factor = 1.35
    light_jitter: BelowOne[float] = 0.2
    flip: bool = True
    turns: bool = False
    by_class: Fraction[float] = 0.5
    pastes: NonNegative[int] = 0
    prior_correction: Fraction[float] = 0.0
    class_weight_power: Fraction[float] = 0.25
    dice_weight: NonNegative[float] = 1.0


class Segment(Supervised):
    Config = SegmentConfig
    config: SegmentConfig
    dense = True
    shardable = False
    shares: Tensor  # [K] of the labelled pixels

    def __init__(self, config: SegmentConfig, backbone: Backbone, task: Task) -> None:
        super().__init__(config, backbone, task)
        spec = backbone.spec
        zoom, min_region = config.zoom or spec.zoom, config.min_region or spec.min_region
        backbone.spec = replace(spec, zoom=zoom, min_region=min_region)
        for name, parameter in backbone.net.named_parameters():
            if backbone.layer_of(name) > len(backbone.blocks()):  # the decoder has its own norms
                parameter.requires_grad_(False)
        self.register_buffer("shares", torch.ones(len(task.outputs)), persistent=False)
        self.pairs: Pairs | None = None

    def before_training(self, run: RunContext) -> None:
        read_masks = self.task.encode(run.data.targets()).read_masks
        assert read_masks
        samples = run.data.pick(_COUNTED_MASKS)
        pixels = pixels_by_class(read_masks(samples.tolist()), len(self.task.outputs))  # [N, K]
        seen = pixels.any(axis=0)
        shares = np.where(seen, pixels.sum(axis=0) / pixels.sum(), 1)
        self.shares.copy_(torch.from_numpy(shares))
        holders = [samples[column > 0].tolist() for column in pixels.T]
        chances = (seen * shares**-_CHANCE_POWER).tolist()
        self.pairs = Pairs(run.data.read, read_masks, self.image_decoder(), holders, chances)

    def image_decoder(self) -> Decoder:
        return replace(super().image_decoder(), aspect=None)

    def sample_reader(self) -> SampleReader | None:
        return self.pairs

    def transform(self) -> Transform:
        config, spec = self.config, self.backbone.spec
        return PairedCrop(
            spec.image_size,
            spec.zoom,
            config.scale_jitter,
            config.light_jitter,
            config.flip,
            config.turns,
            fill=tuple(255 * mean for mean in spec.mean),
            by_class=config.by_class,
            pastes=config.pastes,
            pairs=self.pairs,
        )

    def forward(self, batch: Batch, step: Step) -> dict[str, Tensor]:
        config, logits = self.config, self.logits(self.backbone.normalize(batch["images"]))
        if config.prior_correction:
            # Crops hold far more of the rare classes than images do. This offset, which only
            # training has, takes up that surplus (Menon et al., 2021).
            logits = logits - config.prior_correction * self.shares.log()
        weights = self.shares**-config.class_weight_power
        terms = losses(logits.permute(0, 3, 1, 2), batch["masks"].long(), weights)
        return terms | {"loss": terms["cross_entropy"] + config.dice_weight * terms["dice_loss"]}

    def logits(self, images: Tensor) -> Tensor:
        return self.backbone.logits(images)

    def network_of(self, name: str) -> str:
        return "decoder" if name.startswith(_DECODER) else super().network_of(name)

    def is_hidden_matrix(self, name: str, parameter: Tensor) -> bool:
        """Give Muon the decoder, which starts from nothing and is small enough for its cost."""
        return name.startswith(_DECODER) and "_head." not in name and parameter.ndim > 1


def losses(logits: Tensor, masks: Tensor, class_weights: Tensor) -> dict[str, Tensor]:
    """Return both terms for `logits` [B, K, H, W], over the pixels of `masks` that are not ignored.

    Dice (Milletari et al., 2016) is pooled over the batch, and averaged over the classes in it.
    """
    log_p, known = logits.contiguous().log_softmax(dim=1), masks != IGNORED
    labels = masks * known

    def by_class(values: Tensor) -> Tensor:  # [B, H, W] to [K]
        sums = values.new_zeros(log_p.shape[:2])  # for each image first, which fp32 can still count
        return sums.scatter_add(1, labels.flatten(1), (values * known).flatten(1)).sum(dim=0)

    nll = F.nll_loss(log_p, labels, reduction="none")
    true, both = by_class(torch.ones_like(nll)), by_class((-nll).exp())
    predicted = (log_p.exp() * known[:, None]).sum(dim=(0, 2, 3))
    dice, present = 2 * both / (predicted + true + 1), true > 0
    weighted = (class_weights * by_class(nll)).sum()
    return {
        "cross_entropy": weighted / (class_weights * true).sum().clamp_min(1),
        "dice_loss": ((1 - dice) * present).sum() / present.sum().clamp_min(1),
    }
