import json

import pytest
import timm
import torch
import transformers
from PIL import Image

import sslvit
from sslvit import InputError
from sslvit.backbones.families.rotary_vit import RotaryViT
from sslvit.interchange.export import export
from sslvit.interchange.load import load_backbone
from support import (
    assert_bit_identical,
    assert_same_features,
    build,
    on_cpu_only,
    randomised,
    timm_folder,
    tiny,
    train_until,
)

SMALL = {"embed_dim": 32, "depth": 2, "num_heads": 2, "patch_size": 4, "img_size": (16, 16)}
NAME = "backbone.name=vit_small_patch16_dinov3_qkvb"
NAMES = ["vit_small_patch16_dinov3", "vit_small_plus_patch16_dinov3_qkvb"]


@pytest.mark.slow
@pytest.mark.parametrize("name", [*NAMES, "vit_small_patch16_lingbot"])
@torch.no_grad()
def test_timms_tokens_at_any_size_and_after_each_export(name, tmp_path):
    peer = timm_folder(tmp_path / "in", name, **SMALL)
    for size in ((16, 16), (12, 28)):
        ours = load_backbone(tmp_path / "in", image_size=size).eval()
        images = torch.randn(2, 3, *size)
        tokens, features = peer.forward_features(images), ours(images)
        assert (type(ours), ours.spec.pool) == (RotaryViT, "cls")
        assert_same_features(torch.cat([features.prefix, features.patches], dim=1), tokens)
        assert_same_features(ours.pooled(images), tokens[:, 0])
        assert_same_features(ours.pooled_by_block(images, 2)[0][1], tokens[:, 0])
        assert ours.attention(images).shape == (2, 2, *ours.grid)
    for format in ("timm", "transformers", "onnx")[: 3 if "plus" in name else 2]:
        assert export(tmp_path / "in", tmp_path / format, format, image_size=size) < 1e-4
    again = timm.create_model(f"local-dir:{tmp_path / 'timm'}", pretrained=True).eval()
    assert_same_features(again(images), tokens[:, 0])
    assert_same_features(
        load_backbone(tmp_path / "transformers").eval().pooled(images), tokens[:, 0]
    )


@torch.no_grad()
def test_a_classifier_keeps_the_pooling_that_it_learned_with(tmp_path):
    peer = timm_folder(tmp_path / "in", NAMES[0], num_classes=3, **SMALL)
    ours, images = load_backbone(tmp_path / "in").eval(), torch.randn(2, 3, 16, 16)
    assert_same_features(ours.logits(images), peer(images))
    with pytest.raises(InputError, match="no DINOv3 classifier"):
        export(tmp_path / "in", tmp_path / "out", "transformers")


@pytest.mark.parametrize(
    "settings",
    [
        {"num_register_tokens": 4},
        {"use_gated_mlp": True, "hidden_act": "silu", "rope_theta": 50.0, "layer_norm_eps": 1e-2},
        {"query_bias": False, "value_bias": False, "num_register_tokens": 1},
    ],
)
@torch.no_grad()
def test_transformers_pixels_and_tokens(settings, images, tmp_path):
    shape = {"hidden_size": 24, "intermediate_size": 50, "num_attention_heads": 2, "patch_size": 4}
    config = transformers.DINOv3ViTConfig(num_hidden_layers=2, **shape, **settings)
    peer = randomised(transformers.DINOv3ViTModel(config))
    processor = transformers.DINOv3ViTImageProcessor(size={"height": 16, "width": 16})
    for part in (peer, processor):
        part.save_pretrained(tmp_path / "in")
    export(tmp_path / "in", tmp_path / "out", "transformers")
    photo = Image.open(next(images.rglob("*.png")))
    pixels = processor(photo, return_tensors="pt")["pixel_values"]
    again = transformers.AutoImageProcessor.from_pretrained(tmp_path / "out")
    assert_same_features(sslvit.load(tmp_path / "in")[1](photo)[None], pixels)
    assert_same_features(again(photo, return_tensors="pt")["pixel_values"], pixels)
    ours = load_backbone(tmp_path / "in").eval()
    for x in (pixels, torch.randn(2, 3, 24, 8)):
        features = ours(x)
        tokens = torch.cat([features.prefix, features.patches], dim=1)
        assert_same_features(tokens, peer(x).last_hidden_state)

    path = tmp_path / "in" / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"key_bias": True}))
    with pytest.raises(InputError, match="needs key_bias=False"):
        load_backbone(tmp_path / "in")


def test_training_scales_the_coordinates_anew_in_each_block_also_when_it_is_recomputed():
    vit = randomised(build("cifar/dino_vit", NAME).backbone)
    images, seen = torch.randn(2, 3, 16, 16), []
    for block in vit.blocks():
        block.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[2]))
    vit(images)
    plain = seen[0]
    for _ in range(100):
        vit.train()(images)
    factors = torch.stack([angles[-1, 0] / plain[-1, 0] for angles in seen[2:]])
    torch.testing.assert_close(seen[2], plain * factors[0])
    assert len(factors.unique()) == 200
    assert 0.5 <= factors.min() < 0.55 < 1.8 < factors.max() <= 2
    assert factors.log().mean().abs() < 0.1

    gradients = []
    for vit.net.grad_checkpointing in (False, True):
        torch.manual_seed(0)
        gradients.append(torch.autograd.grad(vit(images).patches[..., 0].sum(), vit.net.reg_token))
    torch.testing.assert_close(*gradients)


@pytest.mark.slow
@on_cpu_only
def test_dinov2_resumes_exactly_and_its_weights_go_on_at_another_size(shards, tmp_path):
    recipe = "cifar/dinov2_vit"
    more = [NAME, "train.steps=4", "train.checkpoint_every=2", "objective.local_crops=2"]
    more += [
        "objective.local_size=8",
        "backbone.drop_path=0.2",
        "backbone.drop_path_rule=fixed_count",
    ]
    whole, broken = (tiny(shards, tmp_path / name, *more, recipe=recipe) for name in "ab")
    train_until(3, recipe, broken)
    assert_bit_identical(sslvit.train(recipe, whole), sslvit.train(recipe, broken))
    more = [f"backbone.weights={tmp_path / 'a'}", "backbone.image_size=[16,24]", "train.steps=2"]
    for recipe in ("cifar/dino_vit", "cifar/simmim_vit", "finetune/vit_b"):
        run = sslvit.train(recipe, tiny(shards, tmp_path / recipe, *more, recipe=recipe))
        trained = load_backbone(run)
        assert (type(trained), trained.grid) == (RotaryViT, (4, 6))


def test_what_it_cannot_do_is_refused():
    with pytest.raises(InputError, match=r"a rotary ViT needs them all\. Use SimMIM.*simmim_vit_b"):
        build("cifar/mae_vit", NAME)
    with pytest.raises(InputError, match="divide by 4 times"):
        build("cifar/dino_vit", NAME, "backbone.width=20")
