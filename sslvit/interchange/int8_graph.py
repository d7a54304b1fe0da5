"""Rewrites an ONNX graph with each layer in the precision that is chosen for it."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, Literal, NamedTuple

import onnx
import onnxruntime
import torch
import torch.nn.functional as F
from onnx import helper, numpy_helper
from torch import Tensor

# `int8` computes in 8 bits. The others only store the weights so, and loading widens them to fp32.
Precision = Literal["int8", "int8 weights", "fp16 weights"]
_BLOCK = 32  # inputs that share a scale, in weights that are widened
_SEVEN_BITS = 63  # for weights that are not, or sums overflow on x86 processors that lack VNNI
_DAMPING = 0.01
_ROWS_AT_ONCE = 128


class Rounded(NamedTuple):
    """Rounded weights [K, N], which are `levels` times `scales` for inputs times `smoothing`."""

    levels: Tensor  # [blocks, K / blocks, N] in int8
    scales: Tensor  # [blocks, 1, N]
    smoothing: Tensor  # [K]


class Int8Graph:
    """An fp32 model and its layers' rounded weights. A layer goes by the name of its weights."""

    def __init__(
        self, model: onnx.ModelProto, calibration: Iterable[Tensor], typical: bool
    ) -> None:
        """Calibrate the layers. Rounding compensates its errors only for `typical` images."""
        self.model, graph = model, model.graph
        self.stored = {tensor.name: tensor for tensor in graph.initializer}
        head = _source_of(graph, "logits")  # whose weights may be in any unit, even beyond fp16
        layers = (node for node in graph.node if self._is_layer(node))
        self.nodes = {node.input[1]: node for node in layers if head not in node.output}
        hessians = self._hessians(calibration)
        if not typical:
            hessians = {name: hessian.diag().diag() for name, hessian in hessians.items()}
        self.hessians = hessians
        self._roundings: dict[tuple[str, Precision], Rounded] = {}
        uses = Counter(name for node in graph.node for name in node.input)
        # The layers that can compute in 8 bits. A convolution would be slower for it.
        self.linear = [
            name
            for name, node in self.nodes.items()
            if node.op_type == "MatMul" and uses[name] == 1
        ]

    def size(self, name: str) -> int:
        return math.prod(self.stored[name].dims)

    def build(self, precisions: Mapping[str, Precision]) -> onnx.ModelProto:
        """Return the model with those layers in those precisions, and any others in fp32."""
        model = onnx.ModelProto()
        model.CopyFrom(self.model)
        graph = model.graph
        for i in reversed(range(len(graph.initializer))):
            if graph.initializer[i].name in precisions:
                del graph.initializer[i]
        del graph.node[:]
        for name, precision in precisions.items():
            if precision != "int8":
                self._add_widened(graph, name, precision)
        for node in self.model.graph.node:
            if node.op_type == "MatMul" and precisions.get(node.input[1]) == "int8":
                self._add_int8(graph, node)
            else:
                graph.node.append(node)
        return model

    def _is_layer(self, node: onnx.NodeProto) -> bool:
        if node.op_type not in ("Conv", "MatMul") or node.input[1] not in self.stored:
            return False
        shape = self.stored[node.input[1]].dims
        if node.op_type == "MatMul":
            return len(shape) == 2
        # Depthwise filters are few and sensitive. Rounded, the first mix brightness into texture.
        return len(shape) == 4 and shape[1] > 1 and node.input[0] != self.model.graph.input[0].name

    def _rounded(self, name: str, precision: Precision) -> Rounded:
        if (name, precision) not in self._roundings:
            weights = self._matrix(name)
            grid = (len(weights), _SEVEN_BITS) if precision == "int8" else (_BLOCK,)
            self._roundings[name, precision] = rounded(weights, self.hessians[name], *grid)
        return self._roundings[name, precision]

    def _matrix(self, name: str) -> Tensor:  # [K, N]
        weights = torch.tensor(numpy_helper.to_array(self.stored[name]))
        return weights if weights.ndim == 2 else weights.flatten(1).T.contiguous()

    def _hessians(self, batches: Iterable[Tensor]) -> dict[str, Tensor]:
        """Return the sum of x xᵀ [K, K] over each layer's inputs."""
        outputs, count = self.model.graph.output, len(self.model.graph.output)
        inputs = list({node.input[0]: None for node in self.nodes.values()})
        new = set(inputs) - {output.name for output in outputs}
        outputs.extend(onnx.ValueInfoProto(name=name) for name in sorted(new))
        session = session_of(self.model)
        del outputs[count:]
        sums: dict[str, Any] = dict.fromkeys(self.nodes, 0)
        for images in batches if inputs else ():
            values = dict(zip(inputs, session.run(inputs, {"images": images.numpy()}), strict=True))
            for name, node in self.nodes.items():
                x = self._input_rows(node, torch.from_numpy(values[node.input[0]]))
                sums[name] += x.T @ x
        return sums

    def _input_rows(self, node: onnx.NodeProto, x: Tensor) -> Tensor:  # [rows, K]
        if node.op_type == "MatMul":
            return x.reshape(-1, x.shape[-1])
        attrs = {each.name: helper.get_attribute_value(each) for each in node.attribute}
        _, channels, *kernel = self.stored[node.input[1]].dims
        top, left, bottom, right = attrs.get("pads", [0] * 4)
        groups = F.pad(x, (left, right, top, bottom)).unflatten(1, (-1, channels)).flatten(0, 1)
        windows = F.unfold(groups, kernel, attrs.get("dilations", 1), 0, attrs.get("strides", 1))
        return windows.transpose(1, 2).flatten(0, 1)

    def _add_int8(self, graph: onnx.GraphProto, node: onnx.NodeProto) -> None:
        """Add a layer in 8 bits, with a scale per token so that no other token can coarsen it."""
        x, name = node.input
        levels, scales, smoothing = self._rounded(name, "int8")

        def constant(key: str, values: Tensor) -> str:
            return _constant(graph, f"{name}.{key}", values)

        def apply(op: str, *inputs: str, **options: Any) -> str:
            return _node(graph, op, list(inputs), f"{name}.{op}.{len(graph.node)}", **options)

        x = apply("Mul", x, constant("smoothing", smoothing))
        largest = apply("ReduceMax", apply("Abs", x), constant("axes", torch.tensor([-1])))
        largest = apply("Max", largest, constant("least", torch.tensor(1e-20)))  # [..., 1]
        step = constant("step", torch.tensor(1 / 127))
        zero = constant("zero", torch.tensor(128, dtype=torch.uint8))
        x = apply("QuantizeLinear", apply("Div", x, largest), step, zero)
        x = apply("MatMulInteger", x, constant("8", levels[0]), zero)
        x = apply("Cast", x, to=onnx.TensorProto.FLOAT)
        x = apply("Mul", x, constant("scales", scales.flatten() / 127))
        _node(graph, "Mul", [x, largest], node.output[0])

    def _add_widened(self, graph: onnx.GraphProto, name: str, precision: Precision) -> None:
        original, fp32 = self.stored[name], onnx.TensorProto.FLOAT
        if precision == "fp16 weights":
            half = torch.tensor(numpy_helper.to_array(original)).half()
            _node(graph, "Cast", [_constant(graph, f"{name}.16", half)], name, to=fp32)
            return
        levels, scales, smoothing = self._rounded(name, precision)
        factors = {"scales": scales, "smoothing": smoothing.view(*levels.shape[:2], 1)}
        x = _node(graph, "Cast", [_constant(graph, f"{name}.8", levels)], f"{name}.32", to=fp32)
        for key, factor in factors.items():
            x = _node(graph, "Mul", [x, _constant(graph, f"{name}.{key}", factor)], f"{x}.{key}")
        if len(original.dims) == 4:
            x = _node(graph, "Transpose", [x], f"{name}.filters", perm=[2, 0, 1])
        shape = _constant(graph, f"{name}.shape", torch.tensor(list(original.dims)))
        _node(graph, "Reshape", [x, shape], name)


