"""Large photos, and what the loader holds in memory."""

import io
import os
import random
import signal
import tracemalloc
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image

import sslvit
from sslvit.data.images.decoder import Decoder
from sslvit.data.loading import loader
from sslvit.data.loading.batches import Split, TrainingBatches
from sslvit.data.loading.order import Order
from sslvit.data.packing.pack import pack
from sslvit.data.sources.opening import open_data
from sslvit.data.transforms.crops import RandomCrop
from sslvit.objectives.mae import MaskedView
from sslvit.runtime import hardware, messages, workers
from support import build, picture, tiny

CPU = torch.device("cpu")


def jpeg(size, orientation=1):
    stream, exif = io.BytesIO(), Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    Image.open(io.BytesIO(picture(0))).resize(size).save(stream, "jpeg", quality=95, exif=exif)
    return stream.getvalue()


@pytest.mark.parametrize("seed", range(12))
def test_no_crop_is_enlarged_for_having_been_decoded_small(seed):
    random.seed(seed)
    size = random.choice([(900, 700), (3000, 90), (150, 2000), (640, 640)])
    crop = RandomCrop(random.choice([(16, 16), (12, 36)]), (random.choice([0.05, 0.2, 0.9]), 1))
    image = Decoder(resolution=crop.resolution)(jpeg(size, orientation=random.choice([1, 6])))
    assert max(image.size) < max(size)
    for _ in range(300):
        left, top, right, bottom = crop.box(*image.size)
        assert bottom - top >= crop.size[0] - 1
        assert right - left >= crop.size[1] - 1


def test_a_reduced_photo_is_upright_and_looks_like_the_whole():
    data, crop = jpeg((4000, 3000), orientation=6), RandomCrop((224, 224), (0.2, 1))
    small, whole = Decoder(resolution=crop.resolution)(data), Decoder()(data)
    assert (small.size, whole.size) == ((750, 1000), (3000, 4000))
    assert np.abs(np.array(small, float) - np.array(whole.reduce(4))).mean() < 1
    assert Decoder(resolution=crop.resolution)(jpeg((500, 375))).size == (500, 375)


@pytest.mark.parametrize(
    ("recipe", "least_share"),
    [("dino_vit_s", 0.05 * 4), ("simmim_swin_b", 0.67), ("finetune/vit_b", 0.08)],
)
def test_an_objective_asks_for_what_its_most_magnified_crop_needs(recipe, least_share):
    pixels = (
        build(recipe).needed_resolution().pixels
    )  # DINO's local crops have a quarter of the pixels
    assert pixels == pytest.approx(16 * 16 * 4 / 3 / least_share)


def test_training_decodes_small_and_scoring_whole(tmp_path, monkeypatch):
    (tmp_path / "data").mkdir()
    for name in "abc":
        (tmp_path / "data" / f"{name}.jpg").write_bytes(jpeg((800, 600)))
    sizes = set()

    def decode(self, data, whole=Decoder.__call__):
        sizes.add((image := whole(self, data)).size)
        return image

    monkeypatch.setattr(Decoder, "__call__", decode)
    run = sslvit.train("cifar/mae_vit", tiny(tmp_path / "data", tmp_path / "run", "train.steps=1"))
    assert sizes == {(100, 75)}
    sslvit.embed(run, tmp_path / "data", workers=0)
    assert sizes == {(100, 75), (800, 600)}


@pytest.mark.parametrize("packed", [False, True])
def test_a_batch_holds_one_file_at_a_time(tmp_path, packed):
    (folder := tmp_path / "data").mkdir()
    for number in range(32):
        (folder / f"{number}.png").write_bytes(picture(number) + bytes(1 << 20))
    pack(folder, tmp_path / "pack")
    source = open_data(tmp_path / "pack" if packed else folder)
    view = MaskedView(RandomCrop((16, 16), (0.2, 1)), 16)
    batches = TrainingBatches(source, view, Order(source.shard_sizes, 0, 4), Split(32))
    batches[0]  # its imports
    tracemalloc.start()
    try:
        assert len(batches[1]["images"]) == 32
        assert tracemalloc.get_traced_memory()[1] < 5 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("workers", [1, 3, 15, 127])
