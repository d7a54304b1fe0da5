"""The optimizer, with its learning rate and weight decay set from the step number."""

from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any

import torch
from timm.optim import Lars
from torch import Tensor

from sslvit.objectives.base import Objective
from sslvit.runtime import distributed, torch_internals
from sslvit.runtime.schedules import Step, cosine, ramp
from sslvit.runtime.torch_internals import local_shard
from sslvit.training import sharding
from sslvit.training.muon import Muon
from sslvit.training.train_config import OptimConfig

_DROP = 0.1  # the factor at each of `optim.lr_drops`


@dataclass(frozen=True)
class Options:
    """See `Objective.param_options`."""

    decay: bool
    lr_scale: float = 1.0
    frozen_until: float = 0.0
    delay: float = 0.0  # the fraction of the run before its schedule begins
    orthogonal: bool = False  # whether Muon moves it


class Optimizer:
    def __init__(
        self, config: OptimConfig, objective: Objective, batch_size: int, precision: str
    ) -> None:
        self.config = config
        self.peak_lr = config.peak_lr(batch_size)
        self.parameters = {
            name: tensor for name, tensor in objective.named_parameters() if tensor.requires_grad
        }
        # The inner optimizer gets this rank's slices: under DDP, the parameters themselves.
        self.slices = {name: local_shard(parameter) for name, parameter in self.parameters.items()}
        self.sharded = any(self.slices[name] is not p for name, p in self.parameters.items())
        groups: dict[Options, list[Tensor]] = defaultdict(list)
        for name, parameter in self.parameters.items():
            defaults = Objective.param_options(objective, name, parameter)
            options = Options(**defaults | objective.param_options(name, parameter))
            if objective.backbone.never_decays(name.removeprefix("backbone.net.")):
                options = replace(options, decay=False)
            scale = options.lr_scale * _layer_scale(config, objective, name)
            in_backbone = objective.network_of(name) == "backbone"
            delay = (config.freeze_backbone or 0.0) if in_backbone else 0.0
            orthogonal = config.name == "muon" and objective.is_hidden_matrix(name, parameter)
            options = replace(options, lr_scale=scale, delay=delay, orthogonal=orthogonal)
            groups[options].append(self.slices[name])
        self.inner = _create(config, groups, precision)
        device = next(objective.parameters()).device
        networks = [objective.network_of(name) for name in self.parameters]
        # [networks, tensors]: which tensors are clipped together under `clip_over: network`.
        self._members = torch.tensor(
            [[own == network for own in networks] for network in dict.fromkeys(networks)],
            device=device,
        )
        self.scaler = torch.amp.GradScaler(device.type, enabled=precision == "fp16")

    def lr(self, step: Step, delay: float = 0.0) -> float:
        config, peak = self.config, self.peak_lr
        progress = max(step.progress - delay, 0) / (1 - delay)
        if progress < config.warmup:
            return peak * ramp(config.warmup_from, 1, config.warmup, progress)
        if config.lr_drops is not None:
            return peak * _DROP ** sum(progress >= share for share in config.lr_drops)
        return cosine(peak, config.min_lr, (progress - config.warmup) / (1 - config.warmup))

    def weight_decay(self, step: Step) -> float:
        first, last = self.config.weight_decay, self.config.final_weight_decay
        return first if last is None else cosine(first, last, step.progress)

    @torch.no_grad()
    def step(self, step: Step, finite: Tensor | bool = True) -> tuple[Tensor, Tensor]:
        """Applied only if `finite` and the gradient is. Returns whether it was, and the norm."""
        for name, parameter in self.parameters.items():
            if parameter.grad is not None:
                self.slices[name].grad = local_shard(parameter.grad)
        self.scaler.unscale_(self.inner)
        norm = self._clip()
        applied = norm.isfinite() & finite
        for group in self.inner.param_groups:
            options = group["options"]
            group["lr"] = self.lr(step, options.delay) * options.lr_scale
            group["weight_decay"] = self.weight_decay(step) if options.decay else 0.0
            if step.progress < max(options.frozen_until, options.delay):
                for parameter in group["params"]:
                    parameter.grad = None  # with zeros, AdamW would still decay it
        self._apply_if(applied)
        self.scaler.update()
        for tensor in (*self.parameters.values(), *self.slices.values()):
            tensor.grad = None
        return applied, norm

    def _apply_if(self, applied: Tensor) -> None:
        """Without asking the device whether to, except on MPS."""
        if isinstance(self.inner, torch.optim.AdamW):
            self.inner.found_inf = (~applied).float()  # type: ignore[attr-defined]
            if not applied.is_mps or applied:  # there, the fused kernel would ignore that
                self.inner.step()
            return
        # SGD and LARS take the step, and it is undone. A momentum that is new was zero.
        weights, state = list(self.slices.values()), self.inner.state
        before = [
            (weight.clone(), {name: old.clone() for name, old in state.get(weight, {}).items()})
            for weight in weights
        ]
        self.inner.step()
        for weight, (old_weight, old_state) in zip(weights, before, strict=True):
            weight.copy_(weight.where(applied, old_weight))
            for name, moment in state.get(weight, {}).items():
                moment.copy_(moment.where(applied, old_state.get(name, 0)))

    def loss_scale(self) -> Tensor:
        """1 except in fp16. It stays on the device."""
        return self.scaler.scale(torch.ones((), device=self._members.device))

    def lower_loss_scale(self, factor: float) -> None:
        self.scaler.update(new_scale=max(self.scaler.get_scale() / factor, 1.0))

    def _clip(self) -> Tensor:
        """Returns the norm of the whole gradient, from before."""
        grads = [p.new_zeros(1) if p.grad is None else p.grad for p in self.slices.values()]
        squares = torch_internals.norms(grads).square()
        if self.sharded:
            distributed.over_ranks(squares, "sum")
        if self.config.clip_norm is not None:
            factors = (self.config.clip_norm / (self._norms_to_clip(squares) + 1e-6)).clamp_max(1)
            torch_internals.scale_(grads, factors.unbind() if factors.ndim else factors)
        return squares.sum().sqrt()

    def _norms_to_clip(self, squares: Tensor) -> Tensor:
        """One norm for all tensors, or for each the norm that it is clipped by."""
        if self.config.clip_over == "all":
            return squares.sum().sqrt()
        if self.config.clip_over == "tensor":
            return squares.sqrt()
        by_network = (self._members * squares).sum(dim=1, keepdim=True).sqrt()
        return (self._members * by_network).sum(dim=0)

    def tensors(self) -> dict[str, Tensor]:
        """The moments by parameter name, which outlives any numbering or grouping."""
        return {
            f"{name}/{moment}": sharding.like(parameter, value)
            for name, parameter in self.parameters.items()
            for moment, value in self.inner.state.get(self.slices[name], {}).items()
        }

    def load_tensors(self, tensors: dict[str, Tensor]) -> None:
        for key, value in tensors.items():
            name, _, moment = key.rpartition("/")
            mine = sharding.slice_for(self.parameters[name], value)
            self.inner.state[self.slices[name]][moment] = mine


