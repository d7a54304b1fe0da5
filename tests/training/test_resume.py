import json
import shutil
import signal

import pytest
import torch

import sslvit
from ranks import Ranks
from sslvit import InputError
from sslvit.runtime.run_folder import RunFolder
from sslvit.training import checkpoint
from support import (
    ON_CPU,
    assert_bit_identical,
    execute,
    losses,
    metrics,
    on_cpu_only,
    tiny,
    train_until,
    write_images,
)

RECIPE = "cifar/mae_vit"


def steps_saved(run):
    return [int(path.name[5:]) for path in RunFolder(run).saved_checkpoints()]


@pytest.mark.slow
def test_a_run_killed_mid_epoch_ends_bit_identical(shards, tmp_path):
    def words(name):
        more = ["train.steps=40", "train.checkpoint_every=7", "backbone.drop_path=0.2"]
        more += ["data.workers=1", "train.micro_batch_size=4"]
        return ["--config", RECIPE, *tiny(shards, tmp_path / name, *more)]

    never_finish = """
import signal
from sslvit.training.trainer import Trainer
def step(self, batches, at, *rest, whole=Trainer.step):
    return signal.pause() if at.index == 33 else whole(self, batches, at, *rest)
Trainer.step = step
"""
    Ranks(1, "pretrain", *words("whole")).end()
    log = tmp_path / "killed" / "metrics.jsonl"
    killed = Ranks(1, "pretrain", *words("killed"), prelude=never_finish)
    killed.wait_for(lambda: log.exists() and log.read_text().count("\n") > 16)
    killed.processes[0].kill()
    killed.end(-signal.SIGKILL)
    assert 0 < steps_saved(tmp_path / "killed")[-1] < 40
    with log.open("a") as stream:
        stream.write('{"step": 99, "lo')

    # A new interpreter, which shares no hash seed or address with the forks.
    said = execute("-m", "sslvit.pretrain", *words("killed"), env=ON_CPU).stdout
    assert "Resuming from step" in said
    assert_bit_identical(tmp_path / "killed", tmp_path / "whole")
    assert [line["step"] for line in metrics(tmp_path / "killed")] == list(range(1, 41))


@pytest.mark.slow
def test_two_ranks_give_the_same_curve_and_resume_as_two_or_as_one(
    shards, trained, tmp_path, unseen
):
    more = ["train.micro_batch_size=3", "train.keep_checkpoints=3", f"data.val={unseen}"]
    overrides = tiny(shards, tmp_path, *more)
    said = Ranks(2, "pretrain", "--config", RECIPE, *overrides).end()
    assert said.count("processes: 2, accumulation: 2") == 1
    assert losses(tmp_path) == pytest.approx(losses(trained), abs=1e-4)
    assert json.loads((tmp_path / "knn.json").read_text())["samples"] == 53

    whole = shutil.copytree(tmp_path, tmp_path / "whole")
    shutil.rmtree(RunFolder(tmp_path).latest_checkpoint())
    Ranks(2, "pretrain", "--config", RECIPE, *overrides).end()
    assert_bit_identical(tmp_path, whole)

    for later in RunFolder(tmp_path).saved_checkpoints()[1:]:
        shutil.rmtree(later)
    sslvit.train(RECIPE, overrides)
    assert losses(tmp_path) == pytest.approx(losses(trained), abs=1e-4)


@pytest.mark.slow
def test_three_ranks_resume_one_process_with_a_batch_they_do_not_divide(shards, trained, tmp_path):
    train_until(6, RECIPE, tiny(shards, tmp_path))
    said = Ranks(3, "pretrain", "--config", RECIPE, *tiny(shards, tmp_path)).end()
    assert "processes: 3" in said
    assert "Resuming from step 4" in said
    assert losses(tmp_path) == pytest.approx(losses(trained), abs=1e-4)


@on_cpu_only
def test_what_does_not_alter_the_run_may_change(shards, trained, tmp_path):
    train_until(5, RECIPE, tiny(shards, tmp_path / "run"))
    moved = shutil.copytree(shards, tmp_path / "moved"), (tmp_path / "run").rename(tmp_path / "new")
    more = ["data.workers=1", "train.checkpoint_every=3", "train.epochs=99"]
    assert_bit_identical(sslvit.train(RECIPE, tiny(*moved, *more)), trained)


