"""From masks to a shipped model: `fit`, `predict` and `export`."""

import json
import re
import shutil
import tracemalloc

import numpy as np
import pytest
import tifffile
import timm
import torch
from PIL import Image
from safetensors.torch import load_file

import sslvit
from ranks import Ranks
from sslvit.api import inference
from sslvit.api.opening import open_split
from sslvit.data.sources import large_scenes
from sslvit.data.sources.opening import open_data
from sslvit.evaluation import mask_files
from sslvit.features.speed import Machine
from sslvit.interchange.load import load_backbone
from sslvit.jobs.fit import mask_plan, mask_survey, pseudo_masks
from sslvit.jobs.fit.mask_survey import MaskSurvey, by_rarest_class
from sslvit.jobs.fit.plan import Training
from sslvit.jobs.planning import LabelCosts, Measurements, ModelCost
from sslvit.run import budget
from support import cracked, shrunk, tiny

RECIPE = "finetune/segment"


@pytest.fixture(scope="module")
def parts(tmp_path_factory):
    root = tmp_path_factory.mktemp("parts")
    cracked(root / "train", 14)
    cracked(root / "val", 6, seed=1)
    return root


def masks(root):
    return [root / "train/masks", root / "val/masks"]


def finetune(root, out, *more):
    labels = f"data.masks={json.dumps(list(map(str, masks(root))))}"
    settings = tiny(root / "train/images", out, labels, "optim.lr=2e-4", *more, recipe=RECIPE)
    return sslvit.train(RECIPE, settings)


@pytest.fixture(scope="module")
def segmenter(parts, tmp_path_factory):
    more = f"data.val={parts / 'val/images'}", "train.steps=60", "train.report=true"
    return finetune(parts, tmp_path_factory.mktemp("segmenter"), *more, "train.validate_every=30")


def answers(model, images):
    return {key: mask for key, mask, _ in sslvit.predict(model, images, precision="fp32")}


@pytest.mark.slow
def test_it_finds_cracks_that_are_thinner_than_a_patch(segmenter, parts, tmp_path):
    file = tmp_path / "score.json"
    sslvit.predict(segmenter, parts / "val/images", masks=parts / "val/masks", json=file)
    score = json.loads(file.read_text())
    assert (score["regions"]["found"], score["per_class"]["1"]["dice"] > 80) == (100, True)
    assert score["regions"]["false_per_image"] < 1
    page = (segmenter / "report.html").read_text()
    assert all(
        each in page for each in ("regions were found", "What it trains on", "Validation mIoU")
    )


@pytest.mark.slow
def test_ranks_share_the_images_and_write_the_same_masks(segmenter, parts, tmp_path):
    images = shutil.copytree(parts / "val/images", tmp_path / "images")
    (images / "broken.png").write_bytes(b"no image")
    Ranks(2, "predict", segmenter, images, tmp_path / "out", "--precision", "fp32").end()
    expected = answers(segmenter, images)
    assert expected.pop("broken.png") is None
    written = {file.name: np.asarray(Image.open(file)) for file in (tmp_path / "out").iterdir()}
    np.testing.assert_equal(written, expected)


@pytest.mark.slow
def test_two_ranks_train_it(parts, tmp_path):
    more = f"data.masks={parts / 'train/masks'}", "train.steps=2", "train.loss_batch_size=5"
    settings = tiny(
        parts / "train/images", tmp_path / "run", *more, "data.workers=1", recipe=RECIPE
    )
    assert "Done" in Ranks(2, "finetune", "--config", RECIPE, *settings).end()


@pytest.mark.slow
@pytest.mark.parametrize("is_large", [False, True])
def test_a_geotiffs_mask_keeps_its_place_and_its_nodata(segmenter, tmp_path, monkeypatch, is_large):
    monkeypatch.setattr(large_scenes, "LARGE", 100 if is_large else 10**9)
    scene = np.full((300, 40, 3), 90, np.uint8)
    scene[280], scene[:20] = 200, 0
    geo = {33550: (10.0, 10.0, 0.0), 33922: (0.0, 0.0, 0.0, 5e5, 4.2e6, 0.0)}
    tags = [(code, "d", len(values), values, True) for code, values in geo.items()]
    tags += [(34735, "H", 8, (1, 1, 0, 1, 3072, 0, 1, 32633), True), (42113, "s", 0, "0", True)]
    (tmp_path / "in").mkdir()
    tifffile.imwrite(tmp_path / "in/a.b.tif", scene, extratags=tags, compression="zlib")
    predictor = inference.predict(segmenter, tmp_path / "in").predictor
    predictor.run()
    mask_files.write(tmp_path / "out", predictor.masks)
    with tifffile.TiffFile(tmp_path / "in/a.b.tif") as given:
        place = given.geotiff_metadata
    with tifffile.TiffFile(tmp_path / "out/a.b.tif") as written:
        assert written.geotiff_metadata == place
        mask, nodata = written.asarray(), written.pages.first.nodata
    assert (mask.shape, nodata) == ((300, 40), 255)
    assert (mask[:20] == 255).all() and not mask[40:270].any() and mask[280].mean() > 0.8


