"""Fine-tuning and the papers' linear probes."""

import csv
import json
import re
import shutil

import pytest
import timm
import torch
import torch.nn.functional as F
from PIL import Image

import sslvit
from sslvit import InputError
from sslvit.backbones.preprocessing import evaluation_view
from sslvit.data.sources.opening import open_data
from sslvit.evaluation import predictions
from sslvit.evaluation.output_files import write_csv
from sslvit.interchange.export import export
from sslvit.interchange.load import load_backbone
from sslvit.run.assembly import build_objective
from sslvit.run.config import load_config
from sslvit.runtime import seeds
from sslvit.runtime.run_folder import RunFolder
from sslvit.runtime.schedules import Step
from sslvit.tasks.classification import Classification
from sslvit.training.optimizer import Optimizer
from support import (
    CLASSES,
    ROOT,
    as_the_card_loads_it,
    batch_of,
    build,
    losses,
    metrics,
    picture,
    shrunk,
    tiny,
    train_until,
    with_value,
)

VIT, SWIN = "cifar/finetune_vit", "cifar/finetune_swin"


@pytest.fixture(scope="module", params=[VIT, SWIN])
def finetuned(request, shards, images, trained, tmp_path_factory):
    more = [f"data.val={images}", "train.steps=60", "train.checkpoint_every=99"]
    more.append("data.keep_leaks=true")
    more += [f"backbone.weights={trained}"] if request.param == VIT else []
    out = tmp_path_factory.mktemp("finetuned")
    more += ["backbone.image_size=24", "objective.crop_area=[1,1]"]
    return sslvit.train(request.param, tiny(shards, out, *more, recipe=request.param))


@pytest.mark.slow
def test_it_learns_and_predict_agrees_with_validation(finetuned, images):
    result = json.loads((finetuned / "val.json").read_text())
    assert result["top1"] == metrics(finetuned)[-1]["val_top1"] > 50
    assert [line["step"] for line in metrics(finetuned) if "val_top1" in line] == list(
        range(6, 61, 6)
    )
    rows = sslvit.predict(RunFolder(finetuned).last, images, precision="fp32")
    assert 100 * sum(key[:3] == name for key, name, _ in rows) / 53 == pytest.approx(result["top1"])


@pytest.mark.slow
@pytest.mark.parametrize("format", ["timm", "transformers", "onnx"])
@torch.no_grad()
def test_an_exported_classifier_names_the_same_classes(finetuned, images, tmp_path, format):
    export(finetuned, tmp_path / "out", format)
    for path in images.rglob("*.png"):  # at a size for which the libraries' resizing cannot differ
        Image.open(path).resize((24, 24)).save(tmp_path / f"{path.parent.name}{path.name}")
    rows = sslvit.predict(finetuned, tmp_path, precision="fp32")
    pictures = [Image.open(tmp_path / key) for key, _, _ in rows]
    card = (tmp_path / "out" / "README.md").read_text()
    assert f"for {RunFolder(finetuned).best_checkpoint().step} steps of 10" in card
    assert str(tmp_path.parent) not in card
    there = as_the_card_loads_it(tmp_path / "out")

    if format == "timm":
        logits = there["model"](torch.stack(list(map(there["transform"], pictures))))
        names = there["model"].pretrained_cfg["label_names"]
    elif format == "transformers":
        logits = there["model"](**there["processor"](pictures, return_tensors="pt")).logits
        names = there["model"].config.id2label
    else:
        about = there["session"].get_modelmeta().custom_metadata_map
        view, names = json.loads(about["preprocessing"]), json.loads(about["classes"])
        batch = torch.stack(list(map(timm.data.create_transform(**view), pictures))).numpy()
        logits = torch.from_numpy(there["session"].run(None, {"images": batch})[1])
        assert there["session"].run(None, {"images": batch[:1]})[0].shape == (1, 32)
        assert str(ROOT).encode() not in (tmp_path / "out" / "model.onnx").read_bytes()
    chosen = [[names[i] for i in range(3)].index(name) for _, name, _ in rows]
    expected = torch.tensor([confidence for _, _, confidence in rows])
    torch.testing.assert_close(
        logits.softmax(dim=1)[range(53), chosen], expected, rtol=0, atol=1e-4
    )
    if format != "onnx":
        again = sslvit.predict(tmp_path / "out", tmp_path, precision="fp32")
        assert [row[:2] for row in again] == [row[:2] for row in rows]


