import copy
import math
import re

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from transformers import ViTMAEConfig, ViTMAEForPreTraining

from sslvit import InputError
from sslvit.data.loading.batches import Split, TrainingBatches
from sslvit.data.loading.order import Order
from sslvit.data.sources.opening import open_data
from sslvit.run.config import load_config
from sslvit.runtime import distributed
from sslvit.runtime.schedules import Step
from sslvit.training.trainer import Trainer
from support import build, hub, shared, tiny

RENAMED = {
    "vit.embeddings.cls_token": "backbone.net.cls_token",
    "vit.embeddings.position_embeddings": "backbone.net.pos_embed",
    "vit.embeddings.patch_embeddings.projection": "backbone.net.patch_embed.proj",
    "vit.encoder.layer": "backbone.net.blocks",
    "vit.layernorm": "backbone.net.norm",
    "decoder_embed": "embed",
    "decoder_layers": "blocks",
    "decoder_encoder.layer": "blocks",  # the name in files that transformers writes today
    "decoder_norm": "norm",
    "decoder_pred": "predict",
    "layernorm_before": "norm1",
    "layernorm_after": "norm2",
    "attention.output.dense": "attn.proj",
    "intermediate.dense": "mlp.fc1",
    "output.dense": "mlp.fc2",
}


def in_our_names(folder):
    weights = {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        for theirs, ours in RENAMED.items():
            name = name.replace(theirs, ours)
        weights[name] = tensor
    for name in [name for name in weights if ".query." in name]:
        parts = [weights.pop(name.replace("query", part)) for part in ("query", "key", "value")]
        weights[re.sub(r"attention\.attention\.query", "attn.qkv", name)] = torch.cat(parts)
    return weights


def both_losses(mae, peer, images):
    noise = torch.rand(len(images), mae.backbone.num_patches)
    ours = mae({"images": images, "shuffle": noise.argsort()}, Step(0, 1))["loss"]
    return ours, peer(mae.backbone.normalize(images), noise=noise).loss


@pytest.mark.slow
@torch.no_grad()
def test_the_loss_equals_transformers_on_the_published_weights():
    folder, mae = hub("facebook/vit-mae-base"), build("mae_vit_b", shrink=False)
    weights = in_our_names(folder)
    # Our own sin-cos tables must be the published ones.
    torch.testing.assert_close(mae.backbone.net.pos_embed, weights["backbone.net.pos_embed"])
    published = weights.pop("decoder.decoder_pos_embed")
    torch.testing.assert_close(mae.decoder_positions, published[0, 1:])
    mae = build("mae_vit_b", f"backbone.weights={folder}", shrink=False)  # with its decoder
    torch.testing.assert_close(mae.state_dict(), weights)

    photos = sorted(shared("photos").iterdir())[:3]
    images = torch.stack([mae.transform()(Image.open(p).convert("RGB"))["images"] for p in photos])
    peer = ViTMAEForPreTraining.from_pretrained(folder)
    for normalized in (False, True):
        mae.config.normalize_pixels = peer.config.norm_pix_loss = normalized
        ours, theirs = both_losses(mae, peer, images)
        assert abs(ours - theirs) < 1e-4
        assert ours < 1.5


def twins(tmp_path, normalized, spread):
    """Ours and transformers', with the same random weights."""
    mae = build("mae_vit_b", f"objective.normalize_pixels={normalized}")
    config = ViTMAEConfig(
        image_size=16,
        patch_size=4,
        hidden_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        intermediate_size=128,
        decoder_hidden_size=16,
        decoder_num_hidden_layers=1,
        decoder_num_attention_heads=2,
        decoder_intermediate_size=64,
        layer_norm_eps=1e-6,
        initializer_range=spread,
        norm_pix_loss=normalized,
    )
    peer = ViTMAEForPreTraining(config)
    peer.decoder.decoder_pos_embed.zero_()[0, 1:] = mae.decoder_positions
    peer.save_pretrained(tmp_path)
    weights = in_our_names(tmp_path)
    del weights["decoder.decoder_pos_embed"]
    mae.load_state_dict(weights)
    return mae, peer


def test_fifty_steps_of_the_trainer_equal_transformers_in_a_plain_loop(shards, tmp_path):
    mae, peer = twins(tmp_path, normalized=True, spread=0.05)
    more = ["train.steps=50", "train.micro_batch_size=4", "optim.warmup=0.1"]
    config, source = load_config("mae_vit_b", tiny(shards, tmp_path, *more)), open_data(shards)
    batches = TrainingBatches(source, mae.transform(), Order(source.shard_sizes, 0, 4), Split(10))
    trainer = Trainer(mae, distributed.start(), config.train, config.optim, 50, 0, "fp32")
    device, trained = trainer.world.device, [p for p in peer.parameters() if p.requires_grad]
    groups = [[p for p in trained if (p.ndim > 1) == decayed] for decayed in (True, False)]
    adamw = torch.optim.AdamW(
        [{"params": groups[0]}, {"params": groups[1], "weight_decay": 0}],
        0,
        (0.9, 0.95),
        1e-8,
        0.05,
    )
    normalize = copy.deepcopy(mae.backbone).cpu().normalize

    def class_tokens(images):
        peer.config.mask_ratio = 0.0
        theirs = peer.vit(normalize(images)).last_hidden_state[:, 0]
        peer.config.mask_ratio = 0.75
        return mae.backbone(normalize(images).to(device)).pooled.cpu(), theirs

    start, ours, theirs = class_tokens(batches[99]["images"])[1], [], []
    for step in range(50):
        batch = batches[step]
        micro = ({name: each[i::3].to(device) for name, each in batch.items()} for i in range(3))
        ours.append(trainer.step(micro, Step(step, 50)).scalars["loss"].item())
        for group in adamw.param_groups:
            falling = (1 + math.cos(math.pi * (step - 5) / 45)) / 2
            group["lr"] = 3e-3 * (step / 5 if step < 5 else falling)
        loss = peer(normalize(batch["images"]), noise=batch["shuffle"].argsort().float()).loss
        loss.backward()
        adamw.step()
        adamw.zero_grad()
        theirs.append(loss.item())
    assert ours == pytest.approx(theirs, abs=1e-4)
    assert sum(ours[-5:]) < 0.97 * sum(ours[:5])
    found, expected = class_tokens(batches[99]["images"])
    assert (expected - start).abs().mean() > 0.1
    # Adam amplifies rounding: the choice of CPU kernels alone moves this gap from 3e-4 to 1.4e-3.
    torch.testing.assert_close(found, expected, rtol=0, atol=5e-3)


@pytest.mark.parametrize("normalized", [True, False])
def test_loss_and_gradients_equal_transformers_on_random_weights(tmp_path, normalized):
    mae, peer = twins(tmp_path, normalized, spread=0.3)
    ours, theirs = both_losses(mae, peer, torch.randint(256, (5, 3, 16, 16), dtype=torch.uint8))
    torch.testing.assert_close(ours, theirs)
    (ours + theirs).backward()
    embeddings = peer.vit.embeddings
    for mine, other in [
        (mae.backbone.net.patch_embed.proj.weight, embeddings.patch_embeddings.projection.weight),
        (mae.backbone.net.cls_token, embeddings.cls_token),
        (mae.decoder.mask_token, peer.decoder.mask_token),
    ]:
        assert other.grad.abs().max() > 1e-3
        torch.testing.assert_close(mine.grad, other.grad, rtol=1e-4, atol=1e-4)


def test_initialisation_and_weight_decay_follow_the_paper():
    mae = build("cifar/mae_vit", shrink=False)
    net = mae.backbone.net
    for weight in (net.patch_embed.proj.weight, net.blocks[2].attn.qkv.weight):
        xavier = math.sqrt(6 / (len(weight) + weight[0].numel()))
        assert weight.abs().max().item() == pytest.approx(xavier, rel=0.01)
    assert not mae.decoder.predict.bias.any()
    assert not net.pos_embed[0, 0].any()
    assert not net.pos_embed.requires_grad
    for token in (net.cls_token, mae.decoder.mask_token):
        assert token.std().item() == pytest.approx(0.02, rel=0.25)

    decayed = {name for name, p in mae.named_parameters() if mae.param_options(name, p)["decay"]}
    assert {"backbone.net.cls_token", "decoder.mask_token"} <= decayed
    assert not any(name.endswith("bias") or ".norm" in name for name in decayed)


def test_every_patch_is_as_likely_to_be_kept():
    mae = build("mae_vit_b")
    view, image = mae.transform(), Image.new("RGB", (16, 16))
    kept = torch.stack([view(image)["shuffle"][:4] for _ in range(2000)])
    assert mae.counts(16) == (4, 12)
    assert (kept.flatten().bincount() / 2000 - 0.25).abs().max() < 0.04


def test_a_mask_that_keeps_nothing_is_refused():
    with pytest.raises(InputError, match="keeps 0 of 16 patches"):
        build("mae_vit_b", "objective.mask_ratio=0.99")
