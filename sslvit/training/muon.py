"""Muon (Jordan et al., 2024): a matrix moves along its momentum, made about orthogonal.

The step is scaled to the size of AdamW's (Liu et al., 2025), so both share one learning rate.
torch's and timm's optimizers always work in bf16, which many CPUs only emulate, and they cannot
skip a step on the device.
"""

from collections import defaultdict
from typing import Any

import torch
from timm.optim.muon import zeropower_via_newtonschulz
from torch import Tensor

_MOMENTUM = 0.95
_QUINTIC = 3.4445, -4.7750, 2.0315
_ROUNDS = 5
_ADAMW_RMS = 0.2


class Muon(torch.optim.AdamW):
    """For the groups marked `orthogonal`. The others get AdamW."""

    found_inf: Tensor  # 1 to skip the next step, as in fused AdamW

    def __init__(
        self, groups: list[dict[str, Any]], betas: tuple[float, float], dtype: torch.dtype
    ) -> None:
        super().__init__(groups, betas=betas, fused=True)
        self.dtype = dtype

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        alike = defaultdict(list)  # matrices of one shape are made orthogonal as a batch
        for group in self.param_groups:
            for weight in group["params"]:
                if group["orthogonal"] and weight.grad is not None:
                    alike[weight.shape].append((weight, group))

        applied = self.found_inf == 0
        for shape, members in alike.items():
            ahead = torch.stack([self._look_ahead(weight, applied) for weight, _ in members])
            updates = zeropower_via_newtonschulz(ahead, _ROUNDS, [_QUINTIC], dtype=self.dtype)
            updates = _ADAMW_RMS * max(shape) ** 0.5 * updates.float()
            for (weight, group), update in zip(members, updates, strict=True):
                update.add_(weight, alpha=group["weight_decay"])
                weight.sub_(update.where(applied, 0), alpha=group["lr"])
                weight.grad = None  # so AdamW leaves it alone
        super().step()

    def _look_ahead(self, weight: Any, applied: Tensor) -> Tensor:
        """Updates the momentum, and returns Nesterov's blend of it with the gradient."""
        state = self.state[weight]
        old = state["momentum"] if state else torch.zeros_like(weight)
        state["momentum"] = old.lerp(weight.grad, 1 - _MOMENTUM).where(applied, old)
        return weight.grad.lerp(state["momentum"], _MOMENTUM)