def _create(
    config: OptimConfig, members: dict[Options, list[Tensor]], precision: str
) -> torch.optim.Optimizer:
    groups: list[dict[str, Any]] = [
        {"params": tensors, "options": options, "orthogonal": options.orthogonal}
        for options, tensors in members.items()
    ]
    betas = config.betas[0], config.betas[1]
    if config.name == "adamw":
        return torch.optim.AdamW(groups, betas=betas, fused=True)
    if config.name == "muon":
        return Muon(groups, betas, torch.bfloat16 if precision == "bf16" else torch.float32)
    if config.name == "sgd":
        return torch.optim.SGD(groups, momentum=config.betas[0])
    # timm's would adapt only where the decay is above 0; MAE's adapts every matrix.
    groups = [group | {"always_adapt": group["options"].decay} for group in groups]
    return Lars(groups, momentum=config.betas[0], eps=0.0)


def _layer_scale(config: OptimConfig, objective: Objective, name: str) -> float:
    if objective.network_of(name) != "backbone":
        return config.head_lr_scale
    backbone, inner = objective.backbone, name.removeprefix("backbone.net.")
    layer = backbone.layer_of(inner) if "." in name else 0
    scale = config.layer_decay ** (len(backbone.blocks()) + 1 - layer)
    return scale * (config.stem_lr_scale if backbone.in_stem(inner) else 1.0)
