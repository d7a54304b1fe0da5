"""A CNN's running statistics are state that `forward` changes."""

import pytest
import torch

import sslvit
from sslvit import InputError
from sslvit.interchange.load import load_backbone
from sslvit.objectives.classify import Classify
from sslvit.training import batch_norms
from support import assert_bit_identical, on_cpu_only, timm_folder, tiny

RECIPE = "finetune/vit_b"


@pytest.fixture
def settings(shards, tmp_path):
    timm_folder(tmp_path / "resnet", "test_resnet")
    more = [f"backbone.weights={tmp_path / 'resnet'}", "backbone.image_size=32", "train.steps=4"]
    more += ["train.checkpoint_every=2", "train.loss_batch_size=5"]
    return lambda name, *others: tiny(shards, tmp_path / name, *more, *others, recipe=RECIPE)


def batches_counted(run):
    return load_backbone(run / "checkpoints" / "last").net.bn1.num_batches_tracked.item()


@on_cpu_only
def test_fine_tuning_resumes_exactly_also_from_the_middle_of_a_step(settings, monkeypatch):
    whole, forward, calls = sslvit.train(RECIPE, settings("whole")), Classify.forward, []

    def failing(self, batch, step):
        calls.append(step.index)
        if calls.count(3) == 2:
            raise InputError("A shard went away.")
        return forward(self, batch, step)

    with monkeypatch.context() as patch, pytest.raises(InputError, match="went away"):
        patch.setattr(Classify, "forward", failing)
        sslvit.train(RECIPE, settings("broken"))
    assert_bit_identical(whole, sslvit.train(RECIPE, settings("broken")))
    assert batches_counted(whole) == 8


def test_a_skipped_step_leaves_no_trace(settings, monkeypatch):
    forward = Classify.forward

    def poisoned(self, batch, step):
        images = batch["images"] * torch.nan if step.index == 1 else batch["images"]
        return forward(self, batch | {"images": images}, step)

    monkeypatch.setattr(Classify, "forward", poisoned)
    run = sslvit.train(RECIPE, settings("run", "train.report=true", "objective.head=probe"))
    assert batches_counted(run) == 6


def test_ranks_end_a_step_with_the_mean_of_their_statistics(monkeypatch):
    norm = torch.nn.BatchNorm1d(2, momentum=1.0)
    snapshot = batch_norms.Snapshot(norm)
    norm(torch.tensor([[1.0, 2.0], [3.0, 6.0]]))
    other = torch.tensor([4.0, 0.0, 1.0, 1.0, 1.0])  # the change on another rank
    monkeypatch.setattr(batch_norms.distributed, "all_reduce", lambda ours, _: ours + other)
    snapshot.keep_if(torch.tensor(True), ranks=2)
    found = norm.running_mean.tolist(), norm.running_var.tolist(), norm.num_batches_tracked.item()
    assert found == ([3, 2], [2, 5], 1)
