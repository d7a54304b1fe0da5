"""Folders as timm's users save them."""

import json

import pytest
import timm
import torch

from sslvit.interchange.load import load_backbone
from support import assert_same_features, timm_folder

SHAPE = {"img_size": 32, "patch_size": 8, "embed_dim": 16, "depth": 1, "num_heads": 2}


def restate(folder, **view):
    config = json.loads((folder / "config.json").read_text())
    config["pretrained_cfg"] |= view
    (folder / "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize(("dynamic", "side"), [(False, 32), (True, 48)])
def test_positions_for_another_size_than_the_preprocessing_states(tmp_path, dynamic, side):
    timm_folder(tmp_path, "vit_base_patch16_224", **SHAPE, dynamic_img_size=dynamic)
    restate(tmp_path, input_size=[3, 48, 48])
    peer = timm.create_model(f"local-dir:{tmp_path}", pretrained=True).eval()
    ours, images = load_backbone(tmp_path).eval(), torch.randn(2, 3, side, side)
    assert ours.image_size == (side, side)
    assert_same_features(ours.logits(images), peer(images))


def test_a_grey_model_that_states_three_means_gets_their_average(tmp_path):
    timm_folder(tmp_path, "vit_base_patch16_224", **SHAPE, in_chans=1)
    restate(tmp_path, mean=[0.485, 0.456, 0.406], std=[0.229, 0.224, 0.225])
    spec = load_backbone(tmp_path).spec
    assert (*spec.mean, *spec.std) == pytest.approx((0.449, 0.226))


@pytest.mark.parametrize("after_the_mean", [True, False])
def test_an_rms_norm_can_stand_after_the_mean(tmp_path, after_the_mean):
    args = {"norm_layer": "rmsnorm", "global_pool": "avg", "fc_norm": after_the_mean}
    peer = timm_folder(tmp_path, "vit_base_patch16_224", **SHAPE, **args)
    images = torch.randn(2, 3, 32, 32)
    assert_same_features(load_backbone(tmp_path).eval().logits(images), peer(images))
    moved = load_backbone(tmp_path, pool="mean_norm").net.fc_norm.weight
    assert moved.equal(peer.fc_norm.weight if after_the_mean else torch.ones(16))
