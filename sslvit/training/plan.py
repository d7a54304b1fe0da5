"""Fits a run to the machine: turns each `auto` into a choice.

The choices depend on the settings and the hardware, never on timing or free memory, so that a
restarted run makes the same ones and stays bit-identical.
"""

import math
from dataclasses import dataclass

import torch
from accelerate import PartialState

from sslvit.backbones.layers.linear import use_onednn
from sslvit.data.loading.batches import Split
from sslvit.errors import require
from sslvit.objectives.base import Objective
from sslvit.runtime import distributed, hardware
from sslvit.training import batch_norms, trial
from sslvit.training.train_config import TrainConfig

_BYTES_PER_PARAMETER = 18  # weight, gradient, two moments and a half-precision copy
_GATHERED = 4  # under FSDP, the most that a whole copy takes beside the slices
_ACTIVATION_SHARE = 0.6  # of what is left; the rest covers backward's scratch space
# On a CPU, a larger micro-batch only spreads the cost of casting the weights and adding up their
# gradients. So its activations take this many bytes per trained parameter, within these bounds.
_CPU_ACTIVATIONS = 24
_CPU_BOUNDS = 1 << 30, 3 << 30
# Compiling fuses memory-bound work, so it pays once a rank has this many bytes of activations
# ahead of it: about ten minutes of training on a GPU. A CPU gains little, so it takes hours.
_WORTH_COMPILING = {"cpu": 3e12, "cuda": 5e13}
_MINUTES_WORTH_COMPILING = {"cpu": 180, "cuda": 10}  # under a time budget
_WORTH_TIMING = 3e10  # likewise: a minute or two on a CPU
_EVEN_SPLIT = 0.85  # equal micro-batches may be this much of the largest that fit


@dataclass(frozen=True)
class Plan:
    steps: int
    split: Split
    precision: str
    compile: bool
    sharded: bool
    passes: float  # the work of training on an image, in forward passes of the encoder
    images_per_second: float | None  # over all ranks, by a trial. No choice depends on it.

    def describe(self, device: torch.device) -> str:
        split = self.split
        where = f"{device.type}, {self.precision}" + (", compiled" if self.compile else "")
        where += ", FSDP" if self.sharded else ""
        if device.type == "cpu":
            where += f", threads: {torch.get_num_threads()}"
        return (
            f"{self.steps:,} steps of {split.batch_size:,} images (processes: {split.ranks}, "
            f"accumulation: {split.accumulation}, micro-batch: {split.micro_batch_size}) on {where}"
        )


def prepare(
    objective: Objective, config: TrainConfig, steps: int, world: PartialState, precision: str
) -> Plan:
    """Moves the objective to the device and sets it up as the returned plan says."""
    device, ranks = world.device, world.num_processes
    objective.to(device).train()
    for frozen in objective.frozen_backbones():
        frozen.to(device)
    for module in objective.modules():
        if hasattr(module, "grad_checkpointing"):  # timm's switch
            module.grad_checkpointing = config.gradient_checkpointing  # type: ignore[assignment]

    if device.type == "cpu":
        # This stops MKL from choosing its own number, as a first check would in mid-run.
        torch.set_num_threads(torch.get_num_threads())
        hardware.keep_freed_memory()
        _choose_attention(objective, precision)
        use_onednn(objective)
    sharded = config.fsdp and ranks > 1
    per_image, passes = trial.cost(objective, device, precision)
    fitting = _images_that_fit(objective, device, per_image, ranks if sharded else 1)
    limit = config.micro_batch_size or -distributed.meet(-fitting)  # the least of any rank
    first = world.process_index - world.local_process_index
    node = range(first, first + hardware.processes_here())
    accumulation = _accumulation(config, ranks, limit)
    split = Split(config.batch_size, world.process_index, ranks, accumulation, node)

    share = config.share_of_pixels()
    work, speed = share * per_image * steps * config.batch_size / ranks, None
    if work > _WORTH_TIMING and not sharded:  # whole, a sharded model may not fit a backward pass
        rate = trial.images_per_second(objective, device, precision, split.micro_batch_size)
        speed = ranks * rate / share
    pays = work > _WORTH_COMPILING.get(device.type, math.inf)
    if config.minutes:  # its steps follow from this choice
        pays = config.minutes >= _MINUTES_WORTH_COMPILING.get(device.type, math.inf)
    compiled = pays if config.compile == "auto" else config.compile
    return Plan(steps, split, precision, compiled, sharded, share * passes, speed)


def _choose_attention(objective: Objective, precision: str) -> None:
    """On a CPU in bf16, the fused kernel's backward is several times slower than two matmuls.

    Its forward is a little slower too, so a teacher follows suit.
    """
    for module in objective.modules():
        if hasattr(module, "fused_attn"):  # timm's switch
            module.fused_attn = precision != "bf16"  # type: ignore[assignment]


def _images_that_fit(
    objective: Objective, device: torch.device, per_image: int, slices: int
) -> int:
    per_parameter = _BYTES_PER_PARAMETER / slices + (_GATHERED if slices > 1 else 0)
    weights = per_parameter * sum(tensor.numel() for tensor in objective.parameters())
    weights += sum(p.nbytes for frozen in objective.frozen_backbones() for p in frozen.parameters())
    room = _ACTIVATION_SHARE * (hardware.memory(device) - weights)
    if device.type == "cpu":
        trained = sum(p.numel() for p in objective.parameters() if p.requires_grad)
        coupled = objective.couples_images or batch_norms.statistics_of(objective.backbone)
        useful = math.inf if coupled else _CPU_ACTIVATIONS * trained
        room = min(room, max(useful, _CPU_BOUNDS[0]), _CPU_BOUNDS[1])
    if any(getattr(module, "grad_checkpointing", False) for module in objective.modules()):
        room /= 2  # one block's activations come back during backward, unseen by the trial
    return max(2, int(room / per_image))


def _accumulation(config: TrainConfig, ranks: int, limit: int) -> int:
    per_rank = math.ceil(config.batch_size / ranks)
    fewest = math.ceil(per_rank / limit)
    require(
        ranks * fewest <= config.batch_size,
        f"train.batch_size {config.batch_size} leaves some of the {ranks} processes without an "
        f"image in a micro-batch. Make it a multiple of {ranks}.",
    )
    if config.micro_batch_size is not None:
        return fewest
    # Equal micro-batches have one shape, which compiles once.
    counts = range(fewest, min(int(fewest / _EVEN_SPLIT), config.batch_size // ranks) + 1)
    return next((n for n in counts if per_rank % n == 0), fewest)
