"""The shipped file is scored, and its card leads to the same answers."""

import json
import re
import shutil
from dataclasses import replace

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from PIL import Image

import sslvit
from sslvit import InputError
from sslvit.backbones.build import create, with_spec
from sslvit.backbones.preprocessing import evaluation_view
from sslvit.backbones.spec import BackboneSpec
from sslvit.data.images.decoder import Decoder
from sslvit.interchange import parity, snippet, timm_folder
from sslvit.interchange.export import export
from sslvit.interchange.load import load_backbone
from support import CLASSES, as_the_card_loads_it, picture, randomised, tiny

SHAPE = {"patch_size": 4, "embed_dim": 64, "depth": 1, "num_heads": 2}
VIT = BackboneSpec("vit_base_patch16_224", SHAPE, (16, 16), "cls")
ROTARY = VIT.changed(architecture="vit_base_patch16_dinov3_qkvb", image_size=(16, 24))
RESNET = BackboneSpec("test_resnet", {}, (64, 64), "own")
INTERPOLATIONS = "bicubic", "bilinear", "lanczos", "nearest"
MODELS = {  # and whether in int8
    "classes": (VIT, {}, False),
    "tags": (replace(VIT, mean=(0.4,), std=(0.3,)), {"task": "tags", "attentive": True}, False),
    "masks": (ROTARY, {"task": "masks"}, False),
    "resnet": (RESNET, {}, True),
    "int8": (VIT, {}, True),
}


@pytest.fixture(scope="module")
def made(tmp_path_factory, images):
    """By name, a model's folder and its export."""
    root = tmp_path_factory.mktemp("onnx")

    def make(name):
        (spec, head, int8), model, out = MODELS[name], root / name, root / f"{name}-onnx"
        if not out.exists():
            torch.manual_seed(0)
            model.mkdir()
            backbone = randomised(create(spec.changed(classes=CLASSES, **head)))
            if name == "tags":  # so that some are likely
                backbone.set_head(torch.randn(3, 64) / 64, torch.tensor([1.0, 1, -1]))
            timm_folder.write(backbone, model)
            options = {"int8": True, "data": images} if int8 else {}
            export(str(model), str(out), None if head or int8 else "onnx", **options)
        return model, out

    return make


@pytest.fixture(scope="module")
def few(images, tmp_path_factory):
    folder = tmp_path_factory.mktemp("few")
    for i, mode in enumerate(["RGB", "L", "P", "RGBA"]):
        image = Image.open(images / "ant" / f"{i}.png").convert(mode)
        if mode == "RGBA":
            image.putalpha(100)
        turned = Image.Exif()
        turned[0x0112] = 6
        image.save(folder / f"{i}.png", **({} if i else {"exif": turned}))
    return folder


@pytest.mark.slow
def test_an_export_embeds_and_scores_like_its_model(made, images):
    model, out = made("classes")
    ours, shipped = (
        sslvit.embed(each, images, patches=True, precision="fp32", workers=0)
        for each in (model, out / "model.onnx")
    )
    for key in ("features", "patches"):
        np.testing.assert_allclose(shipped[key], ours[key], atol=1e-4)
    rows = sslvit.compare([out, model], images, precision="fp32", workers=0)["models"]
    assert [row["model"] for row in rows] == [str(out), str(model), "untrained", "raw pixels"]
    assert rows[0]["scores"][2]["score"] == rows[1]["scores"][2]["score"]

    session = onnxruntime.InferenceSession(out / "model.onnx")
    assert [output.name for output in session.get_outputs()] == ["features", "logits"]


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_the_card_and_predict_give_the_models_answers(made, few, name):
    model, out = made(name)
    card = as_the_card_loads_it(out)
    code = re.search(r"```python\n(.*?)```", (out / "README.md").read_text(), re.S)[1]
    assert not re.search("torch|timm|sslvit", code)
    ours, shipped = (
        sslvit.predict(each, few, precision="fp32", workers=0) for each in (model, out)
    )
    for (key, answer, confidence), (_, right, sure) in zip(shipped, ours, strict=True):
        assert confidence == pytest.approx(sure, abs=0.03 if MODELS[name][2] else 1e-4)
        np.testing.assert_array_equal(answer, right)
        found = card["answer"](few / key)
        if name == "masks":
            np.testing.assert_array_equal(found, answer)
        elif name == "tags":
            assert set(found) == set(re.findall(r"\w+", answer))
            assert max(found.values()) == pytest.approx(confidence, abs=1e-4)
        else:
            assert found == (answer, pytest.approx(confidence, abs=1e-5))


