"""The losses of self-distillation. Logits are the student's; targets are the teacher's."""

import torch
import torch.nn.functional as F
from torch import Tensor


def log_probabilities(logits: Tensor, temperature: float) -> Tensor:
    return (logits.float() / temperature).log_softmax(dim=-1)


def view_loss(logits: Tensor, targets: Tensor, temperature: float) -> Tensor:
    """Mean cross-entropy of [B, V, K] to [B, 2, K], over all pairs of two different views."""
    log_p, views = log_probabilities(logits, temperature), logits.shape[1]
    # Cross-entropy is linear in each side, so all pairs cost one product of two sums.
    every_pair = (targets.sum(dim=1) * log_p.sum(dim=1)).sum(dim=-1)
    same_view = (targets * log_p[:, :2]).sum(dim=(1, 2))
    return (same_view - every_pair).mean() / (2 * (views - 1))


def region_loss(
    logits: Tensor, regions: Tensor, targets: Tensor, teacher_regions: Tensor, temperature: float
) -> Tensor:  # [B, V, 2]
    """EsViT: each region of each view learns from the most alike region of each teacher view.

    `logits` [B, V, R, K] and `regions` [B, V, R, D] are the student's; the teacher has
    `targets` [B, 2, L, K] and `teacher_regions` [B, 2, L, D].
    """
    with torch.no_grad(), torch.autocast(logits.device.type, enabled=False):
        theirs = F.normalize(teacher_regions.float(), dim=-1)
        match = torch.einsum("bvrd,btld->bvrtl", regions.float(), theirs).argmax(-1, keepdim=True)
    with torch.autocast(logits.device.type, enabled=False):
        # Scoring every pair of regions takes less memory than copying K targets for each match.
        log_p = log_probabilities(logits, temperature)
        entropy = -torch.einsum("bvrk,btlk->bvrtl", log_p, targets)
    return entropy.gather(-1, match)[..., 0].mean(dim=2)


def patch_loss(logits: Tensor, targets: Tensor, real: Tensor, temperature: float) -> Tensor:  # [B]
    """iBOT: cross-entropy of [B, M, K], averaged over each view's `real` [B, M] masked patches."""
    entropy = -(targets * log_probabilities(logits, temperature)).sum(dim=-1)
    return (entropy * real).sum(dim=1) / real.sum(dim=1).clamp_min(1)


def koleo_loss(features: Tensor) -> Tensor:
    """Spreads [B, D] over the sphere, by pushing each from its nearest neighbour."""
    if len(features) < 2:
        return features.new_zeros((), dtype=torch.float32)
    with torch.autocast(features.device.type, enabled=False):
        x = F.normalize(features.float(), dim=-1)
        nearest = (x @ x.T).detach().fill_diagonal_(-2).argmax(dim=1)
        return -((x - x.index_select(0, nearest)).norm(dim=-1) + 1e-8).log().mean()
