import json
import math

import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import balanced_accuracy_score, recall_score, roc_auc_score
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import sslvit
from sslvit.data.sources.opening import open_data
from sslvit.evaluation import labels, linear_probe, logistic
from sslvit.evaluation.examples import Examples
from support import answering, labelled, launch, write_images

CPU = torch.device("cpu")


def fitted(x, y, heads=None):
    return linear_probe.fit(Examples(labelled(y), x), heads or {"all": slice(None)}, CPU)


@pytest.mark.parametrize(
    ("c", "dtype", "samples"),
    [(0.003, torch.float64, 1797), (1, torch.float32, 1797), (1, torch.float64, 50)],
)
@pytest.mark.parametrize("most_copied", [0, 1e9])
def test_the_fit_is_scikit_learns(monkeypatch, c, dtype, samples, most_copied):
    monkeypatch.setattr(logistic, "MOST_COPIED", most_copied)
    monkeypatch.setattr(logistic, "_LOGITS_AT_ONCE", 700 * 1024)
    x, y = (each[:samples] for each in load_digits(return_X_y=True))  # some pixels are constant
    features, standard = torch.tensor(x, dtype=dtype), StandardScaler().fit_transform(x)
    problem = logistic.LogisticProblem(
        features, torch.tensor(y), labelled(y).task, standardize=True
    )
    used = np.stack([np.full(samples, True), np.arange(samples) % 4 > 0], axis=1)
    ours = problem.on_features(problem.fit(c, torch.tensor(used), None, 1e-7)).logits(features)
    for logits, rows in zip(ours.split(10, dim=1), used.T, strict=True):
        theirs = LogisticRegression(C=c, tol=1e-8, max_iter=5000).fit(standard[rows], y[rows])
        assert np.abs(logits.softmax(dim=1).numpy() - theirs.predict_proba(standard)).max() < 0.02


@pytest.mark.slow
@pytest.mark.parametrize(("samples", "spread"), [(400, 0), (1500, 2)])
def test_the_probe_is_no_worse_than_a_tuned_scikit_learn(samples, spread):
    rng = np.random.default_rng(0)
    y = rng.integers(0, 8, samples + 20_000)
    x = 0.3 * rng.normal(size=(8, 60))[y] + rng.normal(size=(len(y), 60))
    x = (x + rng.normal(size=(len(y), 3)) @ rng.normal(size=(3, 60))) * np.logspace(0, spread, 60)
    pipeline = make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000))
    search = GridSearchCV(pipeline, {"logisticregression__C": np.logspace(-3, 2, 6)})
    theirs = search.fit(x[:samples], y[:samples]).score(x[samples:], y[samples:])

    bank, queries = torch.tensor(x).float().split([samples, 20_000])
    probe, val = fitted(bank, y[:samples]), labelled(y[samples:])
    (answers,) = probe.predict(Examples(val, queries))
    assert val.score(answers).to_json()["top1"] / 100 > theirs - 0.005
    assert 0.4 < theirs < 0.95
    assert probe.settings()["held_out_top1"] == pytest.approx(100 * theirs, abs=6)
    assert val.task.with_diagnostics(val.score(answers), answers, val.labels).ece < 0.05


def test_the_head_that_sees_more_wins_only_when_that_helps():
    torch.manual_seed(0)
    y = torch.arange(300) % 3
    signal, noise = torch.eye(3)[y] + 0.4 * torch.randn(300, 3), torch.randn(300, 100)
    for x, width, winner in (([signal, noise], 3, "one"), ([noise, signal], 100, "both")):
        heads = {"one": slice(width), "both": slice(None)}
        assert fitted(torch.cat(x, dim=1), y, heads).settings()["head"] == winner


def test_one_image_per_class_still_gives_an_answer():
    probe = fitted(torch.eye(3), [0, 1, 2])
    assert probe.linear.logits(torch.eye(3)).argmax(dim=1).tolist() == [0, 1, 2]
    assert probe.settings()["held_out_top1"] is None


def test_a_probe_that_never_errs_is_sure_but_not_certain():
    torch.manual_seed(0)
    y = torch.arange(60) % 6
    x, unseen = torch.eye(6, 20)[y] + 0.05 * torch.randn(2, 60, 20)
    confidence = fitted(x, y).linear.logits(unseen).softmax(dim=1).amax(dim=1)
    assert 0.95 < confidence.mean() < 0.999


