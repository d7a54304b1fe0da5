"""An objective, a backbone family, an image format and a task each take one file and no line."""

import itertools
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import timm
from PIL import Image
from sklearn.neighbors import KNeighborsRegressor

import sslvit
from sslvit import objectives, tasks
from sslvit.api import scoring
from sslvit.backbones import families
from sslvit.data.images import files, formats
from sslvit.data.packing.pack import pack
from sslvit.interchange import saving
from sslvit.interchange.export import export
from sslvit.interchange.load import load_backbone
from sslvit.runtime import plugins
from sslvit.runtime.run_folder import RunFolder
from support import losses, metrics, saved_tensors, tiny, train_until

FINETUNE = "cifar/finetune_vit"


@pytest.fixture(autouse=True)
def additions(monkeypatch):
    """As if the files in `additions` lay in the package's folders."""
    caches, added = (plugins.discover, formats.available, files.known_extensions), []
    for package in (objectives, families, formats, tasks):
        folder = Path(__file__).parent / "additions" / package.__name__.rpartition(".")[2]
        monkeypatch.setattr(package, "__path__", [*package.__path__, str(folder)])
        added += [f"{package.__name__}.{file.stem}" for file in folder.glob("*.py")]
    for cache in caches:
        cache.cache_clear()
    yield
    for cache in caches:
        cache.cache_clear()
    for name in added:
        sys.modules.pop(name, None)


def test_an_objective_whose_frozen_model_is_referred_to_and_never_saved(shards, trained, tmp_path):
    teacher, recipe = shutil.copytree(trained, tmp_path / "teacher"), tmp_path / "mimic.yaml"
    recipe.write_text(f"objective: {{name: mimic, teacher: {teacher}}}")
    overrides = [each for each in tiny(shards, tmp_path / "run") if "objective." not in each]
    train_until(6, recipe, overrides)
    run = sslvit.train(recipe, overrides)
    assert losses(run)[-1] < losses(run)[0] / 2
    saved = saved_tensors(RunFolder(run).latest_checkpoint())
    assert set(saved["objective.safetensors"]) == {"head.weight", "head.bias"}
    assert not any("teacher" in name for name in saved["optimizer.safetensors"])

    shutil.rmtree(RunFolder(teacher).checkpoint(12))
    with pytest.raises(sslvit.InputError, match=r"objective\.teacher holds another model"):
        sslvit.train(recipe, overrides)


def test_a_family_pretrains_fine_tunes_and_exports_and_is_refused_what_it_lacks(shards, tmp_path):
    recipe, beit = "cifar/simmim_vit", "backbone.name=beit_base_patch16_224"
    more = [beit, "backbone.pool=cls", "train.report=true", "train.steps=3"]
    more.append("train.resolutions=null")
    run = sslvit.train(recipe, tiny(shards, tmp_path / "run", *more, recipe=recipe))
    more = [f"backbone.weights={run}", "backbone.pool=cls", "train.steps=3"]
    tuned = sslvit.train(FINETUNE, tiny(shards, tmp_path / "tuned", *more, recipe=FINETUNE))
    assert export(tuned, tmp_path / "out") < 1e-5
    model = timm.create_model(f"local-dir:{tmp_path / 'out'}", pretrained=True)
    assert (type(model).__name__, model.num_classes) == ("Beit", 3)
    with pytest.raises(sslvit.InputError, match=r"a BEiT needs them all\. Use SimMIM"):
        sslvit.train("cifar/mae_vit", tiny(shards, tmp_path / "mae", beit))
    with pytest.raises(sslvit.InputError, match="transformers has no BEiT"):
        export(run, tmp_path / "other", "transformers")


def test_an_image_format_is_read_from_folders_and_shards(images, trained, tmp_path):
    for path in images.rglob("*.png"):
        (tmp_path / "targa" / path.parent.name).mkdir(parents=True, exist_ok=True)
        Image.open(path).save(tmp_path / "targa" / path.parent.name / f"{path.stem}.tga")
    pack(tmp_path / "targa", tmp_path / "packed")
    expected = sslvit.embed(trained, images)["features"]
    for data in ("targa", "packed"):
        found = sslvit.embed(trained, tmp_path / data)
        np.testing.assert_allclose(found["features"][found["keys"].argsort()], expected, atol=1e-5)


@pytest.fixture
def graded(tmp_path):
    """Train and val, in which the grade is the brightness."""
    rng = np.random.default_rng(0)
    for side, grade, i in itertools.product(("train", "val"), range(4), range(8)):
        (folder := tmp_path / side / f"grade {grade}").mkdir(parents=True, exist_ok=True)
        pixels = rng.integers(0, 100, (4, 4, 3)) + 50 * grade
        Image.fromarray(pixels.astype(np.uint8)).resize((16, 16)).save(folder / f"{i}.png")
    return tmp_path / "train", tmp_path / "val"


def test_a_task_with_its_own_head_is_scored_saved_and_exported(trained, graded, tmp_path):
    options = {"crop": True, "precision": "fp32"}
    bank, queries = (sslvit.embed(trained, data, precision="fp32") for data in graded)
    vote = KNeighborsRegressor(5, metric="cosine", weights=lambda d: np.exp(-d / 0.07))
    errors = (
        vote.fit(bank["features"], bank["labels"]).predict(queries["features"]) - queries["labels"]
    )
    result = sslvit.score_knn(trained, *graded, k=5, **options)
    assert (result["metric"], result["score"]) == ("mse", pytest.approx(np.mean(errors**2), 1e-3))

    probe = scoring.score_probe(trained, *graded, save=tmp_path / "probe", **options)
    assert "%" not in probe.describe().replace("95%", "")
    rows = sslvit.predict(tmp_path / "probe", graded[1], precision="fp32")
    errors = np.float32([row[1] for row in rows]) - queries["labels"]
    assert probe.result.score.value == pytest.approx(np.mean(errors**2), rel=1e-2)
    assert probe.result.score.value < np.var(queries["labels"]) / 2
    assert export(tmp_path / "probe", tmp_path / "out") < 1e-5


def test_a_lower_error_wins_a_comparison_and_the_best_checkpoint(trained, graded, tmp_path):
    blind = load_backbone(trained)
    blind.net.patch_embed.proj.weight.data.zero_()
    saving.save(blind, tmp_path / "blind", [])
    rows = sslvit.compare([tmp_path / "blind", trained], *graded)["models"]
    assert rows[1]["scores"][-1]["score"] < rows[0]["scores"][-1]["score"]
    assert rows[1]["scores"][-1]["verdict"] == "better"

    more = [f"data.val={graded[1]}", f"backbone.weights={trained}", "train.validate_every=2"]
    more += ["train.report=true", "optim.lr=0.003"]
    tuned = sslvit.train(FINETUNE, tiny(graded[0], tmp_path / "tuned", *more, recipe=FINETUNE))
    errors = [line["val_mse"] for line in metrics(tuned) if "val_mse" in line]
    assert RunFolder(tuned).best_checkpoint().score["mse"] == min(errors) < max(errors)
    assert "val_mse" in (tuned / "report.html").read_text()
