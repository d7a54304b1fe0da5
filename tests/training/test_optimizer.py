import math
import re

import pytest
import torch

from sslvit.run.config import load_config
from sslvit.runtime.schedules import Step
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

    optimizer.inner.register_step_pre_hook(note)
    optimizer.step(step)
    return before, after, groups


@pytest.mark.slow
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


def test_muon_moves_the_blocks_matrices_as_torch_does_and_the_rest_as_adamw():
    optimizer = optimizer_of("mae_vit_b", "optim.name=muon", "optim.lr=1e-3")
    ours = optimizer.parameters
    theirs = {name: each.detach().clone() for name, each in ours.items()}
    start = {name: each.clone() for name, each in theirs.items()}
    matrices = {name for name in ours if re.search(r"(qkv|attn.proj|fc\d)\.weight", name)}
    assert len(matrices) == 12
    step = Step(5, 10)
    shared = {"lr": optimizer.lr(step), "weight_decay": 0.05}
    rest = [theirs[name] for name in ours if name not in matrices]
    groups = [{"params": [each], "weight_decay": 0.05 * (each.ndim > 1)} for each in rest]
    rules = (
        torch.optim.Muon([theirs[n] for n in matrices], adjust_lr_fn="match_rms_adamw", **shared),
        torch.optim.AdamW(groups, betas=(0.9, 0.95), **shared),
    )
    torch.manual_seed(0)
    for _ in range(3):
        for name, parameter in ours.items():
            parameter.grad = torch.randn_like(parameter)
            theirs[name].grad = parameter.grad.clone()
        optimizer.step(step)
        for rule in rules:
            rule.step()
    for name in ours:
        error = (ours[name] - theirs[name]).norm() / (theirs[name] - start[name]).norm()
        assert error < (0.05 if name in matrices else 1e-4), name  # torch's Muon rounds to bf16


@pytest.mark.parametrize("rule", ["adamw", "muon", "sgd", "lars"])
def test_a_gradient_that_is_not_finite_changes_nothing(rule):
    optimizer = optimizer_of("mae_vit_b", f"optim.name={rule}")

    def step(value):
        for parameter in optimizer.parameters.values():
            parameter.grad = torch.full_like(parameter, value)
        applied, _ = optimizer.step(Step(5, 10))
        state = optimizer.parameters | optimizer.tensors()
        return bool(applied), {name: each.detach().clone() for name, each in state.items()}

    (first, before), (second, after) = step(0.1), step(math.nan)
    assert (first, second) == (True, False)
    torch.testing.assert_close(after, before, rtol=0, atol=0)


def test_a_key_that_param_options_leaves_out_keeps_its_default():
    objective = build("mae_vit_b")
    objective.param_options = lambda name, parameter: {"lr_scale": 0.5}
    optimizer = Optimizer(load_config("mae_vit_b").optim, objective, 256, "fp32")
    _, _, groups = step_with_gradients(optimizer, Step(5, 10))
    for name, parameter in optimizer.parameters.items():
        assert groups[name]["weight_decay"] == (0.05 if parameter.ndim > 1 else 0), name
        assert groups[name]["lr"] == pytest.approx(optimizer.lr(Step(5, 10)) / 2)
