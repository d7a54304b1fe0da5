"""sslvit's side of each contest: the shipped recipes, through the trainer and the stream."""

import itertools
import os
import tempfile
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor
from work import DEVICE, Task, Work

import sslvit
from sslvit.data.loading.batches import Batch, Split, TrainingBatches
from sslvit.data.loading.order import Order
from sslvit.data.sources.opening import open_data
from sslvit.evaluation import weighted_knn
from sslvit.objectives.base import Objective
from sslvit.run.assembly import build_objective
from sslvit.run.config import load_config
from sslvit.runtime import distributed, hardware
from sslvit.runtime.schedules import Step
from sslvit.tasks.classification import Classification
from sslvit.training.trainer import Trainer

_STEPS = 10**6


def training(recipe: str, task: Task, compiled: bool) -> Work:
    settings = {"batch_size": task.batch_size, "precision": task.precision, "compile": compiled}
    config = load_config(recipe, [f"train.{key}={value}" for key, value in settings.items()])
    objective = build_objective(config)
    world = distributed.start()
    precision = hardware.choose_precision(task.precision, world.device)
    trainer = Trainer(objective, world, config.train, config.optim, _STEPS, 0, precision)
    trainer.compile()
    split = trainer.plan.split
    batches = _stream(task, objective, split, DEVICE)
    steps = itertools.count(_STEPS // 10)  # past any frozen layer
    last_turn: deque[tuple[float, float]] = deque(maxlen=task.steps)

    def step() -> None:
        began, loaded = time.perf_counter(), [next(batches) for _ in range(split.accumulation)]
        waited = time.perf_counter() - began
        trainer.step(iter(loaded), Step(next(steps), _STEPS))
        last_turn.append((waited, time.perf_counter() - began))

    def note() -> str:
        waited, seconds = map(sum, zip(*last_turn, strict=True))
        return f"micro-batch {split.micro_batch_size}, {waited / seconds:.0%} waiting for data"

    def in_one_thread() -> None:
        trainer.plan = replace(trainer.plan, at_once=1)

    return Work(step, note, in_one_thread)


def loading(recipe: str, task: Task) -> Work:
    torch.set_num_threads(1)
    hardware.keep_freed_memory()  # as in a data worker
    with torch.device("meta"):
        objective = build_objective(load_config(recipe))
    batches = _stream(task, objective, Split(task.batch_size), torch.device("cpu"))
    return Work(lambda: next(batches))


def embedding(model: str, folder: Path) -> Work:
    def step() -> None:
        with tempfile.TemporaryDirectory() as empty:  # or it would find the last turn's features
            os.environ["SSLVIT_CACHE"] = empty
            sslvit.embed(model, folder)

    return Work(step)


def neighbours(bank: Tensor, labels: Tensor, queries: Tensor) -> Tensor:
    task = Classification([str(label) for label in range(int(labels.max()) + 1)])
    return weighted_knn.vote(bank, labels, queries, [20], task, distributed.start())[0, :, 0]


def _stream(
    task: Task, objective: Objective, split: Split, device: torch.device
) -> Iterator[Batch]:
    source = open_data(task.photos)
    order, decoder = (
        Order(source.shard_sizes, 0, 128),
        objective.image_decoder(),
    )
    batches = TrainingBatches(source, objective.transform(), order, split, decoder)
    with batches.steps(0, _STEPS, task.workers, device) as loaded:
        yield from loaded
