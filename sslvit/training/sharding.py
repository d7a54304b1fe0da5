"""FSDP2: each rank keeps a slice of every parameter, its gradient and its moments."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

from sslvit.runtime import launcher


def shard(
    root: nn.Module, blocks: Iterable[nn.Module], device: torch.device, precision: str
) -> nn.Module:
    """A block that has been gathered stays so until `reshard`, for all views and micro-batches."""
    mesh = init_device_mesh(device.type, (torch.distributed.get_world_size(),))
    # Autocast would round a block's matrices to bf16 anyway. A CPU's norms do not take that.
    halved = precision == "bf16" and device.type == "cuda"
    policy = MixedPrecisionPolicy(
        torch.bfloat16 if halved else None, reduce_dtype=torch.float32, cast_forward_inputs=False
    )
    frugal = launcher.reshards_after_forward()
    for block in blocks:
        fully_shard(block, mesh=mesh, mp_policy=policy, reshard_after_forward=frugal)
    # The embeddings and heads stay in fp32, and so does the residual stream that they start.
    sharded = fully_shard(root, mesh=mesh, reshard_after_forward=False)
    sharded.set_reshard_after_backward(frugal)
    return root


def reshard(root: nn.Module) -> None:
    """Drops what was gathered, so that the parameters are this rank's slices again."""
    for module in root.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


def whole(tensors: dict[str, Tensor], wanted: bool = True) -> dict[str, Tensor]:
    """Gathered one by one, to the host. Every rank must call it, even if it wants nothing."""
    gathered = {}
    for name, tensor in tensors.items():
        full = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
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
