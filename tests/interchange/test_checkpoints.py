"""Other people's files of bare tensors."""

import argparse
import collections
import datetime
import shutil
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from omegaconf import OmegaConf

import sslvit
from sslvit import InputError
from sslvit.interchange.export import export
from sslvit.interchange.load import load_backbone
from support import randomised, shared, tiny

SHAPE = {"img_size": 16, "patch_size": 8, "embed_dim": 64, "depth": 2, "num_heads": 1}


@pytest.fixture(scope="module")
def hard():
    return shared("hard-inputs/weights")


def peer(name="vit_base_patch16_224", **args):
    return randomised(timm.create_model(name, **SHAPE | {"num_classes": 0} | args))


def under(prefix, weights):
    return {prefix + name: tensor for name, tensor in weights.items()}


def renamed(weights, **names):
    for old, new in names.items():
        weights = {name.replace(old, new): tensor for name, tensor in weights.items()}
    return weights


@pytest.fixture
def saved(tmp_path):
    def save(content, name="in.pth", **options):
        torch.save(content, tmp_path / name, **options)
        return tmp_path / name

    return save


@torch.no_grad()
def assert_same(model, net):
    backbone = load_backbone(model).eval()
    images = torch.randn(2, *backbone.spec.input_size)
    torch.testing.assert_close(backbone(images).pooled, net(images), rtol=0, atol=1e-4)
    return backbone.spec


@pytest.mark.parametrize(
    ("name", "suffix", "args"),
    [
        ("plain", "", {}),
        ("chunked_blocks", "", {}),
        ("path_in_args", "", {}),
        ("compiled_prefix", "", {}),
        ("batchnorm_head", "", {}),
        ("grey", "", {"in_chans": 1}),
        ("two_heads", "#heads=2", {"num_heads": 2, "depth": 1}),
    ],
)
def test_the_hard_files_give_timms_features(hard, name, suffix, args):
    net = peer(**args)
    net.load_state_dict(torch.load(hard / f"{name if args else 'plain'}.pth")["model"])
    assert_same(f"{hard / name}.pth{suffix}", net)


@pytest.mark.parametrize(
    ("model", "size", "right"),
    [
        ("oblong/vit_16x64.pth", "16x64", "vit_16x64_right.npy"),
        ("oblong/vit_16x64.pth#size=16x64", None, "vit_16x64_right.npy"),
        ("oblong/vit_32x48.pth", "32x48", "vit_32x48_right.npy"),
        ("lightning/dino.ckpt", None, "right.npy"),
        ("lightning/dino.ckpt#network=backbone.vit", None, "right.npy"),
    ],
)
def test_the_hard_files_give_their_known_features(hard, model, size, right):
    folder = (hard / model).parent
    found = sslvit.embed(hard / model, folder / "images", image_size=size, precision="fp32")
    np.testing.assert_allclose(found["features"], np.load(folder / right), atol=1e-4)


@pytest.mark.parametrize(
    ("model", "size", "message"),
    [
        ("rotary.pth", None, "rotary positions"),
        ("oblong/vit_32x48.pth", None, "no square.*#size=32x48"),
        ("oblong/vit_32x48.pth", 64, "64x64 pixels do not give.*#size=32x48"),
        ("plain.pth#size=16x32", None, "16x32 pixels do not give"),
        ("plain.pth#heads=5", None, "does not divide into 5 heads"),
        ("plain.pth#heads=0", None, "heads is a number"),
        ("plain.pth#head=2", None, "Did you mean heads"),
        ("plain.pth#network=teacher", None, "networks to take: model"),
        ("gone.pth#heads=2", None, r"No model at .*gone\.pth\. "),
        ("deit#heads=2", None, "describes itself"),
    ],
)
def test_what_cannot_be_right_is_refused(hard, model, size, message):
    with pytest.raises(InputError, match=message):
        sslvit.load(hard / model, image_size=size)


@pytest.mark.slow
def test_compare_believes_the_size_of_its_first_model(saved, images):
    file = saved(peer(img_size=(16, 24)).state_dict())
    rows = sslvit.compare([file, file], images, image_size="16x24", workers=0)["models"]
    assert [row["image_size"] for row in rows[:-1]] == [[16, 24]] * 3


def test_each_assumption_is_printed_until_it_is_corrected(saved, capsys):
    weights = peer().state_dict()
    file = saved({"teacher": weights | {"projector.0.bias": torch.ones(1)}, "student": weights})
    said = ["network=teacher", "heads=1", "size=16x16", "resize=offset", "stats=imagenet"]
    load_backbone(file)
    out = capsys.readouterr().out
    assert all(each in out for each in [*said, "Left out: projector."])
    spec = load_backbone(f"{file}#{','.join(said[:3])},resize=bicubic,stats=half").spec
    assert "Assumed" not in capsys.readouterr().out
    assert (spec.position_resize, spec.std) == ("bicubic", (0.5, 0.5, 0.5))


