import pytest
import torch
import torch.nn.functional as F

from sslvit import InputError
from sslvit.runtime.schedules import Step
from support import batch_of, build


def attention_by_torch(block, x, context):
    """torch's own multi-head attention, with the block's weights."""
    keys, values = block.kv.weight.chunk(2)
    biases = torch.cat([block.q.bias, block.kv.bias])
    found, _ = F.multi_head_attention_forward(
        x, context, context, x.shape[1], block.heads, None, biases,
        None, None, False, 0.0, block.proj.weight, block.proj.bias, use_separate_proj_weight=True,
        q_proj_weight=block.q.weight, k_proj_weight=keys, v_proj_weight=values,
    )  # fmt: skip
    return found


@pytest.mark.parametrize("mix", [True, False])
def test_the_loss_equals_its_formula_one_patch_at_a_time(mix):
    mae = build("crossmae_vit_b", "objective.decoder_depth=2", f"objective.mix_layers={mix}")
    batch, net, decoder, errors = batch_of(mae, 3), mae.backbone.net, mae.decoder, []
    for image, order in zip(mae.backbone.normalize(batch["images"]), batch["shuffle"], strict=True):
        maps = [net._pos_embed(net.patch_embed(image[None]))[:, [0, *(order[:4] + 1).tolist()]]]
        for block in net.blocks:
            maps.append(block(maps[-1]))
        for patch in order[-4:].tolist():  # a quarter of 16
            x = decoder.mask_token[0] + mae.decoder_positions[patch]
            for j, block in enumerate(decoder.blocks):
                if mix:
                    context = block.context_norm(sum(map(torch.mul, decoder.mix[j], maps)))
                else:
                    context = net.norm(maps[-1])
                x = x + attention_by_torch(block, block.norm1(x), context[0])
                x = x + block.mlp(block.norm2(x))
            top, left = 4 * (patch // 4), 4 * (patch % 4)
            pixels = image[:, top : top + 4, left : left + 4].permute(1, 2, 0).flatten()
            target = (pixels - pixels.mean()) / (pixels.var() + 1e-6).sqrt()
            errors.append((decoder.predict(decoder.norm(x))[0] - target).square().mean())
    torch.testing.assert_close(mae(batch, Step(0, 1))["loss"], torch.stack(errors).mean())


@pytest.mark.parametrize("ratio", [0.01, 0.8])
def test_it_predicts_some_masked_patches_and_no_others(ratio):
    with pytest.raises(InputError, match="predict_ratio"):
        build("crossmae_vit_b", f"objective.predict_ratio={ratio}")
