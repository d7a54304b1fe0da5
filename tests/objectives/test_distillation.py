"""DINO and DINOv2 as wholes, against one image, one view and one pair at a time."""

import itertools
import math

import pytest
import torch
from safetensors.torch import load_file
from torch.nn.functional import cosine_similarity

import sslvit
from ranks import Ranks
from sslvit import InputError
from sslvit.objectives.parts.self_distillation import koleo_loss, sinkhorn
from sslvit.run import assembly
from sslvit.run.config import load_config
from sslvit.runtime.run_folder import RunFolder
from sslvit.runtime.schedules import Step
from support import batch_of, build, losses, tiny

STEP = Step(0, 100)  # the teacher's temperature is 0.04


def unsettled(recipe, *overrides):
    """With a teacher that differs from the student, and centres away from zero."""
    objective = build(recipe, "backbone.drop_path=0", *overrides).train()
    with torch.no_grad():
        for name, tensor in objective.state_dict().items():
            tensor += (0.02 if "centre" in name else 0.1) * torch.randn_like(tensor)
    return objective


def one_by_one(objective, batch):
    """For each image, its views as batches of one."""
    count = len(batch["global"])
    sizes = [views.unflatten(0, (count, -1)) for views in objective.views(batch)]
    return [[view[None] for views in sizes for view in views[i]] for i in range(count)]


def entropy(target, logits):
    return -(target * torch.log_softmax(logits / 0.1, dim=-1)).sum(dim=-1)


def centred(logits, centre):
    return torch.softmax((logits - centre.value) / 0.04, dim=-1)


def assert_same_loss_and_gradients(objective, ours, naive):
    assert ours.item() == pytest.approx(naive.item(), abs=1e-4)
    trained = [parameter for parameter in objective.parameters() if parameter.requires_grad]
    gradients = [torch.autograd.grad(loss, trained) for loss in (ours, naive)]
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    ("recipe", "regions"), [("dino_vit_s", False), ("dino_swin_t", False), ("dino_swin_t", True)]
)
def test_dino_and_esvit_equal_their_formulas(recipe, regions):
    dino = unsettled(recipe, f"objective.region_loss={regions}")
    batch, heads, terms = batch_of(dino, 3), dino.teacher.heads, []
    for views in one_by_one(dino, batch):
        for i, j in itertools.product(range(2), range(len(views))):
            if i == j:
                continue
            teacher, student = dino.teacher.backbone(views[i]), dino.backbone(views[j])
            target = centred(heads["view"](teacher.pooled), dino.centres["view"])
            terms.append(entropy(target, dino.heads["view"](student.pooled)).mean())
            if regions:
                theirs, ours = teacher.patches[0], student.patches[0]
                alike = [cosine_similarity(each[None], theirs).argmax() for each in ours]
                target = centred(heads["region"](theirs[alike, :]), dino.centres["region"])
                terms.append(entropy(target, dino.heads["region"](ours)).mean())
    assert_same_loss_and_gradients(dino, dino(batch, STEP)["loss"], sum(terms) / len(terms))


@pytest.mark.parametrize(("targets", "shared"), [("centring", True), ("sinkhorn", False)])
def test_dinov2_equals_its_formula(targets, shared):
    more = [f"objective.targets={targets}", f"objective.shared_head={shared}"]
    v2 = unsettled("dinov2_vit_l", *more, "backbone.registers=2")
    batch, patch_head = batch_of(v2, 4), "view" if shared else "patch"
    student, view_logits, patch_logits, masked = [], [], [], []
    for views, masks in zip(one_by_one(v2, batch), batch["masks"], strict=True):
        student.append([v2.backbone(views[i], masks[i][None], v2.mask_token) for i in range(2)])
        student[-1] += [v2.backbone(view) for view in views[2:]]
        for i in range(2):
            teacher, hidden = v2.teacher.backbone(views[i]), masks[i].flatten()
            view_logits.append(v2.teacher.heads["view"](teacher.pooled))
            patch_logits.append(v2.teacher.heads[patch_head](teacher.patches[0, hidden]))
            masked.append(v2.heads[patch_head](student[-1][i].patches[0, hidden]))
    view_logits, patch_logits = torch.cat(view_logits), torch.cat(patch_logits)
    if targets == "sinkhorn":
        view_targets, patch_targets = sinkhorn(view_logits, 0.04), sinkhorn(patch_logits, 0.04)
    else:
        view_targets = centred(view_logits, v2.view_centre)
        patch_targets = centred(patch_logits, v2.patch_centre)

    pairs = [
        entropy(view_targets[2 * image + i], v2.heads["view"](features.pooled))
        for image, i in itertools.product(range(4), range(2))
        for j, features in enumerate(student[image])
        if i != j
    ]
    by_crop = zip(patch_targets.split([len(each) for each in masked]), masked, strict=True)
    patch = sum(entropy(*crop).mean() for crop in by_crop if len(crop[0])) / 8
    koleo = sum(koleo_loss(torch.cat([views[i].pooled for views in student])) for i in range(2))
    outputs = v2(batch, STEP)
    assert patch > 0.5
    assert_same_loss_and_gradients(
        v2, outputs["loss"], torch.cat(pairs).mean() + patch + 0.1 * koleo
    )

    before = v2.view_centre.value.clone(), v2.patch_centre.value.clone()
    v2.after_step(STEP, outputs)
    torch.testing.assert_close(v2.view_centre.value, 0.9 * before[0] + 0.1 * view_logits.mean(0))
    torch.testing.assert_close(v2.patch_centre.value, 0.9 * before[1] + 0.1 * patch_logits.mean(0))


