"""The model card of an export. It names no path of the machine that made it."""

import json
from pathlib import Path

from sslvit import tasks
from sslvit.backbones.base import Backbone
from sslvit.backbones.spec import BackboneSpec
from sslvit.interchange import snippet
from sslvit.runtime.run_folder import CHECKPOINT_STATE, read_state
from sslvit.tasks.score import Score

_POOLING = {
    "cls": "the class token",
    "mean": "the mean of the patch tokens",
    "mean_norm": "the mean of the patch tokens, then a norm",
    "own": "the model's own pooling",
}
_HEADLESS = ("image-feature-extraction", "backbone")
_HEADS = {  # the hub's pipeline tag and a title, by task. Any other task gets a neutral card.
    "classification": ("image-classification", "classifier"),
    "tags": ("image-classification", "tagger: take the sigmoid of each logit"),
    "masks": ("image-segmentation", "segmenter"),
    "regression": (None, "regression model"),  # the hub has no such pipeline
}
# By library: the targets' names, an image's pixels, and the outputs for some pixels.
_REGRESSION_CALLS = {
    "timm": ('model.pretrained_cfg["label_names"]', "transform(image)", "model(pixels[None])"),
    "transformers": (
        "[model.config.id2label[i] for i in range(model.config.num_labels)]",
        'processor(image, return_tensors="pt").pixel_values[0]',
        "model(pixels[None]).logits",
    ),
}


def model_card(
    backbone: Backbone, provenance: list[str], path: Path, library: str, parity: str, altered: bool
) -> str:
    """Return the README.md of the model from `path`. An `altered` one does not quote its score."""
    spec = backbone.spec
    pipeline, kind = _HEADS.get(spec.task, (None, "model")) if spec.classes else _HEADLESS
    pipeline_tag = f"pipeline_tag: {pipeline}\n" if pipeline else ""
    regression = spec.task == "regression"
    score = _stored_score(path) if spec.task in _HEADS and not altered else None
    millions = sum(parameter.numel() for parameter in backbone.parameters()) / 1e6
    name = spec.architecture if spec.pool == "own" else backbone.family
    shape = f", with {len(backbone.blocks())} blocks and patches of {backbone.patch_size} pixels"
    bullets = [
        f"{name} of {millions:.1f}M parameters{'' if spec.pool == 'own' else shape}.",
        f"Features: {backbone.dim} wide, from {_POOLING[spec.pool]}.",
        *(["Its head pools the patches by an attention of its own."] if spec.attentive else []),
        *([_describe_decoder(spec)] if spec.decoder else []),
        *provenance,
        *([_describe_score(score)] if score else []),
        parity,
    ]
    sections = [
        f"---\nlibrary_name: {library}\n{pipeline_tag}tags: [sslvit]\n---",
        f"# {name} {kind}",
        "\n".join(f"- {bullet}" for bullet in bullets),
        f"## Use\n\n```python\n{_usage_code(spec, library)}\n```",
        f"## Preprocessing\n\nIn the terms of timm's `create_transform`:\n\n"
        f"    {json.dumps(spec.preprocessing())}",
    ]
    if spec.decoder:  # it sees windows, and no resized whole
        del sections[-1]
    if regression and library != "onnx":
        scaled = snippet.is_scaled(spec)
        call = "`measure` with an image, prepared as below" if scaled else "`answer` with a file"
        sections.insert(4, f"Call {call}. It gives each target by name.")
    if library == "onnx":
        sections.insert(4, _onnx_outputs(spec))
    elif spec.band_ranges or spec.bands:
        sections.append(
            "## From a file to the model's input\n\nUse this in place of the transform or "
            "processor. It takes an array [height, width, bands] of the file's own values, "
            "with NaN for nodata. For a DICOM file with a window, take the ends of that as black "
            f"and white.\n\n```python\n{_prepare_code(spec)}\n```"
        )
    elif spec.value_range:
        sections.append(
            "Before that, scale the stored values {:g} to {:g} to 8 bits.".format(*spec.value_range)
        )
    if spec.channels == 1 and not spec.band_ranges:
        sections.append("It takes grey images: Pillow's mode `L`.")
    if regression:
        sections.append(_targets(spec, score))
    elif spec.classes:
        sections.append(f"## {'Classes' if pipeline else 'Outputs'}\n\n{_as_text(spec.classes)}")
    return "\n\n".join(sections) + "\n"


