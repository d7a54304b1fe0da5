"""An output replaces only what sslvit wrote and nobody changed, and a killed write is swept up."""

import errno
import fcntl
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

from sslvit import InputError, RunError
from sslvit.runtime import outputs, partials, storage


def unsupported(*_):
    raise OSError(errno.EOPNOTSUPP, "Not supported")


@pytest.fixture(params=["attributes", "no attributes"])
def score(request, tmp_path, monkeypatch):
    if request.param == "no attributes":
        monkeypatch.setattr(os, "setxattr", unsupported, raising=False)
    outputs.write_score(tmp_path / "score.json", {"samples": 3, "precision": "fp32"})
    return tmp_path / "score.json"


def test_an_untouched_output_is_plain_alone_and_replaced_by_its_own_kind(score):
    shutil.rmtree(os.environ["SSLVIT_CACHE"])
    for samples in (4, 5):
        outputs.write_score(score, {"samples": samples})
    assert json.loads(score.read_text()) == {"samples": 5}
    assert list(score.parent.iterdir()) == [score]
    with pytest.raises(InputError, match="is no table of predictions"):
        outputs.check(score, outputs.PREDICTIONS)


def test_a_change_is_seen_even_at_the_same_size_and_date(score):
    before = score.stat()
    score.write_text(score.read_text().replace("3", "4"))
    os.utime(score, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(InputError, match="has changed since"):
        outputs.check(score, outputs.SCORE)


def test_a_file_that_only_looks_like_an_output_is_kept(score):
    (mine := score.with_name("mine.json")).write_text('{"samples": 9, "precision": 0.5}')
    with pytest.raises(InputError, match="is no score"):
        outputs.check(mine, outputs.SCORE)


def test_a_change_during_the_work_is_kept(score):
    with pytest.raises(InputError, match="changed"), outputs.new_file(score, outputs.SCORE) as new:
        new.write_text("{}")
        score.write_text("corrected")
    assert [path.read_text() for path in score.parent.iterdir()] == ["corrected"]


def test_an_output_stays_ours_when_its_replacement_fails(score, monkeypatch):
    def replace(partial, path, whole=Path.replace):
        return unsupported() if path == score else whole(partial, path)

    with monkeypatch.context() as patch, pytest.raises(RunError):
        patch.setattr(Path, "replace", replace)
        outputs.write_score(score, {"samples": 4})
    outputs.write_score(score, {"samples": 5})
    assert json.loads(score.read_text()) == {"samples": 5}


@pytest.fixture
def writer(tmp_path):
    """Starts a process that is in the middle of writing `out`, and goes on when it reads a line."""
    started = []

    def start(kind, machine="here"):
        script = f"""
import pathlib, socket, sys
from sslvit.runtime import storage
if {machine != "here"}:
    socket.gethostname = lambda: "elsewhere"
with storage.new_{kind}(pathlib.Path(sys.argv[1])) as partial:
    (partial / "part" if partial.is_dir() else partial).write_text("theirs")
    print(flush=True)
    input()
"""
        command = [sys.executable, "-c", script, tmp_path / "out"]
        started.append(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        started[-1].stdout.readline()
        return started[-1]

    yield start
    for process in started:
        with process:
            process.kill()


def write(kind, path):
    with getattr(storage, f"new_{kind}")(path) as partial:
        (partial / "part" if partial.is_dir() else partial).write_text("ours")


@pytest.mark.parametrize(
    ("kind", "machine", "name"),
    [
        ("file", "here", "out"),
        ("file", "here", "another"),
        ("folder", "here", "out"),
        ("folder", "elsewhere", "out"),
    ],
)
def test_the_next_write_sweeps_up_after_a_killed_one(writer, tmp_path, kind, machine, name):
    (killed := writer(kind, machine)).kill()
    killed.wait()
    assert list(tmp_path.glob(f"*{partials.SUFFIX}"))
    write(kind, tmp_path / name)
    assert list(tmp_path.iterdir()) == [tmp_path / name]


@pytest.mark.parametrize("machine", ["here", "elsewhere"])
def test_a_live_writer_of_the_same_file_is_left_alone(writer, tmp_path, machine):
    live = writer("file", machine)
    write("file", tmp_path / "out")
    live.communicate(b"\n")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["theirs"]


def test_without_locks_another_machines_folder_is_left_alone(writer, tmp_path, monkeypatch):
    writer("folder", "elsewhere")
    with pytest.raises(InputError, match="Another process is writing"):
        write("folder", tmp_path / "out")

    def flock(descriptor, how, whole=fcntl.flock):
        locks = (os.path.samestat(os.fstat(descriptor), p.stat()) for p in tmp_path.glob("*.lock"))
        return unsupported() if any(locks) else whole(descriptor, how)

    monkeypatch.setattr(fcntl, "flock", flock)
    write("folder", tmp_path / "out")
    assert sorted(path.read_text() for path in tmp_path.glob("*/part")) == ["ours", "theirs"]


def test_another_machines_file_goes_once_it_has_lain_for_a_day(writer, tmp_path):
    writer("file", "elsewhere").kill()
    (partial,) = tmp_path.iterdir()
    for hours, kept in ((23, True), (25, False)):
        os.utime(partial, (time.time() - 3600 * hours,) * 2)
        write("file", tmp_path / "out")
        assert partial.exists() == kept


def test_a_folder_that_was_swept_from_under_its_writer_is_not_published(tmp_path):
    with pytest.raises(RunError, match="removed"), storage.new_folder(tmp_path / "out") as folder:
        partials.remove_all_of(tmp_path / "out")
        storage.write_text(folder / "rest", "half")
    assert list(tmp_path.iterdir()) == []
