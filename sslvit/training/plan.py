"""The plan that fits a run to the machine, by turning each `auto` into a choice.

The choices depend on the settings and the hardware, never on timing or free memory, so that a
restarted run makes the same ones and stays bit-identical.
"""

import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

import torch
from accelerate import PartialState
from torch import Tensor, nn

from sslvit.backbones.layers.linear import use_onednn
from sslvit.data.loading.batches import LossBatchSplit, Split, share_of
from sslvit.errors import require
from sslvit.objectives.base import ON_EVERY_RANK, Fused, LossBatch, Objective
from sslvit.runtime import distributed, hardware, launcher, torch_internals
from sslvit.runtime.console import say, warn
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
_WORTH_TIMING = 3e10  # bytes of activations: a minute or two on a CPU
_EVEN_SPLIT = 0.85  # equal micro-batches may be this much of the largest that fit
_FEWEST_SIDE_BY_SIDE = 4  # images in each of two micro-batches that run at once
_WAITING_GRADIENTS = 12  # bytes per trained parameter: theirs, and those of the one before
_IMAGES_PER_GPU = 32  # for BatchNorm in Goyal et al. (2017), and for Mixup in MAE's fine-tuning
_GRAPHS = 256  # a Swin needs one per stage, shift, view size and micro-batch size, and the teacher
_NEEDS = "On a CPU it needs g++ and Python's headers; on a GPU, gcc, those headers and Triton."


@dataclass(frozen=True)
class Plan:
    steps: int
    split: Split
    precision: str
    compile: bool
    sharded: bool
    gradient_checkpointing: bool
    at_once: int  # micro-batches that run side by side
    passes: float  # the work of training on an image, in forward passes of the encoder
    images_per_second: float | None  # over all ranks, by a trial. No choice depends on it.

    def describe(self, device: torch.device) -> str:
        split = self.split
        where = f"{device.type}, {self.precision}" + (", compiled" if self.compile else "")
        where += ", FSDP" if self.sharded else ""
        where += ", gradient checkpointing" if self.gradient_checkpointing else ""
        if device.type == "cpu":
            where += f", threads: {torch.get_num_threads()}"
        where += f", {self.at_once} micro-batches at once" if self.at_once > 1 else ""
        return (
            f"{self.steps:,} steps of {split.batch_size:,} images (processes: {split.ranks}, "
            f"accumulation: {split.accumulation}, micro-batch: {split.micro_batch_size}) on {where}"
        )


def loss_batch_size(objective: Objective, config: TrainConfig) -> int | None:
    """Return how many images a new run's loss compares, or None if it compares none."""
    if objective.couples_images:
        default = objective.default_loss_batch_size or config.batch_size
    elif _needs_loss_batches(objective):
        default = _IMAGES_PER_GPU
    else:
        return None
    size = config.loss_batch_size or min(default, config.batch_size)
    require(
        not objective.couples_images or min(size, config.batch_size) > 1,
        "This loss compares images with each other, so train.batch_size and "
        "train.loss_batch_size must be at least 2.",
    )
    return size


