"""Position embeddings and Swin's relative biases: one row per patch or offset, row-major."""

import numpy as np
import scipy
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from sslvit.backbones.spec import PositionResize, Size


def sincos_table(grid: Size, dim: int) -> Tensor:  # [L, D]
    """Return MAE's fixed table: sine and cosine of the column, then of the row."""
    omega = 10000.0 ** -(torch.arange(dim // 4, dtype=torch.float64) / (dim // 4))
    row, column = torch.meshgrid(torch.arange(grid[0]), torch.arange(grid[1]), indexing="ij")
    x, y = column.reshape(-1, 1) * omega, row.reshape(-1, 1) * omega
    return torch.cat([x.sin(), x.cos(), y.sin(), y.cos()], dim=1).float()


def resize_table(table: Tensor, old: Size, new: Size, rule: PositionResize = "bicubic") -> Tensor:
    """Resize position embeddings [1, P + L, D] to a new grid, and keep the P prefix rows.

    All three rules are bicubic, and they give different tables: MAE's resizes to the new size,
    DINO's scales by a factor with an `offset` of 0.1, and DINOv2 with registers has `antialias`.
    """
    if new == old:
        return table
    patches = old[0] * old[1]
    picture = table[:, -patches:].unflatten(1, old).permute(0, 3, 1, 2)
    if rule == "offset":
        factors = [(n + 0.1) / m for n, m in zip(new, old, strict=True)]
        picture = F.interpolate(picture, scale_factor=factors, mode="bicubic")
    else:
        antialias = rule == "antialias"
        if antialias and picture.is_mps:  # which has no backward pass for it
            picture = picture.cpu()
        picture = F.interpolate(picture, size=new, mode="bicubic", antialias=antialias)
        picture = picture.to(table.device)
    return torch.cat([table[:, :-patches], picture.flatten(2).transpose(1, 2)], dim=1)


def resize_bias(table: Tensor, old: Size, new: Size, rule: PositionResize) -> Tensor:
    """Resize a table of relative biases [(2h - 1)(2w - 1), heads] for a new window."""
    offsets = [(2 * h - 1, 2 * w - 1) for h, w in (old, new)]
    if rule != "geometric" or new == old:
        return resize_table(table[None], offsets[0], offsets[1])[0]
    values = table.unflatten(0, offsets[0]).double().numpy()
    for axis, (was, now) in enumerate(zip(old, new, strict=True)):
        knots = geometric_knots(was, now)
        spline = scipy.interpolate.make_interp_spline(
            knots, values, k=min(3, len(knots) - 1), axis=axis
        )
        values = spline(np.arange(1 - now, now).clip(knots[0], knots[-1]))
    return torch.from_numpy(values).flatten(0, 1).to(table.dtype)


def geometric_knots(old: int, new: int) -> NDArray[np.float64]:
    """Place the old offsets as SimMIM does: their gaps grow by a ratio q, so near ones stay put."""

    def places(q: float) -> NDArray[np.float64]:
        return np.cumsum(q ** np.arange(old - 1))

    def overshoot(q: float) -> float:
        return places(q)[-1:].sum() - (new - 1)

    if new == old:
        q = 1.0
    elif overshoot(1.01) * overshoot(1.5) < 0:
        q = scipy.optimize.brentq(overshoot, 1.01, 1.5)
    else:  # the authors' search ends at one of its bounds
        q = 1.01 if overshoot(1.01) >= 0 else 1.5
    return np.concatenate([-places(q)[::-1], [0], places(q)])
