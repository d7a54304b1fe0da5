"""Counts the answers that quantisation changes."""

from collections.abc import Callable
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
_BATCH = 8


class Agreement(NamedTuple):
    passes: bool
    summary: str  # the end of a sentence


class Reference:
    """What the model in fp32 gives for the images of the check."""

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
            return self._of_features(run)
        count = len(self.images)
        changed = shift = 0.0
        closest_first = self._margins(self.outputs, self.outputs).abs().flatten(1).amin(1).argsort()
        with Progress("Checking", count) as progress:
            for i in closest_first.tolist():
                right, found = self.outputs[i : i + 1], run(self.images[i])
                changed += self._changed(right, found)
                moved = self._margins(found, right) - self._margins(right, right)
                shift += float(moved.abs().mean()) / count
                progress.advance(1)
                if not changed <= MOST_CHANGED * count:
                    return Agreement(False, f"over {MOST_CHANGED:.1%} of {self._answers} change.")
                if self.images.made_up and not shift <= MOST_SHIFT:
                    return Agreement(False, f"close calls among {self._answers} shift too far.")
        share = f"{changed / count:.2%}" if self.outputs.ndim > 2 else f"{changed:.0f}"
        return Agreement(True, f"{share} of {self._answers} changed (bound {MOST_CHANGED:.1%}).")

    @property
    def _answers(self) -> str:
        return f"its answers for {'the patches of ' * (self.outputs.ndim > 2)}{self.images.title}"

    def _of_features(self, run: Callable[[Tensor], Tensor]) -> Agreement:
        found = torch.cat([run(self.images[i]) for i in range(len(self.images))])
        cosine = F.cosine_similarity(found, self.outputs).mean().item()
        return Agreement(
            cosine >= LEAST_COSINE,
            f"its features for {self.images.title} have a mean cosine of {cosine:.4f} to fp32's "
            f"(bound {LEAST_COSINE}).",
        )

    def _changed(self, right: Tensor, found: Tensor) -> float:
        """Return 1 if an image's class or set of tags has changed, or the share of its patches."""
        if not found.isfinite().all():
            return 1.0
        if self.backbone.spec.task == "tags":
            return float(((right >= 0) != (found >= 0)).any())
        return float((right.argmax(dim=-1) != found.argmax(dim=-1)).float().mean())

    def _margins(self, logits: Tensor, right: Tensor) -> Tensor:
        """Return each tag's logit, or the lead of the class that is `right` over its runner-up."""
        if self.backbone.spec.task == "tags" or right.shape[-1] < 2:
            return logits
        return -logits.gather(-1, right.topk(2).indices).diff()
