import math

import pytest
import torch

from sslvit.run_config import load_config
from sslvit.schedules import Step
from sslvit.training.optimizer import Optimizer
from support import build


def optimizer_of(recipe, *overrides):
    settings, objective = load_config(recipe, overrides), build(recipe, *overrides)
    return Optimizer(settings.optim, objective, settings.train.batch_size, "fp32")


def step_with_gradients(optimizer, step):
    """What AdamW is handed: each parameter's gradient before and after, and its group."""
    before, after, groups = {}, {}, {}
    for name, parameter in optimizer.parameters.items():
        parameter.grad = torch.randn_like(parameter) * torch.rand(()) * 0.2
        before[name] = parameter.grad.clone()

    def note(adamw, *_):
        for name, parameter in optimizer.parameters.items():
            after[name] = parameter.grad.clone()
            (groups[name],) = (
                g for g in adamw.param_groups if id(parameter) in map(id, g["params"])
            )

    optimizer.rule.register_step_pre_hook(note)
    optimizer.step(step)
    return before, after, groups


@pytest.mark.parametrize(
    ("recipe", "by_thousandth"),
    [
        ("mae_vit_b", {0: 0, 25: 1.2e-3, 50: 2.4e-3, 525: 1.2e-3}),
        ("simmim_swin_b", {0: 2e-6, 13: 4e-4, 874: 4e-4, 875: 4e-5}),
        ("dino_vit_b", {0: 0, 25: 3e-3, 1000: 2e-6}),
        ("dinov2_vit_l", {100: 4e-3 * math.sqrt(2), 1000: 1e-6}),
    ],
)
def test_each_papers_learning_rate(recipe, by_thousandth):
    optimizer = optimizer_of(recipe)
    assert {i: optimizer.lr(Step(i, 1000)) for i in by_thousandth} == pytest.approx(by_thousandth)


@pytest.mark.parametrize(
    ("recipe", "together"),
    [
        ("simmim_vit_b", lambda name: "all"),
        ("dino_vit_s", lambda name: name),
        ("dinov2_vit_l", lambda name: name[:10] if name.startswith("heads") else "backbone"),
    ],
)
def test_each_papers_clipping(recipe, together):
    more = ["objective.shared_head=false"] if "v2" in recipe else []
    optimizer = optimizer_of(recipe, "optim.clip_norm=1", *more)
    before, after, _ = step_with_gradients(optimizer, Step(5, 10))
    assert any(not torch.equal(before[name], after[name]) for name in before)
    for name in before:
        peers = [before[other].flatten() for other in before if together(other) == together(name)]
        factor = min(1, 1 / (torch.cat(peers).norm() + 1e-6))
        torch.testing.assert_close(after[name], before[name] * factor)


def test_scheduled_decay_spares_the_exempt_and_layers_get_their_rates():
    optimizer = optimizer_of("dinov2_vit_l")  # shrunk to 2 blocks
    *_, groups = step_with_gradients(optimizer, Step(5, 10))
    for name, parameter in optimizer.parameters.items():
        assert groups[name]["weight_decay"] == pytest.approx(0.22 if parameter.ndim > 1 else 0)
    expected = {
        "mask_token": 0.9**3,
        "backbone.net.pos_embed": 0.9**3,
        "backbone.net.patch_embed.proj.bias": 0.2 * 0.9**3,
        "backbone.net.blocks.0.ls1.gamma": 0.9**2,
        "backbone.net.blocks.1.mlp.fc1.weight": 0.9,
        "backbone.net.norm.bias": 1,
        "heads.view.last_layer.gain": 1,
    }
    peak = optimizer.lr(Step(5, 10))
    assert {name: groups[name]["lr"] / peak for name in expected} == pytest.approx(expected)
