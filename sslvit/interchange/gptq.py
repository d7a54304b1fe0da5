"""Rounds a layer's weights to 8 bits so that its outputs change least, by SmoothQuant and GPTQ."""

from typing import NamedTuple

import torch
from torch import Tensor

_DAMPING = 0.01
_ROWS_AT_ONCE = 128


class Rounded(NamedTuple):
    """The weights [K, N] are `levels` times `scales`, and take inputs times `smoothing`."""

    levels: Tensor  # [blocks, K / blocks, N] in int8
    scales: Tensor  # [blocks, 1, N]
    smoothing: Tensor  # [K]


def rounded(weights: Tensor, hessian: Tensor, block: int, top: int = 127) -> Rounded:
    """Round `weights` [K, N] to levels from -`top` to `top`.

    Args:
        hessian: The sum of x xᵀ over the layer's inputs, [K, K].
        block: So many inputs share a scale, or all of them if it does not divide K.
    """
    # SmoothQuant: inputs and weights share the burden of a channel with large values.
    smoothing = (_floored(weights.square().mean(dim=1)) / _floored(hessian.diag())) ** 0.25
    weights, hessian = weights / smoothing[:, None], hessian * smoothing * smoothing[:, None]
    inputs, outputs = weights.shape
    blocks = weights.reshape(-1, inputs if inputs % block else block, outputs)
    scales = (blocks.abs().amax(dim=1, keepdim=True) / top).clamp_min(1e-20)
    levels = _levels(weights, scales.expand_as(blocks).flatten(0, 1), hessian, top)
    return Rounded(levels.view(blocks.shape).to(torch.int8), scales, smoothing)


def _floored(squares: Tensor) -> Tensor:
    return squares + 1e-4 * squares.mean() + 1e-12


def _levels(weights: Tensor, steps: Tensor, hessian: Tensor, top: int) -> Tensor:  # [K, N]
    """Round one input's row at a time, and let the later rows make up for its error."""
    order = hessian.diag().argsort(descending=True)
    rest, steps, hessian = weights[order], steps[order], hessian[order][:, order].double()
    hessian += torch.diag(_DAMPING * _floored(hessian.diag()))
    # The upper Cholesky factor of the inverse, by one factorisation in place of two.
    lower = torch.linalg.cholesky(hessian.flip(0, 1)).float()
    spread = torch.linalg.solve_triangular(lower, torch.eye(len(lower)), upper=False).flip(0, 1)
    levels, errors = torch.empty_like(rest), torch.empty_like(rest)
    for start in range(0, len(rest), _ROWS_AT_ONCE):
        stop = min(start + _ROWS_AT_ONCE, len(rest))
        for i in range(start, stop):
            row = rest[i] - spread[start:i, i] @ errors[start:i]
            levels[i] = (row / steps[i]).round().clamp(-top, top)
            errors[i] = (row - levels[i] * steps[i]) / spread[i, i]
        rest[stop:] -= spread[start:stop, stop:].T @ errors[start:stop]
    return levels[order.argsort()]
