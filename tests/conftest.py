import gc
import multiprocessing
import os
import runpy

os.environ.setdefault("OMP_NUM_THREADS", "1")  # the tests run side by side
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")  # or each probe of the CPU imports torch

import pytest
import torch

import sslvit
from sslvit.data.packing.pack import pack
from support import ROOT, cracked, tiny, write_images


def pytest_addoption(parser):
    parser.addoption("--spawn", action="store_true", help="spawn workers, as macOS does")


def pytest_configure(config):
    if config.getoption("--spawn"):
        folder = ROOT / "tests" / "spawning"
        runpy.run_path(folder / "sitecustomize.py")
        paths = [str(folder), os.environ.get("PYTHONPATH")]  # for the processes that tests start
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))


def pytest_collection_finish():
    gc.freeze()  # or each full collection walks the half million objects that imports have made


@pytest.fixture(autouse=True)
def own_index_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("SSLVIT_CACHE", str(tmp_path_factory.mktemp("cache")))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.getbasetemp() / "state"))


def _starting_by(method):
    before = multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method(method, force=True)
    yield method
    multiprocessing.set_start_method(before, force=True)


@pytest.fixture
def spawned():
    """Workers are spawned, whatever the system's default."""
    yield from _starting_by("spawn")


@pytest.fixture
def forked():
    """Workers are forked, and so have the test's patches."""
    yield from _starting_by("fork")


@pytest.fixture(params=["fork", "spawn"])
def start_method(request):
    yield from _starting_by(request.param)


@pytest.fixture(autouse=True)
def same_threads():
    """A test that poses as a launcher gets all cores, and sums would round otherwise after it."""
    threads = torch.get_num_threads()
    yield
    if torch.get_num_threads() != threads:
        torch.set_num_threads(threads)


@pytest.fixture(scope="session")
def images(tmp_path_factory):
    """53 images in 3 classes: no batch size or number of ranks in the tests divides that."""
    counts = {"ant": 20, "bee": 17, "cat": 16}
    return write_images(tmp_path_factory.mktemp("images"), counts)


@pytest.fixture(scope="session")
def shards(images, tmp_path_factory):
    out = tmp_path_factory.mktemp("shards") / "packed"
    pack(images, out, shard_samples=12)
    return out


@pytest.fixture(scope="session")
def masked_shards(tmp_path_factory):
    root = cracked(tmp_path_factory.mktemp("masked"), 53)
    pack(root / "images", root / "packed", masks=root / "masks", shard_samples=12)
    return root / "packed"


@pytest.fixture(scope="session")
def unseen(tmp_path_factory):
    """53 other images of the same classes, to score on."""
    counts = {"ant": 20, "bee": 17, "cat": 16}
    return write_images(tmp_path_factory.mktemp("unseen"), counts, seed=7)


@pytest.fixture(scope="session")
def trained(shards, tmp_path_factory):
    """A finished tiny run. Do not write into it."""
    return sslvit.train("cifar/mae_vit", tiny(shards, tmp_path_factory.mktemp("trained")))
