"""What cluster file systems refuse does not end a healthy run."""

import errno
import fcntl
import json
import os
import tempfile
from pathlib import Path

import pytest

import sslvit
from servers import serve
from sslvit import InputError
from sslvit.data.sources.opening import open_data
from sslvit.runtime import storage
from sslvit.runtime.run_folder import RunFolder
from support import contents, losses, tiny


def failing(number):
    def fail(*_, **__):
        raise OSError(number, os.strerror(number))

    return fail


def test_a_folder_that_cannot_be_removed_yet_goes_at_a_later_save(shards, tmp_path, monkeypatch):
    overrides = tiny(shards, tmp_path, "train.keep_checkpoints=1")
    with monkeypatch.context() as patch:
        patch.setattr(os, "rmdir", failing(errno.ENOTEMPTY))  # NFS, while a file is open
        folder = RunFolder(sslvit.train("cifar/mae_vit", overrides))
    assert folder.saved_checkpoints() == [folder.checkpoint(12)]
    storage.remove_leftovers(folder.checkpoints)
    assert set(folder.checkpoints.iterdir()) == {folder.checkpoint(12), folder.last}


def test_a_disk_without_locks_holds_the_run_and_the_cache(shards, trained, tmp_path, monkeypatch):
    (local := tmp_path / "local").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(local))

    works = set()

    def opened(path, *more, whole=os.open, **options):
        descriptor = whole(path, *more, **options)
        (works.add if str(path).startswith(str(local)) else works.discard)(descriptor)
        return descriptor

    def flock(descriptor, how, whole=fcntl.flock):
        return whole(descriptor, how) if descriptor in works else failing(errno.ENOLCK)()

    monkeypatch.setattr(os, "open", opened)
    monkeypatch.setattr(fcntl, "flock", flock)
    with serve(shards.parent) as server:
        run = sslvit.train("cifar/mae_vit", tiny(f"{server.url}/packed", tmp_path / "run"))
        assert contents(open_data(f"{server.url}/packed")) == contents(open_data(shards))
    assert losses(run) == pytest.approx(losses(trained), abs=1e-4)
    lock = run / ".lock"
    with storage.locked(lock), pytest.raises(InputError, match="busy"):
        storage.exclusive(lock, "busy").__enter__()


def test_without_links_the_best_checkpoint_is_a_copy(shards, tmp_path, monkeypatch, unseen):
    monkeypatch.setattr(Path, "symlink_to", failing(errno.EPERM))
    more = [f"data.val={unseen}", "train.validate_every=2", "train.keep_checkpoints=1"]
    recipe = "cifar/finetune_vit"
    folder = RunFolder(sslvit.train(recipe, tiny(shards, tmp_path, *more, recipe=recipe)))
    lines = map(json.loads, folder.metrics.read_text().splitlines())
    best = max((line for line in lines if "val_top1" in line), key=lambda line: line["val_top1"])
    assert json.loads((folder.best / "checkpoint.json").read_text())["step"] == best["step"]
    assert len(sslvit.predict(folder.best, shards, workers=0)) == 53
    kept = {folder.best, folder.checkpoint(best["step"]), folder.checkpoint(12)}
    assert set(folder.checkpoints.iterdir()) == kept
