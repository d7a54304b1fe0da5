"""An int8 export keeps its model's answers, or is not written."""

import shutil

import numpy as np
import onnx
import pytest
import torch
from onnxruntime.quantization import quantize_dynamic

import sslvit
from sslvit import InputError, RunError
from sslvit.backbones.build import create
from sslvit.backbones.spec import BackboneSpec
from sslvit.interchange import agreement, check_images, int8_graph, parity, saving
from sslvit.interchange.export import export
from sslvit.interchange.load import load_backbone
from sslvit.interchange.locate import locate
from support import CLASSES, as_the_card_loads_it, randomised, tiny, write_images

SHAPE = {"patch_size": 4, "embed_dim": 64, "depth": 2, "num_heads": 2}
VIT = BackboneSpec("vit_base_patch16_224", SHAPE, (16, 16), "cls", view_by="transformers")


def saved(backbone, folder):
    saving.save(backbone, folder, [])
    return folder


@pytest.fixture(scope="module")
def unseen(tmp_path_factory):
    folder = write_images(tmp_path_factory.mktemp("unseen"), dict.fromkeys(CLASSES, 200))
    return sorted(folder.rglob("*.png"))


@pytest.fixture(scope="module")
def touchy(tmp_path_factory):
    """A backbone with one layer whose huge weights for a silent input swamp the others."""
    torch.manual_seed(0)
    backbone = randomised(create(VIT))
    with torch.no_grad():
        block = backbone.net.blocks[0]
        block.norm1.weight[::32] = block.norm1.bias[::32] = 0
        block.attn.qkv.weight[:, ::32] = 3000
    return saved(backbone, tmp_path_factory.mktemp("touchy") / "model")


@pytest.mark.slow
def test_a_probe_keeps_its_answers_by_default_and_on_the_card(touchy, images, unseen, tmp_path):
    private = shutil.copytree(images, tmp_path / "private")
    sslvit.score_probe(touchy, private, save=tmp_path / "first", precision="fp32", workers=0)
    model, out = shutil.move(tmp_path / "first", tmp_path / "moved"), tmp_path / "out"
    export(model, out, int8=True)
    assert "training images changed" in (out / "README.md").read_text()
    for file in (*out.iterdir(), *model.iterdir()):
        assert b"private" not in file.read_bytes()
    assert (out / "model.onnx").stat().st_size < (model / "model.safetensors").stat().st_size / 2

    right, shipped = (sslvit.predict(m, unseen, precision="fp32", workers=0) for m in (model, out))
    assert len({answer for _, answer, _ in right}) == 3
    assert np.mean([a[1] == b[1] for a, b in zip(right, shipped, strict=True)]) >= 0.99
    answer = as_the_card_loads_it(out)["answer"]
    for file, (_, name, confidence) in zip(unseen, shipped, strict=True):
        assert answer(file) == (name, pytest.approx(confidence, abs=1e-6))


@pytest.mark.slow
def test_only_the_sensitive_layers_stay_in_float(touchy, images, tmp_path, monkeypatch):
    monkeypatch.setattr(agreement, "LEAST_COSINE", 0.9999)
    export(touchy, tmp_path / "out", int8=True, data=images)
    stored = onnx.load(tmp_path / "out" / "model.onnx").graph.initializer
    halves = [onnx.numpy_helper.to_array(t) for t in stored if t.name.endswith(".16")]
    assert 3000 in [half.max() for half in halves]
    assert len(halves) <= 3


@pytest.mark.slow
def test_without_images_a_sensitive_classifier_stays_in_float(unseen, tmp_path):
    torch.manual_seed(0)
    backbone = randomised(create(VIT.changed(classes=CLASSES)))
    backbone.set_head(torch.randn(3, 64), torch.zeros(3))
    export(saved(backbone, tmp_path / "model"), tmp_path / "out", int8=True)
    assert "made-up pictures changed" in (tmp_path / "out" / "README.md").read_text()
    x = parity.pictures(backbone, 64, seed=10**6)
    assert (load_backbone(tmp_path / "out").logits(x) - backbone.logits(x)).abs().mean() < 0.01


