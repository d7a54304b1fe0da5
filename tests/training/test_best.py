"""Which checkpoint a run stands for, and what is passed on about it."""

import json
import shutil

import pytest
import torch

import sslvit
from ranks import Ranks
from sslvit import InputError
from sslvit.evaluation import predictions
from sslvit.interchange.export import export
from sslvit.interchange.locate import locate
from sslvit.interchange.provenance import provenance_of
from sslvit.run.report import page
from sslvit.runtime.run_folder import RunFolder
from support import hub, tiny, train_until, with_value, write_images

RECIPE = "cifar/finetune_vit"


def fine_tuning(shards, out, val):
    more = [f"data.val={val}", "train.validate_every=2", "train.keep_checkpoints=1"]
    return tiny(shards, out, *more, recipe=RECIPE)


@pytest.fixture
def scores(monkeypatch):
    """The top-1s that validations will report, in turn."""
    queue = []

    def score(*arguments, whole=predictions.score):
        return with_value(whole(*arguments), queue.pop(0))

    monkeypatch.setattr(predictions, "score", score)
    return queue


def test_a_run_means_its_best_checkpoint_whatever_became_of_the_links(
    shards, tmp_path, scores, capsys, unseen
):
    scores += [10, 90, 20, 90, 30, 40]
    overrides = fine_tuning(shards, tmp_path, unseen)
    run = RunFolder(sslvit.train(RECIPE, overrides))
    best, last = run.checkpoint(4), run.checkpoint(12)
    assert (run.best.resolve(), run.last.resolve()) == (best, last)
    torch.testing.assert_close(*(sslvit.load(model)[0].state_dict() for model in (tmp_path, best)))
    assert "Using the best checkpoint" in capsys.readouterr().out

    run.last.unlink()
    run.best.unlink()
    assert [locate(model) for model in (run.path, run.best, run.last)] == [best, best, last]
    assert provenance_of(run.last) == provenance_of(last)
    run.best.symlink_to(last.name)
    assert locate(run.best) == best
    sslvit.train(RECIPE, overrides)
    assert (run.best.resolve(), run.last.resolve()) == (best, last)


def test_a_run_without_scores_means_its_last_and_has_no_best(trained):
    run = RunFolder(trained)
    assert locate(trained) == locate(run.last) == run.checkpoint(12)
    with pytest.raises(InputError, match="scored no checkpoint"):
        locate(run.best)


@pytest.mark.parametrize(("later", "step", "top1"), [(50, 4, 60), (70, 10, 70)])
def test_after_val_changes_the_best_is_scored_again_and_kept_unless_beaten(
    shards, tmp_path, scores, capsys, later, step, top1
):
    val = write_images(tmp_path / "val", {"ant": 4, "bee": 4}, seed=1)
    overrides = fine_tuning(shards, tmp_path / "run", val)
    scores += [10, 90, 20, 30]
    train_until(9, RECIPE, overrides)
    write_images(val, {"cat": 4}, seed=1)
    scores += [60, 15, later, 5]  # steps 4 and 8 again, then 10 and 12
    run = RunFolder(sslvit.train(RECIPE, overrides))
    assert run.best.resolve() == run.checkpoint(step)
    assert run.best_checkpoint().score["samples"] == 12
    for text in (capsys.readouterr().out, page.write(run).read_text()):
        assert f"val images is {top1}.0%" in text
        assert f"checkpoints/best, step {step}." in text


def test_the_best_outlives_the_loss_of_val(shards, tmp_path, scores, unseen):
    scores += [10, 90, 20, 30]
    overrides = fine_tuning(shards, tmp_path, unseen)
    train_until(9, RECIPE, overrides)
    run = RunFolder(sslvit.train(RECIPE, [*overrides, "data.val=null"]))
    assert run.best.resolve() == run.checkpoint(4)
    assert run.best.is_dir()


def test_a_dry_run_from_weights_with_labels_passes_also_beside_another(shards, trained, tmp_path):
    overrides = tiny(shards, tmp_path / "run", f"backbone.weights={trained}")
    both = [
        Ranks(1, "pretrain", "--config", "cifar/mae_vit", "--dry-run", *overrides) for _ in "ab"
    ]
    assert all("and exported" in ranks.end() for ranks in both)
    assert list(tmp_path.iterdir()) == []


def test_a_card_tells_the_whole_descent_and_no_path(shards, trained, tmp_path, monkeypatch, unseen):
    monkeypatch.chdir(tmp_path)
    start = shutil.copytree(trained, tmp_path / "private" / "first")
    second = sslvit.train("cifar/mae_vit", tiny(shards, "second", "backbone.weights=private/first"))
    export(RunFolder(second).last, tmp_path / "private" / "export")
    assert "top1" not in (tmp_path / "private/export/README.md").read_text()  # a check's k-NN
    more = [*fine_tuning(shards, "third", unseen), "backbone.weights=private/export"]
    third = sslvit.train(RECIPE, more)
    shutil.rmtree(start.parent)
    export(third, tmp_path / "out")
    card = (tmp_path / "out" / "README.md").read_text()
    stages = ["Began untrained.", "objective `mae`", "objective `mae`", "objective `classify`"]
    lines = [line for line in card.splitlines() if "Began" in line or "objective" in line]
    assert [stage in line for stage, line in zip(stages, lines, strict=True)] == [True] * 4
    assert "53 validation images" in card
    assert "private" not in card + (tmp_path / "out" / "config.json").read_text()


@pytest.mark.parametrize(
    ("start", "named"), [("facebook/dinov2-small",) * 2, ("private/gone", "gone")]
)
def test_a_released_checkpoint_names_a_public_start_but_no_path(trained, tmp_path, start, named):
    if start == named:
        hub(start)
    checkpoint = shutil.copytree(locate(trained), tmp_path / "checkpoint")
    state = json.loads((checkpoint / "checkpoint.json").read_text())
    del state["descent"]
    state["settings"]["backbone.weights"] = start
    (checkpoint / "checkpoint.json").write_text(json.dumps(state))
    export(checkpoint, tmp_path / "out")
    assert f"Began as `{named}`, whose licence" in (tmp_path / "out" / "README.md").read_text()


def test_a_report_holds_no_path(shards, trained, tmp_path):
    data = shutil.copytree(shards, tmp_path / "private folder" / "scans")
    more = [f"backbone.weights={trained}", f"data.val={data}/*.tar", "train.report=true"]
    more.append("data.keep_leaks=true")
    run = RunFolder(sslvit.train("cifar/mae_vit", tiny(data, tmp_path / "run", *more)))
    texts = [run.report.read_text()]
    shutil.rmtree(run.checkpoints)
    texts.append(
        page.write(run, failure=f"{data}/0.tar and {tmp_path}/cache/x are gone").read_text()
    )
    for text in texts:
        assert "mae on scans" in text
        assert "private" not in text
        assert str(tmp_path.parent) not in text
    assert "scans/0.tar and x are gone" in texts[1]
