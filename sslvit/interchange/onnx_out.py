"""Writes a backbone as ONNX: any batch size, and one image size with its positions baked in."""

import json
import logging
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from sslvit.backbones.base import Backbone
from sslvit.backbones.spec import BackboneSpec
from sslvit.interchange import timm_folder
from sslvit.runtime import storage

MODEL = "model.onnx"


class Outputs(nn.Module):
    """A timm model's pooled features, then its logits if it has a head."""

    def __init__(self, net: Any) -> None:
        super().__init__()
        self.net = net

    def forward(self, images: Tensor) -> list[Tensor]:
        x = self.net.forward_features(images)
        pooled = self.net.forward_head(x, pre_logits=True)
        return [pooled, self.net.forward_head(x)] if self.net.num_classes else [pooled]


def write(backbone: Backbone, folder: Path) -> None:
    spec = backbone.spec
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore", category=FutureWarning):  # from torch's insides
        program = torch.onnx.export(
            Outputs(backbone.plain()).eval(),
            (torch.zeros(2, *spec.input_size),),
            input_names=["images"],
            output_names=["features", "logits"] if spec.classes else ["features"],
            dynamic_shapes=({0: torch.export.Dim("batch")},),
            verbose=False,
        )
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this machine's paths
    about = {"preprocessing": spec.preprocessing(), "classes": spec.classes}
    program.model.metadata_props.update({key: json.dumps(value) for key, value in about.items()})
    program.save(folder / MODEL)  # past 2 GB, the weights go in a file beside it
    storage.write_json(folder / timm_folder.CONFIG, about | {"sslvit": timm_folder.stamp(spec)})


def run(folder: Path, spec: BackboneSpec, images: Tensor) -> list[Tensor]:
    import onnxruntime

    session = onnxruntime.InferenceSession(folder / MODEL, providers=["CPUExecutionProvider"])
    return [torch.from_numpy(array) for array in session.run(None, {"images": images.numpy()})]
