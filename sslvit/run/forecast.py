"""How long a run will take, and what to run instead where that is absurd."""

import shlex

import torch

from sslvit.run.config import RunConfig
from sslvit.training.plan import Plan

_HOUR = 3600
_ABSURD_RUN, _ABSURD_STEP = 3 * _HOUR, 180  # seconds, without a GPU
_UNITS = {"years": 365 * 24 * _HOUR, "days": 24 * _HOUR, "hours": _HOUR, "minutes": 60}
_SMALL_BATCH = 64


def forecast(config: RunConfig, plan: Plan, steps: int, device: torch.device) -> str:
    """For the `steps` that are left. Empty for a run that is too short to time."""
    if plan.images_per_second is None:
        return ""
    seconds = steps * plan.split.batch_size / plan.images_per_second
    estimate = (
        f"This will take about {_in_words(seconds)}, at the {plan.images_per_second:,.1f} images/s "
        "of a trial micro-batch."
    )
    if device.type == "cuda" or (seconds < _ABSURD_RUN and seconds / steps < _ABSURD_STEP):
        return estimate
    return f"{estimate}\n{_alternatives(config)}"


def _alternatives(config: RunConfig) -> str:
    batch = min(config.train.batch_size, _SMALL_BATCH)
    folder = shlex.quote(f"output_dir={config.output_dir.rstrip('/')}_short")
    data = config.without_secrets().data.train
    lines = ["That is work for GPUs. It goes on unless you press Ctrl-C. On this machine, instead:"]
    if not (config.supervised or config.backbone.weights):
        lines += [
            "  Adapt public weights to your images:",
            f"    sslvit adapt {shlex.quote(data)}",
            "  Pretrain a small ViT at 32 px:",
            f"    sslvit pretrain --config cifar/mae_vit {shlex.quote(f'data.train={data}')}",
        ]
    lines += [
        "  Train this recipe for an hour, by adding to your command:",
        f"    train.minutes=60 train.batch_size={batch} {folder}",
    ]
    return "\n".join(lines)


def _in_words(seconds: float) -> str:
    for unit, length in _UNITS.items():
        if seconds >= 2 * length:
            return f"{seconds / length:,.0f} {unit}"
    return f"{seconds:.0f} seconds"