@pytest.mark.parametrize(
    "changes",
    [
        {"image_size": (16, 24)},
        {"crop_mode": "squash", "interpolation": "bilinear"},
        {"crop_mode": "border", "image_size": (16, 20)},
        {"view_by": "transformers", "crop_pct": 0.8},
        {"view_by": "transformers", "mean": (0.4,), "std": (0.2,)},
        *(
            {"view_by": "transformers", "crop_mode": "squash", "image_size": (12, 44)} | each
            for each in ({"interpolation": name} for name in INTERPOLATIONS)
        ),
        {"view_by": "dinov3"},
        {"bands": (3, 1, 1)},
        {"value_range": (100, 3000)},
        {"band_ranges": ((0, 4000), (10, 3000), (50, 2000))},
        {"band_ranges": ((10, 3000),), "mean": (0.4,), "std": (0.2,)},
    ],
)
def test_the_card_sees_the_pixels_that_we_see(made, tmp_path, changes):
    spec, card = replace(VIT, **changes), {}
    exec(snippet.program(spec, str(made("classes")[1] / "model.onnx")), card)
    files = [tmp_path / f"{i}.png" for i in range(5)]
    for i, file in enumerate(files):
        file.write_bytes(picture(i))
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (97, 131, 3), "u1")).save(files[4])
    if spec.value_range or spec.band_ranges:
        Image.fromarray(np.asarray(Image.open(files[0]), "u2")[..., 0] * 20).save(files[0])
    normalize = create(spec).normalize
    for file in files:
        ours = normalize(evaluation_view(spec)(Decoder(**spec.decoding())(file.read_bytes())))
        found = card["prepare"](card["read"](file))
        np.testing.assert_allclose(found, ours, rtol=0, atol=0 if snippet.is_exact(spec) else 2e-4)


def test_what_needs_the_weights_refuses_an_export(made, shards, tmp_path):
    out = made("classes")[1]
    for attempt in (
        lambda: sslvit.load(out),
        lambda: export(out, tmp_path / "again"),
        lambda: sslvit.embed(out, shards, image_size=32),
        lambda: sslvit.embed(out, shards, pool="mean"),
        lambda: sslvit.score_probe(out, shards, save=tmp_path / "probe"),
        lambda: sslvit.train("cifar/mae_vit", tiny(shards, tmp_path, f"backbone.weights={out}")),
    ):
        with pytest.raises(InputError, match="Give the MODEL that it was exported from"):
            attempt()


def test_only_its_decoding_changes_and_its_state_tells_it_from_others(made):
    exported = load_backbone(made("classes")[1])
    scaled = with_spec(exported, exported.spec.changed(value_range=(0, 4095)))
    assert (exported.spec.value_range, scaled.spec.value_range) == (None, (0, 4095))
    other = load_backbone(made("int8")[1])
    assert not torch.equal(scaled.state_dict()["digest"], other.state_dict()["digest"])


@pytest.mark.slow
def test_a_first_version_export_scores_without_patches(made, images, tmp_path):
    model, out = made("classes")
    old = shutil.copytree(out, tmp_path / "old")
    graph = onnx.load(old / "model.onnx")
    (patches,) = (node for node in graph.graph.node if "patches" in node.output)
    graph.graph.node.remove(patches)
    graph.metadata_props.pop()
    onnx.save(graph, old / "model.onnx")
    config = json.loads((old / "config.json").read_text())
    config["sslvit"] = {key: config["sslvit"][key] for key in ("format", "pool")} | {"version": 1}
    (old / "config.json").write_text(json.dumps(config))

    rows = sslvit.compare([old, model], images, precision="fp32", workers=0)["models"]
    assert [row["model"] for row in rows[2:]] == ["raw pixels"]
    assert rows[0]["scores"][2]["score"] == rows[1]["scores"][2]["score"]
    with pytest.raises(InputError, match="no patch features"):
        sslvit.embed(old, images, patches=True)
    (old / "config.json").unlink()
    with pytest.raises(InputError, match=r"needs the config\.json"):
        load_backbone(old)
    (old / "model.onnx").write_bytes(b"cut")
    with pytest.raises(InputError, match="Export it again"):
        load_backbone(old)


@pytest.mark.parametrize("name", ["int8", "resnet"])
def test_int8_is_smaller_and_the_same_in_any_batch(made, name):
    model, out = made(name)
    assert (out / "model.onnx").stat().st_size < (model / "model.safetensors").stat().st_size / 2
    assert "real images changed" in (out / "README.md").read_text()
    exported = load_backbone(out)
    images = parity.pictures(exported, 3)
    torch.testing.assert_close(exported.logits(images)[:1], exported.logits(images[:1]))


def test_a_format_that_cannot_do_it_names_onnx(made, tmp_path):
    for name, format, int8 in [
        ("tags", "timm", False),
        ("masks", "transformers", False),
        ("classes", "timm", True),
    ]:
        with pytest.raises(InputError, match="--format onnx"):
            export(made(name)[0], tmp_path / "out", format, int8=int8)


def test_a_resnet_goes_to_timm_with_a_true_card_and_its_cost(made, tmp_path, capsys):
    assert export(made("resnet")[0], tmp_path / "out") < 1e-5
    assert re.search(r"[\d.]+ MB, and [\d.]+ ms", capsys.readouterr().out)
    card = (tmp_path / "out" / "README.md").read_text()
    assert "# test_resnet classifier" in card
    assert "patches" not in card


def test_an_export_runs_as_it_is_in_any_precision(made, images):
    _, exported = made("classes")
    half, full = (sslvit.embed(exported, images, precision=each) for each in ("bf16", "fp32"))
    np.testing.assert_array_equal(half["features"], full["features"])