def test_half_of_the_global_views_are_masked_by_a_tenth_to_a_half():
    masks = batch_of(build("dinov2_vit_l", "backbone.image_size=56"), 300)["masks"]
    share = masks.flatten(2).float().mean(dim=2)  # [B, 2]
    assert ((share > 0).sum(dim=1) == 1).all()
    assert 120 < (share[:, 0] > 0).sum() < 180
    assert 0.08 < share.sum(dim=1).min() < 0.12
    assert 0.48 < share.max() <= 0.5


def test_the_centre_moves_after_the_loss_and_the_teacher_follows_in_fp32():
    dino = unsettled("dino_vit_s")
    batch, before = batch_of(dino, 3), {k: v.clone() for k, v in dino.state_dict().items()}
    raw = dino.teacher.heads["view"](dino.teacher.backbone(dino.views(batch)[0]).pooled)
    outputs = dino(batch, STEP)
    torch.testing.assert_close(dino.state_dict(), before, rtol=0, atol=0)

    dino.after_step(Step(50, 100), outputs)  # halfway from 0.996 to 1
    centre = 0.9 * before["centres.view.value"] + 0.1 * raw.mean(dim=0)
    torch.testing.assert_close(dino.centres["view"].value, centre)
    for name, value in dino.teacher.state_dict().items():
        torch.testing.assert_close(value, 0.998 * before[f"teacher.{name}"] + 0.002 * before[name])


def test_only_the_student_drops_paths():
    dino = build("dino_vit_s", "backbone.drop_path=0.5").train()
    images = torch.randn(16, 3, 16, 16)
    assert torch.equal(dino.encoder()(images).pooled, dino.encoder()(images).pooled)
    assert not torch.equal(dino.backbone(images).pooled, dino.backbone(images).pooled)


def test_the_teacher_temperature_rises_by_epoch_in_dino_and_by_step_in_dinov2():
    dino, v2 = build("dino_vit_s"), build("dinov2_vit_l")
    by_epoch = torch.cat([torch.linspace(0.04, 0.07, 30), torch.full([270], 0.07)])
    temps = [dino.teacher_temp(Step(index, 1200)) for index in range(1200)]
    assert temps == pytest.approx(by_epoch.repeat_interleave(4).tolist())
    temps = [v2.teacher_temp(Step(index, 100)) for index in (0, 1, 15, 30, 99)]
    assert temps == pytest.approx([0.04, 0.041, 0.055, 0.07, 0.07])


def test_the_last_layer_is_truly_frozen_and_the_teacher_is_what_loads(shards, tmp_path):
    more = ["objective.freeze_last_layer=0.5", "train.keep_checkpoints=3", "train.precision=bf16"]
    overrides = tiny(shards, tmp_path, *more, recipe="dino_vit_s")
    start = assembly.build_objective(load_config("dino_vit_s", overrides)).state_dict()
    frozen, _, last = RunFolder(sslvit.train("dino_vit_s", overrides)).saved_checkpoints()
    for checkpoint, moved in ((frozen, False), (last, True)):
        weights = load_file(checkpoint / "objective.safetensors")
        moments = load_file(checkpoint / "optimizer.safetensors")
        for name in ("heads.view.last_layer.direction", "heads.view.last_layer.gain"):
            assert torch.equal(weights[name], start[name]) != moved
            assert (f"{name}/exp_avg" in moments) == moved
        assert {tensor.dtype for tensor in weights.values()} == {torch.float32}

    exported, first = sslvit.load(tmp_path)[0].pos_embed, start["backbone.net.pos_embed"]
    assert 0 < (exported - first).norm() < 0.1 * (weights["backbone.net.pos_embed"] - first).norm()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "setting"),
    [("dino_vit_s", "objective.region_loss=true"), ("dinov2_vit_l", "objective.koleo_weight=0")],
)
def test_ranks_and_accumulation_leave_the_losses_alone(shards, tmp_path, recipe, setting):
    def overrides(name, *more):
        same = [setting, "backbone.drop_path=0", "objective.momentum=[0.5,1]", "optim.lr=3e-4"]
        return tiny(shards, tmp_path / name, *same, *more, recipe=recipe)

    alone = losses(sslvit.train(recipe, overrides("alone")))
    accumulated = sslvit.train(recipe, overrides("accumulated", "train.micro_batch_size=4"))
    Ranks(2, "pretrain", "--config", recipe, *overrides("two", "train.micro_batch_size=3")).end()
    assert losses(accumulated) == pytest.approx(alone, abs=1e-4)
    assert losses(tmp_path / "two") == pytest.approx(alone, abs=1e-4)
    assert abs(alone[-1] - alone[0]) > 0.01
    assert all(map(math.isfinite, alone))


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("objective.local_size=10", "local_size.* stride of 4. Use 8 or 12"),
        ("objective.local_size=96", "larger than backbone.image_size"),
        ("objective.blur_prob=[1,0]", "first global view"),
        ("objective.momentum=0.99", "objective.momentum must be"),
        ("backbone.image_size=8", "would mask nothing"),
    ],
)
def test_settings_that_cannot_work_are_refused(setting, message):
    with pytest.raises(InputError, match=message):
        build("dinov2_vit_l", setting)
