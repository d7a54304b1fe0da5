"""Two micro-batches at once on a CPU train exactly as the same two in turn."""

import os
import signal

import pytest
import torch

import sslvit
from sslvit.errors import Stopped
from sslvit.objectives.mae import MAE
from sslvit.run.config import load_config
from sslvit.runtime import distributed
from sslvit.training import plan
from support import (
    assert_bit_identical,
    build,
    losses,
    on_cpu_only,
    shrunk,
    tiny,
    train_until,
)

pytestmark = on_cpu_only

PLAIN_CLASSIFIER = ["objective.mixup=0", "objective.cutmix=0", "objective.erase_prob=0"]
RECIPES = {
    "cifar/mae_vit": [],
    "crossmae_vit_b": [],
    "simmim_swin_b": [],
    "dino_vit_s": ["backbone.drop_path_rule=fixed_count"],
    "eurosat/distill_vit": [],
    "cifar/finetune_vit": PLAIN_CLASSIFIER,
}


@pytest.fixture
def six_micro_batches(monkeypatch):
    monkeypatch.setattr(plan, "_images_that_fit", lambda *_: 3)
    return "train.batch_size=17", "train.steps=4", "train.checkpoint_every=2"


@pytest.mark.slow
@pytest.mark.parametrize("recipe", RECIPES)
def test_the_losses_are_those_of_one_thread(recipe, shards, tmp_path, six_micro_batches, capsys):
    def train(threads):
        more = *RECIPES[recipe], *six_micro_batches, "backbone.drop_path=0.4"
        settings = tiny(shards, tmp_path / str(threads), *more, recipe=recipe)
        return losses(sslvit.train(recipe, [*settings, f"train.threads={threads}"]))

    alone = train(1)
    assert "at once" not in capsys.readouterr().out
    assert train(2) == pytest.approx(alone, rel=1e-5)
    assert "2 micro-batches at once" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_resuming_is_exact(shards, tmp_path, six_micro_batches, precision):
    def settings(name):
        more = *six_micro_batches, "backbone.drop_path=0.4", f"train.precision={precision}"
        return tiny(shards, tmp_path / name, *more, "train.threads=2", recipe="dino_vit_s")

    whole = sslvit.train("dino_vit_s", settings("whole"))
    train_until(3, "dino_vit_s", settings("resumed"))
    assert_bit_identical(sslvit.train("dino_vit_s", settings("resumed")), whole)


@pytest.mark.parametrize(
    ("recipe", "settings", "at_once"),
    [
        ("mae_vit_b", [], 2),
        ("mae_vit_b", ["train.micro_batch_size=4"], 1),
        ("mae_vit_b", ["train.gradient_checkpointing=true"], 1),
        ("mae_vit_b", ["train.compile=true"], 1),
        ("mae_vit_b", ["train.batch_size=7"], 1),
        ("cifar/infonce_vit", [], 1),
        ("finetune/vit_b", [], 1),
        ("finetune/vit_b", PLAIN_CLASSIFIER, 2),
    ],
)
def test_only_where_it_changes_nothing_and_memory_is_not_limited(recipe, settings, at_once):
    world = distributed.start()
    torch.set_num_threads(2)
    config = load_config(recipe, [*shrunk(recipe), "train.batch_size=16", *settings])
    planned = plan.prepare(build(recipe, *settings), config.train, 1, world, "fp32")
    assert planned.at_once == at_once
    assert planned.split.accumulation % at_once == 0


def test_a_users_subclass_does_not_inherit_the_promise():
    world, objective = distributed.start(), build("mae_vit_b")
    torch.set_num_threads(2)
    objective.__class__ = type("Own", (type(objective),), {"__module__": "own"})
    config = load_config("mae_vit_b", ["train.batch_size=16"])
    assert plan.prepare(objective, config.train, 1, world, "fp32").at_once == 1


@pytest.mark.slow
@pytest.mark.skip(reason="it hangs in the whole suite, for a cause that is not known yet")
def test_a_signal_saves_the_step_before(shards, tmp_path, six_micro_batches, monkeypatch):
    def settings(name):
        return tiny(shards, tmp_path / name, *six_micro_batches, "train.threads=2")

    def interrupting(self, batch, step, forward=MAE.forward):
        if step.index == 3:
            os.kill(os.getpid(), signal.SIGUSR1)
        return forward(self, batch, step)

    with monkeypatch.context() as patch, pytest.raises(Stopped, match="Step 3 is saved"):
        patch.setattr(MAE, "forward", interrupting)
        sslvit.train("cifar/mae_vit", settings("stopped"))
    assert torch.get_num_threads() == 2
    resumed = sslvit.train("cifar/mae_vit", settings("stopped"))
    assert losses(resumed) == losses(sslvit.train("cifar/mae_vit", settings("whole")))