def _describe_decoder(spec: BackboneSpec) -> str:
    zoom = (
        "at the image's own scale" if spec.zoom == 1 else f"of the image at a zoom of {spec.zoom:g}"
    )
    return f"A decoder gives every pixel its class, from overlapping windows {zoom}."


def _usage_code(spec: BackboneSpec, library: str) -> str:
    if library == "onnx":
        return snippet.program(spec, "FOLDER/model.onnx")
    loading = _loading_code(spec, library)
    if spec.task != "regression":
        return loading
    # The names are read from the model, so that none of them becomes code.
    names, pixels, outputs = _REGRESSION_CALLS[library]
    code = (
        f"{loading}\ntargets = {names}\n\n\n"
        "def measure(pixels):  # [channels, height, width], normalised\n"
        f"    return dict(zip(targets, {outputs}[0].tolist()))"
    )
    if snippet.is_scaled(spec):
        return code
    return (
        f"import numpy as np\nfrom PIL import Image, ImageOps\n{code}\n\n\n"
        f"{snippet.read_code(spec)}\n\n\n"
        f"def answer(path):\n    image = Image.fromarray(read(path))\n    return measure({pixels})"
    )


def _loading_code(spec: BackboneSpec, library: str) -> str:
    if library == "timm":
        eps = f", norm_layer=lambda n, **_: torch.nn.LayerNorm(n, {spec.eps})" if spec.eps else ""
        return (
            f"import timm{', torch' if eps else ''}\n\n"
            f"model = timm.create_model('local-dir:FOLDER', pretrained=True{eps}).eval()\n"
            "transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))"
        )
    auto = "AutoModelForImageClassification" if spec.classes else "AutoModel"
    return (
        f"from transformers import AutoImageProcessor, {auto}\n\n"
        f"model = {auto}.from_pretrained('FOLDER')\n"
        "processor = AutoImageProcessor.from_pretrained('FOLDER')"
    )


def _onnx_outputs(spec: BackboneSpec) -> str:
    grid = "rows, columns, " if spec.predicts_masks else ""
    last = "targets" if spec.task == "regression" else "classes"
    logits = f", then `logits` [batch, {grid}{last}]" if spec.classes else ""
    return (
        "Call `answer` with an image file. The model itself takes normalised `images` "
        f"[batch, {', '.join(map(str, spec.input_size))}], and gives `features`{logits}."
    )


def _prepare_code(spec: BackboneSpec) -> str:
    scaling = "".join(f"    {line}\n" for line in snippet.scaling(spec))
    return (
        "import numpy as np, timm, torch\n\n"
        f"config = {json.dumps(spec.preprocessing())}\n"
        'mean, view = config["mean"], timm.data.create_transform(**config)\n\n\n'
        f"def prepare(array):\n{scaling}"
        "    return view(torch.tensor(x, dtype=torch.float32).permute(2, 0, 1))"
    )


def _targets(spec: BackboneSpec, score: Score | None) -> str:
    text = (
        "## Targets\n\nThe outputs are these, each in the unit of its labels. Use them as they "
        f"are.\n\n{_as_text(spec.classes)}"
    )
    if not (score and score.per_target and len(spec.classes) > 1):
        return text
    metric = score.metric
    rows = [
        f"{_as_text(name)}: {metric.format(value, 2)}"
        for name, figures in score.per_target.items()
        if (value := figures[metric.name]) is not None
    ]
    return f"{text}\n\nThe {metric.title} of each on the validation images:\n\n" + "\n".join(rows)


def _as_text(names: str | tuple[str, ...]) -> str:
    """Return one line of JSON that is indented as code, so that no name is read as markup."""
    return "    " + json.dumps(names, ensure_ascii=False).encode(errors="replace").decode()


def _stored_score(path: Path) -> Score | None:
    """Return a run's score, unless it is of pretraining, whose scores compare only to its own."""
    state = read_state(path) if (path / CHECKPOINT_STATE).is_file() else {}
    score = state.get("score") or {}
    if "samples" not in score or state["settings"]["objective.name"] == "linear":
        return None
    return tasks.read_score(score)


def _describe_score(score: Score) -> str:
    metric, count = score.metric, len(score.per_target or ())
    name = metric.name if metric.is_percent else metric.title
    mean = f", the mean over {count} targets" if count > 1 else ""
    return (
        f"On the run's {score.samples:,} validation images, which also chose its best "
        f"checkpoint: {name} {metric.format(score.value, 2)}{mean}."
    )
