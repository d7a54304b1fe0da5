"""FSDP2: each rank keeps a slice of every parameter, and gathers one block at a time."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor


def shard(root: nn.Module, blocks: Iterable[nn.Module], device: torch.device) -> nn.Module:
    mesh = init_device_mesh(device.type, (torch.distributed.get_world_size(),))
    for module in (*blocks, root):
        fully_shard(module, mesh=mesh)
    return root


def whole(tensors: dict[str, Tensor], wanted: bool = True) -> dict[str, Tensor]:
    """Gathered one by one, to the host. Every rank must call it, even if it wants nothing."""
    gathered = {}
    for name, each in tensors.items():
        full = each.full_tensor() if isinstance(each, DTensor) else each
        if wanted:
            gathered[name] = full.cpu()
    return gathered


def like(parameter: Any, value: Tensor) -> Tensor:
    """A rank's slice of a moment, marked as part of a tensor that is laid out like `parameter`."""
    if not isinstance(parameter, DTensor) or not value.ndim:
        return value
    mesh, placements = parameter.device_mesh, parameter.placements
    return DTensor.from_local(
        value, mesh, placements, shape=parameter.shape, stride=parameter.stride()
    )


def slice_for(parameter: Any, value: Tensor) -> Tensor:
    value = value.to(parameter.device, copy=True)
    if not isinstance(parameter, DTensor) or not value.ndim:
        return value
    spread = distribute_tensor(
        value, parameter.device_mesh, parameter.placements, src_data_rank=None
    )
    return spread.to_local()
