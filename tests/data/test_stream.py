import pickle
import random
import shutil

import numpy as np
import pytest
import torch

from sslvit import InputError
from sslvit.data.loading.batches import Split, TrainingBatches
from sslvit.data.loading.order import Order
from sslvit.data.sources.opening import open_data
from sslvit.data.transforms.crops import RandomCrop
from sslvit.objectives.mae import MaskedView

CPU = torch.device("cpu")
VIEW = MaskedView(RandomCrop((16, 16), (0.2, 1.0)), 16)


def batches(data, split, transform=VIEW, seed=0):
    source = open_data(data)
    return TrainingBatches(source, transform, Order(source.shard_sizes, seed, 4), split)


def global_batches(data, ranks=1, accumulation=1, workers=0, start=0, seed=0):
    by_rank = []
    for rank in range(ranks):
        mine = batches(data, Split(11, rank, ranks, accumulation), seed=seed)
        with mine.steps(start, 12, workers, CPU) as loaded:
            by_rank.append(list(loaded))
    micros = [micro for mine in by_rank for micro in mine]
    steps = torch.cat(
        [
            torch.full([len(m["labels"])], i // accumulation)
            for mine in by_rank
            for i, m in enumerate(mine)
        ]
    )
    joined = {name: torch.cat([micro[name] for micro in micros]) for name in micros[0]}
    # By step, and within a step by mask, whichever rank and micro-batch it went to.
    order = np.lexsort([*joined["shuffle"].T, steps])
    return {name: tensor[order] for name, tensor in joined.items()}


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
@pytest.mark.parametrize(
    ("ranks", "accumulation", "workers", "start"),
    [(2, 1, 2, 0), (3, 2, 0, 5), (7, 1, 1, 9), (1, 4, 6, 3)],
)
def test_crops_and_masks_depend_on_seed_and_position_alone(
    shards, ranks, accumulation, workers, start
):
    plain = global_batches(shards)
    other = global_batches(shards, ranks, accumulation, workers, start)
    assert plain["images"].dtype == torch.uint8
    for name in ("images", "shuffle", "labels"):
        assert torch.equal(other[name], plain[name][11 * start :])


def test_no_mask_comes_twice_across_epochs_and_seeds(shards):
    masks = torch.cat([global_batches(shards, seed=seed)["shuffle"] for seed in (0, 1)])
    assert len(masks.unique(dim=0)) == len(masks)


def test_each_global_generator_is_seeded_and_they_differ(shards):
    def draw(_):
        return {"x": torch.tensor([random.random(), np.random.rand(), torch.rand(()).item()])}

    first, again = (batches(shards, Split(50), draw)[3]["x"] for _ in range(2))
    assert torch.equal(first, again)
    assert (first.T.corrcoef() - torch.eye(3)).abs().max() < 0.5


def test_batches_can_be_sent_to_spawned_workers(images, shards):
    for data in (images, shards):
        original = batches(data, Split(8))
        assert torch.equal(pickle.loads(pickle.dumps(original))[2]["images"], original[2]["images"])


def test_an_error_in_a_worker_comes_back_as_one_message(shards, tmp_path):
    tar = shutil.copytree(shards, tmp_path / "copy") / "shard-000001.tar"
    tar.write_bytes(tar.read_bytes().replace(b"IDAT", b"IDAX"))
    with pytest.raises(InputError, match=r"^/.*shard-000001\.tar has changed"):
        global_batches(tar.parent, workers=1)