def test_the_best_checkpoint_outlives_pruning_and_a_resume(shards, tmp_path, monkeypatch, unseen):
    top1s, score = iter([10, 30, 20, 20, 30, 25, 5]), predictions.score
    monkeypatch.setattr(predictions, "score", lambda *given: with_value(score(*given), next(top1s)))
    more = [f"data.val={unseen}", "train.validate_every=2", "train.keep_checkpoints=1"]
    overrides = tiny(shards, tmp_path, *more, "train.checkpoint_every=5", recipe=VIT)
    train_until(7, VIT, overrides)
    folder = RunFolder(sslvit.train(VIT, overrides))
    assert folder.saved_checkpoints() == [folder.checkpoint(4), folder.checkpoint(12)]
    assert folder.best.resolve() == folder.checkpoint(4)
    assert load_backbone(folder.best).spec.classes == tuple(CLASSES)


def test_only_the_chosen_labelled_images_are_trained_on(images, tmp_path, capsys):
    data = shutil.copytree(images, tmp_path / "data")
    (data / "loose.png").write_bytes(picture(0))
    more = "data.label_fraction=0.5", "data.calibration_fraction=0"
    sslvit.train(VIT, tiny(data, tmp_path / "run", *more, recipe=VIT))
    assert re.search("26 images from.*\nStarting from scratch", capsys.readouterr().out)
    with pytest.raises(InputError, match="has no labels"):
        sslvit.train(VIT, tiny(data / "ant", tmp_path / "other", recipe=VIT))


def test_a_control_from_scratch_has_no_layer_decay(shards, tmp_path):
    runs = [
        sslvit.train(VIT, tiny(shards, tmp_path / decay, f"optim.layer_decay={decay}", recipe=VIT))
        for decay in ("0.1", "1")
    ]
    assert losses(runs[0]) == pytest.approx(losses(runs[1]), abs=1e-4)
    assert "layer_decay: 1.0" in RunFolder(runs[0]).config.read_text()


def test_a_wide_view_is_cut_wide():
    view = build(VIT, "backbone.image_size=[16,48]").transform().view.transforms[0]
    assert view.ratio == pytest.approx((2.25, 4))


def test_maes_recipe_gets_a_fresh_head_and_norm_and_trains_the_positions(trained):
    tuning = build("finetune/vit_b", f"backbone.weights={trained}")
    net, before = tuning.backbone.net, load_backbone(trained).net
    torch.testing.assert_close(net.blocks.state_dict(), before.blocks.state_dict())
    assert (net.fc_norm.weight == 1).all()
    assert not (before.norm.weight == 1).all()
    assert net.head.weight.std().item() == pytest.approx(2e-5, rel=0.3)
    assert net.pos_embed.requires_grad


@pytest.mark.parametrize("recipe", ["finetune/vit_b", "finetune/swin_b"])
def test_layer_decay_and_exemptions_are_timms(recipe):
    tuning, settings = build(recipe), load_config(recipe).optim
    net = tuning.backbone.net
    theirs = timm.optim.param_groups_layer_decay(
        net, 1, net.no_weight_decay(), layer_decay=settings.layer_decay
    )
    expected = {id(p): (g["lr_scale"], g["weight_decay"] > 0) for g in theirs for p in g["params"]}
    for name, parameter in net.named_parameters():
        # timm numbers a Swin's merging and final norm otherwise than the paper, which we follow.
        if "swin" in recipe and ("downsample" in name or name.startswith("norm")):
            scale, decays = expected[id(parameter)]
            expected[id(parameter)] = scale * 0.8 ** (1 if "downsample" in name else -1), decays
    for group in Optimizer(settings, tuning, 1, "fp32").inner.param_groups:
        for parameter in group["params"]:
            scale, decays = expected[id(parameter)]
            assert (group["options"].lr_scale, group["options"].decay) == (
                pytest.approx(scale),
                decays,
            )


