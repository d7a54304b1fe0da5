"""`launch/gpu.sh`: parts that fail or hang leave the others to run."""

import runpy
from functools import partial

import psutil
import pytest

from support import ON_CPU, ROOT, execute

SCRIPT = ROOT / "benchmarks" / "gpu_check.py"


@pytest.mark.slow
def test_each_part_gets_its_turn_and_the_summary_names_no_local_path(tmp_path):
    check = runpy.run_path(str(SCRIPT))
    part, summary = check["Part"], check["Summary"](tmp_path, {tmp_path: "HERE"})
    hang = "import os, time; print(os.getpid(), flush=True); time.sleep(99)"
    parts = {
        "broken": part(["-c", f"raise OSError({str(tmp_path / 'x')!r})"]),
        "stuck": part(["-c", hang]),
        "endless": part(["-c", hang], lambda: True, lambda: "9 images/s"),
    }
    assert not check["run_all"](parts, summary, seconds=3)
    text = summary.path.read_text()
    for said in ("broken: FAILED", "HERE/x", "stuck: RAN OUT", "endless: passed", "9 images/s"):
        assert said in text
    assert str(tmp_path) not in text
    assert not psutil.pid_exists(int((tmp_path / "stuck.log").read_text()))
    assert list(check["parts"](tmp_path, tmp_path, []))[:6] == [
        *("main", "main-dino", "tests", "speed-mae", "speed-dino", "profile")
    ]


@pytest.mark.slow
def test_without_a_card_the_summary_says_so_and_nothing_runs(images, tmp_path):
    execute(SCRIPT, images, "--out", tmp_path, env=ON_CPU, status=1)
    text = (tmp_path / "summary.md").read_text()
    assert "PyTorch sees no CUDA GPU" in text
    assert "## main" not in text


@pytest.mark.slow
def test_a_contest_goes_on_without_a_peer_whose_package_is_missing(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    import contest
    import work

    contenders = {"peer": partial(__import__, "no_such_peer"), "sslvit": partial(work.Work, int)}
    monkeypatch.setattr(contest.os, "environ", contest.os.environ.copy())
    results = contest.run(contenders, work.Task(ROOT, 1, "fp32", 0, 1), rounds=2)
    assert "no_such_peer" in results["peer"].note
    assert [len(result.rates) for result in results.values()] == [0, 2]
