"""Pretraining that starts from weights."""

import shutil

import numpy as np
import pytest
import torch

import sslvit
from sslvit import InputError, objectives
from sslvit.interchange import timm_folder
from sslvit.interchange.export import export
from sslvit.run.config import load_config
from sslvit.runtime.run_folder import RunFolder
from sslvit.runtime.schedules import Step
from sslvit.training.optimizer import Optimizer
from sslvit.training.train_config import OptimConfig
from support import build, checks, saved_tensors, tiny, train_until

RECIPES = ["mae_vit_b", "crossmae_vit_b", "simmim_swin_b", "dino_vit_s", "adapt_dinov2_s"]
RECIPES += ["distill_vit_t", "cifar/lejepa_vit"]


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
    # All but those that take labels, and infonce, which has no head.
    assert len(RECIPES) == len(objectives.available()) - 3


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
    assert "not reused" in capsys.readouterr().err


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
    image = data / "ant" / "0.png"
    image.write_bytes(image.read_bytes()[:-1] + b"!")
    with pytest.raises(InputError, match=r"(?s)weights holds another model.*train holds other im"):
        sslvit.train("cifar/mae_vit", overrides)
