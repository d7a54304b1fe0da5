import pytest
import timm
import torch
import transformers

import sslvit
from sslvit import InputError
from sslvit.interchange.export import export
from sslvit.interchange.load import load_backbone
from sslvit.runtime.schedules import Step
from support import assert_same_features, batch_of, build, randomised, timm_folder, tiny

VIT = {"embed_dim": 16, "depth": 2, "num_heads": 2, "patch_size": 4, "img_size": (16, 16)}
V2 = "swinv2_tiny_window8_256"
SWIN = {"embed_dim": 8, "depths": (2, 2), "num_heads": (1, 2), "patch_size": 2}


@pytest.mark.parametrize("name", ["deit_tiny_patch16_224", "deit3_small_patch16_224"])
@torch.no_grad()
def test_deit_gives_timms_features_at_two_sizes_and_after_each_export(name, tmp_path):
    timm_folder(tmp_path / "in", name, num_classes=3, **VIT)
    for size in ((16, 16), (24, 24)):
        peer = timm.create_model(f"local-dir:{tmp_path / 'in'}", pretrained=True, img_size=size)
        ours, images = load_backbone(tmp_path / "in", image_size=size), torch.randn(2, 3, *size)
        assert ours.family == "ViT"
        assert_same_features(ours.eval().logits(images), peer.eval()(images))
    for format in ("timm", "transformers"):
        assert export(tmp_path / "in", tmp_path / format, format, image_size=size) < 1e-4


@pytest.mark.parametrize("fused", [True, False])
@torch.no_grad()
def test_swin_v2_equals_timms_built_for_each_size_with_the_learned_offsets(fused, tmp_path):
    peer = timm_folder(tmp_path, V2, num_classes=0, img_size=(32, 32), window_size=4, **SWIN)
    own = load_backbone(tmp_path).eval()
    larger = load_backbone(tmp_path, image_size=(48, 32)).eval()
    for ours, size, window in ((own, (32, 32), 4), (own, (12, 12), 3), (larger, (48, 32), (6, 4))):
        for block in ours.blocks():
            block.attn.fused_attn = fused
        shape = SWIN | {"img_size": size, "window_size": [window] * 2, "num_classes": 0}
        theirs = timm.create_model(V2, pretrained_window_sizes=(4, 4), **shape).eval()
        theirs.load_state_dict(peer.state_dict())
        images = torch.randn(2, 3, *size)
        assert_same_features(ours(images).patches, theirs.forward_features(images).flatten(1, 2))
        assert_same_features(ours.pooled(images), theirs(images))


@torch.no_grad()
def test_swin_v2_from_and_to_transformers(tmp_path):
    config = transformers.Swinv2Config(image_size=16, window_size=8, num_labels=3, **SWIN)
    peer = randomised(transformers.Swinv2ForImageClassification(config))
    peer.save_pretrained(tmp_path / "in")
    transformers.ViTImageProcessor(size={"height": 16, "width": 16}).save_pretrained(
        tmp_path / "in"
    )
    images = torch.randn(2, 3, 16, 16)
    assert_same_features(load_backbone(tmp_path / "in").eval().logits(images), peer(images).logits)
    for format in ("timm", "transformers"):
        assert export(tmp_path / "in", tmp_path / format, format, image_size=(24, 24)) < 1e-4


@pytest.mark.parametrize(
    ("recipe", "name"),
    [
        *((f"cifar/{each}_vit", "deit3_small_patch16_224") for each in ("mae", "simmim", "dinov2")),
        ("dino_vit_s", "deit_tiny_patch16_224"),
        ("dino_swin_t", V2),
        ("cifar/simmim_swin", V2),
    ],
)
def test_every_weight_gets_a_gradient(recipe, name):
    objective = randomised(build(recipe, f"backbone.name={name}")).train()
    objective(batch_of(objective, 4), Step(0, 1))["loss"].backward()
    trained = [each for each in objective.backbone.parameters() if each.requires_grad]
    assert all(each.grad is not None and each.grad.isfinite().all() for each in trained)


def test_swin_v2_goes_on_under_dinov2_at_another_size(shards, tmp_path):
    timm_folder(tmp_path / "in", V2, img_size=(16, 16), window_size=4, **SWIN)
    recipe, more = "cifar/dinov2_vit", [f"backbone.weights={tmp_path / 'in'}", "train.steps=2"]
    more += ["backbone.image_size=24", "objective.local_crops=1", "objective.local_size=8"]
    trained = load_backbone(
        sslvit.train(recipe, tiny(shards, tmp_path / "run", *more, recipe=recipe))
    )
    assert (trained.family, trained.grid, trained.learned_windows()) == ("SwinV2", (6, 6), [4, 4])
    with pytest.raises(InputError, match=r"a SwinV2 needs them all\. Use SimMIM"):
        build("cifar/mae_vit", more[0])
