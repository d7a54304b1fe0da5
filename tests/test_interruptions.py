"""A signal at any moment gives one line and its status, and leaves no process or partial file."""

import os
import signal
import sys
import time
from contextlib import suppress

import psutil
import pytest

import sslvit
from ranks import Ranks
from servers import serve
from sslvit.errors import Interrupted, Stopped
from sslvit.runtime import interrupts, partials, storage
from sslvit.runtime.run_folder import RunFolder
from sslvit.training.trainer import Trainer
from support import tiny

RECIPE = "cifar/mae_vit"


def members(group):
    found = []
    for process in psutil.process_iter():
        with suppress(ProcessLookupError, psutil.Error):
            if os.getpgid(process.pid) == group and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


def stopped(ranks, number):
    """What it printed, once all of its processes have gone."""
    (process,) = ranks.processes
    process.join(60)
    deadline = time.monotonic() + 20
    while (left := members(process.pid)) and time.monotonic() < deadline:
        time.sleep(0.05)
    for orphan in left:
        orphan.kill()
    said = ranks.end(-number if number == signal.SIGKILL else 128 + number)
    assert not left
    return said


def stalled_pack(images, out, start_method):
    """A pack whose two workers are in the middle of a shard."""
    prelude = f"""
import multiprocessing, os, time
from sslvit.data.packing import pack
multiprocessing.set_start_method({start_method!r})
pack.writing.SHARD_BYTES, pack.hardware.cores = 10_000, lambda: 2
def stall(*_):
    os.write(1, b"started\\n")
    time.sleep(999)
stall.bands = 3
pack.ShardWriter = lambda *_, **__: stall
"""
    ranks = Ranks(1, "pack", images, out, prelude=prelude)
    ranks.wait_for(lambda: ranks.log.read_text().count("\n") == 2)
    assert len(members(ranks.processes[0].pid)) == 3
    return ranks


@pytest.mark.slow
@pytest.mark.parametrize(
    ("send", "number"), [(os.kill, signal.SIGTERM), (os.killpg, signal.SIGINT)]
)
def test_pack_ends_its_workers(images, tmp_path, start_method, send, number):
    ranks = stalled_pack(images, tmp_path / "out", start_method)
    send(ranks.processes[0].pid, number)
    assert stopped(ranks, number) == f"started\nstarted\nStopped by {number.name}.\n"
    assert list(tmp_path.iterdir()) == []


@pytest.mark.slow
def test_a_killed_pack_takes_its_workers_along_and_a_repeat_sweeps_up(
    images, tmp_path, start_method
):
    ranks = stalled_pack(images, tmp_path / "out", start_method)
    ranks.processes[0].kill()
    assert stopped(ranks, signal.SIGKILL) == "started\nstarted\n"
    assert sslvit.pack(images, tmp_path / "out").samples == 53
    assert list(tmp_path.iterdir()) == [tmp_path / "out"]


@pytest.mark.parametrize("command", ["embed", "pretrain"])
def test_a_signal_while_loader_workers_start(shards, trained, tmp_path, command, start_method):
    prelude = f"""
import multiprocessing, os
multiprocessing.set_start_method({start_method!r})
os.register_at_fork(after_in_parent=lambda: os.killpg(0, 15))
def spawn(*arguments, whole=os.posix_spawn):
    pid = whole(*arguments)
    os.killpg(0, 15)
    return pid
os.posix_spawn = spawn
"""
    words = {
        "embed": [trained, shards, tmp_path / "out.npz", "--workers=2"],
        "pretrain": ["--config", RECIPE, *tiny(shards, tmp_path, "data.workers=2")],
    }
    said = stopped(Ranks(1, command, *words[command], prelude=prelude), signal.SIGTERM)
    assert said.splitlines()[-1].startswith("Stopped by SIGTERM.")
    assert "Traceback" not in said
    assert not list(tmp_path.rglob(f"*{partials.SUFFIX}"))


def test_a_stalled_server_does_not_hold_up_the_exit(tmp_path):
    with serve(tmp_path) as server:
        server.answering.clear()
        ranks = Ranks(1, "index", f"{server.url}/{{0..1}}.tar", tmp_path / "out")
        ranks.wait_for(lambda: server.heads)
        os.kill(ranks.processes[0].pid, signal.SIGINT)
        assert stopped(ranks, signal.SIGINT) == "Stopped by SIGINT.\n"


def test_a_signal_in_the_last_step_is_obeyed_after_the_save(shards, tmp_path, monkeypatch):
    def step(*arguments, whole=Trainer.step):
        outcome = whole(*arguments)
        signal.raise_signal(signal.SIGTERM)
        return outcome

    monkeypatch.setattr(Trainer, "step", step)
    with pytest.raises(Stopped):
        sslvit.train(RECIPE, tiny(shards, tmp_path, "train.steps=1"))
    assert RunFolder(tmp_path).latest_checkpoint() == RunFolder(tmp_path).checkpoint(1)


def test_a_signal_is_not_lost_in_a_finalizer(monkeypatch):
    class Garbage:
        def __del__(self):
            signal.raise_signal(signal.SIGTERM)

    printed = []
    monkeypatch.setattr(sys, "unraisablehook", printed.append)
    with pytest.raises(Interrupted), interrupts.interruptible():
        Garbage()
        time.sleep(60)
    assert printed == []


def test_neither_a_second_signal_nor_a_library_changes_the_outcome():
    cleared = False
    with pytest.raises(Interrupted) as raised, interrupts.interruptible():
        try:
            signal.raise_signal(signal.SIGTERM)
        except BaseException as error:
            signal.raise_signal(signal.SIGINT)
            cleared = True
            raise ImportError from error
    assert cleared
    assert raised.value.signal == signal.SIGTERM


def test_partial_files_folders_and_their_locks_are_leftovers(tmp_path):
    (tmp_path / ".step-1.sslvit-partial" / "backbone").mkdir(parents=True)
    for name in (".config.yaml.0a1b.sslvit-partial", ".step-1.sslvit-partial.lock", ".lock"):
        (tmp_path / name).touch()
    storage.remove_leftovers(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == [".lock"]
