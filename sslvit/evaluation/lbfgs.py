"""L-BFGS for F convex problems of P unknowns each, which share every pass over the data.

Unlike `torch.optim.LBFGS` on their sum, each keeps its own curvature and step, so none holds the
others back.
"""

from collections import deque
from collections.abc import Callable

import torch
from torch import Tensor

_HISTORY, _MOST_PASSES = 5, 200

Objective = Callable[[Tensor], tuple[Tensor, Tensor]]  # [F, P] to losses [F, 1] and gradients


def minimise(objective: Objective, x: Tensor, tolerance: float) -> Tensor:
    """Descend from `x` [F, P] until steps gain less than `tolerance`, on average."""
    loss, gradient = objective(x)
    history = deque[tuple[Tensor, Tensor, Tensor]](maxlen=_HISTORY)
    scale, length = torch.ones_like(loss), torch.ones_like(loss)
    for _ in range(_MOST_PASSES):
        step = _newton_step(gradient, history, scale)
        if -_dot(step, gradient).mean() < tolerance:
            break
        new_loss, new_gradient = objective(new := x + step.mul_(length))
        change = new_gradient - gradient
        curvature = _dot(step, change)
        is_curved = curvature > 0  # all are, but for rounding
        history.append((step, change, curvature.reciprocal().where(is_curved, 0)))
        scale = (curvature / _dot(change, change)).where(is_curved, scale)
        # A step too far is taken back, but has still shown the curvature.
        if not (gains := new_loss <= loss).all():
            new, new_loss = new.where(gains, x), new_loss.where(gains, loss)
            new_gradient = new_gradient.where(gains, gradient)
        x, loss, gradient, length = new, new_loss, new_gradient, (length / 2).masked_fill_(gains, 1)
    return x


def _newton_step(
    gradient: Tensor, history: deque[tuple[Tensor, Tensor, Tensor]], scale: Tensor
) -> Tensor:
    """Return minus the gradient over the estimated Hessian, by Nocedal's (1980) two loops."""
    direction, shares = -gradient, []
    for step, change, rho in reversed(history):
        shares.append(rho * _dot(step, direction))
        direction.addcmul_(change, shares[-1], value=-1)
    direction *= scale
    for step, change, rho in history:
        direction.addcmul_(step, shares.pop() - rho * _dot(change, direction))
    return direction


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(dim=1, keepdim=True)
