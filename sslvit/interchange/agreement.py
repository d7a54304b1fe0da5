"""Measures how far quantisation changes a model's predictions."""

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from sslvit.backbones.base import Backbone
from sslvit.interchange.check_images import CheckImages
from sslvit.runtime.console import Progress

# Half of the 1% that is promised, so that the promise also holds for images that were not checked.
MOST_CHANGED = 0.005
# Made-up pictures do not show how close a model's real calls are. If a tenth of those lie within
# 0.1 of a tie, as in a weak classifier, then margins that shift by this much change 0.5% of them.
MOST_SHIFT = 0.01
LEAST_COSINE = 0.99  # without a head: of the features, on average
# Of a regression: each target's RMS change, as a share of the deviation of its fp32 predictions.
# Independent errors add in squares, so this takes 0.0004 from R².
MOST_ERROR = 0.02
MOST_ERROR_MADE_UP = 0.005  # since predictions may vary far more on those than on real images
_BATCH = 8


class Agreement(NamedTuple):
    passes: bool
    summary: str  # the end of a sentence, for messages and the model card


class Reference:
    """The fp32 model's outputs for the check images, to compare a quantised model with."""

    def __init__(self, backbone: Backbone, images: CheckImages) -> None:
        self.backbone, self.images = backbone, images
        self.has_head = bool(backbone.spec.classes)
        run, parts = backbone.logits if self.has_head else backbone.pooled, []
        with Progress("Running in fp32", len(images)) as progress:
            for batch in images.batches(range(len(images)), _BATCH):
                parts.append(run(batch))
                progress.advance(len(batch))
        self.outputs = torch.cat(parts)  # [N, D], [N, classes] or [N, h, w, classes]

    def compare(self, run: Callable[[Tensor], Tensor]) -> Agreement:
        """Run the images one at a time, as `predict` does, and stop once too many have changed."""
        if not self.has_head:
            return self._compare_features(run)
        if self.backbone.spec.task == "regression":
            return self._compare_targets(run)
        count = len(self.images)
        changed = shift = 0.0
        closest_first = self._margins(self.outputs, self.outputs).abs().flatten(1).amin(1).argsort()
        with Progress("Checking", count) as progress:
            for i in closest_first.tolist():
                expected, actual = self.outputs[i : i + 1], run(self.images[i])
                changed += self._changed(expected, actual)
                moved = self._margins(actual, expected) - self._margins(expected, expected)
                shift += float(moved.abs().mean()) / count
                progress.advance(1)
                if not changed <= MOST_CHANGED * count:
                    return Agreement(False, f"over {MOST_CHANGED:.1%} of {self._subject} change.")
                if self.images.made_up and not shift <= MOST_SHIFT:
                    return Agreement(False, f"close calls among {self._subject} shift too far.")
        share = f"{changed / count:.2%}" if self.outputs.ndim > 2 else f"{changed:.0f}"
        return Agreement(True, f"{share} of {self._subject} changed (bound {MOST_CHANGED:.1%}).")

    @cached_property
    def spread(self) -> Tensor:
        """The deviation [targets] of a regression's predictions. Other outputs share one unit."""
        if self.backbone.spec.task != "regression":
            return torch.ones(())
        deviation, mean = torch.std_mean(self.outputs.double(), dim=0)
        last_bit = torch.finfo(torch.float32).eps * mean.abs()  # which any export may change
        return deviation.maximum(last_bit / self._most_error).clamp_min(1e-30)

    @property
    def _most_error(self) -> float:
        return MOST_ERROR_MADE_UP if self.images.made_up else MOST_ERROR

    @property
    def _subject(self) -> str:
        return f"its answers for {'the patches of ' * (self.outputs.ndim > 2)}{self.images.title}"

    def _compare_features(self, run: Callable[[Tensor], Tensor]) -> Agreement:
        actual = torch.cat([run(self.images[i]) for i in range(len(self.images))])
        cosine = F.cosine_similarity(actual, self.outputs).mean().item()
        return Agreement(
            cosine >= LEAST_COSINE,
            f"its features for {self.images.title} have a mean cosine of {cosine:.4f} to fp32's "
            f"(bound {LEAST_COSINE}).",
        )

    def _compare_targets(self, run: Callable[[Tensor], Tensor]) -> Agreement:
        count, bound = len(self.images), self._most_error
        squares = torch.zeros_like(self.spread)
        with Progress("Checking", count) as progress:
            for i, expected in enumerate(self.outputs):
                squares += ((run(self.images[i])[0] - expected) / self.spread).square()
                error = float((squares.max() / count).sqrt())
                progress.advance(1)
                if not error <= bound:
                    name = self.backbone.spec.classes[int(squares.argmax())]
                    return Agreement(
                        False,
                        f"its predictions of {name!r} for {self.images.title} change by over "
                        f"{bound:.1%} of their standard deviation.",
                    )
        return Agreement(
            True,
            f"each target's predictions for {self.images.title} changed by an RMS of at most "
            f"{error:.2%} of their standard deviation in fp32 (bound {bound:.1%}).",
        )

    def _changed(self, expected: Tensor, actual: Tensor) -> float:
        """Return 1 if an image's class or set of tags has changed, or the share of its patches."""
        if not actual.isfinite().all():
            return 1.0
        if self.backbone.spec.task == "tags":
            return float(((expected >= 0) != (actual >= 0)).any())
        return float((expected.argmax(dim=-1) != actual.argmax(dim=-1)).float().mean())

    def _margins(self, logits: Tensor, expected: Tensor) -> Tensor:
        """Return each tag's logit, or the lead of the `expected` class over its runner-up."""
        if self.backbone.spec.task == "tags" or expected.shape[-1] < 2:
            return logits
        return -logits.gather(-1, expected.topk(2).indices).diff()
