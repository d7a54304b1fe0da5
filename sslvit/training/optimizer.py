"""Fused AdamW, with its learning rate set from the step number."""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

from sslvit.errors import require
from sslvit.objectives.base import Objective
from sslvit.schedules import Step, warmup_cosine


@dataclass
class OptimConfig:
    lr: float = 1.5e-4
    lr_batch_size: int | None = 256
    min_lr: float = 0.0
    warmup: float = 0.05
    weight_decay: float = 0.05
    betas: list[float] = field(default_factory=lambda: [0.9, 0.95])
    clip_norm: float | None = None

    def __post_init__(self) -> None:
        for key in ("lr", "lr_batch_size", "clip_norm"):
            value = getattr(self, key)
            require(value is None or 0 < value < math.inf, f"optim.{key} must be above 0.")
        for key in ("min_lr", "weight_decay"):
            require(0 <= getattr(self, key) < math.inf, f"optim.{key} must be 0 or more.")
        require(0 <= self.warmup < 1, "optim.warmup is a share of the run: at least 0, below 1.")
        require(
            len(self.betas) == 2 and all(0 <= beta < 1 for beta in self.betas),
            "optim.betas must be two numbers, at least 0 and below 1.",
        )


class Optimizer:
    def __init__(
        self, config: OptimConfig, objective: Objective, batch_size: int, precision: str
    ) -> None:
        self.config = config
        self.peak_lr = config.lr * batch_size / (config.lr_batch_size or batch_size)
        self.parameters = {
            name: tensor for name, tensor in objective.named_parameters() if tensor.requires_grad
        }
        self.adamw = torch.optim.AdamW(
            objective.param_groups(),
            betas=(config.betas[0], config.betas[1]),
            weight_decay=config.weight_decay,
            fused=True,
        )
        device = next(objective.parameters()).device
        self.scaler = torch.amp.GradScaler(device.type, enabled=precision == "fp16")

    def lr(self, step: Step) -> float:
        return warmup_cosine(self.peak_lr, self.config.min_lr, self.config.warmup, step.progress)

    def step(self, step: Step) -> None:
        for group in self.adamw.param_groups:
            group["lr"] = self.lr(step) * group.get("lr_scale", 1.0)
        if self.config.clip_norm is not None:
            self.scaler.unscale_(self.adamw)
            torch.nn.utils.clip_grad_norm_(self.parameters.values(), self.config.clip_norm)
        self.scaler.step(self.adamw)
        self.scaler.update()
        self.adamw.zero_grad()

    def tensors(self) -> dict[str, Tensor]:
        """The moments by parameter name, which outlives any numbering or grouping."""
        return {
            f"{name}/{moment}": value
            for name, parameter in self.parameters.items()
            for moment, value in self.adamw.state.get(parameter, {}).items()
        }

    def load_tensors(self, tensors: dict[str, Tensor]) -> None:
        for key, value in tensors.items():
            name, _, moment = key.rpartition("/")
            parameter = self.parameters[name]
            self.adamw.state[parameter][moment] = value.to(parameter.device, copy=True)
