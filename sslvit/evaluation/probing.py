"""Scores a backbone by a linear or attentive head on its frozen features."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from sslvit.backbones.base import Backbone
from sslvit.backbones.spec import Size
from sslvit.errors import require
from sslvit.evaluation import attentive_probe, linear_probe, pictures
from sslvit.evaluation.eval_split import EvalSplit
from sslvit.evaluation.examples import Examples, examples_of, patches_of
from sslvit.features.extraction import Extractor
from sslvit.runtime.storage import Json
from sslvit.tasks.score import Score
from sslvit.tasks.segmentation import mask_of

HEADS = ("linear", "attentive")


@dataclass(frozen=True)
class ProbeResult:
    score: Score
    probe: linear_probe.LinearProbe | attentive_probe.AttentiveProbe  # fitted to all of train
    labels_used: int
    last_fold: tuple[Any, Any]  # a probe, and `Examples` that it has not seen

    def to_json(self) -> Json:
        return self.score.to_json() | self.probe.settings()

    def describe(self) -> str:
        kind = "Linear" if isinstance(self.probe, linear_probe.LinearProbe) else "Attentive"
        return (
            f"{kind} probe on {self.score.describe_images()}, fitted to "
            f"{self.score.train_samples:,} ({self.probe})\n{self.score.describe()}"
        )

    def draw_masks(self, backbone: Backbone, worst: bool) -> bytes:
        """Return a PNG of some held-out images with their masks: random ones, or the worst."""
        probe, unseen = self.last_fold
        val, count = unseen.labelled, pictures.MASKS_SHOWN
        shown = val.random_samples(count)
        if worst and (found := val.task.mistakes(probe.predict(unseen)[0], val.labels, count)):
            shown = np.array([mistake.sample for mistake in found])
        maps, truths = unseen.maps(probe.predict_rows, shown)[:, 0], val.masks(shown.tolist())
        masks = [mask_of(each, truth.shape) for each, truth in zip(maps, truths, strict=True)]
        predicted = dict(zip(shown.tolist(), masks, strict=True))
        return pictures.of_masks(val, predicted, backbone, str(self.score))

    def describe_origin(self, image_size: Size) -> str:
        """Return the sentence that the card of a saved probe gets."""
        metric, how = (
            self.score.metric,
            "by cross-validation" if self.score.folds else "on held-out images",
        )
        return (
            f"Given a head by `sslvit probe`, from {self.labels_used:,} labelled images. At that "
            f"image size, {image_size[0]}x{image_size[1]}, it scored {metric.title} "
            f"{metric.format(self.score.value, 2)} {how}."
        )


def check(split: EvalSplit, head: str) -> None:
    """Refuse a head that cannot learn these labels, before the long work."""
    require(head in HEADS, f"Unknown head {head}. Use {' or '.join(HEADS)}.")
    require(
        head == "linear" or not split.train.task.dense,
        "An attentive head gives one prediction for an image, so masks need --head linear.",
    )
    linear_probe.check_classes(split.train.task)


def score(
    backbone: Backbone,
    split: EvalSplit,
    extractor: Extractor,
    head: str,
    other_poolings: bool,
    to_save: bool,
) -> ProbeResult:
    """Embed the images, fit a probe for each fold, and score its predictions.

    Args:
        other_poolings: Whether a linear head may also read the mean patch.
        to_save: Whether the head must read one pooling only, as a saved model does.
    """
    fit: Any
    if head == "attentive":
        folds = split.folds(partial(patches_of, backbone, extractor=extractor))
        fit = partial(attentive_probe.fit, device=extractor.world.device)
    else:
        embed = partial(examples_of, backbone, extractor=extractor, with_mean=other_poolings)
        folds = split.folds(embed)
        poolings = linear_probe.poolings_of(backbone, folds.train, to_save)
        fit = partial(linear_probe.fit, poolings=poolings, device=extractor.world.device)
    last_fold: Any = None

    def fit_predict(train: Examples, val: Examples) -> Tensor:
        nonlocal last_fold
        last_fold = fit(train), val
        return last_fold[0].predict(val)

    (predictions,), val = folds.predict(fit_predict), folds.val.labelled
    used = folds.train.labelled.stratified_samples(folds.budget)
    probe = last_fold[0] if folds.fold_of is None else fit(folds.train.subset(used))
    score = val.diagnosed(folds.score(predictions), predictions)
    return ProbeResult(score, probe, len(used), last_fold)
