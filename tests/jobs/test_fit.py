import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image
from sklearn.metrics import accuracy_score, average_precision_score, root_mean_squared_error

import sslvit
from ranks import Ranks
from sslvit.interchange.load import load_backbone
from sslvit.interchange.tensors import read_tensors
from sslvit.jobs.fit import comparison, heads
from sslvit.jobs.fit import plan as planning
from sslvit.jobs.fit.job import FitJob
from sslvit.jobs.fit.labels import FoldedLabels
from sslvit.jobs.result import HEAD, MethodTest, Outcome
from sslvit.run import budget
from sslvit.tasks.regression import Regression
from sslvit.training.trainer import Trainer
from support import (
    Killed,
    as_the_card_loads_it,
    on_cpu_only,
    picture,
    text_of,
    timm_folder,
    write_images,
)
from support import labelled as labels_of

pytestmark = pytest.mark.usefixtures("untimed")


def tinted(folder, colours, shape=(32, 32), seed=0):
    """Saves noisy images of those colours [N, 3], from 0 to 1, and returns their names."""
    rng = np.random.default_rng(seed)
    folder.mkdir(parents=True)
    for i, colour in enumerate(colours):
        pixels = 40 + 150 * np.asarray(colour) + rng.normal(0, 12, (*shape, 3))
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(folder / f"{seed}-{i}.png")
    return [f"{seed}-{i}.png" for i in range(len(colours))]


def table(path, title, *columns):
    rows = (",".join(map(str, row)) for row in zip(*columns, strict=True))
    path.write_text("\n".join([title, *rows]))
    return path


def weights(model):
    return load_backbone(model).net.state_dict()


def winner(result):
    return next(row for row in result["models"] if row["winner"])


@pytest.mark.slow
def test_the_scores_are_those_of_the_models_that_users_get(start, images, unseen, tmp_path):
    out = tmp_path / "out"
    result = sslvit.fit(images, val=unseen, start=start, out=out)
    assert result == json.loads((out / "result.json").read_text())
    *probes, ours = result["models"]
    assert [row["image_size"][0] for row in probes] == [8, 16, 24, 32]
    assert (ours["model"], result["metric"]) == ("finetuned", "top1")

    for row, model in ((ours, out / "finetuned"), (winner(result), out / "model")):
        keys, classes, _ = zip(*sslvit.predict(model, unseen), strict=True)
        right = accuracy_score([key.split("/")[0] for key in keys], classes)
        assert row["score"] == pytest.approx(100 * right)
    alone = sslvit.score_probe(start, images, unseen, image_size=16, save=tmp_path / "probe")
    assert probes[1]["score"] == alone["score"]

    sslvit.export(out / "model", tmp_path / "shipped")
    assert as_the_card_loads_it(tmp_path / "shipped")["model"].num_classes == 3
    page = (out / "report.html").read_text()
    for words in ("Worst mistakes", "Answering automatically", "saw no label of --val"):
        assert words in page
    assert str(tmp_path) not in page + json.dumps(result)
    assert not (out / "folds").exists()


