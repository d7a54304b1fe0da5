import json
import shutil
from dataclasses import replace

import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

import sslvit
from sslvit import InputError
from sslvit.api import scoring
from sslvit.backbones.build import check_head, reconfigure, with_head, with_spec
from sslvit.backbones.families.any_timm import AnyTimm
from sslvit.backbones.layers.attentive import AttentivePool
from sslvit.interchange import timm_folder as ours_to_timm
from sslvit.interchange.export import export
from sslvit.interchange.load import load_backbone
from sslvit.objectives.base import Frozen
from support import assert_same_features, build, hub, shared, timm_folder, write_images

VIT = {"embed_dim": 16, "depth": 2, "num_heads": 2, "patch_size": 8, "img_size": (32, 32)}
MODELS = {
    "test_resnet": {},  # NCHW
    "test_mambaout": {},  # NHWC, and pooled features that are wider
    "test_efficientnet": {},
    "resnetv2_18": {"width_factor": 0.25},  # its classifier is a convolution
    "vit_base_patch16_siglip_224": VIT,  # NLC, and attention pooling
    "vit_base_patch16_rpn_224": VIT,  # post-norm
    "deit_tiny_distilled_patch16_224": VIT,  # two tokens, two heads
    "beit_base_patch16_224": VIT,
    "eva02_tiny_patch14_224": VIT,
}


@pytest.fixture(scope="module")
def resnet(tmp_path_factory):
    folder = tmp_path_factory.mktemp("resnet")
    timm_folder(folder, "test_resnet", num_classes=3)
    return folder


def in_timm(folder, **args):
    return timm.create_model(f"local-dir:{folder}", pretrained=True, **args).eval()


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_timms_features_at_two_sizes_and_with_a_new_head_or_band(name, tmp_path):
    args, size = MODELS[name], (64, 96)
    peer = timm_folder(tmp_path / "in", name, num_classes=3, **args)
    own = load_backbone(tmp_path / "in")
    resized = in_timm(tmp_path / "in", img_size=size) if "img_size" in args else peer
    for ours, theirs in ((own.eval(), peer), (reconfigure(own, image_size=size).eval(), resized)):
        images = torch.randn(2, *ours.spec.input_size)
        features = ours(images)
        final = theirs.forward_features(images)
        assert type(ours) is AnyTimm
        assert_same_features(features.pooled, theirs.forward_head(final, pre_logits=True))
        assert_same_features(ours.logits(images), theirs(images))
        if final.ndim == 3:
            final = final[:, theirs.num_prefix_tokens :].unflatten(1, theirs.patch_embed.grid_size)
        elif "mamba" not in name:
            final = final.permute(0, 2, 3, 1)
        assert_same_features(features.patches.unflatten(1, ours.grid), final)

    weight, bias = torch.randn(2, ours.dim), torch.randn(2)
    ours_to_timm.write(with_head(ours, weight, bias, classes=("no", "yes")), tmp_path)
    assert_same_features(in_timm(tmp_path)(images), features.pooled @ weight.T + bias)
    assert load_backbone(tmp_path).spec == replace(ours.spec, classes=("no", "yes"))
    spec = replace(ours.spec, mean=(*ours.spec.mean, 0.5), std=(*ours.spec.std, 0.5))
    widened = with_spec(ours, spec).eval()
    assert_same_features(widened.pooled(images[:, [0, 1, 2, 0]]), features.pooled)


@pytest.mark.slow
def test_exports(resnet, tmp_path):
    for format in ("timm", "onnx"):
        assert export(resnet, tmp_path / format, format, image_size=(32, 64)) < 1e-4
    with pytest.raises(InputError, match="transformers has no test_resnet"):
        export(resnet, tmp_path / "other", "transformers")


def test_it_is_probed_saved_and_consulted(resnet, images, tmp_path, unseen):
    options = {"image_size": 64, "precision": "fp32", "workers": 0}
    score = sslvit.score_probe(resnet, images, unseen, save=tmp_path / "probe", **options)
    answers = sslvit.predict(tmp_path / "probe", unseen, **options)
    right = [key.startswith(name) for key, name, _ in answers]
    assert 100 * sum(right) / len(right) == pytest.approx(score["top1"])
    teacher = Frozen(load_backbone(resnet))
    assert teacher(torch.zeros(2, 3, 64, 32)).patches.shape == (2, 2, 96)


