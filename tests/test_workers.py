"""Worker processes, forked and spawned: their results, their reuse and their end."""

import os
import resource
import shutil
import signal
import sys
import time

import numpy as np
import psutil
import pytest

import sslvit
from ranks import Ranks
from sslvit import RunError
from sslvit.data.sources import parallel
from sslvit.runtime import workers
from support import assert_bit_identical, execute, losses, on_cpu_only, tiny

RECIPE = "cifar/mae_vit"


def ids(count=1, function=lambda _: os.getpid()):
    with workers.pool(function, count) as pool:
        return set(pool.map(range(count), ahead=1))


@pytest.fixture
def started(monkeypatch):
    """The ids of the workers that are spawned from now on."""
    found = []

    def spawn(*arguments, whole=os.posix_spawn):
        found.append(whole(*arguments))
        return found[-1]

    monkeypatch.setattr(os, "posix_spawn", spawn)
    return found


def test_results_come_in_order_and_items_are_taken_only_so_far_ahead(start_method):
    taken = []
    with workers.pool(lambda n: np.full(n * 300_000, n), 2) as pool:  # more than a socket holds
        for n, array in enumerate(pool.map((taken.append(n) or n for n in range(9)), ahead=2)):
            assert np.array_equal(array, np.full(n * 300_000, n))
            assert len(taken) == min(n + 1 + 2 * 2, 9)
    assert n == 8


def test_an_error_keeps_its_kind_and_traceback_and_ends_the_workers(start_method):
    with pytest.raises(ZeroDivisionError) as raised, workers.pool(lambda n: 1 / n, 2) as pool:
        list(pool.map([1, 0, 2], ahead=1))
    assert "in <lambda>" in raised.value.__notes__[0]
    assert not any(psutil.pid_exists(worker.pid) for worker in pool.members)


def test_an_error_that_cannot_be_unpickled_keeps_its_words(start_method):
    class Odd(Exception):
        def __init__(self, first, second):
            super().__init__(f"{first} and {second}")

    def fail(_):
        raise Odd("this", "that")

    with pytest.raises(RuntimeError, match="Odd: this and that"):
        ids(function=fail)


def test_a_worker_that_dies_is_named(start_method):
    jobs = [lambda: os.kill(os.getpid(), signal.SIGKILL)] * 3
    with pytest.raises(RunError, match="process died"), parallel.in_processes(jobs, 2) as results:
        list(results)


def test_spawned_workers_are_reused_with_the_current_environment(spawned, monkeypatch):
    first = ids(2)
    monkeypatch.setenv("SSLVIT_CACHE", "elsewhere")
    again = ids(2, lambda _: (os.getpid(), os.environ["SSLVIT_CACHE"]))
    assert again == {(pid, "elsewhere") for pid in first}


def test_answers_that_nobody_waited_for_do_not_reach_the_next_user(spawned):
    with workers.pool(lambda n: n, 1) as pool:
        next(pool.map(range(9), ahead=4))
    with workers.pool(lambda n: -n, 1) as again:
        assert list(again.map([7, 8], ahead=1)) == [-7, -8]


def test_an_idle_worker_is_replaced_if_it_died_or_a_module_was_edited(
    spawned, tmp_path, monkeypatch
):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    for answer in (1, 22):
        (tmp_path / "edited.py").write_text(f"def answer(_): return {answer}")
        os.utime(tmp_path / "edited.py", (time.time(), time.time()))  # a disk's clock is coarse
        sys.modules.pop("edited", None)
        assert ids(function=__import__("edited").answer) == {answer}
    del sys.modules["edited"]

    (victim,) = ids()
    os.kill(victim, signal.SIGKILL)
    os.waitid(os.P_PID, victim, os.WEXITED | os.WNOWAIT)
    assert ids(workers.idle()).isdisjoint({victim})


def test_idle_workers_end_after_a_while(spawned, monkeypatch):
    monkeypatch.setattr(workers, "_IDLE_SECONDS", 0)
    (pid,) = ids()
    while psutil.pid_exists(pid):
        time.sleep(0.01)
    assert pid not in ids()


@pytest.mark.slow
@on_cpu_only
def test_spawned_workers_train_and_score_without_starting_for_each_pass(
    spawned, started, shards, trained, tmp_path
):
    assert_bit_identical(sslvit.train(RECIPE, tiny(shards, tmp_path, "data.workers=1")), trained)
    result = sslvit.score_knn(trained, shards, workers=1)
    shutil.rmtree(os.environ["SSLVIT_CACHE"])
    assert result == sslvit.score_knn(trained, shards, workers=0)
    assert len(started) <= 2  # one trains, while the other serves the checks


@pytest.mark.slow
def test_spawned_workers_read_a_teachers_cached_rows(spawned, shards, tmp_path):
    recipe, more = "distill_vit_t", ["objective.targets=cached", "train.steps=3"]
    runs = [
        sslvit.train(
            recipe, tiny(shards, tmp_path / str(n), *more, f"data.workers={n}", recipe=recipe)
        )
        for n in (0, 1)
    ]
    assert losses(runs[1]) == pytest.approx(losses(runs[0]), abs=1e-5)


def test_a_script_without_a_main_guard_runs_once_with_its_own_classes(tmp_path):
    (tmp_path / "script.py").write_text("""
import multiprocessing, os
from sslvit.runtime import workers
workers.are_forked()  # which leaves the choice open
multiprocessing.set_start_method("spawn")
print("working", flush=True)
class Own:
    def __call__(self, n):
        return 2 * n, os.getppid()
with workers.pool(Own(), 2) as pool:
    assert list(pool.map(range(3), 1)) == [(2 * n, os.getpid()) for n in range(3)]
""")
    done = execute(tmp_path / "script.py")
    assert (done.stdout, done.stderr) == ("working\n", "")


@pytest.mark.parametrize(("hard", "fitting"), [(None, range(40, 41)), (64, range(2, 17))])
def test_a_soft_limit_on_open_files_is_raised_and_a_hard_one_obeyed(hard, fitting):
    hard = hard or resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    script = f"""
import multiprocessing, os, resource
from sslvit.runtime import workers
multiprocessing.set_start_method("fork")
resource.setrlimit(resource.RLIMIT_NOFILE, (32, {hard}))
with workers.pool(lambda _: os.getpid(), 40) as pool:
    print(len(set(pool.map(range(80), 1))))
"""
    assert int(execute("-c", script).stdout) in fitting


@pytest.mark.parametrize("where", ["runtime.workers.pool", "training.trainer.Trainer.step"])
def test_running_out_of_open_files_ends_with_a_message(shards, tmp_path, where):
    prelude = f"""
import contextlib, os, resource, sslvit.runtime.workers, sslvit.training.trainer
resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
def starved(*arguments, whole=sslvit.{where}):
    with contextlib.suppress(OSError):
        while True:
            os.dup(0)
    return whole(*arguments)
sslvit.{where} = starved
"""
    words = "pretrain", "--config", RECIPE, *tiny(shards, tmp_path, "data.workers=2")
    said = Ranks(1, *words, prelude=prelude).end(1)
    assert "Raise the limit (ulimit -n)" in said.splitlines()[-1]
    assert "Traceback" not in said
