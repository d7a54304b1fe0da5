"""An ONNX model with its weights in 8 bits, and a scale for each output channel.

No range is calibrated, so the file suits any images. Linear layers compute in 8 bits. Convolutions,
which would be slower for it, and layers that would lose too much, are widened again on loading.
The convolution that reads the pixels stays in fp32.
"""

import logging
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper
from onnxruntime.quantization import quantize_dynamic
from onnxscript import ir
from torch import Tensor

_MOST_SPREAD = 255  # an input's range over its mean size. Past that, most values round to zero.


def quantised(model: ir.Model, images: Tensor, scratch: Path) -> ir.Model:
    proto = ir.to_proto(model)
    del proto.graph.value_info[:]  # onnxruntime transposes weights, and trips over their old shapes
    spared = _with_outliers(proto, images)
    logging.disable(logging.WARNING)  # its advice on preprocessing, which the exporter has done
    try:
        with tempfile.TemporaryDirectory(dir=scratch) as folder:
            quantize_dynamic(
                proto,
                f"{folder}/int8.onnx",
                ["MatMul"],
                per_channel=True,
                reduce_range=True,  # or sums overflow on x86 processors that lack VNNI
                nodes_to_exclude=spared,
            )
            proto = onnx.load(f"{folder}/int8.onnx")
    finally:
        logging.disable(logging.NOTSET)
    _shrink_the_rest(proto.graph)
    return ir.from_proto(proto)


def _with_outliers(model: onnx.ModelProto, images: Tensor) -> list[str]:
    """The linear layers whose input has a few huge values, as some in most trained ViTs do."""
    graph, own = model.graph, len(model.graph.output)
    stored = {tensor.name for tensor in graph.initializer}
    layers = [n for n in graph.node if n.op_type == "MatMul" and n.input[1] in stored]
    inputs = sorted({node.input[0] for node in layers} - {output.name for output in graph.output})
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in inputs)
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), providers=["CPUExecutionProvider"]
    )
    del graph.output[own:]
    wild = set()
    for image in images.split(1):
        found = zip(inputs, session.run(None, {"images": image.numpy()})[own:], strict=True)
        wild |= {name for name, x in found if np.ptp(x) > _MOST_SPREAD * np.abs(x).mean()}
    return [node.name for node in layers if node.input[0] in wild]


def _shrink_the_rest(graph: onnx.GraphProto) -> None:
    users = {node.input[1]: node for node in graph.node if node.op_type in ("Conv", "MatMul")}
    for tensor in [tensor for tensor in graph.initializer if tensor.name in users]:
        name, values = tensor.name, numpy_helper.to_array(tensor)
        if values.shape[1] == 1:  # depthwise filters are few, and sensitive
            continue
        if users[name].input[0] == graph.input[0].name:  # rounded, it mixes brightness into texture
            continue
        inputs = 0 if users[name].op_type == "MatMul" else tuple(range(1, values.ndim))
        scale = np.maximum(np.abs(values).max(inputs, keepdims=True) / 127, 1e-12).astype("f4")
        tensor.CopyFrom(numpy_helper.from_array((values / scale).round().astype("i1"), f"{name}.8"))
        graph.initializer.append(numpy_helper.from_array(scale, f"{name}.scale"))
        widen = helper.make_node("Cast", [f"{name}.8"], [f"{name}.32"], to=onnx.TensorProto.FLOAT)
        graph.node.insert(0, helper.make_node("Mul", [f"{name}.32", f"{name}.scale"], [name]))
        graph.node.insert(0, widen)
