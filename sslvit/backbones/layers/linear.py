"""Linear layers that give autocast's results, with less work on their weights and biases."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sslvit.runtime import hardware, torch_internals


def use_onednn(root: nn.Module) -> None:
    """Make the linear layers `OneDNNLinear`s, in place. Only bf16 autocast on a CPU is affected."""
    if hardware.cpu_has_bf16() and torch.backends.mkldnn.is_available():
        for module in root.modules():
            if type(module) is nn.Linear:
                module.__class__ = OneDNNLinear


class OneDNNLinear(nn.Linear):
    """A linear layer without torch's initial bias fill, which can cost half of the product."""

    def forward(self, x: Tensor) -> Tensor:
        dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else None
        if not (dtype == torch.bfloat16 and x.is_cpu and x.numel()) or self.bias is None:
            return super().forward(x)
        if torch.compiler.is_compiling():  # which adds it in the kernel that follows
            return F.linear(x, self.weight) + self.bias.bfloat16()
        rows = x.bfloat16().reshape(-1, self.in_features)
        product = _Product.apply(rows, self.weight.bfloat16(), self.bias.bfloat16())
        return product.view(*x.shape[:-1], -1)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        return torch_internals.onednn_linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), (of_x, of_weight, of_bias) = ctx.saved_tensors, ctx.needs_input_grad
        return (
            grad @ weight if of_x else None,
            grad.T @ x if of_weight else None,
            grad.sum(dim=0) if of_bias else None,
        )


@contextmanager
def linear_layers_in(dtype: torch.dtype, blocks: Iterable[nn.Module]) -> Iterator[None]:
    """Keep the blocks' linear layers in `dtype`, where autocast would cast them for each batch."""
    layers = [
        layer for block in blocks for layer in block.modules() if isinstance(layer, nn.Linear)
    ]
    originals = [(layer, *named) for layer in layers for named in layer.named_parameters()]
    try:
        # Stand-ins: a parameter whose own type changed would lose the hooks of DDP.
        for layer, name, parameter in originals:
            setattr(layer, name, nn.Parameter(parameter.detach().to(dtype), requires_grad=False))
        yield
    finally:
        for layer, name, parameter in originals:
            setattr(layer, name, parameter)
