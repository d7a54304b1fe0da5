"""The checks and warnings of a run, each provoked by a recipe that is really broken."""

import errno

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.stats import entropy
from sklearn.datasets import load_digits
from sklearn.model_selection import LeaveOneOut, cross_val_score
from sklearn.neighbors import KNeighborsClassifier

import sslvit
from sslvit.data.sources.opening import open_data
from sslvit.evaluation import labels
from sslvit.interchange import timm_folder
from sslvit.interchange.load import load_backbone
from sslvit.objectives.classify import Classify
from sslvit.objectives.parts.self_distillation import target_statistics
from sslvit.objectives.simmim import SimMIM
from sslvit.run.monitoring import meters
from sslvit.run.monitoring import online_eval as feature_checks
from sslvit.run.monitoring.health import Health
from sslvit.run.monitoring.verdict import verdict_of
from sslvit.runtime.run_folder import Best, RunFolder
from sslvit.training.trainer import Outcome
from support import (
    answering,
    checks,
    labelled,
    losses,
    metrics,
    on_cpu_only,
    tiny,
    train_until,
    write_images,
)

MAE, DINO = "cifar/mae_vit", "cifar/dino_vit"
LONGER = ["train.steps=80", "train.batch_size=16", "train.log_every=4", "train.checkpoint_every=99"]
UPRIGHT = ["objective.flip=false", "objective.crop_area=[0.8,1]", "train.monitor_images=300"]
SOUND_DINO = [
    "optim.lr=1e-4",
    "objective.prototypes=128",
    "objective.bottleneck=32",
    "objective.head_width=128",
    "objective.momentum=[0.99,1]",
    "objective.teacher_temp=[0.02,0.02]",
    "objective.centre_momentum=0.5",
]


@pytest.fixture(scope="module")
def digits(tmp_path_factory):
    root, found = tmp_path_factory.mktemp("digits"), load_digits()
    for i, (image, label) in enumerate(zip(found.images[:300], found.target, strict=False)):
        (root / str(label)).mkdir(exist_ok=True)
        Image.fromarray((15 * image).astype(np.uint8)).save(root / str(label) / f"{i}.png")
    return root


@pytest.fixture(scope="module")
def good(digits, tmp_path_factory):
    recipe, more = "cifar/finetune_vit", [*LONGER, *UPRIGHT, "train.steps=300"]
    more += ["backbone.crop_pct=1", "data.calibration_fraction=0"]
    return sslvit.train(recipe, tiny(digits, tmp_path_factory.mktemp("good"), *more, recipe=recipe))


def warnings_of(capsys, recipe, data, out, *more):
    capsys.readouterr()
    more = [*(SOUND_DINO if "dino" in recipe else ()), *more]
    sslvit.train(recipe, tiny(data, out, *LONGER, *UPRIGHT, *more, recipe=recipe))
    return capsys.readouterr().err.splitlines()


@pytest.mark.slow
@pytest.mark.parametrize("recipe", [MAE, DINO, "cifar/dinov2_vit", "cifar/simmim_swin"])
def test_a_sound_run_is_silent(capsys, digits, tmp_path, recipe):
    gentle = ["optim.lr=3e-4"] if "swin" in recipe else []
    assert warnings_of(capsys, recipe, digits, tmp_path, *gentle) == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "fault", "words", "setting"),
    [
        (DINO, ["objective.teacher_temp=[0.5,0.5]"], "to uniform", "objective.teacher_temp"),
        (
            DINO,
            ["objective.centre_momentum=1", "objective.momentum=[0.5,0.5]"],
            "to one prototype",
            "objective.centre_momentum",
        ),
        (MAE, ["optim.lr=3", "optim.warmup=0.9"], "diverging", "optim.lr"),
    ],
)
def test_a_broken_recipe_gets_one_warning(capsys, digits, tmp_path, recipe, fault, words, setting):
    found = warnings_of(capsys, recipe, digits, tmp_path, *fault)
    (warning,) = (each for each in found if "has fallen" not in each)  # which may follow any fault
    assert words in warning
    assert setting in warning


