"""A loss compares the same images on any machine."""

import numpy as np
import pytest

import sslvit
from ranks import Ranks
from sslvit import InputError
from sslvit.data.loading.batches import LossBatchSplit
from sslvit.objectives.infonce import InfoNCE
from sslvit.run.config import load_config
from sslvit.runtime import hardware, yaml_config
from sslvit.training import plan
from support import build, metrics, shrunk, timm_folder, tiny

INFONCE = "cifar/infonce_vit"
OWN = """
from sslvit.objectives.mae import MAE

class Counting(MAE):
    couples_images = True

    def forward(self, batch, step):
        return {"loss": super().forward(batch, step)["loss"] * len(batch["labels"])}
"""


def settings(recipe, data, out, *more):
    short = ["train.steps=3", "train.batch_size=11", "optim.lr=3e-4", "optim.name=adamw"]
    return tiny(data, out, *short, "train.monitor_images=0", *more, recipe=recipe)


def curves(run):
    return [line[key] for line in metrics(run) for key in ("loss", "grad_norm")]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "more"),
    [
        # Spread over the ranks, in unequal shares.
        (INFONCE, []),
        ("cifar/lejepa_vit", []),
        ("cifar/dinov2_vit", []),
        # Three loss batches for two ranks.
        (INFONCE, ["train.loss_batch_size=4"]),
        ("cifar/lejepa_vit", ["train.loss_batch_size=4"]),
        ("cifar/dinov2_vit", ["train.loss_batch_size=4", "backbone.drop_path=0.3"]),
        ("finetune/vit_b", ["train.loss_batch_size=4", "objective.head_std=1"]),
        # One for two ranks.
        ("probe/mae", []),
        ("cifar/mae_vit", ["objective.name=counting.Counting"]),
        (INFONCE, ["backbone.weights=resnet", "backbone.image_size=32"]),
    ],
)
def test_ranks_and_micro_batches_leave_it_alone(shards, tmp_path, monkeypatch, recipe, more):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "counting.py").write_text(OWN)
    timm_folder(tmp_path / "resnet", "test_resnet")
    alone = sslvit.train(recipe, settings(recipe, shards, "alone", *more))
    small = settings(recipe, shards, "small", *more, "train.micro_batch_size=2")
    assert curves(sslvit.train(recipe, small)) == pytest.approx(curves(alone), rel=1e-4)
    command = "finetune" if load_config(recipe).supervised else "pretrain"
    Ranks(2, command, "--config", recipe, *settings(recipe, shards, "two", *more)).end()
    assert curves(tmp_path / "two") == pytest.approx(curves(alone), rel=2e-3)


def test_little_memory_gives_the_same_loss_or_a_refusal(shards, tmp_path, monkeypatch, capsys):
    def run(name):
        return sslvit.train(INFONCE, settings(INFONCE, shards, tmp_path / name))

    roomy = run("roomy")
    assert "gradient checkpointing" not in capsys.readouterr().out
    monkeypatch.setattr(hardware, "memory", lambda _: 1_200_000)
    assert curves(run("tight")) == pytest.approx(curves(roomy), rel=1e-4)
    assert "gradient checkpointing" in capsys.readouterr().out
    monkeypatch.setattr(hardware, "memory", lambda _: 1)
    with pytest.raises(InputError, match=r"needs 11 images.* Set train\.loss_batch_size=2,"):
        run("none")


def test_a_larger_batch_compares_the_recipes_number(shards, tmp_path, monkeypatch):
    sizes, forward = [], InfoNCE.forward

    def counted(self, batch, step):
        sizes.append(len(batch["labels"]))
        return forward(self, batch, step)

    monkeypatch.setattr(InfoNCE, "forward", counted)
    more = ["train.batch_size=96", "train.steps=1"]
    sslvit.train("adapt", settings("adapt", shards, tmp_path, *more))
    assert sizes[-3:] == [32, 32, 32]


@pytest.mark.parametrize(("size", "count"), [(11, 3), (64, 1), (2048, 32), (100, 19)])
def test_any_number_of_ranks_takes_the_same_loss_batches_once(size, count):
    def taken(ranks):
        splits = [
            LossBatchSplit(size, r, ranks, -(-count // ranks), None, count) for r in range(ranks)
        ]
        return [
            (split.seed(micro), split.part(np.arange(size), micro).tolist())
            for split in splits
            for micro in range(split.accumulation)
            if split.counts(micro)
        ]

    assert taken(1) == taken(2) == taken(7) == taken(40)
    parts = [part for _, part in taken(1)]
    assert sorted(np.concatenate(parts)) == list(range(size))
    assert {len(part) for part in parts} == {size // count, -(-size // count)}


def test_a_node_of_eight_mixes_its_own_stretch_of_the_batch():
    for rank in range(32):
        part = LossBatchSplit(2048, rank, 32, loss_batches=32).part(np.arange(2048), 0)
        assert set(part // 512) == {rank // 8}
        assert np.ptp(part) > 500


@pytest.mark.slow
@pytest.mark.parametrize("recipe", yaml_config.recipes())
def test_a_recipe_states_the_number_if_it_matters(recipe):
    train = load_config(recipe, shrunk(recipe)).train
    assert plan.loss_batch_size(build(recipe), train) == train.loss_batch_size


def test_the_saved_config_has_the_default_and_one_image_is_refused(shards, tmp_path):
    overrides = settings(INFONCE, shards, tmp_path, "train.loss_batch_size=null")
    with pytest.raises(InputError, match="at least 2"):
        sslvit.train(INFONCE, [*overrides, "train.batch_size=1"])
    run = sslvit.train(INFONCE, overrides)
    assert load_config(run / "config.yaml").train.loss_batch_size == 11
    assert sslvit.train(INFONCE, overrides) == run
    with pytest.raises(InputError, match="loss_batch_size was 11, now 4"):
        sslvit.train(INFONCE, [*overrides, "train.loss_batch_size=4"])