def prepare(
    objective: Objective, config: TrainConfig, steps: int, world: PartialState, precision: str
) -> Plan:
    """Move the objective to the device, and set it up as the returned plan says."""
    device, ranks = world.device, world.num_processes
    objective.to(device).train()
    for frozen in objective.frozen_backbones():
        frozen.to(device)
    _set_timm_switch(objective, "grad_checkpointing", config.gradient_checkpointing)
    objective.loss_batch = LossBatch(spread=False)  # for the trials, which each rank runs alone

    if device.type == "cpu":
        # This stops MKL from choosing its own number, as a first check would in mid-run.
        torch.set_num_threads(torch.get_num_threads())
        hardware.keep_freed_memory()
        # On a CPU in bf16, the fused kernel's backward is several times slower than two matmuls.
        # Its forward is a little slower too, so a teacher follows suit.
        _set_timm_switch(objective, "fused_attn", precision != "bf16")
        use_onednn(objective)
    sharded = config.fsdp and ranks > 1
    per_image, passes = trial.cost(objective, device, precision)
    first = world.process_index - world.local_process_index
    node = range(first, first + hardware.processes_here())
    split = Split(config.batch_size, world.process_index, ranks, node=node)
    checkpointing, at_once = config.gradient_checkpointing, 1
    if config.loss_batch_size and _needs_loss_batches(objective):
        split, loss_batch = _split_into_loss_batches(objective, config, split)
        checkpointing |= _fit_loss_batch(objective, config, split, device, precision, per_image)
    else:
        room = _activation_budget(objective, device, ranks if sharded else 1)
        half = (room - _WAITING_GRADIENTS * _trained_parameters(objective)) / 2
        if (
            _may_run_side_by_side(objective, config, world)
            and half >= _FEWEST_SIDE_BY_SIDE * per_image
        ):
            at_once, room = 2, half
        room = min(room, _useful_budget(objective, device))
        fitting = _images_that_fit(room, per_image, checkpointing)
        accumulation = _accumulation(config, ranks, config.micro_batch_size or fitting)
        accumulation = at_once * math.ceil(accumulation / at_once)
        split, loss_batch = replace(split, accumulation=accumulation), ON_EVERY_RANK

    share = config.share_of_pixels()
    work, speed = share * per_image * steps * config.batch_size / ranks, None
    if work > _WORTH_TIMING and not sharded:  # whole, a sharded model may not fit a backward pass
        rate = trial.images_per_second(objective, device, precision, split.micro_batch_size)
        speed = ranks * rate / share
    pays = work > _WORTH_COMPILING.get(device.type, math.inf)
    if config.minutes:  # its steps follow from this choice
        pays = config.minutes >= _MINUTES_WORTH_COMPILING.get(device.type, math.inf)
    compiled = pays and at_once == 1 if config.compile == "auto" else config.compile
    objective.loss_batch = loss_batch
    return Plan(
        steps, split, precision, compiled, sharded, checkpointing, at_once, share * passes, speed
    )


def _may_run_side_by_side(objective: Objective, config: TrainConfig, world: PartialState) -> bool:
    """Return whether two micro-batches at once, on half of the threads each, train the same."""
    backbone = objective.backbone
    drops_out = any(isinstance(layer, nn.Dropout) and layer.p for layer in backbone.modules())
    return (
        objective.thread_safe
        and type(objective).__module__.startswith("sslvit.")  # a user's subclass inherits that flag
        # Another model's layers may have state, or draw for themselves.
        and all(model.pretrains for model in (backbone, *objective.frozen_backbones()))
        and not drops_out
        and (world.device.type, world.num_processes) == ("cpu", 1)
        and torch.get_num_threads() % 2 == 0
        and config.batch_size >= 2 * _FEWEST_SIDE_BY_SIDE
        and config.compile is not True
        and not (config.micro_batch_size or config.gradient_checkpointing)  # which limit memory
    )


def _trained_parameters(objective: Objective) -> int:
    return sum(p.numel() for p in objective.parameters() if p.requires_grad)


def _needs_loss_batches(objective: Objective) -> bool:
    coupled = objective.couples_images or objective.mixes_images
    return coupled or batch_norms.couple_images(objective.backbone)


def _split_into_loss_batches(
    objective: Objective, config: TrainConfig, whole: Split
) -> tuple[Split, LossBatch]:
    """Give each loss batch one forward pass: of all ranks if it is the only one, or else of one."""
    size, rank, ranks, count = whole.batch_size, whole.rank, whole.ranks, config.loss_batches()
    gathers = objective.gathers and not batch_norms.couple_images(objective.backbone)
    if count == 1 and gathers and ranks <= size:
        ours = share_of(size, rank, ranks)
        return whole, LossBatch(spread=True, before=ours.start, after=size - ours.stop)
    if count < ranks:
        say(
            f"Only {count} of the {ranks} processes have work, since each takes whole loss "
            f"batches. To use all, set train.batch_size={ranks * math.ceil(size / count)} or "
            f"train.loss_batch_size={max(2, size // ranks)}."
        )
    split = LossBatchSplit(size, rank, ranks, math.ceil(count / ranks), loss_batches=count)
    return split, LossBatch(spread=False)


