"""Each fault ends in a correct run or a message that names it, with the last checkpoint whole."""

import contextlib
import math
import os
import shutil
import signal
import time

import psutil
import pytest
import torch

import sslvit
from ranks import Ranks
from sslvit import InputError, RunError
from sslvit.data.loading.batches import Split, TrainingBatches
from sslvit.data.loading.order import Order
from sslvit.data.sources.opening import open_data
from sslvit.objectives.dino import DINO
from sslvit.objectives.mae import MAE
from sslvit.runtime.run_folder import RunFolder
from support import assert_bit_identical, metrics, on_cpu_only, saved_tensors, tiny, write_images

RECIPE = "cifar/mae_vit"


def start(count, shards, out, *more, **options):
    return Ranks(count, "pretrain", "--config", RECIPE, *tiny(shards, out, *more), **options)


def past_step(step, out):
    log = out / "metrics.jsonl"
    return lambda: log.exists() and log.read_text().count("\n") > step


def test_an_unreadable_image_is_replaced_by_the_next_counted_and_limited(tmp_path, capsys):
    data = write_images(tmp_path / "data", {"a": 14, "b": 15})
    (data / "a" / "bad.png").write_bytes(b"<html>")
    source = open_data(data)
    size = lambda image: {"size": torch.tensor(image.size)}  # noqa: E731
    batch = TrainingBatches(source, size, Order([30], 0, 4), Split(30))[0]
    assert batch["labels"][batch["unreadable"]].tolist() == [1]  # b/0.png comes next

    run = sslvit.train(RECIPE, tiny(data, tmp_path / "run"))
    assert sum(line.get("unreadable_images", 0) for line in metrics(run)) == 4
    assert "Cannot read a/bad.png (not an image)" in capsys.readouterr().err
    with pytest.raises(InputError, match=r"4 of 120 images .* data\.max_unreadable"):
        sslvit.train(RECIPE, tiny(data, tmp_path / "strict", "data.max_unreadable=0.01"))


def test_scores_report_an_unreadable_image(trained, images, tmp_path, capsys):
    data = shutil.copytree(images, tmp_path / "data")
    (data / "bee" / "00.png").write_bytes(b"")
    for score in (sslvit.score_knn, sslvit.score_probe):
        result, clean = (score(trained, each, each, keep_leaks=True) for each in (data, images))
        assert result == clean | {"unreadable": {"train": ["bee/00.png"], "val": ["bee/00.png"]}}
    arrays = sslvit.embed(trained, data)
    assert [len(arrays[name]) for name in ("features", "keys", "labels")] == [53] * 3
    assert arrays["unreadable"].tolist() == ["bee/00.png"]
    assert "left out: bee/00.png" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("count", "number"), [(1, signal.SIGINT), (2, signal.SIGTERM), (2, signal.SIGUSR1)]
)
def test_a_signal_to_one_rank_and_its_workers_saves_and_stops_all(shards, tmp_path, count, number):
    more = ["train.steps=6", "train.checkpoint_every=99", "train.micro_batch_size=3"]
    prelude = f"""
import os
from sslvit.objectives.mae import MAE
def forward(self, batch, step, whole=MAE.forward):
    if rank == {count - 1} and step.index == 3:
        os.killpg(0, {int(number)})
    return whole(self, batch, step)
MAE.forward = forward
"""
    ranks = start(count, shards, tmp_path / "run", *more, "data.workers=1", prelude=prelude)
    said = ranks.end(*[128 + number] * count)
    assert said.count(f"Stopped by {number.name}") == 1
    assert "Traceback" not in said
    folder = RunFolder(tmp_path / "run")
    assert folder.latest_checkpoint() == folder.checkpoint(3)

    for name in ("run", "whole"):
        start(count, shards, tmp_path / name, *more).end()
    assert_bit_identical(tmp_path / "run", tmp_path / "whole")