def test_networks_without_a_usual_winner_are_listed_and_can_be_named(saved):
    left, right = peer(), peer()
    both = under("module.left.", left.state_dict()) | under("module.right.", right.state_dict())
    file = saved({"net": both}, "a#1.pth")
    with pytest.raises(InputError, match=r"net\.left, net\.right.*#network="):
        load_backbone(file)
    assert_same(f"{file}#network=right", right)
    assert_same(f"{file}#network=net.module.left", left)
    assert_same(saved(left.state_dict(), "a#heads=2"), left)

    larger = peer(embed_dim=128).state_dict()
    with pytest.raises(InputError, match="teacher, student"):
        load_backbone(saved({"teacher": larger, "student": left.state_dict()}))


def test_settings_of_any_class_are_skipped(saved):
    net, usual = peer(), argparse.Namespace(out=Path("a/b"), lr=np.float64(1))
    settings = [
        usual,
        OmegaConf.create({"a": {"b": [1]}}),
        datetime.datetime.now(),
        np.ones(3),
        collections.defaultdict(list, a=[1]),
        torch.nn.GELU(),
    ]
    assert_same(saved({"model": net.state_dict(), "args": settings}), net)
    old = saved({"model": net.state_dict(), "args": usual}, _use_new_zipfile_serialization=False)
    assert_same(old, net)
    with pytest.raises(InputError, match="save only its state_dict"):
        load_backbone(saved(torch.nn.Linear(1, 1)))


def test_dinov2_with_a_gated_mlp_and_registers(saved):
    net = peer("vit_giant_patch14_reg4_dinov2", mlp_ratio=5.25)
    weights = renamed(net.state_dict(), fc1="w12", fc2="w3", reg_token="register_tokens")
    first = torch.randn(1, 1, 64)
    weights["pos_embed"] = torch.cat([first, weights["pos_embed"]], dim=1)
    weights["cls_token"] = weights["cls_token"] - first
    assert assert_same(saved(weights), net).position_resize == "antialias"
    own = saved({"teacher": under("backbone.", weights)})
    assert assert_same(own, net).position_resize == "offset"


@pytest.mark.parametrize(
    "args",
    [
        {"no_embed_class": True, "init_values": 0.1},  # DeiT-III
        {"class_token": False, "global_pool": "avg", "fc_norm": False, "qkv_bias": False},
    ],
)
def test_positions_without_a_row_for_the_class_token(saved, args):
    net = peer(**args)
    weights = renamed(net.state_dict(), **{"ls1.gamma": "gamma_1", "ls2.gamma": "gamma_2"})
    assert assert_same(saved({"model": weights}), net).image_size == (16, 16)


@torch.no_grad()
def test_one_logit_gets_a_sigmoid(saved):
    file = saved(peer(num_classes=1).state_dict())
    assert (load_backbone(file).spec.task, load_backbone(file).spec.classes) == ("tags", ("0",))


def test_a_distilled_deit_keeps_both_heads(saved):
    net, images = peer("deit_base_distilled_patch16_224", num_classes=3), torch.randn(2, 3, 16, 16)
    backbone = load_backbone(saved({"model": net.state_dict()})).eval()
    torch.testing.assert_close(backbone.logits(images), net(images))


@pytest.mark.parametrize("name", ["vit_small_patch16", "vit_small_plus_patch16"])
def test_metas_dinov3(saved, name):
    net = peer(f"{name}_dinov3_qkvb", num_heads=2, global_pool="token")
    names = {"gamma_1": "ls1.gamma", "gamma_2": "ls2.gamma", "reg_token": "storage_tokens"}
    gated = {"fc1_g": "w1", "fc1_x": "w2", "fc2": "w3"} if "plus" in name else {}
    weights = renamed(net.state_dict(), **names, **gated)
    for attention in ("blocks.0.attn", "blocks.1.attn"):
        q, v = (weights.pop(f"{attention}.{part}_bias") for part in "qv")
        weights[f"{attention}.qkv.bias"] = torch.cat([q, torch.randn(64), v])
        weights[f"{attention}.qkv.bias_mask"] = torch.tensor([1.0, 0, 1]).repeat_interleave(64)
    weights["rope_embed.periods"] = (100 ** (torch.arange(8) / 8)).bfloat16()
    weights |= {"mask_token": torch.ones(1, 64), "local_cls_norm.bias": torch.ones(64)}
    spec = assert_same(saved(weights), net)
    assert (spec.image_size, spec.crop_mode, spec.mean[0]) == ((128, 128), "squash", 0.485)
    spec = assert_same(f"{saved(weights, 'dinov3_sat493m.pth')}#size=16x32", net)
    assert (spec.image_size, spec.mean[0]) == ((16, 32), 0.430)