@pytest.mark.slow
def test_two_ranks_give_the_same_score_and_val_never_decides(trained, shards, tmp_path, unseen):
    val = write_images(tmp_path / "val", {"ant": 21, "cat": 20}, seed=1)
    flags = ["--image-size", 128, "--precision", "fp32", "--json", tmp_path / "probe.json"]
    launch(2, "sslvit.probe", trained, "--train", shards, "--val", val, *flags)
    alone, other = (
        sslvit.score_probe(trained, shards, each, image_size=128, precision="fp32")
        for each in (val, unseen)
    )
    assert json.loads((tmp_path / "probe.json").read_text()) == alone
    assert alone["samples"] == 41
    assert all(alone[key] == other[key] for key in ("head", "standardized", "c", "held_out_top1"))


def test_a_label_fraction_is_stratified_nested_and_the_same_however_stored(
    trained, images, shards, unseen
):
    def chosen(data, fraction, seed=0):
        return set(labels.labelled(open_data(data), seed=seed).fraction(fraction).source.keys())

    half = chosen(images, 0.5)
    assert sorted(key[:3] for key in half) == ["ant"] * 10 + ["bee"] * 8 + ["cat"] * 8
    assert chosen(shards, 0.5) == half != chosen(images, 0.5, seed=1)
    assert len(chosen(images, 0.001)) == 3
    assert chosen(images, 0.2) < half
    assert sslvit.score_knn(trained, shards, unseen, label_fraction=0.5)["train_samples"] == 26
    with pytest.raises(sslvit.InputError, match="above 0 and at most 1"):
        sslvit.score_probe(trained, shards, unseen, label_fraction=10)


def test_accuracies_equal_scikit_learns_and_wilsons_formula():
    torch.manual_seed(0)
    truth = torch.tensor([0] * 70 + [2] * 20 + [6] * 10)
    scores = torch.eye(7)[truth] + torch.rand(100, 7) * 2
    val, first = labelled(truth), scores.argmax(dim=1)
    result = val.score(val.task.predict(scores)).to_json()
    assert (result["metric"], result["score"]) == ("top1", result["top1"])
    assert val.task.chance(None, truth) == 70
    areas = [roc_auc_score(truth == i, scores.softmax(dim=1)[:, i]) for i in (0, 2, 6)]
    assert result["auroc"] == pytest.approx(100 * np.mean(areas))
    with pytest.warns(UserWarning, match="classes not in y_true"):
        assert result["balanced"] == pytest.approx(100 * balanced_accuracy_score(truth, first))
    recalls = 100 * recall_score(truth, first, labels=[0, 2, 6], average=None)
    assert [each["top1"] for each in result["per_class"].values()] == pytest.approx(recalls)
    p, z = result["top1"] / 100, 1.96
    margin = z * math.sqrt(p * (1 - p) / 100 + z**2 / 40_000)
    wilson = [100 * (p + z**2 / 200 + side * margin) / (1 + z**2 / 100) for side in (-1, 1)]
    assert result["top1_interval"] == pytest.approx(wilson, abs=0.01)


def test_the_balanced_interval_covers_the_truth_as_often_as_it_says():
    torch.manual_seed(0)
    truth, recall = torch.tensor([0] * 200 + [1] * 15), torch.tensor([0.9, 0.5])
    covered, val = 0, labelled(truth)
    for _ in range(200):
        answers = torch.where(torch.rand(215) < recall[truth], truth, 1 - truth)
        low, high = val.score(answering(val, answers)).to_json()["balanced_interval"]
        covered += low < 70 < high
    assert 182 <= covered < 200


def test_too_many_classes_are_refused_before_any_image_is_embedded(trained, shards, monkeypatch):
    monkeypatch.setattr(linear_probe, "MAX_CLASSES", 2)
    monkeypatch.delattr("sslvit.features.extraction.Extractor.run")
    with pytest.raises(sslvit.InputError, match="3 classes, and a linear probe takes at most 2"):
        sslvit.score_probe(trained, shards, shards)
    with pytest.raises(sslvit.InputError, match="use sslvit knn"):
        sslvit.compare([trained], shards, shards)
