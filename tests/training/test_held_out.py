"""What a run scores, calibrates on and chooses its best checkpoint by."""

import json
import shutil

import numpy as np
import pytest

import sslvit
from sslvit.run import datasets
from sslvit.runtime.run_folder import RunFolder, read_state
from support import checks, labelled, picture, tiny, train_until, write_images

TUNE, MAE = "cifar/finetune_vit", "cifar/mae_vit"


def tuning(data, out, *more):
    return tiny(data, out, "optim.name=adamw", *more, recipe=TUNE)


def last_state(run):
    return read_state(RunFolder(run).latest_checkpoint())


@pytest.fixture
def leaky(images, tmp_path):
    """Fifteen new images, and four that are copies."""
    val = write_images(tmp_path / "val", {"ant": 5, "bee": 5, "cat": 5}, seed=1)
    for i in range(4):
        shutil.copy(images / "ant" / f"{i}.png", val / "ant" / f"copy{i}.png")
    return val


@pytest.mark.parametrize(("recipe", "name"), [(TUNE, "val.json"), (MAE, "knn.json")])
def test_a_runs_score_leaves_out_leaks_unless_they_are_kept(images, leaky, tmp_path, recipe, name):
    settings = tiny(images, tmp_path / "run", f"data.val={leaky}", "train.steps=2", recipe=recipe)
    score = json.loads((sslvit.train(recipe, settings) / name).read_text())
    assert (score["samples"], score["leaks"]["left_out"]) == (15, 4)
    assert ["ant/copy0.png", "ant/0.png"] in score["leaks"]["pairs"]
    run = sslvit.train(recipe, [*settings, "data.keep_leaks=true"])
    assert json.loads((run / name).read_text())["samples"] == 19


@pytest.mark.parametrize("recipe", [TUNE, MAE])
def test_the_training_set_is_refused_as_val_before_any_step(images, tmp_path, recipe):
    with pytest.raises(sslvit.InputError, match=r"data\.keep_leaks=true"):
        sslvit.train(recipe, tiny(images, tmp_path / "run", f"data.val={images}", recipe=recipe))
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_a_classifier_that_learned_noise_is_not_sure_of_new_images(tmp_path):
    for i in range(160):
        folder = tmp_path / ("new" if i >= 100 else "train") / str(i % 2)
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"{i}.png").write_bytes(picture(i))
    by_heart = ["crop_area=[1,1]", "flip=false", "rand_augment=null", "label_smoothing=0"]
    by_heart += ["mixup=0", "cutmix=0", "erase_prob=0"]
    more = [f"objective.{each}" for each in by_heart] + ["train.steps=300", "train.batch_size=20"]
    run = sslvit.train(TUNE, tuning(tmp_path / "train", tmp_path / "run", *more))
    assert last_state(run)["data_samples"] == 80

    learned = sslvit.predict(run, tmp_path / "train")
    assert np.mean([key.startswith(name) for key, name, _ in learned]) > 0.8
    assert np.mean([row[2] for row in sslvit.predict(run, tmp_path / "new")]) < 0.7


@pytest.mark.parametrize(("counts", "more"), [(9, ["data.calibration_fraction=0"]), (1, [])])
def test_every_label_is_trained_on_if_asked_or_if_none_can_be_spared(tmp_path, counts, more):
    data = write_images(tmp_path / "data", {"ant": counts, "bee": counts})
    run = sslvit.train(TUNE, tuning(data, tmp_path / "run", "train.steps=2", *more))
    assert last_state(run)["data_samples"] == 2 * counts


def test_a_classifier_of_rare_classes_keeps_its_metric_when_val_changes(images, tmp_path):
    lopsided = write_images(tmp_path / "lopsided", {"ant": 20, "bee": 3, "cat": 3}, seed=1)
    even = write_images(tmp_path / "even", {"ant": 4, "bee": 4, "cat": 4}, seed=2)
    train_until(5, TUNE, tuning(images, tmp_path / "run", f"data.val={lopsided}"))
    run = sslvit.train(TUNE, tuning(images, tmp_path / "run", f"data.val={even}"))
    score = json.loads((run / "val.json").read_text())
    assert (score["metric"], score["score"], score["samples"]) == (
        "balanced",
        score["balanced"],
        12,
    )


def test_subfolders_choose_the_best_checkpoint_only_if_they_are_named(images, trained, tmp_path):
    for name, more in {"dates": [], "classes": [f"data.labelled={images}"]}.items():
        more = [f"backbone.weights={trained}", "train.steps=2", *more]
        run = sslvit.train(MAE, tiny(images, tmp_path / name, *more))
        named = name == "classes"
        assert ("knn" in checks(run)[0], RunFolder(run).best.exists()) == (named, named)


def test_a_run_keeps_the_rules_that_it_began_with(images, trained, tmp_path, monkeypatch):
    tuned = tuning(images, tmp_path / "tuned")
    continued = tiny(images, tmp_path / "continued", f"backbone.weights={trained}")
    with monkeypatch.context() as patch:
        patch.setattr(datasets, "RULES", 1)
        train_until(5, TUNE, tuned)
        train_until(5, MAE, continued)
    assert last_state(sslvit.train(TUNE, tuned))["data_samples"] == 53
    assert RunFolder(sslvit.train(MAE, continued)).best.exists()


def test_a_runs_own_knn_is_that_of_the_command(images, unseen, tmp_path):
    run = sslvit.train(
        "mae_vit_b", tiny(images, tmp_path, f"data.val={unseen}", recipe="mae_vit_b")
    )
    whole, cropped = (
        sslvit.score_knn(run, images, unseen, crop=crop, precision="fp32")["auroc"]
        for crop in (False, True)
    )
    assert json.loads((run / "knn.json").read_text())["auroc"] == whole != cropped


@pytest.mark.parametrize(
    ("images", "per_group", "held"), [(200, 1, 40), (200_000, 4, 1000), (200, 100, 0)]
)
def test_calibration_takes_a_fifth_or_a_thousand_but_never_half(images, per_group, held):
    every = labelled(np.arange(images) % 10, np.arange(images) // per_group)
    assert datasets._calibration_mask(every, 0.2).sum() == pytest.approx(held, rel=0.1)
