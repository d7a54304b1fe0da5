"""Rewrites an ONNX graph with each layer in the precision that is chosen for it."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, Literal

import onnx
import onnxruntime
import torch
import torch.nn.functional as F
from onnx import helper, numpy_helper
from torch import Tensor

from sslvit.interchange import gptq

# `int8` computes in 8 bits. The others are how weights are stored that loading widens to fp32.
Precision = Literal["int8", "int8 weights", "fp16 weights"]
_BLOCK = 32  # inputs that share a scale, in weights that are widened
_SEVEN_BITS = 63  # for weights that are not, or sums overflow on x86 processors that lack VNNI


class Int8Graph:
    """A model in fp32, and the rounded weights of its layers, which go by their weights' names."""

    def __init__(
        self, model: onnx.ModelProto, calibration: Iterable[Tensor], typical: bool
    ) -> None:
        """Rounding makes up for its errors only if the `calibration` images are `typical` ones."""
        self.model, graph = model, model.graph
        self.stored = {tensor.name: tensor for tensor in graph.initializer}
        self.nodes = {node.input[1]: node for node in graph.node if self._is_layer(node)}
        hessians = self._hessians(calibration)
        if not typical:
            hessians = {name: hessian.diag().diag() for name, hessian in hessians.items()}
        self.hessians = hessians
        self._roundings: dict[tuple[str, Precision], gptq.Rounded] = {}
        uses = Counter(name for node in graph.node for name in node.input)
        # Those that can compute in 8 bits. A convolution would be slower for it.
        self.linear = [
            name
            for name, node in self.nodes.items()
            if node.op_type == "MatMul" and uses[name] == 1
        ]

    def size(self, name: str) -> int:
        return math.prod(self.stored[name].dims)

    def built(self, precisions: Mapping[str, Precision]) -> onnx.ModelProto:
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

    def _rounded(self, name: str, precision: Precision) -> gptq.Rounded:
        if (name, precision) not in self._roundings:
            weights = self._matrix(name)
            grid = (len(weights), _SEVEN_BITS) if precision == "int8" else (_BLOCK,)
            self._roundings[name, precision] = gptq.rounded(weights, self.hessians[name], *grid)
        return self._roundings[name, precision]

    def _matrix(self, name: str) -> Tensor:  # [K, N]
        weights = torch.tensor(numpy_helper.to_array(self.stored[name]))
        return weights if weights.ndim == 2 else weights.flatten(1).T.contiguous()

    def _hessians(self, batches: Iterable[Tensor]) -> dict[str, Tensor]:
        """Return the sum of x xᵀ [K, K] over each layer's inputs."""
        outputs, own = self.model.graph.output, len(self.model.graph.output)
        inputs = list({node.input[0]: None for node in self.nodes.values()})
        new = set(inputs) - {output.name for output in outputs}
        outputs.extend(onnx.ValueInfoProto(name=name) for name in sorted(new))
        session = session_of(self.model)
        del outputs[own:]
        sums: dict[str, Any] = dict.fromkeys(self.nodes, 0)
        for images in batches if inputs else ():
            found = dict(zip(inputs, session.run(inputs, {"images": images.numpy()}), strict=True))
            for name, node in self.nodes.items():
                x = self._rows(node, torch.from_numpy(found[node.input[0]]))
                sums[name] += x.T @ x
        return sums

    def _rows(self, node: onnx.NodeProto, x: Tensor) -> Tensor:  # [rows, K]
        if node.op_type == "MatMul":
            return x.reshape(-1, x.shape[-1])
        given = {each.name: helper.get_attribute_value(each) for each in node.attribute}
        _, channels, *kernel = self.stored[node.input[1]].dims
        top, left, bottom, right = given.get("pads", [0] * 4)
        groups = F.pad(x, (left, right, top, bottom)).unflatten(1, (-1, channels)).flatten(0, 1)
        windows = F.unfold(groups, kernel, given.get("dilations", 1), 0, given.get("strides", 1))
        return windows.transpose(1, 2).flatten(0, 1)

    def _add_int8(self, graph: onnx.GraphProto, node: onnx.NodeProto) -> None:
        """Give each token a scale of its own, so that no other token or image can coarsen it."""
        x, name = node.input
        levels, scales, smoothing = self._rounded(name, "int8")

        def constant(key: str, values: Tensor) -> str:
            return _stored(graph, f"{name}.{key}", values)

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
            _node(graph, "Cast", [_stored(graph, f"{name}.16", half)], name, to=fp32)
            return
        levels, scales, smoothing = self._rounded(name, precision)
        factors = {"scales": scales, "smoothing": smoothing.view(*levels.shape[:2], 1)}
        x = _node(graph, "Cast", [_stored(graph, f"{name}.8", levels)], f"{name}.32", to=fp32)
        for key, factor in factors.items():
            x = _node(graph, "Mul", [x, _stored(graph, f"{name}.{key}", factor)], f"{x}.{key}")
        if len(original.dims) == 4:
            x = _node(graph, "Transpose", [x], f"{name}.filters", perm=[2, 0, 1])
        shape = _stored(graph, f"{name}.shape", torch.tensor(list(original.dims)))
        _node(graph, "Reshape", [x, shape], name)


def session_of(model: onnx.ModelProto) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # torch needs cores
    return onnxruntime.InferenceSession(
        model.SerializeToString(), options, providers=["CPUExecutionProvider"]
    )


def _stored(graph: onnx.GraphProto, name: str, values: Tensor) -> str:
    graph.initializer.append(numpy_helper.from_array(values.contiguous().numpy(), name))
    return name


def _node(graph: onnx.GraphProto, op: str, inputs: list[str], output: str, **options: Any) -> str:
    graph.node.append(helper.make_node(op, inputs, [output], **options))
    return output
