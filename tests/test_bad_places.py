"""Private folders, full disks and paths that are not UTF-8 give one message, with the cure."""

import errno
import os
import shutil
import sqlite3
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import sslvit
from sslvit import InputError, RunError, cli
from sslvit.data.packing.pack import pack
from sslvit.data.packing.shard_writer import ShardWriter
from support import tiny

RECIPE = "cifar/mae_vit"
LATIN = os.fsdecode(b"caf\xe9")


@pytest.fixture
def refusal(images, trained, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("images").symlink_to(images)
    Path("run").symlink_to(trained)

    def run(line):
        monkeypatch.setattr(sys, "argv", ["sslvit", *line.split()])
        with pytest.raises(SystemExit) as ended:
            cli.main()
        assert ended.value.code == 2
        (message,) = capsys.readouterr().err.splitlines()
        return message

    return run


@pytest.fixture
def locked_folder(monkeypatch):
    """Nothing in a folder named `locked` can be looked at. Modes would not stop root."""

    def stat(path, *arguments, whole=os.stat, **options):
        if "locked" in Path(str(path)).parts[:-1]:
            raise PermissionError(errno.EACCES, "Permission denied", str(path))
        return whole(path, *arguments, **options)

    monkeypatch.setattr(os, "stat", stat)


@pytest.mark.parametrize(
    "line",
    [
        "pack locked/images out",
        "pack images locked/out",
        "embed locked/run images out.npz",
        "embed run locked/images out.npz",
        "embed run images locked/out.npz",
        "export run locked/out",
        "report locked/run",
        f"pretrain --config {RECIPE} data.train=images output_dir=locked/run",
    ],
)
def test_a_command_names_a_private_folder(refusal, locked_folder, line):
    assert "Permission denied. Ask its owner" in refusal(line)


def test_the_api_names_a_private_folder(trained, shards, tmp_path, locked_folder):
    private = tmp_path / "locked" / "inside"
    for call in (
        lambda: sslvit.load(private),
        lambda: sslvit.embed(trained, private),
        lambda: sslvit.train(RECIPE, tiny(shards, private)),
    ):
        with pytest.raises(InputError, match=r"locked/inside.*Ask its owner"):
            call()


def test_private_weights_are_not_called_missing(trained, monkeypatch):
    def opened(path, *arguments, whole=Path.open, **options):
        if path.suffix == ".safetensors":
            raise PermissionError(errno.EACCES, "Permission denied", str(path))
        return whole(path, *arguments, **options)

    monkeypatch.setattr(Path, "open", opened)
    with pytest.raises(InputError, match=r"model\.safetensors.*Ask its owner"):
        sslvit.load(trained / "checkpoints" / "last" / "backbone")


@pytest.mark.parametrize(
    "line",
    [
        f"embed {LATIN} images out.npz",
        f"export run {LATIN}",
        f"pretrain --config {RECIPE} data.train={LATIN}",
        f"pretrain --config {RECIPE} data.train=images output_dir={LATIN}",
    ],
    ids=["model", "export", "data.train", "output_dir"],
)
def test_a_path_that_must_be_utf8_is_refused(refusal, line):
    assert "caf\\xe9 is not valid UTF-8" in refusal(line)


def test_data_and_shards_may_have_any_path(images, trained, tmp_path):
    pack(shutil.copytree(images, tmp_path / LATIN), tmp_path / f"{LATIN}-shards")
    assert len(sslvit.embed(trained, tmp_path / f"{LATIN}-shards", workers=0)["keys"]) == 53


def test_a_disk_that_fills_under_the_listing(images, tmp_path, monkeypatch):
    def connect(*arguments, whole=sqlite3.connect, **options):
        db = whole(*arguments, **options)
        db.execute("PRAGMA max_page_count = 2")
        return db

    monkeypatch.setattr(sqlite3, "connect", connect)
    with pytest.raises(RunError, match=r"disk is full\. Free some space"):
        pack(images, tmp_path / "out")
    assert list(tmp_path.iterdir()) == []


def test_a_disk_too_small_for_the_shards(images, tmp_path, monkeypatch, capsys):
    def write(*_):
        assert "0.0 GB free" in capsys.readouterr().err
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=100))
    monkeypatch.setattr(ShardWriter, "__call__", write)
    with pytest.raises(RunError, match=r"out: No space left on device\. Free some space"):
        pack(images, tmp_path / "out")
    assert list(tmp_path.iterdir()) == []
