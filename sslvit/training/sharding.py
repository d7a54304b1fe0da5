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
    """Shard `root` in place. A gathered block stays so for all views and micro-batches."""
    mesh = init_device_mesh(device.type, (torch.distributed.get_world_size(),))
    # Autocast would round a block's matrices to bf16 anyway. A CPU's norms do not take that.
    in_bf16 = precision == "bf16" and device.type == "cuda"
    policy = MixedPrecisionPolicy(
        torch.bfloat16 if in_bf16 else None, reduce_dtype=torch.float32, cast_forward_inputs=False
    )
    reshards = launcher.reshards_after_forward()
    for block in blocks:
        fully_shard(block, mesh=mesh, mp_policy=policy, reshard_after_forward=reshards)
    # The embeddings and heads stay in fp32, and so does the residual stream that they start.
    sharded = fully_shard(root, mesh=mesh, reshard_after_forward=False)
    sharded.set_reshard_after_backward(reshards)
    return root


def reshard(root: nn.Module) -> None:
    """Drop what was gathered, so that the parameters are this rank's slices again."""
    for module in root.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


def gather_full(tensors: dict[str, Tensor], wanted: bool = True) -> dict[str, Tensor]:
    """Gather the full tensors to the host, one by one. Every rank must call it, `wanted` or not."""
    gathered = {}
    for name, tensor in tensors.items():
        full = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
        if wanted:
            gathered[name] = full.cpu()
    return gathered


def sharded_like(parameter: Any, value: Tensor) -> Tensor:
    """Wrap this rank's slice of an optimizer moment as a tensor sharded like `parameter`."""
    if not isinstance(parameter, DTensor) or not value.ndim:
        return value
    mesh, placements = parameter.device_mesh, parameter.placements
    return DTensor.from_local(
        value, mesh, placements, shape=parameter.shape, stride=parameter.stride()
    )


def slice_for(parameter: Any, value: Tensor) -> Tensor:
    """Return this rank's slice of a full optimizer moment, on the device of `parameter`."""
    value = value.to(parameter.device, copy=True)
    if not isinstance(parameter, DTensor) or not value.ndim:
        return value
    mesh, placements = parameter.device_mesh, parameter.placements
    return distribute_tensor(value, mesh, placements, src_data_rank=None).to_local()
