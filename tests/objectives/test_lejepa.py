import math

import pytest
import torch
from scipy import integrate

from sslvit.objectives.lejepa import BatchNorm
from sslvit.runtime.schedules import Step
from support import batch_of, build

RECIPE = "cifar/lejepa_vit"
SWIN = ["backbone.name=swin_tiny_patch4_window7_224", "backbone.patch_size=2", "backbone.width=16"]
SWIN += ["backbone.depth=[2,2]", "backbone.heads=[1,2]"]


def epps_pulley(x):
    """Of one view's [N] values along one direction."""
    total, step = 0, 3 / 16
    for knot in range(17):
        t, weight = knot * step, step if knot in (0, 16) else 2 * step
        phi = math.exp(-t * t / 2)
        total += weight * phi * (((t * x).cos().mean() - phi) ** 2 + (t * x).sin().mean() ** 2)
    return len(x) * total


@pytest.mark.parametrize("backbone", [[], SWIN], ids=["vit", "swin"])
def test_the_loss_and_its_gradient_are_the_formula_written_naively(backbone):
    torch.manual_seed(0)
    objective = build(RECIPE, "objective.local_crops=2", "objective.local_size=8", *backbone)
    batch, step, weight = batch_of(objective, 5), Step(3, 9), objective.config.sigreg_weight
    large, small = (objective.backbone(x).pooled.view(5, 2, -1) for x in objective.views(batch))
    x = torch.cat([large, small], dim=1).flatten(0, 1)
    for layer in objective.projector:
        if isinstance(layer, BatchNorm):
            x = torch.nn.functional.batch_norm(x, None, None, layer.weight, layer.bias, True)
        else:
            x = layer(x)
    views, directions = x.double().view(5, 4, -1).unbind(1), objective.directions(step).double().T
    invariance = sum(((z - (views[0] + views[1]) / 2) ** 2).mean() for z in views) / 4
    sigreg = sum(epps_pulley(z @ a) for z in views for a in directions) / (4 * len(directions))
    naive, ours = (1 - weight) * invariance + weight * sigreg, objective(batch, step)["loss"]

    assert ours.item() == pytest.approx(naive.item(), rel=1e-4)
    stem = objective.backbone.net.patch_embed.proj.weight
    (mine,), (theirs,) = (torch.autograd.grad(loss, stem) for loss in (ours, naive))
    assert (mine - theirs).norm() < 1e-3 * theirs.norm()


def test_sigreg_is_small_for_a_gaussian_and_grows_with_the_images_for_a_point():
    sigreg = build(RECIPE).sigreg
    gaussian = torch.randn(200, 2, 500, generator=torch.Generator().manual_seed(0))

    def weighted(error):  # by the Gaussian, from -3 to 3
        return integrate.quad(lambda t: error(phi := math.exp(-t * t / 2)) * phi, -3, 3)[0]

    assert sigreg(gaussian) == pytest.approx(weighted(lambda phi: 1 - phi**2), rel=0.1)
    assert sigreg(0 * gaussian) == pytest.approx(200 * weighted(lambda p: (1 - p) ** 2), rel=0.01)


def test_directions_are_unit_vectors_that_only_the_step_decides():
    one, other = build(RECIPE), build(RECIPE)
    torch.testing.assert_close(one.directions(Step(1, 9)).norm(dim=0), torch.ones(16))
    assert torch.equal(one.directions(Step(1, 9)), other.directions(Step(1, 9)))
    assert not torch.equal(one.directions(Step(1, 9)), one.directions(Step(2, 9)))