def line_of_checks(step, knn, spread=0.5, sample=1):
    line = {"step": step, "progress": step / 100, "images": 2000, "sample": sample}
    return line | {"knn": knn, "spread": spread}


@pytest.mark.parametrize(
    ("lines", "mood", "words"),
    [
        ([line_of_checks(0, 20), line_of_checks(100, 60)], "good", "is learning"),
        ([*map(line_of_checks, (0, 50, 100), (20, 60, 24))], "unclear", "lost ground"),
        ([line_of_checks(0, 20), line_of_checks(100, 30, spread=0.001)], "bad", "same feature"),
        ([line_of_checks(0, 20), line_of_checks(100, 60, sample=2)], "unclear", "Too early"),
        ([{"step": 9, "loss": loss} for loss in [1.9, *[0.45] * 3, *[1] * 3]], "bad", "diverging"),
        ([{"step": 9, "loss": loss} for loss in (1.0, None)], "bad", "NaN"),
        ([{"step": 9, "loss": 1.13}], "unclear", "The mean loss up to step 9 is 1.13."),
    ],
)
def test_the_verdict_is_no_kinder_than_the_logs(lines, mood, words):
    health = Health(sslvit.Objective, pretrained=False, batch_size=8)
    health.read_logs(*([line for line in lines if key in line] for key in ("loss", "spread")))
    verdict = verdict_of(health)
    assert verdict.mood == mood
    assert words in " ".join([verdict.headline, verdict.detail, *health.warnings.values()])


@pytest.mark.parametrize(
    ("pretrained", "headline"), [(False, "Judge it by fine-tuning."), (True, "Nothing beat")]
)
def test_simmims_knn_may_sink_unless_it_began_from_weights(pretrained, headline):
    health = Health(SimMIM, pretrained, batch_size=8)
    health.read_logs([], [line_of_checks(0, 40), line_of_checks(100, 24)])
    assert verdict_of(health).headline.startswith(headline)
    assert bool(health.warnings) == pretrained


@pytest.mark.parametrize(("right", "mood"), [(14, "unclear"), (41, "good")])
def test_a_classifier_must_surely_beat_guessing(right, mood):
    truth = torch.arange(100) % 10
    answers = torch.where(torch.arange(100) < right, truth, (truth + 1) % 10)
    val = labelled(truth)
    verdict = verdict_of(
        Health(Classify, False, 8), Best(None, 9, val.score(answering(val, answers)).to_json())
    )
    assert (verdict.mood, f"{right}.0%" in verdict.headline) == (mood, True)


def scored(step, right):
    """A check in which the first so many of 200 images were right."""
    evidence = {"score": right / 2, "errors": [0] * right + [1] * (200 - right)}
    sample = {"images": 200, "classes": 2, "chance": 50.0, "evidence": evidence}
    return line_of_checks(step, right / 2) | sample


@pytest.mark.parametrize(
    ("as_given", "best", "mood", "words"),
    [
        (110, 120, "good", "It beat its starting weights."),  # too few for an unpaired test
        (110, 113, "unclear", "Nothing clearly beat"),
        (118, 120, "unclear", "Nothing clearly beat"),
        (170, 150, "bad", "Untouched, at 224x224 pixels, they score 85.0%."),
        (197, 200, "unclear", "no room to improve"),
        (197, 150, "bad", "Nothing beat"),
        (None, 150, "unclear", "not scored at their own image size"),
    ],
)
def test_a_gain_counts_only_over_the_start_as_it_was_given(as_given, best, mood, words):
    start, health = scored(0, 110), Health(sslvit.Objective, pretrained=True, batch_size=8)
    if as_given:
        start["as_given"] = scored(0, as_given) | {"view": "at 224x224 pixels"}
    health.read_logs([], [start, scored(50, best), scored(100, 111)])
    verdict = verdict_of(health)
    assert verdict.mood == mood
    assert words in f"{verdict.headline} {verdict.detail}"
    assert "200 labelled images of 2 classes, where guessing scores 50%" in verdict.detail