@pytest.mark.parametrize("fault", ["stall", "failure"])
def test_a_run_that_waits_for_data_or_gets_none_still_saves(shards, tmp_path, monkeypatch, fault):
    def make(self, piece, whole=TrainingBatches.make):
        if piece.batch == 6 and fault == "stall":
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(999)
        if piece.batch == 6:
            raise RunError("Could not fetch")
        return whole(self, piece)

    monkeypatch.setattr(TrainingBatches, "make", make)
    with pytest.raises(RunError, match=r"Stopped by SIGTERM|Could not fetch"):
        sslvit.train(RECIPE, tiny(shards, tmp_path))
    assert RunFolder(tmp_path).latest_checkpoint() == RunFolder(tmp_path).checkpoint(6)


def test_a_bug_in_a_worker_keeps_its_message_and_leaves_no_worker(
    shards, tmp_path, monkeypatch, forked
):
    monkeypatch.setattr(TrainingBatches, "make", lambda *_: torch.ones(2) + torch.ones(3))
    before = set(psutil.Process().children())
    with pytest.raises(RuntimeError, match="must match the size"):
        sslvit.train(RECIPE, tiny(shards, tmp_path, "data.workers=1"))
    assert set(psutil.Process().children()) <= before


@on_cpu_only
def test_a_kill_in_the_middle_of_a_save(shards, trained, tmp_path):
    prelude = (
        "import os; from sslvit.training import checkpoint as c; write = c.write_tensors\n"
        "die = lambda: os.kill(os.getpid(), 9)\n"
        "c.write_tensors = lambda p, t: die() if 'step-00000008' in str(p) else write(p, t)"
    )
    start(1, shards, tmp_path, prelude=prelude).end(-signal.SIGKILL)
    assert RunFolder(tmp_path).latest_checkpoint() == RunFolder(tmp_path).checkpoint(4)
    assert_bit_identical(sslvit.train(RECIPE, tiny(shards, tmp_path)), trained)


@pytest.mark.parametrize(("most", "file"), [(50_000, "step-00000004"), (3000, "metrics.jsonl")])
def test_a_disk_that_takes_no_more(shards, tmp_path, most, file):
    limit = f"import resource; resource.setrlimit(resource.RLIMIT_FSIZE, ({most}, {most}))"
    every = f"train.checkpoint_every={4 if 'step' in file else 99}"
    said = start(1, shards, tmp_path, every, "train.steps=50", prelude=limit).end(1)
    assert f"{file}: " in said
    assert "File too large" in said
    assert RunFolder(tmp_path).latest_checkpoint() is None


@on_cpu_only
@pytest.mark.parametrize("file", ["backbone/model.safetensors", "checkpoint.json"])
def test_a_damaged_checkpoint_gives_way_to_the_one_before(shards, trained, tmp_path, capsys, file):
    folder = RunFolder(shutil.copytree(trained, tmp_path / "run"))
    path = folder.checkpoint(12) / file
    path.write_bytes(path.read_bytes()[:-4] + b"\1\2\3\4")
    before = sslvit.load(folder.checkpoint(8))[0].state_dict()
    torch.testing.assert_close(sslvit.load(folder.path)[0].state_dict(), before)
    with pytest.raises(InputError, match="is damaged"):
        sslvit.load(folder.checkpoint(12))

    assert_bit_identical(sslvit.train(RECIPE, tiny(shards, folder.path)), trained)
    assert "step-00000012 is damaged" in capsys.readouterr().err
    assert (folder.checkpoints / "damaged-step-00000012").is_dir()

    for each in folder.saved_checkpoints():
        (each / "optimizer.safetensors").unlink()
    with pytest.raises(InputError, match="Every checkpoint"):
        sslvit.train(RECIPE, tiny(shards, folder.path))


