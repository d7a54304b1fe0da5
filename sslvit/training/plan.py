"""Fits a run to the machine: turns each `auto` into a choice.

The choices depend on the settings and the hardware, never on timing or free memory, so that a
restarted run makes the same ones and stays bit-identical.
"""

import math
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import torch
from accelerate import PartialState
from torch import Tensor, nn

from sslvit.data.images.decoder import Decoder
from sslvit.data.loading.batches import Split, blank_sample
from sslvit.data.loading.loader import Batch, collate
from sslvit.errors import require
from sslvit.objectives.base import Objective
from sslvit.objectives.parts.fused import Fused
from sslvit.runtime import distributed, hardware
from sslvit.runtime.schedules import Step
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
_WORTH_TIMING = 3e10  # likewise: a minute or two on a CPU
_TIMED_ON_A_CPU = 16  # images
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


def prepare(objective: Objective, config: TrainConfig, steps: int, world: PartialState) -> Plan:
    """Moves the objective to the device and sets it up as the returned plan says."""
    device, ranks = world.device, world.num_processes
    objective.to(device).train()
    for module in objective.modules():
        if hasattr(module, "grad_checkpointing"):  # timm's switch
            module.grad_checkpointing = config.gradient_checkpointing  # type: ignore[assignment]

    precision = hardware.choose_precision(config.precision, device)
    if device.type == "cpu":
        hardware.keep_freed_memory()
        _choose_attention(objective, precision)
    sharded = config.fsdp and ranks > 1
    per_image = activation_bytes(objective, device, precision)
    passes = _passes(objective, device)
    fitting = _images_that_fit(objective, device, per_image, ranks if sharded else 1)
    limit = config.micro_batch_size or -distributed.meet(-fitting)  # the least of any rank
    first = world.process_index - world.local_process_index
    node = range(first, first + hardware.processes_here())
    accumulation = _accumulation(config, ranks, limit)
    split = Split(config.batch_size, world.process_index, ranks, accumulation, node)

    work, speed = per_image * steps * config.batch_size / ranks, None
    if work > _WORTH_TIMING and not sharded:  # whole, a sharded model may not fit a backward pass
        speed = ranks * _images_per_second(objective, device, precision, split.micro_batch_size)
    pays = work > _WORTH_COMPILING.get(device.type, math.inf)
    compiled = pays if config.compile == "auto" else config.compile
    return Plan(steps, split, precision, compiled, sharded, passes, speed)


def _choose_attention(objective: Objective, precision: str) -> None:
    """On a CPU in bf16, the fused kernel's backward is several times slower than two matmuls.

    Its forward is a little slower too, so a teacher follows suit.
    """
    for module in objective.modules():
        if hasattr(module, "fused_attn"):  # timm's switch
            module.fused_attn = precision != "bf16"  # type: ignore[assignment]


def blocks(objective: Objective) -> list[nn.Module]:
    stacks = (stack for name, stack in objective.named_modules() if name.endswith("blocks"))
    return [block for stack in stacks for block in stack.children()]


def compilable(objective: Objective) -> list[nn.Module]:
    return blocks(objective) + [each for each in objective.modules() if isinstance(each, Fused)]


def activation_bytes(objective: Objective, device: torch.device, precision: str) -> int:
    """What one more image adds to the tensors kept for backward, whatever the objective."""

    def kept(images: int) -> int:
        saved: dict[int, Tensor] = {}

        def note(tensor: Tensor) -> None:
            saved[tensor.untyped_storage().data_ptr()] = tensor.detach()

        with (
            torch.autograd.graph.saved_tensors_hooks(note, lambda _: torch.empty(0)),
            hardware.autocast(device, precision),
        ):
            _trial(objective, device, images)
        return sum(tensor.untyped_storage().nbytes() for tensor in saved.values())

    return max(kept(3) - kept(2), 1)


def _passes(objective: Objective, device: torch.device) -> float:
    """A block's work goes with its tokens and weights; backward takes twice as much again."""
    work: list[tuple[int, bool]] = []

    def note(block: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        tokens = inputs[0][..., 0].numel()
        work.extend((tokens * each.numel(), each.requires_grad) for each in block.parameters())

    encoder = objective.encoder()
    with ExitStack() as hooks, torch.no_grad():
        for block in blocks(objective):
            hooks.enter_context(block.register_forward_pre_hook(note))
        _trial(objective, device, 2)
        training = sum(amount * (3 if trained else 1) for amount, trained in work)
        work.clear()
        encoder(torch.zeros(2, *encoder.spec.preprocessing()["input_size"], device=device))
    return training / sum(amount for amount, _ in work)


def _images_per_second(
    objective: Objective, device: torch.device, precision: str, micro_batch_size: int
) -> float:
    """Of a forward and backward pass, uncompiled, after one that warms the device up."""
    images = min(micro_batch_size, _TIMED_ON_A_CPU) if device.type == "cpu" else micro_batch_size
    for count in (min(images, 2) if device.type == "cpu" else images, images):
        began = time.perf_counter()
        with _blank_batch(objective, device, count) as batch:
            with hardware.autocast(device, precision):
                loss = objective(batch, Step(0, 1))["loss"]
            loss.backward()
            loss.item()  # waits for the device
        seconds = time.perf_counter() - began
        objective.zero_grad()
    return images / seconds


def _trial(objective: Objective, device: torch.device, images: int) -> None:
    with _blank_batch(objective, device, images) as batch:
        objective(batch, Step(0, 1))


@contextmanager
def _blank_batch(objective: Objective, device: torch.device, images: int) -> Iterator[Batch]:
    """What is done with it leaves no trace in running statistics."""
    sample = blank_sample(objective.transform(), Decoder(len(objective.backbone.spec.mean)))
    buffers = [buffer.clone() for buffer in objective.buffers()]
    yield {key: value.to(device) for key, value in collate([sample] * images).items()}
    for buffer, before in zip(objective.buffers(), buffers, strict=True):
        buffer.copy_(before)


def _images_that_fit(
    objective: Objective, device: torch.device, per_image: int, slices: int
) -> int:
    per_parameter = (
        _BYTES_PER_PARAMETER if slices == 1 else _BYTES_PER_PARAMETER / slices + _GATHERED
    )
    weights = per_parameter * sum(tensor.numel() for tensor in objective.parameters())
    room = _ACTIVATION_SHARE * (hardware.memory(device) - weights)
    if device.type == "cpu":
        trained = sum(each.numel() for each in objective.parameters() if each.requires_grad)
        useful = math.inf if objective.couples_images else _CPU_ACTIVATIONS * trained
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
