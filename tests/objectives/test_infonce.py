import pytest
import torch

from sslvit.objectives.infonce import info_nce
from sslvit.runtime.schedules import Step
from support import batch_of, build


def test_the_loss_and_its_gradient_are_simclrs_written_naively():
    features = torch.randn(10, 7, generator=torch.Generator().manual_seed(0), requires_grad=True)

    def weight(i, j):
        return (torch.cosine_similarity(features[i], features[j], dim=0) / 0.2).exp()

    pairs = [pair for i in range(0, 10, 2) for pair in ((i, i + 1), (i + 1, i))]
    naive = -sum(
        (weight(i, j) / sum(weight(i, k) for k in range(10) if k != i)).log() for i, j in pairs
    ) / len(pairs)
    ours = info_nce(features, 0.2)
    torch.testing.assert_close(ours, naive)
    torch.testing.assert_close(*(torch.autograd.grad(loss, features) for loss in (ours, naive)))


@pytest.mark.parametrize("pool", ["cls", "mean"])
def test_a_view_is_timms_vit_on_the_kept_patches_alone(pool):
    objective = build("adapt", f"backbone.pool={pool}")
    batch, net = batch_of(objective, 3), objective.backbone.to_timm()
    tokens = net._pos_embed(net.patch_embed(*objective.views(batch)))
    keep = 1 + batch["shuffles"].flatten(0, 1)[:, :8]  # half of 16, behind the class token
    kept = torch.stack([x[[0, *its]] for x, its in zip(tokens, keep.tolist(), strict=True)])
    expected = info_nce(net.forward_head(net.norm(net.blocks(kept))), objective.config.temperature)
    torch.testing.assert_close(objective(batch, Step(0, 1))["loss"], expected)
