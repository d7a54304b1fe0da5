"""What an objective costs, measured on blank images that leave no trace in it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import torch
from torch import Tensor, nn

from sslvit.data.loading.batches import blank_sample
from sslvit.data.loading.loader import Batch, collate
from sslvit.objectives.base import Objective
from sslvit.runtime import clock, hardware
from sslvit.runtime.schedules import Step

_TIMED_ON_A_CPU = 16  # images
_SMALL_MODEL = 5e6  # parameters, below which so few images would time only the overheads


class Cost(NamedTuple):
    """The cost of training on one more image."""

    activation_bytes: int  # kept for backward
    passes: float  # its arithmetic, in forward passes of the encoder


def cost(objective: Objective, device: torch.device, precision: str) -> Cost:
    with _counting_work(objective) as training:
        of_two = _activation_bytes(objective, device, precision, images=2)
    per_image = max(_activation_bytes(objective, device, precision, images=3) - of_two, 1)
    encoder = objective.encoder()
    if not encoder.pretrains:  # it shows no blocks to count
        return Cost(per_image, 3.0)
    with _counting_work(objective) as encoding, torch.no_grad():
        encoder(torch.zeros(2, *encoder.spec.input_size, device=device))
    # Backward takes twice as much again.
    work = sum(amount * (3 if trained else 1) for amount, trained in training)
    return Cost(per_image, work / sum(amount for amount, _ in encoding))


def images_per_second(
    objective: Objective, device: torch.device, precision: str, micro_batch_size: int
) -> float:
    """Return the speed of an uncompiled forward and backward pass, after one to warm up."""
    warm_up = images = micro_batch_size
    if device.type == "cpu" and sum(p.numel() for p in objective.parameters()) > _SMALL_MODEL:
        warm_up, images = min(images, 2), min(images, _TIMED_ON_A_CPU)

    def train_on(count: int) -> None:
        with _blank_batch(objective, device, count) as batch:
            with hardware.autocast(device, precision):
                loss = objective(batch, Step(0, 1))["loss"]
            loss.backward()
            loss.item()  # waits for the device
        objective.zero_grad()

    train_on(warm_up)
    return images / clock.seconds_each(lambda: train_on(images), warm_up=False)


def _activation_bytes(
    objective: Objective, device: torch.device, precision: str, images: int
) -> int:
    saved: dict[int, Tensor] = {}

    def record(tensor: Tensor) -> None:
        saved[tensor.untyped_storage().data_ptr()] = tensor.detach()

    with (
        _blank_batch(objective, device, images) as batch,
        torch.autograd.graph.saved_tensors_hooks(record, lambda _: torch.empty(0)),
        hardware.autocast(device, precision),
    ):
        objective(batch, Step(0, 1))
    return sum(tensor.untyped_storage().nbytes() for tensor in saved.values())


@contextmanager
def _counting_work(objective: Objective) -> Iterator[list[tuple[int, bool]]]:
    """Record, for each weight of a block that runs, tokens times size and whether it is trained."""
    work: list[tuple[int, bool]] = []

    def record(block: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        tokens = inputs[0].shape[:-1].numel()
        work.extend((tokens * p.numel(), p.requires_grad) for p in block.parameters())

    with ExitStack() as hooks:
        for block in objective.list_blocks():
            hooks.enter_context(block.register_forward_pre_hook(record))
        yield work


@contextmanager
def _blank_batch(objective: Objective, device: torch.device, images: int) -> Iterator[Batch]:
    sample = blank_sample(objective.transform(), objective.image_decoder(), objective.blank_label)
    buffers = [buffer.clone() for buffer in objective.buffers()]
    batch = collate([sample] * images)
    yield {name: hardware.to_device(tensor, device) for name, tensor in batch.items()}
    for buffer, before in zip(objective.buffers(), buffers, strict=True):
        buffer.copy_(before)