@pytest.mark.slow
@pytest.mark.parametrize("victim", ["rank", "worker"])
def test_a_dead_process_ends_the_others_with_a_message(shards, tmp_path, victim):
    ranks = start(2, shards, tmp_path, "train.steps=9999", "data.workers=1")
    ranks.wait_for(past_step(5, tmp_path))
    second = psutil.Process(ranks.processes[1].pid)
    orphans = second.children(recursive=True)
    (second if victim == "rank" else second.children()[0]).kill()
    said = ranks.end(1, -signal.SIGKILL if victim == "rank" else 1)
    for orphan in orphans:
        with contextlib.suppress(psutil.NoSuchProcess):
            orphan.kill()
    assert "Lost contact with another process" in said
    assert victim == "rank" or "A loader process died" in said
    assert RunFolder(tmp_path).latest_checkpoint() is not None


@pytest.mark.slow
@pytest.mark.parametrize("poison", ["loss", "gradient", "statistic"])
def test_a_step_that_is_not_finite_on_one_rank_changes_nothing_on_any(shards, tmp_path, poison):
    prelude = f"""
import torch
from sslvit.objectives.dino import DINO
def forward(self, batch, step, whole=DINO.forward):
    outputs, poison = whole(self, batch, step), {poison!r}
    if rank == 1 and step.index == 2:
        if poison == "gradient":
            outputs["loss"].register_hook(lambda grad: grad * torch.nan)
        else:
            key = "loss" if poison == "loss" else "view"
            outputs[key] = outputs[key] + torch.inf
    return outputs
DINO.forward = forward
"""
    more = ["train.steps=5", "train.checkpoint_every=1", "train.keep_checkpoints=9"]
    overrides = tiny(shards, tmp_path, *more, recipe="dino_vit_s")
    said = Ranks(2, "pretrain", "--config", "dino_vit_s", *overrides, prelude=prelude).end()
    assert "step 3, 1 skipped" in said
    before, after = (saved_tensors(RunFolder(tmp_path).checkpoint(step)) for step in (2, 3))
    torch.testing.assert_close(after, before, rtol=0, atol=0)
    lines = metrics(tmp_path)
    assert (lines[2]["loss"], lines[2]["skipped_steps"]) == (None, 1)
    assert math.isfinite(lines[4]["loss"])


def test_steps_that_keep_failing_stop_the_run_and_keep_its_checkpoint(
    shards, tmp_path, monkeypatch
):
    def forward(self, batch, step, whole=DINO.forward):
        outputs = whole(self, batch, step)
        return outputs | {"loss": outputs["loss"] * (math.nan if step.index >= 5 else 1)}

    monkeypatch.setattr(DINO, "forward", forward)
    with pytest.raises(RunError, match="the 6 steps up to 11"):
        sslvit.train("dino_vit_s", tiny(shards, tmp_path, recipe="dino_vit_s"))
    assert RunFolder(tmp_path).saved_checkpoints() == [RunFolder(tmp_path).checkpoint(4)]


def test_running_out_of_memory_names_the_setting(shards, tmp_path, monkeypatch):
    monkeypatch.setattr(MAE, "forward", lambda *_: torch.empty(1 << 60, dtype=torch.uint8))
    with pytest.raises(RunError, match=r"Out of memory\. Lower train\.micro_batch_size"):
        sslvit.train(RECIPE, tiny(shards, tmp_path))


def test_a_run_clears_what_a_killed_one_left_but_not_another_writers(shards, tmp_path):
    ours, theirs = (tmp_path / f".{name}.sslvit-partial" for name in ("config.yaml.1a", "export"))
    ours.touch()
    theirs.mkdir()
    sslvit.train("cifar/mae_vit", tiny(shards, tmp_path, "train.steps=1"))
    assert (ours.exists(), theirs.exists()) == (False, True)


def test_a_stop_in_the_first_step_says_that_nothing_was_saved(shards, tmp_path):
    prelude = """
import os, signal
from sslvit.training.trainer import Trainer
def step(*arguments, whole=Trainer.step):
    os.kill(os.getpid(), signal.SIGINT)
    return whole(*arguments)
Trainer.step = step
"""
    words = ["pretrain", "--config", "cifar/mae_vit", *tiny(shards, tmp_path)]
    assert "Stopped by SIGINT. No step was saved" in Ranks(1, *words, prelude=prelude).end(130)
