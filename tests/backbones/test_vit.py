import math

import pytest
import torch
from torchvision.transforms.functional import normalize

from sslvit import InputError
from sslvit.backbones.backbone_config import BackboneConfig
from sslvit.backbones.families.vit import ViT
from sslvit.backbones.layers.positions import resize_table, sincos_table
from support import build


def small(**settings):
    shape = {"image_size": [16, 24], "patch_size": 4, "width": 24, "depth": 2, "heads": 3}
    torch.manual_seed(0)
    return ViT(BackboneConfig(**shape | settings).spec()).eval()


@pytest.mark.parametrize(
    ("name", "pool"),
    [
        ("vit_base_patch16_224", "cls"),
        ("vit_base_patch16_224", "mean"),
        ("vit_small_patch14_reg4_dinov2", "cls"),  # registers, and no position rows for them
        ("vit_base_patch16_clip_224", "cls"),  # a norm before the blocks
        ("vit_medium_patch16_gap_256", "mean"),  # no class token
    ],
)
def test_leaving_patches_out_equals_timm_with_those_tokens_dropped(name, pool):
    vit = small(name=name, pool=pool)
    images, keep = torch.randn(3, 3, 16, 24), torch.rand(3, 24).argsort()[:, :7]
    net, prefix = vit.net, vit.net.num_prefix_tokens
    tokens = net._pos_embed(net.patch_embed(images))
    kept = torch.stack([tokens[i, [*range(prefix), *(keep[i] + prefix)]] for i in range(3)])
    expected = net.norm(net.blocks(net.norm_pre(kept)))

    features = vit.forward_kept(images, keep)
    torch.testing.assert_close(torch.cat([features.prefix, features.patches], dim=1), expected)
    pooled = expected[:, 0] if pool == "cls" else expected[:, prefix:].mean(dim=1)
    torch.testing.assert_close(features.pooled, pooled)
    torch.testing.assert_close(vit(images).pooled, net(images))


@pytest.mark.parametrize(
    ("rule", "how"),
    [
        ("bicubic", {"size": (2, 3)}),
        ("offset", {"scale_factor": (2.1 / 4, 3.1 / 6)}),
        ("antialias", {"size": (2, 3), "antialias": True}),
    ],
)
def test_a_local_crop_gets_the_table_resized_by_the_models_rule(rule, how):
    vit, images = small(position_resize=rule, registers=2), torch.randn(2, 3, 8, 12)
    table = vit.net.pos_embed.mT.unflatten(2, (4, 6))
    table = torch.nn.functional.interpolate(table, mode="bicubic", **how).flatten(2).mT
    built = small(image_size=[8, 12], registers=2).net
    built.load_state_dict(vit.net.state_dict() | {"pos_embed": table})
    features = vit(images)
    torch.testing.assert_close(features.pooled, built(images))
    assert (features.prefix.shape[1], features.patches.shape[1]) == (3, 6)
    features.patches[..., 0].sum().backward()
    assert vit.net.pos_embed.grad.any()


@pytest.mark.parametrize(("rule", "rates"), [("linear", [0, 0.2, 0.4]), ("uniform", [0.4] * 3)])
def test_drop_path_drops_whole_samples_and_scales_the_rest(rule, rates):
    vit = small(depth=3)
    vit.set_drop_path(0.4, rule)
    for block, rate in zip(vit.train().blocks(), rates, strict=True):
        x = block.drop_path2(torch.ones(4000, 2, 2)).flatten(1)
        assert torch.equal(x.amin(dim=1), x.amax(dim=1))
        assert (x == 0).float().mean().item() == pytest.approx(rate, abs=0.03)
        assert x.max().item() == pytest.approx(1 / (1 - rate))


def test_normalising_equals_torchvision():
    vit, images = small(), torch.randint(256, (2, 3, 16, 24), dtype=torch.uint8)
    expected = normalize(images / 255, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    torch.testing.assert_close(vit.normalize(images), expected)


def test_the_sincos_table_has_the_column_first():
    row, column, omega = 1, 2, (1, 0.01)
    expected = [f(at * w) for at in (column, row) for f in (math.sin, math.cos) for w in omega]
    torch.testing.assert_close(sincos_table((2, 3), 8)[row * 3 + column], torch.tensor(expected))


def test_a_recipe_starts_its_positions_as_that_table_and_they_still_learn():
    backbone = build("cifar/lejepa_vit").backbone
    positions = backbone.net.pos_embed
    torch.testing.assert_close(positions[0, 1:], sincos_table(backbone.grid, backbone.dim))
    assert (positions[0, 0].any(), positions.requires_grad) == (False, True)


def test_positions_are_resized_in_two_dimensions_and_the_class_row_is_kept():
    rows = torch.arange(3.0).repeat_interleave(5)  # a value that depends on the row alone
    table = torch.cat([torch.tensor([99.0]), rows])[None, :, None]
    resized = resize_table(table, (3, 5), (3, 8)).flatten()
    assert resized[0] == 99
    torch.testing.assert_close(resized[1:], torch.arange(3.0).repeat_interleave(8))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"image_size": 18}, "Use 16 or 20"),
        ({"image_size": 2}, r"Use 4\."),
        ({"heads": 5}, "width must divide by the heads"),
        ({"name": "vit_base_patch16_22"}, "Did you mean vit_base_patch16_224"),
        ({"name": "resnet51"}, "not one of timm's models"),
        ({"name": "vit_medium_patch16_gap_256"}, "needs mean pooling"),
    ],
)
def test_a_backbone_that_cannot_work_is_refused(settings, message):
    with pytest.raises(InputError, match=message):
        small(**settings)
