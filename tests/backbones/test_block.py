import copy

import pytest
import torch
from timm.models.vision_transformer import Block

from sslvit import InputError
from sslvit.backbones.layers.block import ALL, LeanBlock
from support import build


def pair(**options):
    torch.manual_seed(0)
    plain = Block(16, 2, qkv_bias=True, **options)
    lean = copy.deepcopy(plain)
    lean.__class__ = LeanBlock
    return plain, lean


@pytest.mark.parametrize("options", [{}, {"qk_norm": True, "init_values": 0.5}])
@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("wanted", [ALL, slice(1), slice(-3, None)])
def test_wanted_tokens_and_their_gradients_equal_timms(wanted, fused, options):
    (plain, lean), x = pair(**options), torch.randn(3, 7, 16, requires_grad=True)
    lean.attn.fused_attn = fused
    found = []
    for block, out in ((plain, plain(x)[:, wanted]), (lean, lean(x, wanted))):
        found.append([out, *torch.autograd.grad(out.square().sum(), [x, *block.parameters()])])
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)


def test_a_fixed_count_of_images_skips_a_branch_and_the_rest_make_up_for_it():
    (plain, lean), x = pair(), torch.randn(10, 5, 16)
    for block in (plain, lean):
        torch.nn.init.zeros_(block.mlp.fc2.weight)
        torch.nn.init.zeros_(block.mlp.fc2.bias)
    lean.dropped_share, seen, times = 0.3, [], 0
    lean.mlp.register_forward_pre_hook(lambda _, inputs: seen.append(len(inputs[0])))
    for _ in range(300):
        update = lean(x) - x
        kept = update.flatten(1).any(dim=1)
        torch.testing.assert_close(update[kept], (plain(x) - x)[kept] * 10 / 7)
        times += kept
    assert set(seen) == {7}
    assert (times / 300 - 0.7).abs().max() < 0.1
    torch.testing.assert_close(lean.eval()(x), plain(x))
    with pytest.raises(InputError, match="A Swin has no"):
        build("dino_swin_t", "backbone.drop_path_rule=fixed_count")


@pytest.mark.parametrize("pool", ["cls", "mean"])
def test_pooled_features_and_attention_equal_timms(pool):
    vit = build("dino_vit_s", f"backbone.pool={pool}", "backbone.registers=2").backbone.eval()
    plain, images, weights = vit.to_timm(), torch.randn(2, 3, 16, 16), []
    plain.blocks[-1].attn.fused_attn = False
    plain.blocks[-1].attn.attn_drop.register_forward_pre_hook(lambda _, x: weights.extend(x))
    torch.testing.assert_close(vit.pooled(images), plain(images))
    expected = weights[0][:, :, 0] if pool == "cls" else weights[0][:, :, 3:].mean(dim=2)
    torch.testing.assert_close(vit.attention(images).flatten(2), expected[..., 3:])
