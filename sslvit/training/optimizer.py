"""AdamW, Muon, SGD or LARS, with parameter groups, schedules, clipping and loss scaling."""

from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any

import torch
from timm.optim import Lars
from timm.optim.muon import zeropower_via_newtonschulz
from torch import Tensor

from sslvit.objectives.base import Objective
from sslvit.runtime import distributed, torch_internals
from sslvit.runtime.schedules import Step, cosine, ramp
from sslvit.runtime.torch_internals import local_shard
from sslvit.training import sharding
from sslvit.training.train_config import OptimConfig

_LR_DROP = 0.1  # the factor at each of `optim.lr_drops`
_MUON_MOMENTUM = 0.95
_NS_STEPS, _QUINTIC = 5, (3.4445, -4.7750, 2.0315)  # Muon's Newton-Schulz iteration
_ADAMW_RMS = 0.2  # the typical size of AdamW's update


class Muon(torch.optim.AdamW):
    """Muon (Jordan et al., 2024) for the groups marked `orthogonal`, and AdamW for the others.

    A matrix moves along its momentum, made about orthogonal. The step is scaled to the size of
    AdamW's (Liu et al., 2025), so both share one learning rate. torch's and timm's Muon always
    work in bf16, which many CPUs only emulate, and they cannot skip a step on the device.
    """

    found_inf: Tensor  # 1 to skip the next step, as in fused AdamW

    def __init__(
        self, groups: list[dict[str, Any]], betas: tuple[float, float], dtype: torch.dtype
    ) -> None:
        super().__init__(groups, betas=betas, fused=True)
        self.dtype = dtype

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        by_shape = defaultdict(list)  # matrices of one shape are made orthogonal as a batch
        for group in self.param_groups:
            for weight in group["params"]:
                if group["orthogonal"] and weight.grad is not None:
                    by_shape[weight.flatten(1).shape].append((weight, group))

        applied = self.found_inf == 0
        for shape, members in by_shape.items():
            ahead = torch.stack(
                [self._nesterov(weight, applied).flatten(1) for weight, _ in members]
            )
            updates = zeropower_via_newtonschulz(ahead, _NS_STEPS, [_QUINTIC], dtype=self.dtype)
            updates = _ADAMW_RMS * max(shape) ** 0.5 * updates.float()
            for (weight, group), update in zip(members, updates, strict=True):
                update = update.view_as(weight).add(weight, alpha=group["weight_decay"])
                weight.sub_(update.where(applied, 0), alpha=group["lr"])
                weight.grad = None  # so AdamW leaves it alone
        super().step()

    def _nesterov(self, weight: Any, applied: Tensor) -> Tensor:
        """Update the momentum, and return Nesterov's blend of it with the gradient."""
        state = self.state[weight]
        old = state["momentum"] if state else torch.zeros_like(weight)
        state["momentum"] = old.lerp(weight.grad, 1 - _MUON_MOMENTUM).where(applied, old)
        return weight.grad.lerp(state["momentum"], _MUON_MOMENTUM)


@dataclass(frozen=True)
class GroupOptions:
    """What a parameter group shares. `Objective.param_options` gives the first three."""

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
        groups: dict[GroupOptions, list[Tensor]] = defaultdict(list)
        for name, parameter in self.parameters.items():
            defaults = Objective.param_options(objective, name, parameter)
            options = GroupOptions(**defaults | objective.param_options(name, parameter))
            if objective.backbone.never_decays(name.removeprefix("backbone.net.")):
                options = replace(options, decay=False)
            scale = options.lr_scale * _lr_scale(config, objective, name)
            in_backbone = objective.network_of(name) == "backbone"
            delay = (config.freeze_backbone or 0.0) if in_backbone else 0.0
            orthogonal = config.name == "muon" and objective.is_hidden_matrix(name, parameter)
            options = replace(options, lr_scale=scale, delay=delay, orthogonal=orthogonal)
            groups[options].append(self.slices[name])
        self.inner = _create_optimizer(config, groups, precision)
        device = next(objective.parameters()).device
        networks = [objective.network_of(name) for name in self.parameters]
        # [networks, tensors]: which tensors are clipped together under `clip_over: network`.
        self._in_network = torch.tensor(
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
            return peak * _LR_DROP ** sum(progress >= share for share in config.lr_drops)
        return cosine(peak, config.min_lr, (progress - config.warmup) / (1 - config.warmup))

    def weight_decay(self, step: Step) -> float:
        first, last = self.config.weight_decay, self.config.final_weight_decay
        return first if last is None else cosine(first, last, step.progress)

    @torch.no_grad()
    def step(self, step: Step, finite: Tensor | bool = True) -> tuple[Tensor, Tensor]:
        """Step if `finite` is true and the gradient is finite. Return that, and its norm."""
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
        """Take the step if `applied`, without reading that from the device, except on MPS."""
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
        """Return the loss scale, which is 1 except in fp16, as a tensor on the device."""
        return self.scaler.scale(torch.ones((), device=self._in_network.device))

    def lower_loss_scale(self, factor: float) -> None:
        self.scaler.update(new_scale=max(self.scaler.get_scale() / factor, 1.0))

    def _clip(self) -> Tensor:
        """Clip the gradient, and return its total norm from before."""
        grads = [p.new_zeros(1) if p.grad is None else p.grad for p in self.slices.values()]
        squares = torch_internals.norms(grads).square()
        if self.sharded:
            distributed.all_reduce(squares, "sum")
        if self.config.clip_norm is not None:
            factors = (self.config.clip_norm / (self._norms_to_clip(squares) + 1e-6)).clamp_max(1)
            torch_internals.scale_(grads, factors.unbind() if factors.ndim else factors)
        return squares.sum().sqrt()

    def _norms_to_clip(self, squares: Tensor) -> Tensor:
        """Return the norm to clip by: one for all tensors, or one for each."""
        if self.config.clip_over == "all":
            return squares.sum().sqrt()
        if self.config.clip_over == "tensor":
            return squares.sqrt()
        by_network = (self._in_network * squares).sum(dim=1, keepdim=True).sqrt()
        return (self._in_network * by_network).sum(dim=0)

    def tensors(self) -> dict[str, Tensor]:
        """Return the moments by parameter name, which outlives any numbering or grouping."""
        return {
            f"{name}/{moment}": sharding.sharded_like(parameter, value)
            for name, parameter in self.parameters.items()
            for moment, value in self.inner.state.get(self.slices[name], {}).items()
        }

    def load_tensors(self, tensors: dict[str, Tensor]) -> None:
        for key, value in tensors.items():
            name, _, moment = key.rpartition("/")
            state = self.inner.state[self.slices[name]]
            state[moment] = sharding.slice_for(self.parameters[name], value)


def _create_optimizer(
    config: OptimConfig, members: dict[GroupOptions, list[Tensor]], precision: str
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


def _lr_scale(config: OptimConfig, objective: Objective, name: str) -> float:
    if objective.network_of(name) != "backbone":
        return config.head_lr_scale
    backbone, inner = objective.backbone, name.removeprefix("backbone.net.")
    layer = backbone.layer_of(inner) if "." in name else 0
    scale = config.layer_decay ** (len(backbone.blocks()) + 1 - layer)
    return scale * (config.stem_lr_scale if backbone.in_stem(inner) else 1.0)