@pytest.mark.slow
def test_a_large_scene_is_never_whole_in_memory(segmenter, tmp_path, monkeypatch):
    monkeypatch.setattr(large_scenes, "LARGE", 1000)
    (tmp_path / "in").mkdir()
    scene = np.full((12_000, 200, 3), 90, np.uint8)
    tifffile.imwrite(tmp_path / "in/scene.tif", scene, tile=(64, 64), compression="zlib")
    predictor = inference.predict(segmenter, tmp_path / "in", image_size=128).predictor
    monkeypatch.setattr(tifffile.TiffPageSeries, "asarray", _refusing_scenes(scene.shape))
    tracemalloc.start()
    predictor.run()
    mask_files.write(tmp_path / "out", predictor.masks)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < scene.nbytes
    assert tifffile.imread(tmp_path / "out/scene.tif").shape == scene.shape[:2]


def _refusing_scenes(shape, asarray=tifffile.TiffPageSeries.asarray):
    def checked(series, **options):
        assert series.shape != shape
        return asarray(series, **options)

    return checked


@pytest.mark.slow
@pytest.mark.parametrize("zoom", [1, 0.6, 1.7])
def test_the_onnx_export_and_its_card_give_the_same_masks(segmenter, parts, tmp_path, zoom):
    model = shutil.copytree(segmenter / "checkpoints/last/backbone", tmp_path / "model")
    config = json.loads((model / "config.json").read_text())
    config["sslvit"] |= {"zoom": zoom, "min_region": 1 if zoom == 1 else 19}
    (model / "config.json").write_text(json.dumps(config))
    images = shutil.copytree(parts / "val/images", tmp_path / "images")
    Image.open(next(images.iterdir())).crop((0, 0, 30, 7)).save(images / "small.png")

    assert sslvit.export(model, tmp_path / "onnx") < 1e-4
    (code,) = re.findall(r"```python\n(.*?)```", (tmp_path / "onnx/README.md").read_text(), re.S)
    exec(code.replace("FOLDER", str(tmp_path / "onnx")), card := {})
    shipped = answers(tmp_path / "onnx", images)
    for key, mask in answers(model, images).items():
        assert (mask != shipped[key]).sum() <= 1
        assert (mask != card["answer"](images / key)).sum() <= 1


@pytest.mark.slow
def test_timm_gets_the_tuned_backbone_alone(segmenter, tmp_path):
    sslvit.export(segmenter, tmp_path / "timm", "timm")
    net = timm.create_model(f"local-dir:{tmp_path / 'timm'}", pretrained=True)
    torch.testing.assert_close(net.state_dict(), load_backbone(segmenter).net.state_dict())
    assert not load_backbone(tmp_path / "timm").spec.classes
    with pytest.raises(sslvit.InputError, match="--int8 does not take a decoder"):
        sslvit.export(segmenter, tmp_path / "int8", int8=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    "backbone",
    [
        shrunk("cifar/simmim_swin")[:5],
        [f"backbone.{key}=null" for key in ("patch_size", "width", "depth", "heads")],
    ],
    ids=["swin", "resnet"],
)
def test_other_backbones_learn_five_bands_and_export(tmp_path, backbone):
    cracked(tmp_path / "train", 8, bands=5)
    cracked(tmp_path / "val", 2, seed=1, bands=5)
    name = "swin_tiny_patch4_window7_224" if len(backbone) == 5 else "test_resnet"
    more = *backbone, f"backbone.name={name}", "backbone.image_size=32", "train.steps=2"
    run = finetune(tmp_path, tmp_path / "run", *more)
    assert load_backbone(run).spec.channels == 5
    assert sslvit.export(run, tmp_path / "onnx") < 1e-4
    assert [mask.shape for mask in answers(run, tmp_path / "val/images").values()] == [(40, 48)] * 2


@pytest.mark.slow
def test_fit_holds_some_out_then_learns_all_and_tests_again(
    untimed, runs, start, parts, tmp_path, monkeypatch
):
    monkeypatch.setattr(budget, "fit_to_minutes", lambda *_: 60)
    images, options = (
        parts / "train/images",
        {"start": start, "out": tmp_path, "masks": masks(parts)},
    )
    result = sslvit.fit(images, **options)
    (first, some), (last, everything) = runs
    assert (len(everything), len(some) + result["proof"]["samples"]) == (14, 14)
    assert last.backbone.weights.startswith(first.output_dir)
    assert (result["metric"], result["winner"], result["steps"]) == ("miou", "finetuned", 120)
    assert result["score"]["regions"]["found"] == 100
    assert load_backbone(tmp_path / "model").decoder
    assert "regions were found" in (tmp_path / "report.html").read_text()

    again = sslvit.fit(images, val=parts / "val/images", **options)
    assert (len(runs), again["proof"]["samples"], again["verdict"]) == (2, 6, "better")