@pytest.mark.slow
def test_a_model_of_close_calls_is_refused(images, tmp_path):
    torch.manual_seed(0)
    backbone = randomised(create(VIT.changed(classes=CLASSES)))
    with torch.no_grad():  # so that all images have nearly the same features
        backbone.net.patch_embed.proj.weight *= 1e-5
        head = torch.randn(3, 64)
        backbone.set_head(head, -head @ backbone.pooled(parity.pictures(backbone, 64)).mean(dim=0))
    with pytest.raises(RunError, match=r"cannot keep its answers in int8.*without --int8"):
        export(saved(backbone, tmp_path / "model"), tmp_path / "out", int8=True, data=images)
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


@pytest.mark.slow
@torch.no_grad()
@pytest.mark.parametrize("task", ["classification", "tags", "masks"])
def test_each_task_counts_its_changed_answers(task, images, tmp_path):
    backbone = randomised(create(VIT.changed(classes=CLASSES, task=task)))
    reference = agreement.Reference(backbone, check_images.choose(backbone, tmp_path, images))
    assert reference.compare(lambda x: 2 * backbone.logits(x)).passes
    assert not reference.compare(lambda x: -backbone.logits(x)).passes
    assert not reference.compare(lambda x: torch.nan * backbone.logits(x)).passes


@pytest.mark.slow
@torch.no_grad()
def test_sure_answers_to_made_up_pictures_do_not_hide_shifted_logits(tmp_path):
    backbone = create(VIT.changed(classes=CLASSES)).eval()
    backbone.set_head(torch.zeros(3, 64), torch.tensor([9.0, 1, 0]))
    reference = agreement.Reference(backbone, check_images.choose(backbone, tmp_path, None))
    assert reference.compare(backbone.logits).passes
    assert not reference.compare(lambda x: backbone.logits(x) + torch.tensor([0, 0.1, 0])).passes


@pytest.mark.slow
def test_a_run_is_checked_on_its_val_images_until_they_have_gone(images, tmp_path):
    train, val = (shutil.copytree(images, tmp_path / name) for name in ("train", "val"))
    shutil.rmtree(val)
    write_images(val, dict.fromkeys(CLASSES, 90))
    recipe = "finetune/vit_b"
    settings = tiny(train, tmp_path / "run", f"data.val={val}", "train.steps=1", recipe=recipe)
    run = sslvit.train(recipe, settings)
    origins = []
    for folder in (val, train, run):
        origins.append(check_images.choose(load_backbone(run), locate(run), None).origin)
        shutil.rmtree(folder)
    assert origins == ["real images", "training images", "made-up pictures"]


def test_rounding_makes_up_for_its_errors_on_similar_inputs():
    torch.manual_seed(0)
    x = torch.randn(2000, 8) @ torch.randn(8, 160) + 0.05 * torch.randn(2000, 160)
    weights = torch.randn(160, 40)
    levels, scales, smoothing = int8_graph.rounded(weights, x[:1000].T @ x[:1000], block=32)
    ours = smoothing[:, None] * (levels * scales).flatten(0, 1)
    step = weights.abs().amax(dim=0) / 127
    errors = [(x[1000:] @ (w - weights)).std() for w in (ours, (weights / step).round() * step)]
    assert errors[0] < errors[1] / 3


@pytest.mark.slow
def test_an_int8_file_of_the_last_release_answers_alike_in_any_batch(tmp_path):
    model = saved(randomised(create(VIT.changed(classes=CLASSES))), tmp_path / "model")
    export(model, tmp_path / "out", "onnx")
    graph = onnx.load(file := tmp_path / "out" / "model.onnx")
    del graph.graph.value_info[:]
    quantize_dynamic(graph, file, ["MatMul"], per_channel=True, reduce_range=True)
    old, images = load_backbone(file), parity.pictures(load_backbone(model), 3)
    assert torch.equal(old.logits(images)[:1], old.logits(images[:1]))
    right = load_backbone(model).eval().logits(images)
    torch.testing.assert_close(old.logits(images), right, rtol=0, atol=0.2)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("format", ["timm", "transformers", "onnx", None])
def test_weights_that_are_not_finite_are_named(value, format, tmp_path):
    backbone = create(VIT)
    backbone.net.blocks[1].mlp.fc1.weight.data[3, 5] = value
    with pytest.raises(InputError, match=r"NaN or infinite values in blocks\.1\.mlp\.fc1\.weight"):
        export(saved(backbone, tmp_path / "model"), tmp_path / "out", format, int8=not format)
    assert not (tmp_path / "out").exists()


def test_data_is_only_for_int8(touchy, images, tmp_path):
    with pytest.raises(InputError, match="only for --int8"):
        export(touchy, tmp_path / "out", data=images)
