from dataclasses import replace

import numpy as np
import pytest

import sslvit
from sslvit.data.sources.opening import open_data
from sslvit.data.sources.source import Relabelled, Subset
from sslvit.data.targets import IGNORED, UNLABELLED, Targets, encode_tags
from sslvit.evaluation import labels
from sslvit.run import runner
from sslvit.run.config import load_config
from sslvit.run.datasets import Datasets
from support import losses, tiny

FINETUNE = "cifar/finetune_vit"


def test_stored_sets_of_tags_become_columns_that_are_matched_by_name():
    classes = [encode_tags(tags) for tags in ("", "ba", "c")]
    tags = Targets.from_labels("x", classes, np.array([1, UNLABELLED, 0, 2]))
    assert (tags.kind, tags.names, tags.known.tolist()) == ("tags", [*"abc"], [1, 0, 1, 1])
    assert tags.values.tolist() == [[1, 1, 0], [0, 0, 0], [0, 0, 0], [0, 0, 1]]
    assert tags.reindex([*"cza"]).values.tolist() == [[0, 0, 1], [0, 0, 0], [0, 0, 0], [1, 0, 0]]
    assert tags.counts().tolist() == [1, 1, 1]


def test_masks_follow_a_subset_and_a_new_numbering():
    def read(samples):
        return (np.array([[sample, IGNORED]], np.uint8) for sample in samples)

    masks = Targets.from_labels("x", [*"abc"], np.arange(3), read)
    changed = masks.subset(np.array([0, 2])).reindex([*"cba"])
    assert (changed.kind, changed.values.tolist()) == ("masks", [2, 0])
    assert [mask.tolist() for mask in changed.read_masks([1, 0])] == [[[0, 255]], [[2, 255]]]


@pytest.mark.parametrize("data", ["images", "shards"])
def test_any_source_takes_other_targets_and_is_then_another_dataset(request, data):
    source = open_data(request.getfixturevalue(data))
    values = np.arange(len(source), dtype=np.float32)[:, None]
    ages = Targets("ages.csv", "numbers", ["age"], values, values[:, 0] != 4)
    aged = Relabelled(source, ages)
    part = Subset(aged, np.array([2, 4, 9]))
    assert part.targets().values[part.targets().known].tolist() == [[2], [9]]
    assert part.read(2) == source.read(9)
    older = Relabelled(source, replace(ages, values=values + 1))
    assert len({each.identity() for each in (source, aged, older)}) == 3


def test_fine_tuning_learns_from_pseudo_labels(shards, tmp_path):
    def train(name, change):
        source = open_data(shards)
        pseudo = replace(source.targets(), values=change(np.eye(3)[source.labels()]))
        known = labels.labelled(Relabelled(source, pseudo))
        config = load_config(FINETUNE, settings(name))
        return losses(runner.run(config, Datasets(known.source, known, None)))

    def settings(name):
        more = "train.steps=6", "data.calibration_fraction=0"
        return tiny(shards, tmp_path / name, *more, recipe=FINETUNE)

    real = losses(sslvit.train(FINETUNE, settings("real")))
    assert train("certain", lambda one_hot: one_hot) == pytest.approx(real, rel=1e-5)
    assert train("unsure", lambda one_hot: (one_hot + 1) / 4) != pytest.approx(real, rel=1e-5)
