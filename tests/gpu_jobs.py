"""What `test_cuda.py` has a card do. They are here so that another process can import them."""

from contextlib import ExitStack
from unittest import mock

import torch

import gpu
import sslvit
from sslvit.evaluation import linear_probe
from sslvit.features import neighbours
from sslvit.interchange.export import export
from sslvit.objectives.mae import MAE
from sslvit.runtime import distributed
from sslvit.training.trainer import Trainer
from support import train_until


def train(recipe, overrides):
    return sslvit.train(recipe, overrides)


def train_resume_score_and_export(recipe, overrides, data, precision):
    assert distributed.start().device.type == "cuda"
    train_until(4, recipe, overrides)
    run = sslvit.train(recipe, overrides)
    export(run, run / "export", "timm")
    return sslvit.embed(run, data, precision=precision, workers=0)["features"]


def embed(model, data):
    return sslvit.embed(model, data, precision="fp32", workers=0)["features"]


def forbid_waits(first, stop, stack):
    """From the start of one step to that of another, so with all that the loop does between."""
    whole = Trainer.step

    def step(self, batches, at, *rest):
        if at.index == first:
            stack.enter_context(gpu.no_waiting())
        if at.index == stop:
            stack.close()
            print("No waits.", flush=True)
        return whole(self, batches, at, *rest)

    return mock.patch.object(Trainer, "step", step)


def train_without_waits(recipe, overrides):
    with ExitStack() as stack, forbid_waits(2, 4, stack):
        return sslvit.train(recipe, overrides)


def train_with_gradients(recipe, overrides, factors):
    """Each step's gradient is multiplied by its factor; the loss stays as it is."""

    def forward(self, batch, step, whole=MAE.forward):
        loss = whole(self, batch, step)["loss"]
        if loss.requires_grad:
            loss.register_hook(lambda grad: grad * factors[step.index])
        return {"loss": loss}

    with mock.patch.object(MAE, "forward", forward):
        return sslvit.train(recipe, overrides)


def probe_on_the_device(model, train, val):
    with mock.patch.multiple(linear_probe, MOST_COPIED=0, STRENGTHS=[0.1, 1.0]):
        return sslvit.score_probe(model, train, val, precision="fp32", workers=0)


def probe_on_the_host(model, train, val):
    with mock.patch.object(linear_probe, "STRENGTHS", [0.1, 1.0]):
        return sslvit.score_probe(model, train, val, precision="fp32", workers=0)


def nearest(queries, bank):
    return [each.numpy() for each in neighbours.nearest(queries, bank, 5, torch.device("cuda"))]


def downloads_while_embedding(model, data):
    with mock.patch("sslvit.features.extraction.batch_size", return_value=4):
        embed(model, data)
    return sum(count for (_, kind), count in gpu.waits().items() if kind == "download")
