"""DINO and DINOv2 beside lightly's heads, losses, centres and EMA, over several steps.

Both sides start from the same weights and see the same views. After that each goes its own way.
"""

import copy
import importlib.util

import pytest
import torch
from torch import nn

from sslvit.runtime.schedules import Step
from support import batch_of, build, unavailable

pytestmark = pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated")
STEPS, IMAGES = 6, 5
# The teacher moves fast, and its temperature rises in three stairs of one step each.
SCHEDULES = ["momentum=[0.6,1]", "teacher_temp=[0.04,0.07]", "temp_warmup=0.5", "temp_stairs=3"]


@pytest.fixture
def lightly(monkeypatch):
    if not importlib.util.find_spec("lightly"):
        unavailable("needs lightly, which `launch/setup.sh dev` installs")
    monkeypatch.setenv("LIGHTLY_DID_VERSION_CHECK", "True")  # or it may ask its server
    import lightly.loss
    import lightly.models.modules
    import lightly.models.utils
    import lightly.utils.scheduler

    return lightly


def ours(recipe, *overrides):
    torch.manual_seed(0)
    schedules = [f"objective.{each}" for each in SCHEDULES]
    objective = build(recipe, "backbone.drop_path=0", *schedules, *overrides).train()
    with torch.no_grad():  # so that the teacher differs from the student, and images differ too
        for name, parameter in objective.named_parameters():
            if not name.endswith("gain") or objective.config.train_gain:
                parameter += 0.1 * torch.randn_like(parameter)
    return objective


class Network(nn.Module):
    """A copy of one of our backbones, under lightly's heads with the weights of ours."""

    def __init__(self, lightly, config, original):
        super().__init__()
        self.backbone, self.heads = copy.deepcopy(original.backbone), nn.ModuleDict()
        self.pairs = list(zip(original.backbone.parameters(), self.parameters(), strict=True))
        shape = self.backbone.dim, config.head_width, config.bottleneck, config.prototypes
        for name, source in original.heads.items():
            head = self.heads[name] = lightly.models.modules.DINOProjectionHead(
                *shape, norm_last_layer=not config.train_gain
            )
            pairs = [
                *zip(source.mlp.parameters(), head.layers.parameters(), strict=True),
                (source.last_layer.direction, head.last_layer.weight_v),
                (source.last_layer.gain, head.last_layer.weight_g),
            ]
            for mine, theirs in pairs:
                theirs.data.copy_(mine)
            self.pairs += pairs


def networks(lightly, objective):
    student, teacher = (
        Network(lightly, objective.config, each) for each in (objective, objective.teacher)
    )
    return student, teacher.requires_grad_(False)


def dino_loss(lightly, objective):
    return lightly.loss.DINOLoss(objective.config.prototypes, 0.04, 0.07, 3)


def views_of(objective, batch):
    """A list of [B, C, H, W], the two global views first."""
    sizes = (views.unflatten(0, (IMAGES, -1)) for views in objective.views(batch))
    return [view for views in sizes for view in views.unbind(1)]


def assert_same_course(lightly, objective, student, teacher, their_losses, centres):
    """`centres` gives pairs of ours and theirs. Both sides descend by plain SGD."""
    trained = [pair for pair in student.pairs if pair[0].requires_grad]
    assert len(trained) == sum(each.requires_grad for each in objective.parameters())
    assert len(trained) == sum(theirs.requires_grad for _, theirs in student.pairs)
    for index in range(STEPS):
        batch, step = batch_of(objective, IMAGES), Step(index, STEPS)
        found, expected = objective(batch, step), their_losses(batch, index)
        torch.testing.assert_close({name: found[name] for name in expected}, expected)

        gradients = [
            torch.autograd.grad(losses["loss"], side)
            for losses, side in zip((found, expected), zip(*trained, strict=True), strict=True)
        ]
        torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-4)
        with torch.no_grad():
            for (mine, theirs), *slopes in zip(trained, *gradients, strict=True):
                mine -= 0.01 * slopes[0]
                theirs -= 0.01 * slopes[1]
            objective.after_step(step, found)
        # lightly's schedule reaches its end at the last step; the authors', like ours, one later.
        momentum = lightly.utils.scheduler.cosine_schedule(index, STEPS + 1, 0.6, 1)
        lightly.models.utils.update_momentum(student, teacher, momentum)
        for mine, theirs in (*teacher.pairs, *centres()):
            torch.testing.assert_close(mine.flatten(), theirs.flatten())


@pytest.mark.parametrize(
    ("recipe", "setting"),
    [
        ("dino_vit_s", "objective.train_gain=true"),
        ("dino_vit_s", "objective.local_crops=0"),
        ("dino_swin_t", "objective.train_gain=false"),
    ],
)
def test_dino_follows_lightly(lightly, recipe, setting):
    dino = ours(recipe, "objective.region_loss=false", setting)
    student, teacher = networks(lightly, dino)
    criterion = dino_loss(lightly, dino)

    def their_losses(batch, index):
        views = views_of(dino, batch)
        targets = [teacher.heads["view"](teacher.backbone(view).pooled) for view in views[:2]]
        logits = [student.heads["view"](student.backbone(view).pooled) for view in views]
        return {"loss": criterion(targets, logits, epoch=index)}

    def centres():
        return [(dino.centres["view"].value, criterion.center)]

    assert_same_course(lightly, dino, student, teacher, their_losses, centres)


@pytest.mark.parametrize("patch_head", ["view", "patch"])
def test_dinov2_follows_lightly(lightly, patch_head):
    shared = f"objective.shared_head={patch_head == 'view'}"
    v2 = ours("dinov2_vit_l", "objective.targets=centring", shared)
    student, teacher = networks(lightly, v2)
    mask_token = nn.Parameter(v2.mask_token.detach().clone())
    student.pairs.append((v2.mask_token, mask_token))
    criterion, ibot = dino_loss(lightly, v2), lightly.loss.IBOTPatchLoss(v2.config.prototypes)

    def their_losses(batch, index):
        views, masks = views_of(v2, batch), torch.cat(batch["masks"].unbind(1))
        large, hidden = torch.cat(views[:2]), masks.flatten(1)
        clean, masked = teacher.backbone(large), student.backbone(large, masks, mask_token)
        pooled = [*masked.pooled.chunk(2), *(student.backbone(view).pooled for view in views[2:])]
        targets = [teacher.heads["view"](each) for each in clean.pooled.chunk(2)]
        view = criterion(targets, [student.heads["view"](each) for each in pooled], epoch=index)
        patch = ibot(
            teacher.heads[patch_head](clean.patches[hidden]),
            student.heads[patch_head](masked.patches[hidden]),
            masks,
            teacher_temp=criterion.teacher_temp_schedule[min(index, 2)].item(),
        )
        koleo = sum(map(lightly.loss.KoLeoLoss(), pooled[:2]))
        parts = {"view_loss": view, "patch_loss": patch, "koleo_loss": koleo}
        return parts | {"loss": view + patch + 0.1 * koleo}

    def centres():
        return (v2.view_centre.value, criterion.center), (v2.patch_centre.value, ibot.center.value)

    assert_same_course(lightly, v2, student, teacher, their_losses, centres)
