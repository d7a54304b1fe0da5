import csv
import json

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from scipy.stats import spearmanr
from sklearn import metrics as theirs
from sklearn.linear_model import Ridge
from sklearn.neighbors import KNeighborsRegressor

import sslvit
from ranks import Ranks
from sslvit.evaluation import linear_probe
from sslvit.evaluation.examples import Examples
from sslvit.run.config import load_config
from sslvit.runtime.run_folder import RunFolder
from sslvit.tasks import significance
from sslvit.tasks.regression import Regression
from support import assert_bit_identical, labelled, on_cpu_only, tiny, train_until, write_images

FEW = "finetune/few_labels"


def measured(truth, groups=None):
    truth = np.reshape(truth, (len(truth), -1)).astype(float)
    return labelled(truth, groups, Regression([f"t{i}" for i in range(truth.shape[1])], truth))


@pytest.fixture(scope="module")
def parts(tmp_path_factory):
    """A thickness in the thousands shows as red, and a wear in thousandths as green."""
    root, rng = tmp_path_factory.mktemp("parts"), np.random.default_rng(0)
    rows = ["file;patient;thickness;wear"]
    for side, count in (("train", 80), ("val", 40)):
        (root / side).mkdir()
        for i, (red, green) in enumerate(rng.random((count, 2))):
            pixels = rng.integers(0, 60, (4, 4, 3)) + 190 * np.array([red, green, 0.5])
            Image.fromarray(pixels.astype(np.uint8)).resize((16, 16)).save(
                root / side / f"{side}{i}.png"
            )
            wear = f"{green / 1000:.7f}" if i % 9 else ""
            rows.append(
                f"{side}{i}.png;{side}{i // 2};{5000 + 2000 * red:.2f};{wear}".replace(
                    ".", ","
                ).replace(",png", ".png")
            )
    (root / "t.csv").write_text("\n".join(rows))
    return (
        root / "train",
        root / "val",
        {"labels": root / "t.csv", "label_column": "thickness,wear"},
    )


def rmse(predicted, truth):
    return np.sqrt(np.nanmean((np.array(predicted, float) - truth) ** 2, axis=0))


def test_the_metrics_are_scikit_learns_and_scipys():
    rng = np.random.default_rng(0)
    truth = rng.integers(0, 5, (200, 2)) * np.array([1, 3])
    ours = truth + rng.normal(0, 1.2, truth.shape)
    figures = measured(truth).score(torch.tensor(ours)).figures
    columns = list(zip(truth.T, ours.T, strict=True))
    kappas = [
        theirs.cohen_kappa_score(
            t,
            p.round().clip(0, t.max()).astype(int),
            labels=range(t.max() + 1),
            weights="quadratic",
        )
        for t, p in columns
    ]
    assert figures == pytest.approx(
        {
            "rmse": theirs.root_mean_squared_error(truth, ours),
            "mae": theirs.mean_absolute_error(truth, ours),
            "r2": theirs.r2_score(truth, ours),
            "spearman": np.mean([spearmanr(*each).statistic for each in columns]),
            "qwk": np.mean(kappas),
        }
    )
    assert measured(truth / 7).score(torch.tensor(ours)).figures["qwk"] is None


def test_intervals_and_paired_tests_count_groups():
    rng, groups = np.random.default_rng(0), np.arange(600) // 20
    val, covered, alarms = measured(rng.normal(size=600), groups), 0, 0

    def model(error):
        return val.labels + torch.tensor(error * rng.normal(size=30)[groups])[:, None]

    for _ in range(100):
        low, high = val.score(model(2)).interval
        covered += low < 2 < high
        alarms += significance.paired_test(*(val.group_errors(model(2)) for _ in "ab")).p < 0.05
    assert covered >= 87
    assert alarms <= 10
    better, worse = ({"probe": val.group_errors(model(error))} for error in (0.5, 2))
    assert significance.compare(better, [worse]).verdict == "better"


def test_the_probe_is_ridge_regression_and_skips_missing_values():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(300, 20)) * rng.uniform(0.5, 3, 20)
    y = (x @ rng.normal(size=(20, 2)) + rng.normal(0, 6, (300, 2))) * [1000, 0.001] + [1e4, 0]
    y[::5, 1] = np.nan
    train = Examples(measured(y), torch.tensor(x).float())
    probe = linear_probe.fit(train, {"cls": slice(None)}, torch.device("cpu"))
    scaled = x / (x.std(axis=0) if probe.standardized else x.var(axis=0).mean() ** 0.5)
    for ours, column in zip(probe.predict(train)[0].T.numpy(), y.T, strict=True):
        known = ~np.isnan(column)
        ridge = Ridge(1 / probe.c).fit(scaled[known], column[known])
        np.testing.assert_allclose(ours, ridge.predict(scaled), atol=0.005 * np.nanstd(column))


