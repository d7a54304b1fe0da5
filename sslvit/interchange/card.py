"""The model card of an export. It names no path of the machine that made it."""

import json
from pathlib import Path

from sslvit.backbones.base import Backbone
from sslvit.backbones.spec import BackboneSpec
from sslvit.interchange import snippet
from sslvit.runtime.run_folder import CHECKPOINT_STATE, read_state

_POOLING = {
    "cls": "the class token",
    "mean": "the mean of the patch tokens",
    "mean_norm": "the mean of the patch tokens, then a norm",
    "own": "the model's own pooling",
}
_HEADS = {
    "classification": ("image-classification", "classifier"),
    "tags": ("image-classification", "tagger: take the sigmoid of each logit"),
    "masks": ("image-segmentation", "segmenter"),
}


def model_card(
    backbone: Backbone, descent: list[str], found: Path, library: str, proved: str, altered: bool
) -> str:
    spec = backbone.spec
    task, kind = _HEADS[spec.task] if spec.classes else ("image-feature-extraction", "backbone")
    millions = sum(parameter.numel() for parameter in backbone.parameters()) / 1e6
    name = spec.architecture if spec.pool == "own" else backbone.family
    shape = f", with {len(backbone.blocks())} blocks and patches of {backbone.patch_size} pixels"
    facts = [
        f"{name} of {millions:.1f}M parameters{'' if spec.pool == 'own' else shape}.",
        f"Features: {backbone.dim} wide, from {_POOLING[spec.pool]}.",
        *(["Its head pools the patches by an attention of its own."] if spec.attentive else []),
        *descent,
        *([] if altered else _score(found)),
        proved,
    ]
    sections = [
        f"---\nlibrary_name: {library}\npipeline_tag: {task}\ntags: [sslvit]\n---",
        f"# {name} {kind}",
        "\n".join(f"- {fact}" for fact in facts),
        f"## Use\n\n```python\n{usage(spec, library, 'FOLDER')}\n```",
        f"## Preprocessing\n\nIn the terms of timm's `create_transform`:\n\n"
        f"    {json.dumps(spec.preprocessing())}",
    ]
    if library == "onnx":
        sections.insert(4, _onnx_outputs(spec))
    elif spec.band_ranges or spec.bands:
        sections.append(
            "## From a file to the model's input\n\nUse this in place of the transform or "
            "processor. It takes an array [height, width, bands] of the file's own values, "
            "with NaN for nodata. For a DICOM file with a window, take the ends of that as black "
            f"and white.\n\n```python\n{prepare(spec)}\n```"
        )
    elif spec.value_range:
        sections.append(
            "Before that, scale the stored values {:g} to {:g} to 8 bits.".format(*spec.value_range)
        )
    if spec.channels == 1 and not spec.band_ranges:
        sections.append("It takes grey images: Pillow's mode `L`.")
    if spec.classes:  # indented as code, so that no name is read as markup
        names = json.dumps(spec.classes, ensure_ascii=False).encode(errors="replace").decode()
        sections.append(f"## Classes\n\n    {names}")
    return "\n\n".join(sections) + "\n"


def usage(spec: BackboneSpec, library: str, folder: str) -> str:
    if library == "timm":
        eps = f", norm_layer=lambda n, **_: torch.nn.LayerNorm(n, {spec.eps})" if spec.eps else ""
        return (
            f"import timm{', torch' if eps else ''}\n\n"
            f"model = timm.create_model({f'local-dir:{folder}'!r}, pretrained=True{eps}).eval()\n"
            "transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))"
        )
    if library == "transformers":
        auto = "AutoModelForImageClassification" if spec.classes else "AutoModel"
        return (
            f"from transformers import AutoImageProcessor, {auto}\n\n"
            f"model = {auto}.from_pretrained({folder!r})\n"
            f"processor = AutoImageProcessor.from_pretrained({folder!r})"
        )
    return snippet.program(spec, f"{folder}/model.onnx")


def _onnx_outputs(spec: BackboneSpec) -> str:
    grid = "rows, columns, " if spec.task == "masks" else ""
    logits = f", then `logits` [batch, {grid}classes]" if spec.classes else ""
    return (
        "Call `answer` with an image file. The model itself takes normalised `images` "
        f"[batch, {', '.join(map(str, spec.input_size))}], and gives `features`{logits}."
    )


def prepare(spec: BackboneSpec) -> str:
    scaling = "".join(f"    {line}\n" for line in snippet.scaling(spec))
    return (
        "import numpy as np, timm, torch\n\n"
        f"config = {json.dumps(spec.preprocessing())}\n"
        'mean, view = config["mean"], timm.data.create_transform(**config)\n\n\n'
        f"def prepare(array):\n{scaling}"
        "    return view(torch.tensor(x, dtype=torch.float32).permute(2, 0, 1))"
    )


def _score(found: Path) -> list[str]:
    """A pretraining run's own checks compare only with each other, so they are not quoted."""
    state = read_state(found) if (found / CHECKPOINT_STATE).is_file() else {}
    score = state.get("score") or {}
    if "samples" not in score or state["settings"]["objective.name"] == "linear":
        return []
    return [
        f"On the run's {score['samples']:,} validation images, which also chose its best "
        f"checkpoint: {score['metric']} {score['score']:.2f}%."
    ]
