import gc
import os

os.environ.setdefault("OMP_NUM_THREADS", "1")  # the tests run side by side
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")  # or each probe of the CPU imports torch

import pytest
import torch

import sslvit
from sslvit.data.packing.pack import pack
from support import tiny, write_images


def pytest_collection_finish():
    gc.freeze()  # or each full collection walks the half million objects that imports have made


@pytest.fixture(autouse=True)
def own_index_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("SSLVIT_CACHE", str(tmp_path_factory.mktemp("cache")))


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
def trained(shards, tmp_path_factory):
    """A finished tiny run. Do not write into it."""
    return sslvit.train("cifar/mae_vit", tiny(shards, tmp_path_factory.mktemp("trained")))
