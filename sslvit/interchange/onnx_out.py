"""Writes a backbone as ONNX: any batch size, and one image size with its positions baked in."""

import json
import logging
import math
import warnings
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sslvit.backbones.base import Backbone
from sslvit.backbones.families import any_timm
from sslvit.backbones.layers.mask_decoder import for_decoder
from sslvit.interchange import timm_folder
from sslvit.interchange.agreement import Reference
from sslvit.runtime import storage

MODEL = "model.onnx"
PATCHES = "patches"  # a named tensor, but no output: programs unpack features and logits


class _Outputs(nn.Module):
    """A module that runs timm's forward pass, which traces for any batch size, then our head."""

    def __init__(self, backbone: Backbone) -> None:
        super().__init__()
        self.net, self.attentive = backbone.to_timm(), backbone.attentive
        self.head: Any = backbone.head_layers()[0] if backbone.spec.linear_outputs else None
        self.decoder = backbone.decoder
        self.spec, self.grid = backbone.spec, backbone.grid

    def forward(self, images: Tensor) -> list[Tensor]:
        if self.decoder and hasattr(self.net, "forward_intermediates"):
            x, stages = self.net.forward_intermediates(images)
        else:
            x, stages = self.net.forward_features(images), None
        pooled = self.net.forward_head(x, pre_logits=True)
        tokens = any_timm.tokens_of(self.net, x)[:, -math.prod(self.grid) :]  # [B, h·w, D]
        patches = tokens.unflatten(1, self.grid)
        if not self.spec.classes:
            return [pooled, patches]
        if self.decoder:
            logits = self.decoder(images, for_decoder(stages) if stages else [patches])
            return [pooled, logits.permute(0, 2, 3, 1), patches]
        if not self.attentive and not self.spec.predicts_masks:
            return [pooled, self.net.forward_head(x), patches]
        seen = self.attentive(tokens) if self.attentive else patches
        return [pooled, F.linear(seen, self.head.weight.flatten(1), self.head.bias), patches]


def write(backbone: Backbone, folder: Path, int8: Reference | None = None) -> str:
    """Write the model. Given an `int8` reference, quantise it and return how the two agree."""
    spec, summary = backbone.spec, ""
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore", category=FutureWarning):  # from torch's insides
        program: Any = torch.onnx.export(
            _Outputs(backbone).eval(),
            (torch.zeros(2, *spec.input_size),),
            input_names=["images"],
            output_names=["features", *(["logits"] if spec.classes else []), PATCHES],
            dynamic_shapes=({0: torch.export.Dim("batch")},),
            verbose=False,
        )
    graph = program.model.graph
    for node in graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this machine's paths
    if int8:
        from sslvit.interchange.quantise import quantise

        program.model, summary = quantise(program.model, int8)
    program.model.graph.outputs.pop()
    own = timm_folder.stamp(spec) | {"architecture": spec.architecture, "args": spec.args}
    about = {"preprocessing": spec.preprocessing(), "classes": spec.classes, "sslvit": own}
    program.model.metadata_props.update({key: json.dumps(value) for key, value in about.items()})
    program.save(folder / MODEL)  # past 2 GB, the weights go in a file beside it
    storage.write_json(folder / timm_folder.CONFIG, about)
    return summary