def session_of(model: onnx.ModelProto) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # torch needs cores
    return onnxruntime.InferenceSession(
        model.SerializeToString(), options, providers=["CPUExecutionProvider"]
    )


def rounded(weights: Tensor, hessian: Tensor, block: int, top: int = 127) -> Rounded:
    """Round `weights` [K, N] to levels from -`top` to `top`.

    Args:
        hessian: The sum of x xᵀ over the layer's inputs, [K, K].
        block: How many inputs share a scale. All of them do if it does not divide K.
    """
    # SmoothQuant: inputs and weights share the burden of a channel with large values.
    smoothing = (_floored(weights.square().mean(dim=1)) / _floored(hessian.diag())) ** 0.25
    weights, hessian = weights / smoothing[:, None], hessian * smoothing * smoothing[:, None]
    inputs, outputs = weights.shape
    blocks = weights.reshape(-1, inputs if inputs % block else block, outputs)
    scales = (blocks.abs().amax(dim=1, keepdim=True) / top).clamp_min(1e-20)
    levels = _round_rows(weights, scales.expand_as(blocks).flatten(0, 1), hessian, top)
    return Rounded(levels.view(blocks.shape).to(torch.int8), scales, smoothing)


def _source_of(graph: onnx.GraphProto, name: str) -> str:
    """Return the name of a tensor before it was last reshaped."""
    for node in reversed(graph.node):
        if name in node.output and node.op_type in ("Flatten", "Identity", "Reshape", "Squeeze"):
            name = node.input[0]
    return name


def _constant(graph: onnx.GraphProto, name: str, values: Tensor) -> str:
    graph.initializer.append(numpy_helper.from_array(values.contiguous().numpy(), name))
    return name


def _node(graph: onnx.GraphProto, op: str, inputs: list[str], output: str, **options: Any) -> str:
    graph.node.append(helper.make_node(op, inputs, [output], **options))
    return output


def _floored(squares: Tensor) -> Tensor:
    return squares + 1e-4 * squares.mean() + 1e-12


def _round_rows(weights: Tensor, steps: Tensor, hessian: Tensor, top: int) -> Tensor:  # [K, N]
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
