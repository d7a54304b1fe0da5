"""The optimizer, with its learning rate and weight decay set from the step number."""

from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any

import torch
from timm.optim import Lars
from torch import Tensor, nn

from sslvit import distributed
from sslvit.distributed import local
from sslvit.objectives.base import Objective
from sslvit.schedules import Step, cosine, ramp
from sslvit.training import sharding
from sslvit.training.muon import Muon
from sslvit.training.settings import OptimConfig

_DROP = 0.1  # the factor at each of `optim.lr_drops`


@dataclass(frozen=True)
class Options:
    """See `Objective.param_options`."""

    decay: bool = True
    lr_scale: float = 1.0
    frozen_until: float = 0.0
    delay: float = 0.0  # share of the run before its schedule begins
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
        # The rule works on this rank's slices, which under DDP are the parameters themselves.
        self.slices = {name: local(parameter) for name, parameter in self.parameters.items()}
        self.sharded = any(self.slices[name] is not each for name, each in self.parameters.items())
        groups: dict[Options, list[Tensor]] = defaultdict(list)
        for name, parameter in self.parameters.items():
            options = Options(**objective.param_options(name, parameter))
            scale = options.lr_scale * _layer_scale(config, objective, name)
            delay = config.freeze_backbone if _network_of(objective, name) == "backbone" else 0.0
            orthogonal = config.name == "muon" and _is_hidden_matrix(name, parameter)
            options = replace(options, lr_scale=scale, delay=delay, orthogonal=orthogonal)
            groups[options].append(self.slices[name])
        self.rule = _rule(config, groups, precision)
        device = next(objective.parameters()).device
        scopes = [_clipped_with(config, objective, name) for name in self.parameters]
        self._together = torch.tensor([[a == b for b in scopes] for a in scopes], device=device)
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
                self.slices[name].grad = local(parameter.grad)
        self.scaler.unscale_(self.rule)
        norm = self._clip()
        applied = norm.isfinite() & finite
        for group in self.rule.param_groups:
            options = group["options"]
            group["lr"] = self.lr(step, options.delay) * options.lr_scale
            group["weight_decay"] = self.weight_decay(step) if options.decay else 0.0
            if step.progress < max(options.frozen_until, options.delay):
                for parameter in group["params"]:
                    parameter.grad = None  # with zeros, AdamW would still decay it
        self._apply_if(applied)
        self.scaler.update()
        for each in (*self.parameters.values(), *self.slices.values()):
            each.grad = None
        return applied, norm

    def _apply_if(self, applied: Tensor) -> None:
        """Without asking the device whether to, except on MPS."""
        if isinstance(self.rule, torch.optim.AdamW):
            self.rule.found_inf = (~applied).float()  # type: ignore[attr-defined]
            if not applied.is_mps or applied:  # there, the fused kernel would ignore that
                self.rule.step()
            return
        # SGD and LARS take the step, and it is undone. A momentum that is new was zero.
        weights, state = list(self.slices.values()), self.rule.state
        before = [
            (weight.clone(), {name: old.clone() for name, old in state.get(weight, {}).items()})
            for weight in weights
        ]
        self.rule.step()
        for weight, (old_weight, old_state) in zip(weights, before, strict=True):
            weight.copy_(weight.where(applied, old_weight))
            for name, moment in state.get(weight, {}).items():
                moment.copy_(moment.where(applied, old_state.get(name, 0)))

    def loss_scale(self) -> Tensor:
        """1 except in fp16. It stays on the device."""
        return self.scaler.scale(torch.ones((), device=self._together.device))

    def lower_loss_scale(self, factor: float) -> None:
        self.scaler.update(new_scale=max(self.scaler.get_scale() / factor, 1.0))

    def _clip(self) -> Tensor:
        """Returns the norm of the whole gradient, from before."""
        grads = [
            each.new_zeros(1) if each.grad is None else each.grad for each in self.slices.values()
        ]
        squares = torch.stack(torch._foreach_norm(grads)).square()
        if self.sharded:
            distributed.over_ranks(squares, "sum")
        if self.config.clip_norm is not None:
            norms = (self._together * squares).sum(dim=1).sqrt()
            factors = (self.config.clip_norm / (norms + 1e-6)).clamp_max(1)
            each_its_own = self.config.clip_over != "all"
            torch._foreach_mul_(grads, factors.unbind() if each_its_own else factors[0])
        return squares.sum().sqrt()

    def tensors(self) -> dict[str, Tensor]:
        """The moments by parameter name, which outlives any numbering or grouping."""
        return {
            f"{name}/{moment}": sharding.like(parameter, value)
            for name, parameter in self.parameters.items()
            for moment, value in self.rule.state.get(self.slices[name], {}).items()
        }

    def load_tensors(self, tensors: dict[str, Tensor]) -> None:
        for key, value in tensors.items():
            name, _, moment = key.rpartition("/")
            mine = sharding.slice_for(self.parameters[name], value)
            self.rule.state[self.slices[name]][moment] = mine


def _rule(
    config: OptimConfig, members: dict[Options, list[Tensor]], precision: str
) -> torch.optim.Optimizer:
    groups: list[dict[str, Any]] = [
        {"params": each, "options": key, "orthogonal": key.orthogonal}
        for key, each in members.items()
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


def _is_hidden_matrix(name: str, parameter: Tensor) -> bool:
    """A linear layer's inside a block: not a table, a patch embedding or an output layer."""
    return "blocks" in name.split(".") and name.endswith(".weight") and parameter.ndim == 2


def _clipped_with(config: OptimConfig, objective: Objective, name: str) -> str:
    return {"all": "", "network": _network_of(objective, name), "tensor": name}[config.clip_over]


def _network_of(objective: Objective, name: str) -> str:
    """The backbone or a head. The objective's own parameters, its tokens, go with the backbone."""
    child, _, rest = name.partition(".")
    if not rest:
        return "backbone"
    if name.startswith("backbone.net.head."):  # timm keeps a classifier inside its model
        return "classifier"
    several = isinstance(objective.get_submodule(child), nn.ModuleDict)
    return f"{child}.{rest.partition('.')[0]}" if several else child


def _layer_scale(config: OptimConfig, objective: Objective, name: str) -> float:
    if _network_of(objective, name) != "backbone":
        return config.head_lr_scale
    backbone, inner = objective.backbone, name.removeprefix("backbone.net.")
    layer = backbone.layer_of(inner) if "." in name else 0
    scale = config.layer_decay ** (len(backbone.blocks()) + 1 - layer)
    return scale * (config.stem_lr_scale if inner.startswith("patch_embed.") else 1.0)
