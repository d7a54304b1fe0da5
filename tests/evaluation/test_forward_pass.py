"""Held weights and batches side by side give timm's features, and leave all as it was."""

import copy
import threading

import pytest
import torch

from sslvit.backbones.preprocessing import evaluation_view
from sslvit.data.images.decoder import Decoder
from sslvit.data.sources.opening import open_data
from sslvit.features import extraction
from sslvit.features.extraction import Extractor
from sslvit.runtime import distributed, hardware
from sslvit.runtime.threads import side_by_side
from support import build, on_cpu_only, randomised


@pytest.fixture
def four_threads():
    distributed.start()
    before = torch.get_num_threads()
    torch.set_num_threads(4)
    yield
    torch.set_num_threads(before)


@pytest.mark.slow
@on_cpu_only
@pytest.mark.parametrize("recipe", ["dinov2_vit_l", "simmim_swin_b"])
@pytest.mark.parametrize(("precision", "error"), [("fp32", 1e-5), ("bf16", 0.02)])
def test_features_are_timms(shards, monkeypatch, four_threads, recipe, precision, error):
    monkeypatch.setattr(extraction, "batch_size", lambda *_: 5)  # of 53 images
    backbone, source, threads = randomised(build(recipe).backbone), open_data(shards), set()
    before, view = copy.deepcopy(backbone.state_dict()), evaluation_view(backbone.spec)
    images = torch.stack([view(Decoder()(data)) for data in source.iterate(range(len(source)))])
    with torch.no_grad(), hardware.autocast(images.device, precision):
        expected = backbone.to_timm()(backbone.normalize(images)).float()

    def pooled(images):
        threads.add(torch.get_num_threads())
        return backbone.pooled(images)

    found = Extractor(distributed.start(), precision, workers=0).outputs(backbone, source, pooled)
    assert (found.values - expected).norm() < error * expected.norm()
    assert 1 in threads
    torch.testing.assert_close(backbone.state_dict(), before, rtol=0, atol=0)


def test_batches_run_together_and_come_in_order_with_one_read_ahead(four_threads):
    read, both = [], threading.Barrier(2, timeout=60)

    def meet(number):
        both.wait()
        return number, torch.get_num_threads()

    with side_by_side(meet, (read.append(i) or i for i in range(8)), most=2) as results:
        found = [(*result, len(read)) for result in results]
    assert found == [(i, 2, min(i + 3, 8)) for i in range(8)]
    assert torch.get_num_threads() == 4


def test_an_error_in_a_batch_is_raised_and_leaves_no_thread(four_threads):
    before = set(threading.enumerate())
    with (
        pytest.raises(ZeroDivisionError),
        side_by_side(lambda i: 1 / i, [2, 1, 0, 3], 8) as results,
    ):
        list(results)
    assert set(threading.enumerate()) <= before
    assert torch.get_num_threads() == 4