@pytest.mark.slow
def test_folds_keep_patients_and_copies_whole_and_the_last_run_learns_all(start, runs, tmp_path):
    data, classes = tmp_path / "images", np.arange(48) % 3
    files = tinted(data, np.eye(3)[classes], shape=(20, 40))
    for name in ("0-0.png", "0-47.png"):  # one picture, of two patients
        (data / name).write_bytes(picture(0))
    (data / files[7]).write_bytes(b"broken")
    patient = dict(zip(files, np.arange(48) // 2, strict=True))
    names, patients = np.array(["a", "b", "c"])[classes], [f"p{i}" for i in patient.values()]
    labels = table(tmp_path / "t.csv", "file,label,patient", files[:-1], names[:-1], patients[:-1])
    labels.write_text(labels.read_text() + "\n0-47.png,a,p23")
    (data / "unlabelled.png").write_bytes(picture(1))
    result = sslvit.fit(data, labels=labels, start=start, out=tmp_path / "out")

    *folds, (last, learned) = runs
    assert learned == set(files) - {files[7]}
    held = [learned - keys for _, keys in folds]
    assert sorted(key for fold in held for key in fold) == sorted(learned)
    assert sum(len({patient[key] for key in fold}) for fold in held) == 24
    assert any({"0-0.png", "0-47.png"} <= fold for fold in held)
    assert last.backbone.image_size == [24, 44]
    assert not last.objective.turns
    assert (result["proof"]["cross_validated"], result["proof"]["samples"]) == (True, 47)
    assert "learned from all, so it is likely a little better" in text_of(result)


@pytest.mark.slow
def test_the_model_is_the_mean_of_the_runs_at_the_folds_temperature(
    start, images, tmp_path, monkeypatch
):
    members, averaged = [], heads.averaged

    def recorded(checkpoints):
        members.extend(map(weights, checkpoints))
        return averaged(checkpoints)

    monkeypatch.setattr(heads, "averaged", recorded)
    sslvit.fit(images, start=start, out=tmp_path, image_size=16)
    stored = read_tensors(tmp_path / "finetuned/model.safetensors")
    assert len(members) == 4
    for name, tensor in stored.items():
        torch.testing.assert_close(tensor, torch.stack([each[name] for each in members]).mean(0))
    temperature = json.loads((tmp_path / "finetuned/config.json").read_text())["sslvit"][
        "temperature"
    ]
    assert temperature != 1
    torch.testing.assert_close(
        weights(tmp_path / "finetuned")["head.weight"], stored["head.weight"] / temperature
    )


@pytest.mark.slow
@on_cpu_only
def test_val_only_proves_so_another_trains_nothing_again(start, images, unseen, runs, tmp_path):
    def fit(out, data=images, **changes):
        return sslvit.fit(
            data, **{"start": start, "image_size": 16, "out": tmp_path / out} | changes
        )

    lopsided = write_images(tmp_path / "lopsided", {"ant": 30, "bee": 3, "cat": 3}, seed=3)
    assert fit("with", val=lopsided)["metric"] == "balanced"
    assert fit("without")["metric"] == "top1"
    torch.testing.assert_close(
        *(weights(tmp_path / out / "finetuned") for out in ("with", "without")), rtol=0, atol=0
    )
    runs.clear()
    assert not fit("without", val=unseen)["proof"]["cross_validated"]
    shutil.rmtree(tmp_path / "without/model")
    fit("without", val=unseen)
    assert len(sslvit.predict(tmp_path / "without/model", unseen)) == 53
    assert not runs
    with pytest.raises(sslvit.InputError, match="differs in --labelled"):
        fit("without", labelled=unseen)
    with pytest.raises(sslvit.InputError, match="differs in --small"):
        fit("without", val=unseen, small=True)


@pytest.mark.slow
@on_cpu_only
@pytest.mark.parametrize("killed_at", [5, 12])
def test_a_killed_job_ends_as_a_whole_one(start, images, tmp_path, monkeypatch, killed_at):
    def fit(out):
        result = sslvit.fit(images, start=start, image_size=16, out=tmp_path / out)
        return result | {"minutes": 0}

    whole, step, steps = fit("whole"), Trainer.step, iter(range(1, 99))

    def killed(self, *arguments):
        if next(steps) == killed_at:
            raise Killed
        return step(self, *arguments)

    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(Trainer, "step", killed)
        fit("broken")
    monkeypatch.setattr(budget, "fit_to_minutes", None)
    monkeypatch.setattr(FitJob, "measure", None)
    assert fit("broken") == whole
    models = (weights(tmp_path / out / "model") for out in ("whole", "broken"))
    torch.testing.assert_close(*models, rtol=0, atol=0)


@pytest.mark.slow
def test_a_probe_that_wins_is_handed_over(start, tmp_path, monkeypatch):
    classes = np.arange(36) % 3
    files = tinted(tmp_path / "images", np.eye(3)[classes])
    labels = table(tmp_path / "t.csv", "file,label", files, [f"c{i}" for i in classes])
    logits_of = heads.logits_of
    monkeypatch.setattr(heads, "logits_of", lambda *given: logits_of(*given).roll(1, dims=1))
    result = sslvit.fit(tmp_path / "images", labels=labels, start=start, out=tmp_path / "out")

    assert (result["verdict"], result["winner"]) == ("worse", "probe")
    model = tmp_path / "out/model"
    given = load_backbone(start, image_size=tuple(winner(result)["image_size"])).net.state_dict()
    torch.testing.assert_close({name: weights(model)[name] for name in given}, given)
    answers = {key: name for key, name, _ in sslvit.predict(model, tmp_path / "images")}
    assert [answers[file] for file in files] == [f"c{i}" for i in classes]


@pytest.mark.parametrize(
    ("z", "p", "is_kept"), [(3, 0.01, True), (0, 1, True), (-1.4, 0.5, True), (-1.6, 0.12, False)]
)
def test_a_small_lead_of_the_probe_does_not_outweigh_the_average(z, p, is_kept):
    outcome = Outcome(verdict="cannot tell", tests={HEAD: MethodTest(0, 0, p, z)})
    assert FitJob().keeps_trained(outcome) == is_kept


@pytest.mark.slow
def test_measurements_are_predicted_in_their_unit(start, runs, tmp_path):
    shares = np.random.default_rng(0).random((2, 30))
    files = [tinted(tmp_path / f"{i}", np.outer(shares[i], [1, 0, 0]), seed=i) for i in (0, 1)]
    depth = dict(zip(files[0] + files[1], (500 + 100 * shares.flatten()).round(2), strict=True))
    labels = table(tmp_path / "t.csv", "file,depth", depth, depth.values())
    out, val = tmp_path / "out", tmp_path / "1"
    result = sslvit.fit(tmp_path / "0", val=val, labels=labels, start=start, out=out)

    keys, values = zip(*sslvit.predict(out / "finetuned", val), strict=True)
    rmse = root_mean_squared_error([depth[key] for key in keys], values)
    assert (result["metric"], result["models"][-1]["score"]) == ("rmse", pytest.approx(rmse, 1e-3))
    assert rmse < 15
    assert all(config.backbone.trained_blocks is None for config, _ in runs)
    assert "Predicted against true" in (out / "report.html").read_text()


@pytest.mark.slow
def test_tags_are_scored_by_their_average_precision(start, tmp_path):
    truth = np.random.default_rng(0).random((2, 30, 3)) < 0.5
    truth[..., 0] |= ~truth.any(axis=2)
    files = [tinted(tmp_path / f"{i}", 0.1 * truth[i], seed=i) for i in (0, 1)]
    names = np.array(["blue", "green", "red"])
    tags = ["|".join(names[row]) for row in truth.reshape(-1, 3)]
    labels = table(tmp_path / "t.csv", "file,tags", files[0] + files[1], tags)
    out, val = tmp_path / "out", tmp_path / "1"
    result = sslvit.fit(tmp_path / "0", val=val, labels=labels, start=start, out=out)

    rows = {row[0]: row[-1] for row in sslvit.predict(out / "model", val, probabilities=True)}
    found = [[rows[file][name] for name in names] for file in files[1]]
    expected = 100 * average_precision_score(truth[1], found)
    assert (result["metric"], winner(result)["score"]) == ("map", pytest.approx(expected, abs=0.5))


@pytest.mark.slow
def test_a_student_answers_as_its_teacher_would_and_never_sees_what_scores_it(
    start, images, runs, tmp_path
):
    pool = write_images(tmp_path / "pool", {"x": 70}, seed=4)
    shutil.copytree(images, pool / "copies")
    out = tmp_path / "out"
    result = sslvit.fit(pool, images, start=start, small=True, out=out)

    (_, fold), (_, learned), (_, distilled) = runs
    assert {f"copies/{key}" for key in fold} == {key for key in distilled if "copies" in key}
    assert len(distilled) == 70 + len(fold)
    assert result["proof"]["samples"] == len(learned - fold)
    assert [row["model"] for row in result["models"][-2:]] == ["finetuned", "student"]
    student, teacher = load_backbone(out / "model"), load_backbone(out / "finetuned")
    assert winner(result)["parameters"] == sum(p.numel() for p in student.parameters()) < 2e6
    assert "a cautious one" in text_of(result)
    assert winner(result)["score"] <= result["models"][-2]["score"]

    stored = read_tensors(out / "student/checkpoints/last/objective.safetensors")
    x = torch.randn(5, student.dim)
    predicted = x @ stored["heads.pooled.linear.weight"].T + stored["heads.pooled.linear.bias"]
    features = predicted * stored["heads.pooled.deviation"] + stored["heads.pooled.mean"]
    ratios = student.apply_head(x) / teacher.apply_head(features)  # of the temperatures
    torch.testing.assert_close(ratios, ratios.median().expand_as(ratios), rtol=0.02, atol=0)


def test_a_student_gets_no_credit_for_labels_that_only_its_teacher_learned():
    train = labels_of(np.arange(60) % 3)
    right = train.task.targets(train.labels)
    wrong = right.roll(1, dims=1)

    def judged(student, of_folds, probe, val=None):
        labels = FoldedLabels(train, np.zeros(60, int), val)
        ours = comparison.of_student("", None, student, of_folds, labels)
        theirs = comparison.Answers("", None, train.task.predict(probe))
        verdict = comparison.judge(ours, [theirs], labels).verdict
        return verdict, comparison.row_of(ours, labels).scores[HEAD].score

    assert judged(right, of_folds=wrong, probe=wrong) == ("cannot tell", 0)
    assert judged(right, of_folds=wrong, probe=right) == ("cannot tell", 0)
    assert judged(wrong, of_folds=right, probe=right) == ("worse", 0)
    assert judged(right, of_folds=right, probe=wrong) == ("better", 100)
    assert judged(right, of_folds=wrong, probe=wrong, val=train) == ("better", 100)


def test_a_students_measurement_counts_by_the_larger_error_in_its_unit():
    truth = np.array([[500.0], [600.0], [700.0]])
    train = labels_of(truth, task=Regression(["depth"], truth))
    student, of_folds = torch.tensor([[501.0, 590, 700], [495, 602, 703]])[..., None]
    found = comparison.of_student(
        "", None, student, of_folds, FoldedLabels(train, np.zeros(3, int))
    )
    assert found.predictions.flatten().tolist() == [495, 590, 703]


@pytest.mark.slow
def test_a_student_keeps_most_images_where_every_patient_has_a_label(start, runs, tmp_path):
    files = tinted(tmp_path / "images", np.random.default_rng(0).random((120, 3)))
    names = ["abc"[i // 6] if i < 18 else "" for i in range(120)]
    patients = [f"p{i % 6}" for i in range(120)]
    labels = table(tmp_path / "t.csv", "file,label,patient", files, names, patients)
    options = {"labels": labels, "start": start, "small": True, "out": tmp_path / "out"}
    assert (
        sslvit.fit(tmp_path / "images", **options)["choices"]["Its training"]
        == "3 steps on 80 images."
    )
    assert len({patients[files.index(key)] for key in runs[-1][1]}) == 4


@pytest.mark.parametrize(
    ("sizes", "held", "trains_on_all"),
    [([300, 300], 300, True), ([420, 120, 60], 60, False), ([300, 200, 100], 100, True)],
)
def test_a_few_large_groups_do_not_keep_many_labels_from_the_model(sizes, held, trains_on_all):
    train = labels_of(np.arange(600) % 2, np.arange(len(sizes)).repeat(sizes))
    found = FoldedLabels.of(train, planning.Folding(10, 1))
    assert ((found.fold_of == 0).sum(), found.trains_on_all) == (held, trains_on_all)


def test_a_patient_of_one_class_is_not_the_only_one_held_out():
    train = labels_of([0] * 20 + [0, 1] * 20, np.arange(3).repeat(20))
    assert not (FoldedLabels.of(train, planning.Folding(3, 1)).fold_of[:20] == 0).any()


@pytest.mark.slow
def test_many_labels_get_one_run_and_a_probe_at_one_size(start, runs, tmp_path, monkeypatch):
    data = write_images(tmp_path / "images", {"ant": 50, "bee": 50})
    for name, value in {"_HELD_OUT": 10, "_LEAST_PROBED": 40, "PROBE_SHARE": 1e-4}.items():
        monkeypatch.setattr(planning, name, value)
    result = sslvit.fit(data, start=start, out=tmp_path / "out")
    assert [len(keys) for _, keys in runs] == [90]
    assert [row["model"] for row in result["models"]] == ["probe", "finetuned"]
    assert (result["proof"]["samples"], result["proof"]["probed"]) == (10, 40)
    assert "let the probe use 40 of them" in text_of(result)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "args"),
    [
        ("swin_tiny_patch4_window7_224", {"img_size": 32, "embed_dim": 8, "depths": [1, 1],
                                          "num_heads": [1, 2], "window_size": 4}),
        ("test_resnet", {}),
    ],
)  # fmt: skip
def test_other_families_are_fitted_too(images, tmp_path, name, args):
    timm_folder(tmp_path / "start", name, num_classes=7, **args)
    result = sslvit.fit(images, start=tmp_path / "start", out=tmp_path / "out")
    assert result["steps"] == 5
    assert {row[1] for row in sslvit.predict(tmp_path / "out/model", images)} <= {
        "ant",
        "bee",
        "cat",
    }


@pytest.mark.slow
def test_a_class_that_only_a_fifth_band_shows_is_learned(start, tmp_path):
    rng = np.random.default_rng(0)
    for i in range(48):
        bands = rng.normal(2000, 200, (32, 32, 6)) + 2000 * (i % 2) * np.eye(6)[4]
        (path := tmp_path / f"images/{'ab'[i % 2]}/{i}.tif").parent.mkdir(
            parents=True, exist_ok=True
        )
        tifffile.imwrite(
            path, bands.astype(np.uint16), photometric="minisblack", planarconfig="contig"
        )
    options = {"start": start, "bands": range(1, 7), "image_size": 16, "out": tmp_path / "out"}
    result = sslvit.fit(tmp_path / "images", **options)
    assert load_backbone(tmp_path / "out/finetuned").spec.channels == 6
    assert winner(result)["score"] == 100


@pytest.mark.slow
def test_two_ranks_leave_one_result(start, images, tmp_path):
    prelude = "from sslvit.run import budget; budget.fit_to_minutes = lambda *_: 2"
    words = ["fit", images, "--from", start, "--image-size", 16, "--small", "--out", tmp_path]
    said = Ranks(2, *words, prelude=prelude).end()
    assert said.count("Run 2 of 2") == said.count("The model (*) is") == 1
    assert len(sslvit.predict(tmp_path / "model", images)) == 53


@pytest.mark.parametrize(
    ("counts", "message"),
    [
        ({".": 9}, "has no labels, and this needs them"),
        ({"ant": 9}, "needs two or more|has no labels"),
        (dict.fromkeys("abcdefgh", 1), "needs two of most classes"),
    ],
)
def test_labels_that_cannot_be_fitted_are_refused_before_a_plan(start, tmp_path, counts, message):
    with pytest.raises(sslvit.InputError, match=message):
        sslvit.fit(write_images(tmp_path / "images", counts), start=start, out=tmp_path / "out")
    assert not (tmp_path / "out/plan.json").exists()


def test_a_users_own_folders_are_refused(start, images, tmp_path):
    (tmp_path / "mine/folds").mkdir(parents=True)
    with pytest.raises(sslvit.InputError, match="folds was not written by sslvit fit"):
        sslvit.fit(images, start=start, out=tmp_path / "mine")


@pytest.mark.slow
def test_the_images_that_were_drawn_by_chance_get_a_score_of_their_own(start, tmp_path):
    data, classes = tmp_path / "images", np.arange(60) % 3
    files, drawn = tinted(data, np.eye(3)[classes]), np.arange(60) % 5 == 0
    classes[[0, 5, 10]] = (classes[[0, 5, 10]] + 1) % 3  # which no model gets right
    columns = files, np.array(["a", "b", "c"])[classes], np.where(drawn, "Yes", "no")
    sheets = [
        table(tmp_path / f"{i}.csv", "file,label,By chance", *(each[i::2] for each in columns))
        for i in range(2)
    ]
    result = sslvit.fit(data, labels=sheets, start=start, out=tmp_path / "out")
    assert winner(result)["score"] == pytest.approx(95)
    assert (result["by_chance"]["images"], result["by_chance"]["score"]) == (12, 75)
    assert "On the 12 that it drew at random" in text_of(result)


def test_too_few_images_by_chance_get_no_score():
    train = labels_of(np.arange(40) % 2)
    train = replace(train, targets=replace(train.targets, by_chance=np.arange(40) < 2))
    drawn = FoldedLabels.of(train, planning.Folding.of(40)).score_by_chance(torch.zeros(40, 2))
    assert (drawn.images, drawn.score) == (2, None)


def test_every_image_that_was_drawn_by_chance_is_held_out():
    train, drawn = labels_of(np.arange(2000) % 4), np.arange(2000) % 10 == 0
    train = replace(train, targets=replace(train.targets, by_chance=drawn))
    labels = FoldedLabels.of(train, planning.Folding.of(2000))
    assert labels.scored.targets.by_chance.sum() == 200 and len(labels.scored) < 1000
