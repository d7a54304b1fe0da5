"""An ONNX model with its weights in 8 bits, and a scale for each output channel.

Nothing is calibrated on images, so nothing depends on which ones the model will see.
"""

import logging
import tempfile
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnxruntime.quantization import quantize_dynamic
from onnxscript import ir


def quantised(model: ir.Model, scratch: Path) -> ir.Model:
    proto = ir.to_proto(model)
    del proto.graph.value_info[:]  # onnxruntime transposes weights, and trips over their old shapes
    logging.disable(logging.WARNING)  # its advice on preprocessing, which the exporter has done
    try:
        with tempfile.TemporaryDirectory(dir=scratch) as folder:
            # Without `reduce_range`, sums overflow on x86 processors that lack VNNI.
            quantize_dynamic(
                proto, f"{folder}/int8.onnx", ["MatMul"], per_channel=True, reduce_range=True
            )
            proto = onnx.load(f"{folder}/int8.onnx")
    finally:
        logging.disable(logging.NOTSET)
    _shrink_filters(proto.graph)
    return ir.from_proto(proto)


def _shrink_filters(graph: onnx.GraphProto) -> None:
    """They are stored in 8 bits and widened on loading: uncalibrated 8-bit convolutions are slow."""
    filters = {node.input[1] for node in graph.node if node.op_type == "Conv"}
    for tensor in [tensor for tensor in graph.initializer if tensor.name in filters]:
        name, values = tensor.name, numpy_helper.to_array(tensor)  # [out, in, h, w]
        if values.shape[1] == 1:  # depthwise filters are few, and sensitive
            continue
        largest = np.abs(values).max(axis=tuple(range(1, values.ndim)), keepdims=True)
        scale = np.maximum(largest / 127, 1e-12).astype(np.float32)
        tensor.CopyFrom(numpy_helper.from_array((values / scale).round().astype("i1"), f"{name}.8"))
        graph.initializer.append(numpy_helper.from_array(scale, f"{name}.scale"))
        widen = helper.make_node("Cast", [f"{name}.8"], [f"{name}.32"], to=onnx.TensorProto.FLOAT)
        graph.node.insert(0, helper.make_node("Mul", [f"{name}.32", f"{name}.scale"], [name]))
        graph.node.insert(0, widen)
