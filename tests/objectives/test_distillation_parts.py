"""The losses and targets against their formulas, written as plainly as possible in fp64."""

import itertools
import math
import random

import pytest
import torch
import torch.nn.functional as F
from scipy import ndimage

from ranks import Ranks
from sslvit.objectives.parts import self_distillation
from sslvit.objectives.parts.masks import random_blocks, random_cells
from sslvit.objectives.parts.self_distillation import ProjectionHead, sinkhorn


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    random.seed(0)


def entropy(target, logits):
    return -(target * torch.softmax(logits.double() / 0.1, dim=-1).log()).sum()


def assert_equal_with_gradients(ours, naive, *inputs):
    assert ours.item() == pytest.approx(naive.item(), rel=1e-5)
    for mine, theirs in zip(*(torch.autograd.grad(x, inputs) for x in (ours, naive)), strict=True):
        assert theirs.abs().max() > 1e-3
        torch.testing.assert_close(mine, theirs, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(("views", "pairs"), [(2, 2), (10, 18)])
def test_the_view_loss(views, pairs):
    logits, targets = torch.randn(3, views, 7, requires_grad=True), torch.rand(3, 2, 7).softmax(-1)
    terms = [
        entropy(targets[image, i], logits[image, j])
        for image, i, j in itertools.product(range(3), range(2), range(views))
        if i != j
    ]
    assert len(terms) == 3 * pairs
    ours = self_distillation.view_loss(logits, targets, 0.1)
    assert_equal_with_gradients(ours, sum(terms) / len(terms), logits)
    assert self_distillation.view_loss(0 * logits, targets, 0.1).item() == pytest.approx(
        math.log(7)
    )


def test_the_patch_loss_averages_within_an_image_first():
    logits, targets = torch.randn(3, 5, 7, requires_grad=True), torch.rand(3, 5, 7).softmax(-1)
    counts = [5, 0, 2]
    real = torch.arange(5) < torch.tensor(counts)[:, None]
    naive = sum(entropy(targets[i, :n], logits[i, :n]) / max(n, 1) for i, n in enumerate(counts))
    ours = self_distillation.patch_loss(logits, targets, real, 0.1).mean()
    assert_equal_with_gradients(ours, naive / 3, logits)


def test_the_koleo_loss():
    features = torch.randn(9, 6, requires_grad=True)
    x = [row / row.norm() for row in features.double()]
    nearest = [min((a - b).norm() for b in x if b is not a) for a in x]
    naive = -sum(torch.log(distance + 1e-8) for distance in nearest) / 9
    assert_equal_with_gradients(self_distillation.koleo_loss(features), naive, features)


def test_koleo_survives_twins_and_a_lone_image():
    twins = torch.ones(2, 4, requires_grad=True)
    self_distillation.koleo_loss(twins).backward()
    assert twins.grad.isfinite().all()
    assert self_distillation.koleo_loss(twins[:1]) == 0


def naive_sinkhorn(logits, temperature):
    q = torch.exp(logits.double() / temperature).T
    prototypes, samples = q.shape
    q /= q.sum()
    for _ in range(3):
        q /= q.sum(dim=1, keepdim=True) * prototypes
        q /= q.sum(dim=0, keepdim=True) * samples
    return (q * samples).T.float()


@pytest.mark.parametrize("scale", [0.1, 1])  # exp(1 / 0.04) is beyond fp16
def test_sinkhorn_ignores_padding(scale):
    logits, real = scale * (2 * torch.rand(4, 6, 9) - 1), torch.rand(4, 6) < 0.7
    ours = sinkhorn(logits, 0.04, real)
    torch.testing.assert_close(ours[real], naive_sinkhorn(logits[real], 0.04))
    assert not ours[~real].any()
    torch.testing.assert_close(sinkhorn(logits + 10, 0.04, real), ours, atol=1e-4, rtol=0)
    assert sinkhorn(logits, 0.04, torch.zeros_like(real)).isfinite().all()


def test_sinkhorn_balances_over_all_ranks(tmp_path):
    logits = torch.rand(11, 5)
    torch.save(logits, tmp_path / "logits")
    prelude = f"""
import os, torch
from sslvit.objectives.parts.self_distillation import sinkhorn
os.chdir({str(tmp_path)!r})
torch.distributed.init_process_group("gloo")
torch.save(sinkhorn(torch.load("logits").chunk(2)[rank], 0.1), f"{{rank}}.out")
torch.distributed.destroy_process_group()
raise SystemExit
"""
    Ranks(2, prelude=prelude).end()
    ours = torch.cat([torch.load(tmp_path / f"{rank}.out") for rank in range(2)])
    torch.testing.assert_close(ours, naive_sinkhorn(logits, 0.1))


def test_the_head_is_a_weight_normalised_layer_on_unit_vectors():
    head, x = ProjectionHead(6, 8, 4, 10, train_gain=True), torch.randn(3, 6)
    assert head(x).abs().max() <= 1
    torch.nn.init.normal_(head.last_layer.gain)
    last = torch.nn.utils.parametrizations.weight_norm(torch.nn.Linear(4, 10, bias=False))
    parts = last.parametrizations.weight
    parts.original0, parts.original1 = head.last_layer.gain, head.last_layer.direction
    naive = last(F.normalize(head.mlp(x))).square().sum()
    assert_equal_with_gradients(head(x).square().sum(), naive, *head.last_layer.parameters())


def test_block_masks_keep_to_their_budget_and_clump():
    blocks, cells = (
        [draw((14, 14), 60) for _ in range(200)] for draw in (random_blocks, random_cells)
    )
    assert {int(mask.sum()) for mask in cells} == {60}
    counts = torch.stack(blocks).sum(dim=(1, 2))
    assert counts.max() == 60
    assert counts.float().mean() > 58
    assert sum(ndimage.label(mask)[1] for mask in blocks) / 200 < 5
    assert (torch.stack(cells).float().mean(dim=0) - 60 / 196).abs().max() < 0.12