@pytest.mark.slow
def test_the_second_run_learns_the_pool_but_no_val_image(
    untimed, runs, start, tmp_path, monkeypatch
):
    monkeypatch.setattr(mask_survey, "_SPARSE", 1.1)
    data, val = cracked(tmp_path / "data", 64), cracked(tmp_path / "val", 4, seed=1)
    for i in range(8, 64):
        (data / f"masks/0-{i}.png").unlink()
    shutil.copy(val / "images/1-0.png", data / "images/copy.png")
    options = {"masks": [data / "masks", val / "masks"], "start": start, "out": tmp_path / "job"}
    sslvit.fit(data / "images", val=val / "images", **options)
    assert len(runs[0][1]) < 8
    assert runs[1][1] == {f"0-{i}.png" for i in range(64)}

    stored = pseudo_masks.PseudoMasks(**load_file(tmp_path / "job/pool/masks.safetensors"))
    keys, teacher = open_data(data / "images").keys(), tmp_path / "job/folds/1"
    expected = {key: mask for key, mask, _ in sslvit.predict(teacher, data / "images")}
    for number, sample in enumerate(stored.samples.tolist()):
        np.testing.assert_array_equal(stored.mask(number), expected[keys[sample]])

    shutil.copy(data / "images/0-20.png", val / "images/1-1.png")  # which the pool has held
    again = sslvit.fit(data / "images", val=val / "images", **options)
    assert (len(runs), again["proof"]["left_out"], again["images"]) == (2, 1, 64)


def test_faulty_masks_are_named_before_training(start, tmp_path, capsys):
    cracked(tmp_path / "train", 8)
    cracked(tmp_path / "val", 3, seed=1)
    mask = np.array(Image.open(tmp_path / "val/masks/1-2.png"))
    mask[:2, :2] = 2
    Image.fromarray(mask).save(tmp_path / "val/masks/1-2.png")
    Image.new("L", (48, 20)).save(tmp_path / "val/masks/1-0.png")
    sets = tmp_path / "train/images", None, tmp_path / "val/images"
    with pytest.raises(sslvit.InputError, match=r"1-2\.png in .* has the class 2, which no mask"):
        sslvit.fit(*sets, start=start, masks=masks(tmp_path), out=tmp_path / "job")
    assert "48 x 20, and its image is 48 x 40" in " ".join(capsys.readouterr().err.split())
    with pytest.raises(sslvit.InputError, match="has the class 2"):
        finetune(tmp_path, tmp_path / "run", f"data.val={sets[2]}")
    with pytest.raises(sslvit.InputError, match="--small does not take masks"):
        sslvit.fit(sets[0], start=start, masks=masks(tmp_path), small=True, out=tmp_path / "job")
    assert not (tmp_path / "job").exists()


def planned(survey, seconds=1200):
    sizes = [ModelCost((n, n), 1, 1, 1, 20 * (224 / n) ** 2) for n in (224, 168, 140, 112, 84)]
    costs = LabelCosts(100, 0, 32, 0.005, 2, 64, 0.05)
    measured = Measurements(Machine(1, 2, True, 0), 20, 100, False, 0.005, sizes, sizes, costs)
    return mask_plan.plan(survey, Training(6, "", 2, 14, 0, 101**2), measured, seconds)


def test_the_regions_and_the_time_choose_the_zoom_and_the_window():
    cracks = planned(MaskSurvey((2000, 3000), 2, 40, True, False))
    assert (cracks.zoom, cracks.trained.image_size, cracks.is_sparse) == (1, (84, 84), True)
    streets = MaskSurvey((360, 480), 3, 480, False, False)
    assert [planned(streets, s).trained.image_size[0] for s in (100, 1200, 9000)] == [112, 168, 224]
    lungs = planned(MaskSurvey((2240, 2000), 300, 1500, False, True, 180), 9000)
    assert (lungs.zoom, lungs.with_symmetries(True, True, {}).flip) == (0.1, False)
    assert planned(MaskSurvey((64, 64), 20, 64, False, False), 9000).zoom == 3.5


def survey_of(root):
    split = open_split(open_data(root / "images"), None, {"masks": root / "masks"}, 0, None)
    return MaskSurvey.of(by_rarest_class(split.train))


def test_the_survey_finds_the_one_crack_among_clean_parts_and_stains(tmp_path, monkeypatch):
    monkeypatch.setattr(mask_survey, "_MOST_PIXELS", 1)
    first, *others = sorted((cracked(tmp_path, 30) / "masks").iterdir())
    for file in others:
        Image.new("L", (48, 40)).save(file)
    mask = np.zeros((40, 48), np.uint8)
    mask[3, :20] = mask[20:, 28:] = 1
    Image.fromarray(mask).save(first)
    assert survey_of(tmp_path).thinnest < 3


def test_no_band_of_a_colour_is_nodata():
    assert mask_files.Legend.of(["#000000", "#ff00fe"]).nodata == 253


def test_the_survey_measures_regions_and_sees_left_and_right(tmp_path):
    cracked(tmp_path, 6)
    mask = np.zeros((40, 48), np.uint8)
    mask[5:35, 4:10], mask[5:35, 36:44] = 1, 2
    for file in (tmp_path / "masks").iterdir():
        Image.fromarray(mask).save(file)
    assert survey_of(tmp_path) == MaskSurvey((40, 48), 5.0, 30, False, True, 180)
