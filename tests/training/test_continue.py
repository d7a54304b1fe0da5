"""Pretraining that starts from weights."""

import shutil

import numpy as np
import pytest
import torch

import sslvit
from sslvit import InputError, objectives
from sslvit.interchange import timm_folder
from sslvit.interchange.export import export
from sslvit.run import assembly
from sslvit.run.config import load_config
from sslvit.runtime.run_folder import RunFolder
from sslvit.runtime.schedules import Step
from sslvit.tasks.classification import Classification
from sslvit.training.optimizer import Optimizer
from sslvit.training.train_config import OptimConfig
from support import CLASSES, build, checks, losses, saved_tensors, shrunk, tiny, train_until

RECIPES = ["mae_vit_b", "crossmae_vit_b", "simmim_swin_b", "dino_vit_s", "adapt_dinov2_s"]
RECIPES += ["distill_vit_t", "cifar/lejepa_vit"]


@pytest.mark.slow
@pytest.mark.parametrize("recipe", RECIPES)
def test_a_run_hands_on_its_backbone_and_its_heads(shards, tmp_path, recipe):
    first = sslvit.train(recipe, tiny(shards, tmp_path / "a", "train.steps=3", recipe=recipe))
    saved = saved_tensors(RunFolder(first).latest_checkpoint())
    second = build(recipe, f"backbone.weights={first}", "seed=1")
    for backbone in (second.backbone, second.encoder()):
        torch.testing.assert_close(backbone.net.state_dict(), saved["model.safetensors"])
    heads = {
        name: t for name, t in saved["objective.safetensors"].items() if "backbone" not in name
    }
    assert heads
    torch.testing.assert_close({name: second.state_dict()[name] for name in heads}, heads)
    # All but those that take labels, and infonce and neighbours, which have no head.
    assert len(RECIPES) == len(objectives.available()) - 5


def test_the_decoder_of_the_authors_file_is_reused_if_it_fits(tmp_path, capsys):
    shape = ["backbone.width=64", "backbone.heads=1"]
    source = build("mae_vit_b", *shape)
    tensors = source.backbone.net.state_dict()
    for name, tensor in source.decoder.state_dict().items():
        tensors[name if name == "mask_token" else f"decoder_{name}".replace("predict", "pred")] = (
            tensor
        )
    torch.save({"model": tensors | {"decoder_pos_embed": torch.zeros(1)}}, tmp_path / "mae.pth")
    given = f"backbone.weights={tmp_path / 'mae.pth'}", "seed=1"
    torch.testing.assert_close(build("mae_vit_b", *given).state_dict(), source.state_dict())
    build("mae_vit_b", *given, "objective.decoder_depth=2")
    assert "not reused" in capsys.readouterr().out


def settled(recipe, *overrides):
    config = load_config(recipe, [*shrunk(recipe), *overrides])
    return assembly.assemble(config, Classification(CLASSES))[0]


def test_fresh_heads_first_learn_on_a_frozen_backbone(shards, trained, tmp_path):
    more = [f"backbone.weights={trained}", "train.steps=20", "train.checkpoint_every=1"]
    overrides = tiny(shards, tmp_path, *more, "train.keep_checkpoints=9", recipe="simmim_vit_b")
    train_until(4, "simmim_vit_b", overrides)
    run, start = RunFolder(tmp_path), sslvit.load(trained)[0].norm.weight
    early, late = (sslvit.load(run.checkpoint(step))[0].norm.weight for step in (2, 4))
    assert (torch.equal(early, start), torch.equal(late, start)) == (True, False)
    assert load_config(run.config).optim.freeze_backbone == 0.1
    train_until(5, run.config, [])
    assert len(losses(sslvit.train("simmim_vit_b", overrides))) == 20


@pytest.mark.parametrize(
    ("recipe", "more", "share"),
    [
        ("dino_vit_s", [], 0.1),
        ("dino_vit_s", ["optim.freeze_backbone=0"], 0),
        ("dino_vit_s", ["optim.freeze_backbone=0.3"], 0.3),
        ("cifar/mae_vit", [], 0),  # its decoder is reused
        ("cifar/mae_vit", ["objective.decoder_depth=2"], 0.1),
        ("cifar/mae_vit", ["objective.normalize_pixels=false"], 0.1),
        ("adapt", [], 0),  # it has no head
        ("finetune/vit_b", [], None),
    ],
)
def test_only_untrained_heads_freeze_the_backbone(trained, recipe, more, share):
    assert settled(recipe, f"backbone.weights={trained}", *more).optim.freeze_backbone == share