@pytest.mark.slow
def test_a_run_at_a_smaller_size_scores_its_start_at_both(digits, good, tmp_path):
    def start(name, *more):
        more = [f"backbone.weights={good}", f"data.labelled={digits}", "train.steps=1", *more]
        return checks(sslvit.train(MAE, tiny(digits, tmp_path / name, *more)))[0]

    whole, shrunk = start("whole"), start("shrunk", "backbone.image_size=8")
    assert shrunk["knn"] != shrunk["as_given"]["knn"] == whole["as_given"]["knn"] == whole["knn"]
    assert ("16x16" in shrunk["as_given"]["view"], whole["as_given"]["view"]) == (True, "")
    assert (whole["classes"], round(whole["chance"])) == (10, 11)


def test_even_a_short_run_scores_its_start_and_keeps_its_sample(digits, good, tmp_path):
    overrides = tiny(digits, tmp_path, f"backbone.weights={good}", f"data.labelled={digits}")
    train_until(6, MAE, overrides)
    with pytest.raises(sslvit.InputError, match="must score the same images"):
        sslvit.train(MAE, [*overrides, "train.monitor_images=100"])
    sslvit.train(MAE, overrides)
    assert [(line["step"], line["images"]) for line in checks(tmp_path)] == [(0, 300), (12, 300)]
    assert RunFolder(tmp_path).checkpoint(0).is_dir()


@pytest.mark.slow
def test_weights_that_only_get_worse_are_kept_as_they_were(capsys, digits, good, tmp_path):
    more = [
        f"backbone.weights={good}",
        f"data.labelled={digits}",
        "optim.lr=0.1",
        "train.monitor_every=20",
    ]
    found = warnings_of(capsys, MAE, digits, tmp_path, *more, "train.checkpoint_every=10")
    assert sum("has fallen" in warning for warning in found) == 1
    assert sum("a longer optim.freeze_backbone" in warning for warning in found) == 1
    kept, start = (sslvit.load(each)[0].state_dict() for each in (RunFolder(tmp_path).best, good))
    torch.testing.assert_close(kept, start, rtol=0, atol=0)

    sslvit.train(MAE, tiny(digits, tmp_path, *LONGER, *UPRIGHT, *more, "train.report=true"))
    assert "Nothing beat the starting weights" in (tmp_path / "report.html").read_text()


@pytest.mark.slow
def test_a_gain_over_the_start_is_kept_as_the_best(capsys, digits, trained, tmp_path_factory):
    tmp_path = tmp_path_factory.mktemp("run")
    blind, start = load_backbone(trained), tmp_path_factory.mktemp("weights") / "blind"
    torch.nn.init.zeros_(blind.net.patch_embed.proj.weight)
    timm_folder.write(blind, start)
    more = [
        f"backbone.weights={start}",
        f"data.labelled={digits}",
        "train.monitor_every=40",
        "backbone.pool=mean",
    ]
    sslvit.train(MAE, tiny(digits, tmp_path, *LONGER, *UPRIGHT, *more))
    best = max(checks(tmp_path), key=lambda line: line["knn"])
    assert best["step"] > 0
    assert RunFolder(tmp_path).best.resolve().name == f"step-{best['step']:08d}"
    assert "It beat its starting weights" in capsys.readouterr().out


@pytest.mark.slow
@on_cpu_only
def test_checks_leave_the_run_alone_and_come_once_across_a_resume(shards, tmp_path):
    def overrides(name, *more):
        return tiny(shards, tmp_path / name, "backbone.drop_path=0.3", *more, recipe=DINO)

    unwatched = sslvit.train(DINO, overrides("unwatched", "train.monitor_images=0"))
    for step in (3, 7):  # before the first checkpoint, and after it
        train_until(step, DINO, overrides("watched", "train.monitor_every=2"))
    watched = sslvit.train(DINO, overrides("watched", "train.monitor_every=2"))
    assert losses(watched) == losses(unwatched)
    assert [line["step"] for line in checks(watched)] == [0, 2, 4, 6, 8, 10, 12]
    assert checks(unwatched) == []


