import re

import pytest
import torch
from safetensors.torch import load_file
from transformers import (
    SwinConfig,
    SwinForMaskedImageModeling,
    ViTConfig,
    ViTForMaskedImageModeling,
)

from sslvit import InputError
from sslvit.backbones.base import enlarge
from sslvit.objectives.simmim import standardize_locally
from sslvit.runtime.schedules import Step
from support import batch_of, build

RENAMED = {
    r"^\w+\.embeddings\.mask_token": "mask_token",
    r"^decoder\.0": "predict",
    r"^(swin|vit)\.": "backbone.net.",
    r"embeddings\.patch_embeddings\.projection": "patch_embed.proj",
    r"embeddings\.norm": "patch_embed.norm",
    r"embeddings\.cls_token": "cls_token",
    r"embeddings\.position_embeddings": "pos_embed",
    r"encoder\.layers\.(\d)\.downsample": lambda found: f"layers.{int(found[1]) + 1}.downsample",
    r"encoder\.layers": "layers",
    r"encoder\.layer": "blocks",
    "layernorm_before": "norm1",
    "layernorm_after": "norm2",
    "layernorm": "norm",
    r"attention\.output\.dense": "attn.proj",
    r"attention\.(self|attention)": "attn",
    r"intermediate\.dense": "mlp.fc1",
    r"output\.dense": "mlp.fc2",
}


def take_weights(simmim, peer, folder):
    with torch.no_grad():
        for parameter in peer.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    peer.save_pretrained(folder)
    weights = {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        for theirs, ours in RENAMED.items():
            name = re.sub(theirs, ours, name)
        if not name.endswith("relative_position_index"):
            weights[name] = tensor
    for name in [name for name in weights if ".query." in name]:
        parts = [weights.pop(name.replace("query", part)) for part in ("query", "key", "value")]
        weights[name.replace("query", "qkv")] = torch.cat(parts)
    weights["predict.weight"] = weights["predict.weight"].flatten(1)
    simmim.load_state_dict(weights)


def swin():
    """The recipe's own geometry: 192 px, window 6, four stages, cells of 32 px."""
    shape = ["backbone.depth=[2,2,2,2]", "backbone.heads=[1,2,2,4]", "backbone.width=8"]
    simmim = build("simmim_swin_b", *shape, shrink=False)
    config = SwinConfig(
        image_size=192, window_size=6, embed_dim=8, depths=[2] * 4, num_heads=[1, 2, 2, 4]
    )
    return simmim, SwinForMaskedImageModeling(config)


def vit():
    shape = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = ViTConfig(
        image_size=16,
        patch_size=4,
        encoder_stride=4,
        intermediate_size=128,
        layer_norm_eps=1e-6,
        **shape,
    )
    simmim = build("simmim_vit_b", "backbone.layer_scale=null", "objective.mask_size=8")
    return simmim, ViTForMaskedImageModeling(config)


@pytest.mark.parametrize("pair", [swin, vit])
def test_loss_and_gradients_equal_transformers(pair, tmp_path):
    simmim, peer = pair()
    take_weights(simmim.eval(), peer.eval(), tmp_path)
    batch, backbone = batch_of(simmim, 3), simmim.backbone
    tokens = enlarge(batch["mask"], [side // backbone.patch_size for side in backbone.image_size])
    ours = simmim(batch, Step(0, 1))["loss"]
    theirs = peer(backbone.normalize(batch["images"]), bool_masked_pos=tokens.flatten(1)).loss
    assert abs(ours - theirs) < 1e-4
    (ours + theirs).backward()
    expected = peer.base_model.embeddings.mask_token.grad
    assert expected.abs().max() > 1e-4
    torch.testing.assert_close(simmim.mask_token.grad, expected, rtol=1e-3, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(("size", "cells", "masked"), [(192, 36, 22), (224, 49, 30)])
def test_the_papers_masks(size, cells, masked):
    simmim = build("simmim_swin_b", f"backbone.image_size={size}", "objective.mask_size=32")
    masks = batch_of(simmim, 5)["mask"].flatten(1)
    assert masks.shape == (5, cells)
    assert masks.sum(dim=1).tolist() == [masked] * 5


def test_the_local_norm_counts_only_real_pixels():
    images = torch.randn(1, 3, 9, 8)
    ours = standardize_locally(images, 5)
    for row, column in [(0, 0), (4, 4), (8, 1)]:
        around = images[..., max(row - 2, 0) : row + 3, max(column - 2, 0) : column + 3].flatten(2)
        expected = (images[..., row, column] - around.mean(2)) / (around.var(2) + 1e-6).sqrt()
        torch.testing.assert_close(ours[..., row, column], expected)


def test_initialisation_and_weight_decay_follow_the_authors():
    def exempt(simmim):
        named = [(name, each) for name, each in simmim.named_parameters() if each.ndim > 1]
        return [name for name, each in named if not simmim.param_options(name, each)["decay"]]

    on_vit = build("simmim_vit_b")
    assert exempt(on_vit) == ["backbone.net.cls_token"]
    assert exempt(build("simmim_swin_b")) == ["mask_token"]
    assert on_vit.mask_token.abs().max() <= 0.02
    second = on_vit.backbone.blocks()[1]
    assert second.mlp.fc2.weight.std().item() == pytest.approx(0.02 / 2, rel=0.1)
    assert second.ls1.gamma.unique().item() == pytest.approx(0.1)


def test_mae_on_a_swin_points_to_simmim():
    with pytest.raises(InputError, match="Use SimMIM"):
        build("mae_vit_b", "backbone.name=swin_tiny_patch4_window7_224", shrink=False)


@pytest.mark.parametrize(("size", "message"), [(6, "multiple of the patch"), (16, "hides all 1")])
def test_cells_that_cannot_work_are_refused(size, message):
    with pytest.raises(InputError, match=message):
        build("simmim_vit_b", f"objective.mask_size={size}")