@pytest.mark.slow
def test_a_reused_decoder_brings_its_settings_unless_the_user_set_others(shards, tmp_path):
    recipe, its = "cifar/mae_vit", ["objective.normalize_pixels=false", "objective.decoder_heads=4"]
    first = sslvit.train(recipe, tiny(shards, tmp_path / "first", "train.steps=1", *its))

    def overrides(name, *more):
        untyped = [each for each in tiny(shards, tmp_path / name) if "decoder_heads" not in each]
        return [*untyped, f"backbone.weights={first}", "train.steps=6", *more]

    told = losses(sslvit.train(recipe, overrides("told", *its)))
    typed = sslvit.train(recipe, overrides("typed", "objective.normalize_pixels=true"))
    again = sslvit.train(typed / "config.yaml", [f"output_dir={tmp_path / 'again'}"])
    assert losses(again) == pytest.approx(losses(typed))
    assert losses(typed) != pytest.approx(told, rel=0.01)

    train_until(5, recipe, overrides("brought"))
    shutil.rmtree(first)
    assert losses(sslvit.train(recipe, overrides("brought"))) == pytest.approx(told)
    saved = load_config(tmp_path / "brought" / "config.yaml").objective
    assert (saved.normalize_pixels, saved.decoder_heads) == (False, 4)
    with pytest.raises(InputError, match="normalize_pixels was False, now True"):
        sslvit.train(recipe, overrides("brought", "objective.normalize_pixels=true"))


def test_the_backbone_waits_for_the_heads_and_then_warms_up_itself():
    objective = build("adapt_dinov2_s")
    config = OptimConfig(lr=1.0, warmup=0.5, freeze_backbone=0.2, head_lr_scale=3, weight_decay=0)
    optimizer = Optimizer(config, objective, 256, "fp32")
    body, head = objective.backbone.net.norm.bias, objective.heads["view"].mlp[0].bias
    for index, moves in [(1, (0, 0.6)), (2, (0, 1.2)), (4, (0.5, 2.4)), (6, (1, 2.7135))]:
        before = body[0].item(), head[0].item()
        for parameter in optimizer.parameters.values():
            parameter.grad = torch.ones_like(parameter)  # so that AdamW moves by its rate
        optimizer.step(Step(index, 10))
        assert (before[0] - body[0].item(), before[1] - head[0].item()) == pytest.approx(
            moves, abs=1e-3
        )


def test_only_the_last_blocks_move_if_asked(shards, trained, tmp_path):
    given = f"backbone.weights={trained}", "backbone.trained_blocks=1"
    run = sslvit.train("adapt_dinov2_s", tiny(shards, tmp_path, *given, recipe="adapt_dinov2_s"))
    before, after = (sslvit.load(each)[0].state_dict() for each in (trained, RunFolder(run).last))
    moved = {name for name in before if not torch.equal(before[name], after[name])}
    assert moved == {name for name in before if name.startswith(("blocks.1.", "norm."))}
    with pytest.raises(InputError, match="at most 2"):
        build("mae_vit_b", given[0], "backbone.trained_blocks=3")
    with pytest.raises(InputError, match=r"needs backbone\.weights"):
        build("mae_vit_b", given[1])


def test_a_run_keeps_its_sample_when_numpy_draws_another(shards, trained, tmp_path, monkeypatch):
    overrides = tiny(shards, tmp_path, f"backbone.weights={trained}", "train.monitor_images=30")
    train_until(6, "cifar/mae_vit", overrides)
    monkeypatch.setattr(np.random, "default_rng", lambda _: np.random.Generator(np.random.SFC64(1)))
    assert len({line["sample"] for line in checks(sslvit.train("cifar/mae_vit", overrides))}) == 1


def test_the_saved_config_has_the_architecture_that_ran(shards, trained, tmp_path, capsys):
    overrides = tiny(shards, tmp_path, f"backbone.weights={trained}", "train.steps=1")
    run = RunFolder(sslvit.train("cifar/mae_vit", [*overrides, "backbone.depth=3"]))
    assert "architecture replaces backbone.depth=3." in capsys.readouterr().out
    assert load_config(run.config).backbone.depth == 2
    assert sslvit.train(run.config) == sslvit.train("cifar/mae_vit", overrides)


def test_other_weights_or_pixels_under_the_same_name_are_refused(images, trained, tmp_path):
    data, start = shutil.copytree(images, tmp_path / "data"), tmp_path / "start"
    export(trained, start)
    overrides = tiny(data, tmp_path / "run", f"backbone.weights={start}", "train.steps=1")
    run = sslvit.train("cifar/mae_vit", overrides)

    (start / "model.safetensors").unlink()
    moved = f"data.train={shutil.copytree(data, tmp_path / 'moved', copy_function=shutil.copyfile)}"
    assert sslvit.train("cifar/mae_vit", [*overrides, moved]) == run

    timm_folder.write(build("cifar/mae_vit").backbone, start)
    with pytest.raises(InputError, match="weights holds another model"):
        sslvit.train("cifar/mae_vit", overrides)
    image = data / "ant" / "0.png"
    image.write_bytes(image.read_bytes()[:-1] + b"!")
    with pytest.raises(InputError, match="train holds other data"):
        sslvit.train("cifar/mae_vit", overrides)
