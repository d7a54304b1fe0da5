"""A regression model is exported with each target in its own unit, however small or large."""

import json
import shutil
from dataclasses import replace

import numpy as np
import onnx
import pytest
import torch
import transformers
from PIL import Image

import sslvit
from sslvit import RunError
from sslvit.backbones.build import create, with_head
from sslvit.backbones.spec import BackboneSpec
from sslvit.interchange import agreement, check_images, int8_graph, parity, saving, tensors
from sslvit.interchange.export import export
from sslvit.interchange.load import load_backbone
from sslvit.interchange.locate import locate
from sslvit.runtime.run_folder import RunFolder
from support import as_the_card_loads_it, randomised, tiny

SHAPE = {"patch_size": 4, "embed_dim": 64, "depth": 1, "num_heads": 2}
SWIN = {"patch_size": 2, "embed_dim": 16, "depths": [2, 2], "num_heads": [1, 2], "window_size": 4}
VIT = BackboneSpec("vit_base_patch16_224", SHAPE, (16, 16), "cls", crop_pct=1.0)
SPECS = {
    "vit": VIT,
    "attentive": VIT.changed(attentive=True),
    "grey mean": replace(VIT, pool="mean", mean=(0.4,), std=(0.3,)),
    "swin": VIT.changed(architecture="swin_tiny_patch4_window7_224", args=SWIN, pool="mean"),
    "resnet": BackboneSpec("test_resnet", {}, (64, 64), "own", crop_pct=1.0),
}
ODD = '<b>wear</b> "µm" {0}\n```\n# \\'
TWO = {"2024": (1e4, 1e3), ODD: (0, 1e-3)}  # each target's mean and deviation


@torch.no_grad()
def regressor(spec=VIT, targets=TWO):
    torch.manual_seed(0)
    model = randomised(create(spec.changed(classes=tuple(targets), task="regression")))
    weight, (mean, std) = torch.randn(len(targets), model.dim), torch.tensor([*targets.values()]).T
    model.set_head(weight, torch.zeros(len(targets)))
    spread, middle = torch.std_mean(model.logits(parity.pictures(model, 16)), dim=0)
    model.set_head(weight * (std / spread)[:, None], mean - middle * std / spread)
    return model


def saved(model, folder):
    saving.save(model, folder, [])
    return folder


def assert_same_answers(model, out, images, tmp_path):
    """The card's code and `predict` on the export both give what `predict` gives for the model."""
    spec, file = load_backbone(model).spec, tmp_path / "photo.png"
    Image.open(images / "ant" / "0.png").resize(spec.image_size).save(file)  # so none resizes it
    right, again = (
        sslvit.predict(each, [file], precision="fp32", workers=0)[0][1:] for each in (model, out)
    )
    assert again == pytest.approx(right, rel=1e-3, abs=0)
    expected = pytest.approx(dict(zip(spec.classes, right, strict=True)), rel=1e-3, abs=0)
    assert as_the_card_loads_it(out)["answer"](file) == expected
    back = load_backbone(out).spec
    assert (back.task, back.classes) == ("regression", spec.classes)


@pytest.mark.parametrize(
    "format", ["timm", "transformers", pytest.param("onnx", marks=pytest.mark.slow)]
)
def test_the_card_gives_each_target_by_name_and_keeps_names_as_text(format, images, tmp_path):
    model, out = saved(regressor(), tmp_path / "model"), tmp_path / "out"
    export(model, out, format)
    assert_same_answers(model, out, images, tmp_path)
    card = (out / "README.md").read_text()
    assert "# ViT regression model" in card
    assert "pipeline_tag" not in card
    (line,) = (line for line in card.splitlines() if "wear" in line)
    assert (line[:4], json.loads(line)) == ("    ", list(TWO))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "format"),
    [
        *((name, "onnx") for name in ("vit", "attentive", "swin", "resnet")),
        *((name, "timm") for name in ("vit", "grey mean", "swin", "resnet")),
        *((name, "transformers") for name in ("vit", "grey mean", "swin")),
    ],
)
def test_one_output_survives_every_format(name, format, images, tmp_path):
    model = saved(regressor(SPECS[name], {"gap": (5e-9, 1e-9)}), tmp_path / "model")
    export(model, tmp_path / "out", format)
    assert_same_answers(model, tmp_path / "out", images, tmp_path)


@pytest.mark.parametrize("format", ["timm", "transformers"])
def test_the_card_measures_an_array_of_more_than_8_bits(format, tmp_path):
    model = regressor(VIT.changed(band_ranges=((0, 4000),) * 3))
    export(saved(model, tmp_path / "model"), tmp_path / "out", format)
    card = as_the_card_loads_it(tmp_path / "out")
    exec((tmp_path / "out/README.md").read_text().split("```python")[2].split("```")[0], card)
    array = np.random.default_rng(0).integers(0, 4000, (16, 16, 3), "u2")
    right = model.logits(sslvit.load(tmp_path / "model")[1](array)[None])[0].tolist()
    found = card["measure"](card["prepare"](array))
    assert found == pytest.approx(dict(zip(TWO, right, strict=True)), rel=1e-3)


@pytest.mark.parametrize(
    ("stamped", "problem", "task"),
    [
        (True, "regression", "regression"),
        (True, None, "regression"),
        (True, "multi_label_classification", "tags"),
        (False, "regression", "regression"),
        (False, None, "tags"),
    ],
)
def test_transformers_problem_type_decides_and_then_the_stamp(stamped, problem, task, tmp_path):
    out = tmp_path / "out"
    export(saved(regressor(VIT, {"age": (50.0, 9)}), tmp_path / "model"), out, "transformers")
    model = transformers.AutoModelForImageClassification.from_pretrained(out)
    assert model.config.problem_type == "regression"
    model.config.problem_type = problem
    if not stamped:
        del model.config.sslvit
    model.save_pretrained(out)
    spec = load_backbone(out).spec
    assert (spec.task, spec.classes) == (task, ("age",))