@pytest.mark.parametrize("count", [6, 5])
def test_mixup_mixes_images_and_smoothed_targets_alike(count):
    tuning = build(
        "finetune/vit_b", "objective.erase_prob=0", "objective.cutmix=0", "objective.head_std=1"
    ).eval()
    batch = batch_of(tuning, count) | {"labels": torch.arange(count) % 3}
    seeds.seed_all(1)
    share, _ = tuning.mixup._params_per_batch()
    partner = [5, 4, 3, 2, 1, 0] if count == 6 else [0, 4, 3, 2, 1]
    images, labels = tuning.backbone.normalize(batch["images"]), batch["labels"]
    logits = tuning.logits(share * images + (1 - share) * images[partner])
    own, other = (
        F.cross_entropy(logits, y, label_smoothing=0.1) for y in (labels, labels[partner])
    )
    seeds.seed_all(1)
    torch.testing.assert_close(tuning(batch, Step(0, 1))["loss"], share * own + (1 - share) * other)


def test_maes_probe_is_batch_norm_and_lars_on_a_frozen_backbone():
    linear = build("probe/mae").train()
    optimizer = Optimizer(load_config("probe/mae").optim, linear, 256, "fp32")
    assert list(optimizer.parameters) == ["head.weight", "head.bias"]
    norm = torch.nn.BatchNorm1d(32, eps=1e-6, affine=False)
    weight, bias = (each.detach().clone().requires_grad_() for each in linear.head.parameters())
    velocity = [0, 0]
    for step in (Step(2, 10), Step(3, 10)):
        batch = batch_of(linear, 6) | {"labels": torch.arange(6) % 3}
        images = linear.backbone.normalize(batch["images"])
        features = linear.backbone(images).pooled
        loss = F.cross_entropy(F.linear(norm(features), weight, bias), batch["labels"])
        by_weight, by_bias = torch.autograd.grad(loss, [weight, bias])
        by_weight = by_weight * 0.001 * weight.detach().norm() / by_weight.norm()
        velocity = [0.9 * velocity[0] + by_weight, 0.9 * velocity[1] + by_bias]
        weight, bias = (
            weight - optimizer.lr(step) * velocity[0],
            bias - optimizer.lr(step) * velocity[1],
        )

        outputs = linear(batch, step)
        outputs["loss"].backward()
        optimizer.step(step)
        linear.after_step(step, outputs)
    torch.testing.assert_close(linear.head.weight, weight, rtol=1e-5, atol=1e-8)
    torch.testing.assert_close(linear.logits(images), F.linear(norm.eval()(features), weight, bias))


@torch.no_grad()
def test_dinos_probe_sees_the_last_blocks_through_the_final_norm():
    linear = build(
        "probe/dino", "backbone.depth=3", "objective.last_blocks=2", "objective.mean_patch=true"
    )
    net, images = linear.backbone.net, torch.randn(2, 3, 16, 16)
    second = net.blocks[:2](net._pos_embed(net.patch_embed(images)))
    last = net.norm(net.blocks[2](second))
    expected = torch.cat([net.norm(second)[:, 0], last[:, 0], last[:, 1:].mean(dim=1)], dim=1)
    torch.testing.assert_close(linear.logits(images), linear.head(expected))

    swin = build(SWIN).backbone.eval()
    pooled, _ = swin.pooled_by_block(images, 3)
    assert [each.shape[1] for each in pooled] == [16, 32, 32]
    torch.testing.assert_close(pooled[-1], swin(images).pooled)