@torch.no_grad()
def test_heads_for_masks_and_attentive_ones_read_the_last_map(resnet, tmp_path):
    backbone, images = load_backbone(resnet, image_size=(64, 96)).eval(), torch.randn(2, 3, 64, 96)
    weight, bias, classes = torch.randn(2, 96), torch.randn(2), ("no", "yes")
    expected = backbone(images).patches @ weight.T + bias
    masks = with_head(backbone, weight, bias, classes=classes, task="masks").eval()
    assert_same_features(masks.logits(images), expected.unflatten(1, (2, 3)))
    pooling = AttentivePool(96).state_dict(prefix="attentive.")  # which starts as the mean
    attentive = with_head(backbone, weight, bias, pooling, classes=classes)
    attentive.temperature = 2.0
    ours_to_timm.write(attentive, tmp_path)
    assert_same_features(load_backbone(tmp_path).eval().logits(images), expected.mean(dim=1) / 2)


def test_a_head_on_patches_needs_them_as_wide_as_the_pooled_features(tmp_path):
    timm_folder(tmp_path, "test_mambaout", num_classes=0)
    backbone = load_backbone(tmp_path)
    assert (backbone.dim, backbone.patch_dim) == (256, 64)
    check_head(backbone, on_patches=False)
    with pytest.raises(InputError, match="cannot hold an attentive head or one for masks"):
        check_head(backbone, on_patches=True)


@pytest.mark.parametrize("recipe", ["mae_vit", "simmim_vit", "dino_vit", "dinov2_vit"])
def test_pretraining_is_refused_with_what_would_work(resnet, recipe):
    with pytest.raises(InputError, match=r"test_resnet is none\. It can be fine-tuned"):
        build(f"cifar/{recipe}", f"backbone.weights={resnet}")


def test_layers_are_timms_groups_and_a_frozen_batch_norm_keeps_its_statistics(resnet):
    more = [f"backbone.weights={resnet}", "backbone.trained_blocks=1", "backbone.image_size=64"]
    backbone = build("finetune/vit_b", *more).backbone.train()
    names = ["conv1.0.weight", "layer1.0.conv1.weight", "layer4.0.bn1.bias", "fc.weight"]
    assert [backbone.layer_of(name) for name in names] == [0, 1, 4, 5]
    before = {name: buffer.clone() for name, buffer in backbone.net.named_buffers()}
    backbone(torch.randn(2, 3, 64, 64))
    moved = [name for name, now in backbone.net.named_buffers() if not now.equal(before[name])]
    assert {name.partition(".")[0] for name in moved} == {"layer4"}


@torch.no_grad()
def test_timm_filters_an_old_file_and_a_missing_tensor_is_named(tmp_path):
    peer, file = (
        timm_folder(tmp_path, "beit_base_patch16_224", **VIT),
        tmp_path / "model.safetensors",
    )
    weights, images = load_file(file), torch.randn(1, 3, 32, 32)
    save_file(weights | {"blocks.0.attn.relative_position_index": torch.zeros(17, 17)}, file)
    assert_same_features(load_backbone(tmp_path).eval().logits(images), peer(images))
    save_file({name: t for name, t in weights.items() if name != "cls_token"}, file)
    with pytest.raises(InputError, match="Missing: cls_token"):
        load_backbone(tmp_path)


@pytest.mark.parametrize(
    "args",
    [
        {"pretrained": True},
        {"checkpoint_path": "weights"},
        {"pretrained_cfg_overlay": {"file": "weights"}},
        {"features_only": True},
        {"block_args": {"attn_layer": "some/file.py"}},
    ],
)
def test_model_args_that_name_a_source_never_reach_timm(resnet, args, tmp_path):
    config = json.loads((resnet / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"model_args": args}))
    with pytest.raises(InputError, match="Unknown model_args"):
        load_backbone(tmp_path)


@pytest.mark.slow
def test_public_models_give_timms_own_classes_and_stand_in_one_table(tmp_path):
    names = ["timm/resnet18.a1_in1k", "timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k"]
    photos, options = sorted(shared("photos").iterdir())[:4], {"precision": "fp32", "workers": 0}
    (tmp_path / "photos").mkdir()
    for path in photos:
        shutil.copy(path, tmp_path / "photos")
    for name in names:
        peer = in_timm(hub(name))
        view = timm.data.create_transform(**timm.data.resolve_model_data_config(peer))
        with torch.no_grad():
            logits = peer(torch.stack([view(Image.open(path).convert("RGB")) for path in photos]))
        confidence, best = logits.softmax(dim=1).max(dim=1)
        _, classes, sure = zip(
            *sorted(sslvit.predict(name, tmp_path / "photos", **options)), strict=True
        )
        assert list(classes) == [timm.data.ImageNetInfo().index_to_description(i) for i in best]
        assert sure == pytest.approx(confidence.tolist(), abs=1e-4)

    hub("facebook/dinov2-small")
    sets = [write_images(tmp_path / str(seed), {"ant": 3, "bee": 3}, seed) for seed in (0, 1)]
    sized = [f"{names[0]}@64", f"{names[1]}@64", "facebook/dinov2-small@56"]
    text = scoring.compare(sized, *sets, **options).describe()
    assert all(name in text for name in (*names, "dinov2-small"))