@pytest.mark.parametrize("wrong", [0, 1])
def test_neither_a_large_target_nor_a_large_mean_hides_an_error(wrong, tmp_path, monkeypatch):
    model = saved(regressor(VIT, {"large": (1e4, 1), "small": (0, 1e-3)}), tmp_path / "model")
    write, shift = tensors.write_tensors, torch.eye(2)[wrong] * torch.tensor([0.05, 5e-5])
    monkeypatch.setattr(
        tensors, "write_tensors", lambda to, t: write(to, t | {"head.bias": t["head.bias"] + shift})
    )
    with pytest.raises(RunError, match="outputs differ"):
        export(model, tmp_path / "out")


@torch.no_grad()
def test_terms_that_cancel_and_a_constant_target_are_no_error(tmp_path):
    model = regressor()
    features = model.pooled(parity.pictures(model, 3))
    unseen = torch.linalg.svd(features).Vh[-1]  # a direction in which the three have nothing
    weight = torch.stack([1e6 * unseen, 0 * unseen])
    model = with_head(model, weight, torch.zeros(2), classes=("a", "b"), task="regression")
    assert export(saved(model, tmp_path / "model"), tmp_path / "out") < 1e-5


@pytest.mark.slow
@torch.no_grad()
@pytest.mark.parametrize(
    ("targets", "real"), [(TWO, True), (TWO, False), ({"age": (1e4, 1.0)}, True)]
)
def test_int8_may_move_each_target_by_a_share_of_its_spread(targets, real, images, tmp_path):
    model, bound = regressor(VIT, targets), 0.02 if real else 0.005
    chosen = check_images.choose(model, tmp_path, images if real else None)
    reference = agreement.Reference(model, chosen)
    step = bound * reference.outputs.std(dim=0) * torch.eye(len(targets))[-1]
    assert reference.compare(lambda x: model.logits(x) + 0.8 * step).passes
    failed = reference.compare(lambda x: model.logits(x) + 1.2 * step)
    assert not failed.passes
    assert repr([*targets][-1]) in failed.summary
    assert not reference.compare(lambda x: torch.nan * model.logits(x)).passes


@pytest.mark.slow
@torch.no_grad()
@pytest.mark.parametrize("name", ["vit", "attentive"])
def test_an_int8_export_keeps_every_target_on_other_images(name, tmp_path):
    model = regressor(SPECS[name], {"huge": (1e9, 1e8), "tiny": (0, 1e-9)})
    export(saved(model, tmp_path / "model"), tmp_path / "out", int8=True)
    assert "of their standard deviation in fp32" in (tmp_path / "out/README.md").read_text()
    x = parity.pictures(model, 64, seed=10**6)
    right, shipped = model.logits(x), load_backbone(tmp_path / "out").logits(x)
    assert ((shipped - right) / right.std(dim=0)).square().mean(dim=0).sqrt().max() < 0.01


@pytest.mark.slow
@torch.no_grad()
def test_a_head_that_is_a_convolution_is_not_rounded(tmp_path):
    spec = replace(SPECS["resnet"], architecture="dla46x_c")
    model = regressor(spec, {"huge": (1e9, 1e8), "tiny": (0, 1e-12)})
    export(saved(model, tmp_path / "model"), tmp_path / "out", "onnx")
    x = parity.pictures(model, 16)
    graph = int8_graph.Int8Graph(onnx.load(tmp_path / "out/model.onnx"), [x], typical=False)
    halved = int8_graph.session_of(graph.build(dict.fromkeys(graph.nodes, "fp16 weights")))
    right, (found,) = model.logits(x).numpy(), halved.run(["logits"], {"images": x.numpy()})
    assert (abs(found - right) < 0.1 * right.std(axis=0)).all()


@pytest.mark.slow
def test_a_run_and_a_probe_on_plain_folders_have_their_score_and_images(trained, tmp_path):
    rng, rows = np.random.default_rng(0), ["file,thickness,wear"]
    train, val, table = tmp_path / "train", tmp_path / "val", tmp_path / "labels.csv"
    for folder in (train, val):
        folder.mkdir()
        for i in range(24):
            pixels = rng.integers(0, 256, (4, 4, 3), "u1")
            Image.fromarray(pixels).resize((16, 16)).save(folder / f"{folder.name}{i}.png")
            rows.append(f"{folder.name}{i}.png,{90 * pixels.mean():.2f},{pixels.std() / 1e5:.7f}")
    table.write_text("\n".join(rows))
    flags, recipe = {"labels": table, "label_column": "thickness,wear"}, "finetune/vit_b"
    more = [f"data.{key}={value}" for key, value in (flags | {"val": val}).items()]
    run = sslvit.train(recipe, tiny(train, tmp_path / "run", *more, "train.steps=1", recipe=recipe))
    sslvit.score_probe(trained, train, val, save=tmp_path / "probe", workers=0, **flags)

    export(run, tmp_path / "out")
    card, score = (tmp_path / "out/README.md").read_text(), RunFolder(run).best_checkpoint().score
    assert f"RMSE {score['rmse']:.4g}, the mean over 2 targets." in card
    assert f'    "wear": {score["per_target"]["wear"]["rmse"]:.4g}\n' in card
    assert "%" not in card

    for folder, origin in ((val, "real images"), (train, "training images")):
        for model in (run, tmp_path / "probe"):
            assert check_images.choose(load_backbone(model), locate(model), None).origin == origin
        shutil.rmtree(folder)