@pytest.mark.parametrize(
    "change",
    [
        "seed=1",
        "train.steps=20",
        "train.batch_size=8",
        "train.precision=bf16",
        "optim.betas=[0.9,0.99]",
        "objective.mask_ratio=0.5",
        "backbone.depth=3",
        "data.lanes=2",
    ],
)
def test_a_change_that_would_alter_the_run_is_refused_by_name(shards, trained, tmp_path, change):
    copy = shutil.copytree(trained, tmp_path / "run")
    with pytest.raises(InputError, match=f"alter:\n  {change.split('=')[0]} was .*\nUndo"):
        sslvit.train(RECIPE, tiny(shards, copy, change))
    for name in ("config.yaml", "metrics.jsonl"):
        assert (copy / name).read_bytes() == (trained / name).read_bytes()


def test_the_launchers_precision_counts_as_a_change(shards, trained, tmp_path, monkeypatch):
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "bf16")
    copy = shutil.copytree(trained, tmp_path / "run")
    with pytest.raises(InputError, match="precision was fp32, now bf16"):
        sslvit.train(RECIPE, tiny(shards, copy, "train.precision=auto"))


def test_other_data_at_the_same_path_is_refused(tmp_path):
    overrides = tiny(write_images(tmp_path / "data", {"a": 12}), tmp_path / "run")
    train_until(5, RECIPE, overrides)
    write_images(tmp_path / "data", {"a": 12}, seed=1)
    with pytest.raises(InputError, match=r"data\.train holds other data"):
        sslvit.train(RECIPE, overrides)


def test_a_finished_run_is_left_alone_even_if_older_than_a_key(shards, trained, tmp_path, capsys):
    copy = shutil.copytree(trained, tmp_path / "run")
    state_file = RunFolder(copy).latest_checkpoint() / "checkpoint.json"
    state = json.loads(state_file.read_text())
    del state["settings"]["objective.flip"]
    state_file.write_text(json.dumps(state))
    sslvit.train(RECIPE, tiny(shards, copy))
    assert "already taken its 12 steps" in capsys.readouterr().out
    assert_bit_identical(copy, trained)


@pytest.mark.slow
def test_old_checkpoints_go_only_once_the_new_one_is_whole(shards, tmp_path, monkeypatch):
    overrides = tiny(shards, tmp_path, "train.keep_checkpoints=1")
    train_until(5, RECIPE, overrides)
    write = checkpoint.write_tensors

    def disk_fills(path, tensors):
        assert steps_saved(tmp_path) == [4]
        if path.name == "optimizer.safetensors":
            raise OSError(28, "No space left on device")
        write(path, tensors)

    with monkeypatch.context() as patch, pytest.raises(sslvit.RunError, match="No space left"):
        patch.setattr(checkpoint, "write_tensors", disk_fills)
        sslvit.train(RECIPE, overrides)
    assert steps_saved(tmp_path) == [4]

    (tmp_path / "checkpoints" / ".step-00000006.sslvit-partial").mkdir()  # as a kill leaves it
    sslvit.train(RECIPE, overrides)
    assert {path.name for path in (tmp_path / "checkpoints").iterdir()} == {"step-00000012", "last"}


def test_checkpoints_hold_no_pickle_and_a_newer_version_is_refused(shards, trained, tmp_path):
    latest = RunFolder(shutil.copytree(trained, tmp_path / "run")).latest_checkpoint()
    assert {path.suffix for path in latest.rglob("*.*")} == {".json", ".safetensors"}
    state = json.loads((latest / "checkpoint.json").read_text())
    (latest / "checkpoint.json").write_text(json.dumps(state | {"version": 2}))
    with pytest.raises(InputError, match="Upgrade sslvit"):
        sslvit.train(RECIPE, tiny(shards, tmp_path / "run"))


def test_a_folder_that_is_not_ours_or_is_busy_is_refused(shards, tmp_path, monkeypatch):
    monkeypatch.setattr("sslvit.runtime.run_folder.LOCK_TIMEOUT", 0.1)
    (tmp_path / "config.yaml").write_text("mine")
    with pytest.raises(InputError, match="not written by sslvit"):
        sslvit.train(RECIPE, tiny(shards, tmp_path))
    with RunFolder(tmp_path / "run").claim(), pytest.raises(InputError, match="Another run"):
        sslvit.train(RECIPE, tiny(shards, tmp_path / "run"))


def test_a_run_starts_from_given_weights_and_resumes_without_them(shards, trained, tmp_path):
    start = shutil.copytree(trained, tmp_path / "start")
    overrides = tiny(shards, tmp_path / "run", f"backbone.weights={start}", "optim.lr=1e-12")
    train_until(5, RECIPE, overrides)
    shutil.rmtree(start)
    ended = sslvit.load(RunFolder(sslvit.train(RECIPE, overrides)).last)[0]
    torch.testing.assert_close(ended.state_dict(), sslvit.load(trained)[0].state_dict())
