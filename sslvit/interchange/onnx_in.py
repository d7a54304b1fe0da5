"""An ONNX export as a frozen backbone, so that the very file that is shipped can be scored."""

import copy
import json
from dataclasses import fields
from pathlib import Path
from typing import Any, NoReturn

import timm
import torch
from torch import Tensor, nn

from sslvit.backbones.base import Backbone, Features
from sslvit.backbones.spec import SCALE_FIELDS, BackboneSpec, Size
from sslvit.errors import InputError, require, require_packages
from sslvit.interchange import timm_folder
from sslvit.interchange.locate import digest_of_files
from sslvit.interchange.onnx_out import PATCHES
from sslvit.runtime import storage

# What happens to a file before the graph sees it may change.
_CHANGEABLE = {*SCALE_FIELDS, "eight_bit", "crop_mode", "crop_pct", "stretch"}
FROZEN = (
    "An ONNX export can be scored and applied, but not trained, exported, resized or pooled in "
    "another way. Give the MODEL that it was exported from."
)


class OnnxBackbone(Backbone):
    """A backbone that runs an ONNX file in onnxruntime, on the CPU.

    One from before backbone format 2 has no `spec.architecture`, and patches without columns.
    """

    family = "ONNX export"
    pretrains = False

    def __init__(self, path: Path) -> None:
        nn.Module.__init__(self)  # there is no timm model to build
        self.session, self.one_by_one = _open_session(path)
        self.spec = spec = _read_spec(self.session.get_modelmeta().custom_metadata_map, path)
        self.pretrained, self.attentive, self.decoder = True, None, None
        self.register_normalization()
        digest = digest_of_files(filter(Path.is_file, (path, path.with_name(f"{path.name}.data"))))
        # It stands for the weights, which no tensor holds.
        self.register_buffer("digest", torch.tensor(list(digest), dtype=torch.uint8))
        blank = self.run(torch.zeros(1, *spec.input_size))
        self.dim = self.stem_dim = blank["features"].shape[1]
        rows, columns, self.patch_dim = blank[PATCHES].shape[1:] if PATCHES in blank else (1, 1, 0)
        self._grid = rows, columns
        self.stride = spec.image_size[0] // rows
        self.patch_size = min(self.stride, 16)  # for the size of a batch

    @property
    def grid(self) -> Size:
        return self._grid

    def run(self, images: Tensor) -> dict[str, Tensor]:
        names = [output.name for output in self.session.get_outputs()]
        pixels = images.detach().float().cpu()
        parts = pixels.split(1) if self.one_by_one else [pixels]
        outputs = [self.session.run(names, {"images": part.numpy()}) for part in parts]
        return {
            name: torch.cat([torch.from_numpy(array) for array in arrays]).to(images.device)
            for name, *arrays in zip(names, *outputs, strict=True)
        }

    def forward(
        self, images: Tensor, mask: Tensor | None = None, mask_token: Tensor | None = None
    ) -> Features:
        outputs = self.run(images)
        pooled = outputs["features"]
        patches = outputs[PATCHES].flatten(1, 2) if PATCHES in outputs else pooled[:, None, :0]
        return Features(pooled, patches, patches[:, :0])

    def logits(self, images: Tensor) -> Tensor:
        return self.run(images)["logits"]

    @classmethod
    def check(cls, spec: BackboneSpec) -> BackboneSpec:
        return spec

    def reused_as(self, spec: BackboneSpec) -> Backbone:
        fixed = {field.name for field in fields(spec)} - _CHANGEABLE
        require(all(getattr(spec, key) == getattr(self.spec, key) for key in fixed), FROZEN)
        same = copy.copy(self)
        same._buffers, same.spec = dict(self._buffers), spec  # each may move to another device
        return same

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise InputError(FROZEN)

    blocks = layer_of = weights_for = _refuse
    net = property(_refuse)


def _open_session(path: Path) -> tuple[Any, bool]:
    """Return a session, and whether it rounds activations, which could then depend on the batch."""
    require_packages(["onnx", "onnxruntime"], "An ONNX export")
    import onnx
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # loaders need cores
    options.add_session_config_entry(
        "session.model_external_initializers_file_folder_path", str(path.parent)
    )
    try:
        model = onnx.load(path, load_external_data=False)
        if any(PATCHES in node.output for node in model.graph.node):
            model.graph.output.add(name=PATCHES)
        session = onnxruntime.InferenceSession(
            model.SerializeToString(), options, providers=["CPUExecutionProvider"]
        )
    except Exception as error:  # a damaged file fails in many ways
        raise InputError(f"Cannot read {path} as ONNX ({error}). Export it again.") from None
    return session, any(node.op_type == "MatMulInteger" for node in model.graph.node)


def _read_spec(metadata: dict[str, str], path: Path) -> BackboneSpec:
    keys, beside = ("preprocessing", "classes", "sslvit"), path.with_name(timm_folder.CONFIG)
    about = {key: json.loads(metadata[key]) for key in keys if key in metadata}
    require("preprocessing" in about, "sslvit did not export it, so its preprocessing is unknown.")
    if "sslvit" not in about:
        require(beside.is_file(), f"It needs the {beside.name} that was exported beside it.")
        about["sslvit"] = storage.read_json(beside)["sslvit"]
    view = about["preprocessing"]
    architecture = about["sslvit"].get("architecture", "")
    spec = BackboneSpec(
        architecture=architecture if timm.is_model(architecture) else "",
        args=timm_folder.safe_args(about["sslvit"].get("args", {})),
        image_size=(view["input_size"][1], view["input_size"][2]),
        pool="cls",
        mean=tuple(view["mean"]),
        std=tuple(view["std"]),
        classes=tuple(about["classes"]),
        **{key: view[key] for key in ("crop_pct", "crop_mode", "interpolation")},
    )
    return timm_folder.with_stamp(spec, about, path.parent)