@pytest.mark.slow
def test_labels_may_come_from_another_set(digits, tmp_path):
    plain = write_images(tmp_path / "plain", {"": 12})
    assert "knn" not in checks(sslvit.train(MAE, tiny(plain, tmp_path / "without")))[0]
    run = sslvit.train(MAE, tiny(plain, tmp_path / "with", *UPRIGHT, f"data.labelled={digits}"))
    features = sslvit.embed(run, digits, precision="fp32")
    vote = KNeighborsClassifier(20, metric="cosine", weights=lambda d: np.exp(-d / 0.07))
    right = cross_val_score(vote, features["features"], features["labels"], cv=LeaveOneOut())
    assert checks(run)[-1]["knn"] == pytest.approx(100 * right.mean(), abs=0.7)


def test_a_sample_of_many_classes_keeps_a_few_whole(digits, tmp_path):
    source = open_data(digits)
    sets = source, labels.labelled(source)
    sample = feature_checks.sample_of(
        *sets, feature_checks.choose(*sets, "digits", 60, 0, tmp_path / "sample.json")
    )
    assert (len(sample.source), len(sample.labelled.labels.unique())) == (60, 3)


def test_rank_and_spread_of_known_shapes():
    corners = torch.cat([torch.eye(8)[:5], -torch.eye(8)[:5]])
    assert feature_checks.effective_rank(corners) == pytest.approx(5, abs=1e-3)
    assert feature_checks.spread(corners) == pytest.approx(1)
    alike = torch.eye(8)[[0] * 4]
    assert (feature_checks.effective_rank(alike), feature_checks.spread(alike)) == (1, 0)


@pytest.mark.slow
def test_the_teachers_measures_cover_the_global_batch(shards, tmp_path):
    targets = torch.randn(6, 2, 24).softmax(dim=-1)
    expected = entropy(targets.numpy(), axis=-1).mean()
    assert target_statistics(targets)["entropy"].item() == pytest.approx(expected, rel=1e-5)
    whole, split = (
        metrics(sslvit.train(DINO, tiny(shards, tmp_path / size, f"{key}={size}", recipe=DINO)))[-1]
        for key, size in (("train.micro_batch_size", "10"), ("train.micro_batch_size", "3"))
    )
    for key in ("teacher_entropy", "teacher_information", "prototypes_used"):
        assert split[key] == pytest.approx(whole[key], rel=1e-3)
    nats = whole["teacher_entropy"] * np.log(24) + whole["teacher_information"]
    assert whole["prototypes_used"] == pytest.approx(np.exp(nats), rel=1e-4)


def test_a_slow_loader_is_named_unless_the_run_is_over_in_minutes(monkeypatch):
    clock = iter([0, 0, 3, 4, 4])  # opened; asked; got; closed; opened
    monkeypatch.setattr(meters.time, "perf_counter", lambda: next(clock))
    counted = meters.Meters(8, 100, 0)
    next(counted.timed(iter([{}])))
    scalars = dict.fromkeys(["loss", "grad_norm"], torch.ones(()))
    counted.add(Outcome(scalars, torch.tensor(True), torch.tensor(False), torch.zeros(())))
    line = counted.read()
    monkeypatch.undo()

    def warnings(steps):  # each waits 3 seconds
        health = Health(sslvit.Objective, pretrained=False, batch_size=8)
        lines = (line | {"step": step, "progress": step / steps} for step in range(60, 99))
        return [warning for each in lines for warning in health.read_metrics(each)]

    assert warnings(99) == []
    (warning,) = warnings(101)
    assert "75% of the time" in warning
    assert "data.workers" in warning


@pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")
def test_a_full_disk_under_tensorboard_is_one_message(shards, tmp_path, monkeypatch):
    def write(self, data, calls=iter(range(10**6))):  # noqa: B008
        if next(calls) > 3:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("tensorboard.summary.writer.record_writer.RecordWriter.write", write)
    with pytest.raises(sslvit.RunError, match=r"No space left on device.*train\.trackers"):
        sslvit.train(MAE, tiny(shards, tmp_path, "train.trackers=[tensorboard]"))