@pytest.mark.parametrize(("typed", "heads"), [([], 1), (["backbone.heads=4"], 4)])
def test_a_config_corrects_the_heads_but_a_recipe_does_not(saved, shards, tmp_path, typed, heads):
    file = saved(peer(img_size=(16, 24)).state_dict())
    settings = [each for each in tiny(shards, tmp_path / "run") if "backbone." not in each]
    settings += [f"backbone.weights={file}", "backbone.image_size=[16,24]", "train.steps=1"]
    run = sslvit.train("cifar/mae_vit", [*settings, *typed])
    assert load_backbone(run).spec.args["num_heads"] == heads
    again = sslvit.train(run / "config.yaml", [f"output_dir={tmp_path / 'again'}"])
    assert load_backbone(again).spec == load_backbone(run).spec


def test_a_suffix_reaches_runs_and_exports_but_the_path_does_not(saved, shards, tmp_path):
    (tmp_path / "private").mkdir()
    file = shutil.move(saved(peer().state_dict()), tmp_path / "private")
    model = f"{file}#heads=4,size=16"
    more = [f"backbone.weights={model}", "train.steps=1", "train.report=true"]
    run = sslvit.train("cifar/mae_vit", tiny(shards, tmp_path / "run", *more))
    assert "private" not in (run / "report.html").read_text()
    for source, out in ((run, tmp_path / "trained"), (model, tmp_path / "given")):
        export(source, out)
        assert load_backbone(out).spec.args["num_heads"] == 4
        text = (out / "README.md").read_text() + (out / "config.json").read_text()
        assert "in.pth#heads=4" in text
        assert "private" not in text


@torch.no_grad()
@pytest.mark.parametrize("more", [{"class_token": False}, {"num_heads": 2, "mlp_ratio": 2}])
def test_attention_pooling_gives_timms_features_and_logits(saved, more, tmp_path):
    net, images = peer(global_pool="map", num_classes=3, **more), torch.randn(2, 3, 16, 16)
    model = f"{saved(net.state_dict())}#heads={more.get('num_heads', 1)}"
    export(model, tmp_path / "out")
    for each in (model, tmp_path / "out"):
        torch.testing.assert_close(load_backbone(each).eval().logits(images), net(images))
    net.reset_classifier(0)
    assert_same(model, net)
    assert_same(model.replace("in.pth", saved(net.state_dict(), "bare.pth").name), net)


@torch.no_grad()
@pytest.mark.parametrize(
    ("prefix", "layer", "named"),
    [
        ("", "pre_logits.fc", "pre_logits"),
        ("", "neck.0", "neck"),
        ("", "projector.0", "projector"),
        ("", "head.norm", "head.norm"),
        ("net.", "classifier", "classifier"),
    ],
)
def test_a_layer_beside_a_classifier_is_refused_by_name(saved, prefix, layer, named):
    net, images = peer(num_classes=3), torch.randn(2, 3, 16, 16)
    file = saved(under(prefix, net.state_dict()) | {f"{layer}.weight": torch.ones(64, 64)})
    with pytest.raises(InputError, match=rf"cannot run {named}\b.*#skip={named}\+head"):
        load_backbone(file)
    assert not load_backbone(f"{file}#skip={named}+head").spec.classes
    found = load_backbone(f"{file}#skip={named}").eval().logits(images)
    torch.testing.assert_close(found, net(images))


def test_a_layer_that_may_change_the_features_is_refused_by_name(saved):
    net = peer()
    file = saved(net.state_dict() | {"pre_logits.fc.weight": torch.ones(64, 64)})
    with pytest.raises(InputError, match=r"cannot run pre_logits.*#skip=pre_logits\."):
        load_backbone(file)
    assert_same(f"{file}#skip=pre_logits", net)


@torch.no_grad()
@pytest.mark.parametrize(
    ("args", "pool"),
    [({"global_pool": "avg", "fc_norm": False}, "mean"), ({"fc_norm": True}, "cls")],
)
def test_a_pooling_that_the_tensors_do_not_show_can_be_corrected(saved, capsys, args, pool):
    net, images = peer(num_classes=3, **args), torch.randn(2, 3, 16, 16)
    net.head.bias = None
    file = saved(net.state_dict())
    load_backbone(file)
    assert "pool=" in capsys.readouterr().out
    found = load_backbone(f"{file}#pool={pool}").eval().logits(images)
    torch.testing.assert_close(found, net(images))