def test_knn_is_scikit_learns(trained, parts):
    train, val, flags = parts
    flags = flags | {"label_column": "thickness", "precision": "fp32"}
    bank, queries = (sslvit.embed(trained, data, **flags) for data in (train, val))
    vote = KNeighborsRegressor(20, metric="cosine", weights=lambda d: np.exp(-d / 0.07))
    predicted = vote.fit(bank["features"], bank["labels"]).predict(queries["features"])
    result = sslvit.score_knn(trained, train, val, crop=True, **flags)
    assert (result["metric"], result["groups"]) == ("rmse", 20)
    assert result["score"] == pytest.approx(rmse(predicted, queries["labels"])[0], rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("head", ["linear", "attentive"])
def test_a_saved_probe_and_its_onnx_file_answer_in_the_targets_units(
    trained, parts, tmp_path, head
):
    train, val, flags = parts
    options = {"head": head, "save": tmp_path / "model", "precision": "fp32"}
    result = sslvit.score_probe(trained, train, val, **options, **flags)
    assert all(each["r2"] > 0.5 for each in result["per_target"].values())
    truth = sslvit.embed(trained, val, **flags)["labels"]
    sslvit.export(tmp_path / "model", tmp_path / "onnx", "onnx")
    for model in ("model", "onnx"):
        scored = {
            "labels": flags["labels"],
            "json": tmp_path / f"{model}.json",
            "precision": "fp32",
        }
        rows = sslvit.predict(tmp_path / model, val, **scored)
        errors = rmse([row[1:] for row in rows], truth)
        assert errors == pytest.approx(
            [each["rmse"] for each in result["per_target"].values()], 1e-2
        )
        assert json.loads(scored["json"].read_text())["rmse"] == pytest.approx(errors.mean(), 1e-4)


@pytest.mark.slow
def test_the_commands_write_a_column_for_each_target_and_reports(
    trained, parts, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    train, val, flags = parts
    table = ["--labels", flags["labels"]]
    words = ["--train", train, *table, "--label-column", "3:4", "--save", tmp_path / "model"]
    said = Ranks(1, "probe", trained, *words, "--report", tmp_path / "probe.html").end()
    assert "%" not in said.replace("95%", "").replace("100%", "")
    said = Ranks(2, "predict", tmp_path / "model", val, tmp_path / "out.csv", *table).end()
    assert said.count("On the 40 images in 20 groups that have a label") == 1
    titles, *rows = csv.reader((tmp_path / "out.csv").open())
    assert (titles, len(rows)) == (["key", "thickness", "wear"], 40)
    assert all(4000 < float(a) < 8000 and -0.001 < float(b) < 0.002 for _, a, b in rows)
    for page in ("probe.html", "out.html"):
        text = (tmp_path / page).read_text()
        assert (text.count("image/svg"), text.count("image/webp")) == (2, 24)


@pytest.mark.slow
@on_cpu_only
def test_fine_tuning_learns_resumes_and_answers_in_units_in_timm(trained, parts, tmp_path):
    train, val, flags = parts

    def settings(out):
        more = [f"data.{key}={value}" for key, value in flags.items()]
        more += [f"data.val={val}", f"backbone.weights={trained}", "train.steps=40"]
        return tiny(train, tmp_path / out, *more, "objective.head=fresh", recipe=FEW)

    run = sslvit.train(FEW, settings("whole"))
    train_until(9, FEW, settings("broken"))
    assert_bit_identical(run, sslvit.train(FEW, settings("broken")))
    assert load_config(run / "config.yaml").objective.crop_area == [0.9, 1]
    best = RunFolder(run).best_checkpoint()
    assert all(each["r2"] > 0.5 for each in best.score["per_target"].values())

    sslvit.export(run, tmp_path / "timm")
    model, transform = (
        timm.create_model(f"local-dir:{tmp_path / 'timm'}", pretrained=True),
        sslvit.load(run)[1],
    )
    arrays = sslvit.embed(run, val, **flags)
    with torch.no_grad():
        outputs = model.eval()(torch.stack([transform(val / key) for key in arrays["keys"]]))
    assert rmse(outputs, arrays["labels"]).mean() == pytest.approx(best.score["rmse"], rel=1e-2)


def test_years_as_subfolders_are_not_scored_as_a_thickness(trained, parts, tmp_path, capsys):
    flags = parts[2] | {"label_column": "thickness"}
    sslvit.score_probe(trained, parts[0], save=tmp_path / "model", **flags)
    capsys.readouterr()
    rows = sslvit.predict(
        tmp_path / "model", write_images(tmp_path / "new", {"2023": 2, "2024": 2})
    )
    assert len(rows) == 4
    assert "RMSE" not in capsys.readouterr().out


@pytest.mark.slow
def test_compare_prefers_the_lower_error_and_class_folders_may_be_grades(trained, parts, tmp_path):
    train, val, flags = parts
    ours, _, pixels = sslvit.compare([trained], train, val, **flags)["models"]
    for own, raw in zip(ours["scores"], pixels["scores"], strict=True):
        assert raw["verdict"] in (
            "cannot tell",
            "better" if raw["score"] < own["score"] else "worse",
        )
    for i, path in enumerate(sorted(train.iterdir())):
        (tmp_path / str(i % 3)).mkdir(exist_ok=True)
        (tmp_path / str(i % 3) / path.name).symlink_to(path)
    assert sslvit.score_knn(trained, tmp_path, task="regression")["qwk"] is not None