@pytest.mark.parametrize("batch_size", [8, 1024, 16384])
@pytest.mark.parametrize("recipe", ["mae_vit_b", "dino_vit_s"])
def test_the_bytes_in_flight_are_bounded(recipe, batch_size, workers):
    with torch.device("meta"):
        transform = build(recipe, shrink=False).transform()
    batches = TrainingBatches(None, transform, None, Split(batch_size))
    pieces, queued = loader._pieces_and_queue(batches, workers)
    sample = sum(tensor.nbytes for tensor in loader.collate([batches.blank()]).values())
    in_flight = workers * queued * -(-batch_size // pieces) * sample
    assert min(batch_size * sample, 256 << 20) <= in_flight <= loader.BYTES_IN_FLIGHT


@dataclass
class Signed:
    """Its samples are tiny, and hold the id of the process that made them."""

    batch_size: int
    source: range

    def blank(self):
        return {"sample": 0, "maker": 0}

    def make(self, piece):
        samples = piece.of(self.source[piece.batch * self.batch_size :][: self.batch_size])
        return loader.collate([{"sample": n, "maker": os.getpid()} for n in samples])


def shares(samples, batch_size, count):
    """How many samples each process made."""
    numbers = range(-(-samples // batch_size))
    with loader.load(Signed(batch_size, range(samples)), numbers, count, CPU) as loaded:
        batches = list(loaded)
    assert torch.cat([batch["sample"] for batch in batches]).tolist() == list(range(samples))
    makers, counts = torch.cat([batch["maker"] for batch in batches]).unique(return_counts=True)
    return dict(zip(makers.tolist(), counts.tolist(), strict=True))


@pytest.mark.parametrize(("samples", "batch_size"), [(900, 300), (900, 4096), (900, 100)])
def test_every_worker_gets_a_share_of_a_short_pass_with_small_views(forked, samples, batch_size):
    made = shares(samples, batch_size, 8).values()
    assert len(made) == 8
    assert max(made) < 1.3 * samples / 8


def test_no_worker_starts_unasked_for_work_that_would_not_repay_it(start_method, monkeypatch):
    monkeypatch.setattr(hardware, "default_workers", lambda _: 8)
    monkeypatch.setattr(workers, "idle", lambda: 0)
    assert shares(5, 4096, None) == {os.getpid(): 5}
    assert (os.getpid() in shares(200, 4096, None)) == (start_method == "spawn")


@pytest.mark.parametrize(("count", "batch_size"), [(0, 64), (1, 64), (5, 64), (3, 8), (3, 999)])
def test_the_batches_made_ahead_are_as_many_as_stated(forked, monkeypatch, count, batch_size):
    maker, begun = Signed(batch_size, range(10**9)), set()

    def submit(worker, piece, then, whole=workers._Worker.submit):
        begun.add(piece.batch)
        return whole(worker, piece, then)

    monkeypatch.setattr(workers._Worker, "submit", submit)
    with loader.load(maker, range(10**6), count, CPU) as loaded:
        next(loaded)
    assert len(begun - {0}) == loader.batches_ahead(maker, count, CPU)


def test_any_dtype_and_shape_comes_back_from_a_worker(forked):
    sent = {
        "half": torch.randn(3, 5).bfloat16().T,
        "part": torch.arange(9)[2::3],
        "none": torch.zeros(3, 0),
        "flag": torch.tensor(True),
    }
    maker = Signed(1, range(1))
    maker.make = lambda _: sent
    with loader.load(maker, [0], 1, CPU) as loaded:
        torch.testing.assert_close(next(loaded), sent, rtol=0, atol=0, check_stride=True)


@pytest.mark.parametrize("recipe", ["mae_vit_b", "dino_vit_s"])
def test_pieces_join_to_the_whole_batch_in_the_same_layout(shards, monkeypatch, recipe):
    monkeypatch.setattr(loader, "_PIECE_BYTES", 3000)
    source = open_data(shards)
    order, split = Order(source.shard_sizes, 0, 4), Split(23, accumulation=2)
    batches = TrainingBatches(source, build(recipe).transform(), order, split)
    assert loader._pieces_and_queue(batches, 2)[0] > 3
    with batches.steps(0, 2, 2, CPU) as loaded:
        for number, batch in zip(range(4), loaded, strict=True):
            torch.testing.assert_close(batch, batches[number], rtol=0, atol=0, check_stride=True)


def test_scoring_in_pieces_gives_the_same_features(trained, shards, monkeypatch):
    whole = sslvit.embed(trained, shards, workers=0)["features"]
    monkeypatch.setattr(loader, "_PIECE_BYTES", 3000)
    monkeypatch.setattr("sslvit.features.extraction.batch_size", lambda *_: 17)  # the last has 2
    np.testing.assert_allclose(sslvit.embed(trained, shards, workers=2)["features"], whole, 0, 1e-2)


def test_only_a_copy_to_cuda_does_not_block(shards, monkeypatch):
    asked = []
    monkeypatch.setattr(torch.Tensor, "to", lambda self, _, **how: asked.append(how) or self)
    source = open_data(shards)
    batches = TrainingBatches(source, lambda _: {}, Order(source.shard_sizes, 0, 4), Split(4))
    with batches.steps(0, 1, 0, torch.device("mps")) as loaded:
        next(loaded)
    assert asked == [{"non_blocking": False}] * 2


def test_a_worker_that_dies_while_it_hands_over_a_batch_is_named(
    forked, trained, shards, monkeypatch
):
    parent = os.getpid()

    def send(end, message, whole=messages.send):
        if os.getpid() != parent:
            end.sendall(b"cut")
            os.kill(os.getpid(), signal.SIGKILL)
        whole(end, message)

    monkeypatch.setattr(messages, "send", send)
    with pytest.raises(sslvit.RunError, match="A loader process died"):
        sslvit.embed(trained, shards, workers=1)