def _fit_loss_batch(
    objective: Objective,
    config: TrainConfig,
    split: Split,
    device: torch.device,
    precision: str,
    per_image: int,
) -> bool:
    """Fit a micro-batch that cannot shrink, and return whether that took gradient checkpointing."""
    needed, asked = split.micro_batch_size, config.micro_batch_size
    checkpointing = config.gradient_checkpointing
    room = _activation_budget(objective, device, split.ranks if config.fsdp else 1)
    if needed <= (asked or _images_that_fit(room, per_image, checkpointing)):
        return False
    # Recomputing would move the running statistics of BatchNorms a second time.
    turns_on = not checkpointing and not batch_norms.couple_images(objective.backbone)
    if turns_on:
        _set_timm_switch(objective, "grad_checkpointing", True)
        per_image = trial.cost(objective, device, precision).activation_bytes
    fitting = _images_that_fit(room, per_image, checkpointing or turns_on)
    require(
        needed <= fitting,
        f"A forward pass needs {needed:,} images for its loss to compare, and about {fitting:,} "
        f"fit in memory. Set train.loss_batch_size={fitting}, which changes the loss, or use a "
        f"smaller backbone.image_size. To try anyway, set train.micro_batch_size={needed}.",
    )
    if asked:
        say(
            f"A forward pass needs {needed:,} images for its loss to compare, so "
            f"train.micro_batch_size={asked} is not followed. For fewer, lower "
            "train.loss_batch_size, which changes the loss."
        )
    return turns_on


def _set_timm_switch(objective: Objective, name: str, on: bool) -> None:
    for module in objective.modules():
        if hasattr(module, name):
            setattr(module, name, on)


def _activation_budget(objective: Objective, device: torch.device, slices: int) -> float:
    """Return the bytes that activations may take, if the weights are cut into so many `slices`."""
    per_parameter = _BYTES_PER_PARAMETER / slices + (_GATHERED if slices > 1 else 0)
    weights = per_parameter * sum(tensor.numel() for tensor in objective.parameters())
    weights += sum(p.nbytes for frozen in objective.frozen_backbones() for p in frozen.parameters())
    return _ACTIVATION_SHARE * (hardware.memory(device) - weights)


def _useful_budget(objective: Objective, device: torch.device) -> float:
    """Return the bytes of activations past which a larger micro-batch is no faster."""
    if device.type != "cpu":
        return math.inf
    if objective.couples_images or batch_norms.running_stats(objective.backbone):
        return _CPU_BOUNDS[1]  # as runs that began without a `train.loss_batch_size` had it
    useful = _CPU_ACTIVATIONS * _trained_parameters(objective)
    return min(max(useful, _CPU_BOUNDS[0]), _CPU_BOUNDS[1])


def _images_that_fit(room: float, per_image: int, checkpointing: bool) -> int:
    """Count the images whose activations fit on every rank. Every rank must call it."""
    if checkpointing:
        room /= 2  # one block's activations come back during backward, unseen by the trial
    return distributed.all_reduce_min(max(2, int(room / per_image)))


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


def compilable(objective: Objective) -> list[nn.Module]:
    fused = [module for module in objective.modules() if isinstance(module, Fused)]
    return objective.list_blocks() + fused


def compile_in_place(modules: Iterable[nn.Module], device: torch.device, required: bool) -> bool:
    """Compile the modules if every rank can, and return whether they were compiled."""
    fault = compile_error(device)
    if distributed.any_rank(fault is not None):
        why = f"torch.compile fails here ({fault or 'on another machine of the run'}). {_NEEDS}"
        require(not required, f"{why} Fix that, or set train.compile=false.")
        warn(f"{why} Training goes on uncompiled.")
        return False
    torch_internals.allow_graphs(_GRAPHS)
    for module in modules:  # identical blocks share one compiled graph
        module.compile(**launcher.compile_options())
    return True


@functools.cache
def compile_error(device: torch.device) -> str | None:
    """Return why a tiny function fails to compile on the device, or None if it compiles."""

    def tiny(x: Tensor) -> Tensor:
        return (x.sin() * x).sum()

    try:
        x = torch.ones(64, device=device, requires_grad=True)
        torch.compile(tiny, **launcher.compile_options())(x).backward()
    except Exception as error:  # each stage of the compiler has errors of its own
        return " ".join(str(error).strip().splitlines()[:2])[:300] or type(error).__name__
    return None