def test_a_classifier_can_be_pretrained_further(shards, tmp_path):
    recipe = "finetune/vit_b"
    tuned = sslvit.train(recipe, tiny(shards, tmp_path / "a", "train.steps=2", recipe=recipe))
    mae = build("mae_vit_b", f"backbone.weights={tuned}")
    assert (mae.backbone.spec.pool, mae.backbone.spec.classes) == ("mean", ())
    with pytest.raises(InputError, match=r"norm after the mean.*timm or onnx"):
        export(tuned, tmp_path / "out", "transformers")
    assert [path.name for path in tmp_path.iterdir()] == ["a"]


def test_a_backbone_cannot_predict(trained, images):
    with pytest.raises(InputError, match="has no classifier"):
        sslvit.predict(trained, images)


def test_names_stay_text_in_the_csv(tmp_path):
    rows = [("=1+1.png", "@home", 0.5), ('a,"b"\n.png', "-1", 1.0), ("caf\udce9.png", "猫", 0.25)]
    write_csv(tmp_path / "out.csv", rows, ("class", "confidence"))
    with (tmp_path / "out.csv").open(encoding="utf-8", newline="") as stream:
        assert list(csv.reader(stream)) == [
            ["key", "class", "confidence"],
            ["'=1+1.png", "'@home", "0.5000"],
            ['a,"b"\n.png', "-1", "1.0000"],
            ["caf\\udce9.png", "猫", "0.2500"],
        ]


@pytest.mark.parametrize(
    ("recipe", "more", "whole"),
    [
        ("finetune/few_labels", [], True),
        ("cifar/finetune_vit", [], True),
        ("probe/dino", ["backbone.crop_pct=null"], True),
        ("finetune/few_labels", ["backbone.stretch=false"], False),
        ("finetune/few_labels", ["backbone.crop_pct=0.9"], False),
        ("finetune/vit_b", [], False),
        ("probe/dino", [], False),
        ("probe/mae", [], False),
    ],
)
def test_a_classifier_sees_the_whole_image_unless_told_otherwise(tmp_path, recipe, more, whole):
    pixels = torch.zeros(24, 40, 3, dtype=torch.uint8)
    pixels[:, :3] = pixels[:, -3:] = 255  # only at the two ends
    for name in ("a/0.png", "a/1.png", "b/0.png", "b/1.png"):
        (file := tmp_path / "data" / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels.numpy()).save(file)
    config = load_config(recipe, [*shrunk(recipe), "objective.crop_area=[1,1]", *more])
    objective = build_objective(config, Classification(CLASSES), train=open_data(tmp_path / "data"))
    scored = evaluation_view(objective.encoder().spec)(Image.open(file))
    assert bool(scored[:, :, [0, -1]].min() > 200) == whole
    if whole:
        trained = objective.transform()(objective.image_decoder()(file.read_bytes()))["images"]
        assert trained[:, :, [0, -1]].min() > 128


@pytest.mark.parametrize(("side", "kept"), [(32, None), (40, 64), (64, 128)])
def test_masking_hides_patches_until_the_last_fifth_and_leaves_64(side, kept):
    objective = build("finetune/few_labels", f"backbone.image_size={side}").eval()
    torch.nn.init.normal_(objective.backbone.net.head.weight)
    batch = batch_of(objective, 2) | {"labels": torch.tensor([0, 1])}
    assert (batch["keep"].shape[1] if "keep" in batch else None) == kept

    net, images = objective.backbone.to_timm(), objective.backbone.normalize(batch["images"])
    whole = masked = F.cross_entropy(net(images), batch["labels"], label_smoothing=0.1)
    if kept:
        tokens = net._pos_embed(net.patch_embed(images))
        seen = torch.stack(
            [x[[0, *(1 + keep)]] for x, keep in zip(tokens, batch["keep"], strict=True)]
        )
        logits = net.forward_head(net.norm(net.blocks(seen)))
        masked = F.cross_entropy(logits, batch["labels"], label_smoothing=0.1)
    losses = [objective(batch, Step(index, 10))["loss"] for index in (0, 1, 7, 8)]
    torch.testing.assert_close(losses, [whole, masked, masked, whole])
