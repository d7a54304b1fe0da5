import tracemalloc

import numpy as np
import pytest
from scipy.stats import chisquare

from sslvit.data.loading.batches import Split
from sslvit.data.loading.order import Order


def shards_at(order, positions):
    return np.searchsorted(np.cumsum(order.sizes), order.samples_at(positions), side="right")


@pytest.mark.parametrize("case", range(40))
def test_every_sample_comes_once_per_epoch_for_any_shards_and_ranks(case):
    rng = np.random.default_rng(case)
    sizes = rng.integers(0, rng.choice([3, 40]), rng.integers(1, 12))
    sizes[rng.integers(len(sizes))] += 1
    order = Order(sizes, seed=case, lanes=int(rng.choice([1, 3, 16, 128])))
    ranks, accumulation = int(rng.integers(1, 6)), int(rng.integers(1, 4))
    batch = ranks * accumulation + int(rng.integers(0, 30))

    cut = int(rng.integers(ranks + 1))
    nodes = range(cut), range(cut, ranks)  # of unequal size
    steps = -(-3 * order.samples // batch)
    parts = [
        Split(batch, rank, ranks, accumulation, nodes[rank >= cut]).part(
            order.batch(step, batch), micro
        )
        for step in range(steps)
        for rank in range(ranks)
        for micro in range(accumulation)
    ]
    assert all(len(part) for part in parts)
    positions = np.concatenate(parts)
    assert sorted(positions) == list(range(steps * batch))

    samples = np.concatenate([order.samples_at(part) for part in parts])[np.argsort(positions)]
    for epoch in samples[: 3 * order.samples].reshape(3, -1):
        assert sorted(epoch) == list(range(order.samples))


def test_the_order_never_changes():
    """Checkpoints store only a position, so other values here would corrupt resumed runs."""
    small = Order([5, 3, 4], seed=0, lanes=4).samples_at(np.arange(24))
    assert small[:12].tolist() == [9, 0, 10, 6, 8, 2, 4, 7, 11, 1, 3, 5]
    assert small[12:].tolist() == [9, 3, 10, 7, 8, 0, 2, 5, 11, 1, 4, 6]
    large = Order([10_000] * 10_000, seed=7, lanes=128).samples_at(np.arange(4) + 3 * 10**10)
    assert large.tolist() == [55685009, 52645500, 80765354, 92268801]


def test_seeds_and_epochs_give_unrelated_orders():
    first, second = Order([250] * 4, 0, 128).samples_at(np.arange(2000)).reshape(2, -1)
    reseeded = Order([250] * 4, 1, 128).samples_at(np.arange(1000))
    assert (first == second).mean() < 0.02
    assert (first == reseeded).mean() < 0.02


@pytest.mark.parametrize("size", [5, 12])
def test_any_pair_of_samples_is_equally_likely_to_open_an_epoch(size):
    positions = (np.arange(3000)[:, None] * size + np.arange(2)).ravel()
    pairs = Order([size], 0, 1).samples_at(positions).reshape(-1, 2)
    _, counts = np.unique(pairs, axis=0, return_counts=True)
    assert len(counts) == size * (size - 1)
    assert chisquare(counts).pvalue > 1e-3


@pytest.mark.parametrize(
    ("classes", "shards", "batch", "least"),
    [(10, 1, 64, 8), (10, 10, 32, 10), (100, 7, 256, 80), (1000, 1000, 256, 120)],
)
def test_batches_are_mixed_when_shards_are_sorted_by_class(classes, shards, batch, least):
    order = Order([70_000 // shards] * shards, 0, 128)
    for step in range(0, 600, 7):
        labels = order.samples_at(order.batch(step, batch)) * classes // 70_000
        assert len(set(labels)) >= least


def test_each_micro_batch_of_each_rank_on_a_node_is_mixed_too():
    order = Order([700] * 100, 0, 128)  # a shard per class
    for rank, micro in np.ndindex(4, 4):
        part = Split(1024, rank, 4, 4, range(4)).part(order.batch(3, 1024), micro)
        assert len(set(shards_at(order, part))) > 55  # of 64 images


@pytest.mark.parametrize(("nodes", "batch"), [(2, 1024), (3, 1000), (8, 4096), (2, 48)])
def test_a_node_needs_about_its_share_of_the_shards(nodes, batch):
    order = Order(np.random.default_rng(0).integers(100, 300, 400), 0, 128)
    for node in range(nodes):
        split = Split(batch, node, nodes)
        epoch = [split.part(order.batch(step, batch), 0) for step in range(order.samples // batch)]
        assert len(set(shards_at(order, np.concatenate(epoch)))) / 400 < 1.15 / nodes


def test_few_shards_are_in_use_at_a_time():
    order = Order([500] * 300, 0, 16)
    shards = shards_at(order, np.arange(order.samples))
    first = np.unique(shards, return_index=True)[1]
    last = order.samples - 1 - np.unique(shards[::-1], return_index=True)[1]
    # A shard that two lanes share is read at both ends of the epoch, and counts throughout.
    for position in range(0, order.samples, 997):
        assert ((first <= position) & (position <= last)).sum() <= 2 * 16
        assert len(set(shards[position : position + 16])) <= 16


@pytest.mark.parametrize("sizes", [[10_000] * 10_000, [100_000_000]], ids=["shards", "one-shard"])
def test_a_hundred_million_samples_need_no_table(sizes):
    tracemalloc.start()
    order = Order(sizes, 0, 128)
    samples = order.samples_at(order.batch(5_000_000, 4096))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(set(samples)) == 4096
    assert peak < 4e6
