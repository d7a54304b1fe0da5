import json

import numpy as np
import pytest
import torch
from sklearn.metrics import top_k_accuracy_score
from sklearn.neighbors import KNeighborsClassifier

import sslvit
from ranks import Ranks
from sslvit import InputError
from sslvit.evaluation import weighted_knn
from sslvit.features import neighbours
from sslvit.runtime import distributed
from sslvit.tasks.classification import Classification
from support import picture, write_images


def scikit_learn(bank, labels, k):
    def weights(distance):
        return np.exp((1 - distance) / 0.07)

    return KNeighborsClassifier(k, weights=weights, metric="cosine").fit(bank, labels)


@pytest.mark.parametrize(("bank_chunk", "query_chunk"), [(32768, 1024), (37, 50)])
def test_votes_equal_scikit_learns(monkeypatch, bank_chunk, query_chunk):
    monkeypatch.setattr(neighbours, "BANK_CHUNK", bank_chunk)
    for module in (neighbours, weighted_knn):
        monkeypatch.setattr(module, "QUERY_CHUNK", query_chunk)
    torch.manual_seed(0)
    labels = torch.randint(12, (1013,))
    features = (torch.randn(12, 24)[labels] + 2 * torch.randn(1013, 24)) * torch.rand(1013, 1)
    bank, queries, voters, truth = features[:800], features[800:], labels[:800], labels[800:]

    ks = [1, 20, 200]
    task = Classification(list("abcdefghijkl"))
    answers = weighted_knn.vote(bank, voters, queries, ks, task, distributed.start())
    right = answers[..., :5] == truth[:, None]
    hits = torch.stack([right[..., 0].sum(dim=1), right.sum(dim=(1, 2))], dim=1)
    for k, (top1, _), of_k in zip(ks, hits, answers, strict=True):
        expected = scikit_learn(bank, voters, k).predict_proba(queries)
        np.testing.assert_allclose(of_k[:, -12:], expected, atol=1e-4)
        assert top1 == (expected.argmax(1) == truth.numpy()).sum()
    assert hits[0, 1] == hits[0, 0]  # one neighbour names one class
    assert hits[2, 1] == top_k_accuracy_score(truth, expected, k=5, normalize=False)


def test_the_score_equals_scikit_learns_with_classes_matched_by_name(trained, shards, tmp_path):
    val = write_images(
        tmp_path, {"bee": 21, "cat": 20}, seed=1
    )  # numbered 0, 1 here; 1, 2 in train
    bank, queries = (sslvit.embed(trained, data, pool="mean") for data in (shards, val))
    result = sslvit.score_knn(trained, shards, val, k=[5, 1], crop=True, pool="mean")
    for k in (1, 5):
        fitted = scikit_learn(bank["features"], bank["classes"][bank["labels"]], k)
        expected = 100 * fitted.score(queries["features"], queries["classes"][queries["labels"]])
        assert result["by_k"][str(k)]["top1"] == pytest.approx(expected)
    assert (result["k"], result["samples"]) == (5, 41)
    assert 40 < result["top1"] == result["by_k"]["5"]["top1"] < 100


@pytest.mark.slow
def test_two_ranks_score_each_sample_once(trained, shards, tmp_path):
    # At 128 px a batch holds 4 images: 11 val batches for two ranks, the last one short.
    val = write_images(tmp_path / "val", {"ant": 21, "cat": 20}, seed=1)
    flags = ["--image-size", 128, "--precision", "fp32", "--json", tmp_path / "knn.json"]
    said = Ranks(2, "knn", trained, "--train", shards, "--val", val, *flags).end()
    alone = sslvit.score_knn(trained, shards, val, image_size=128, precision="fp32")
    assert json.loads((tmp_path / "knn.json").read_text()) == alone
    assert said.count("k-NN on 41 images") == 1


def test_unlabelled_images_do_not_vote_and_k_stops_at_the_bank(trained, tmp_path, capsys):
    (write_images(tmp_path, {"a": 2, "b": 2}) / "loose.png").write_bytes(picture(0))
    result = sslvit.score_knn(trained, tmp_path, tmp_path, keep_leaks=True)
    assert (result["k"], result["samples"], result["train_samples"]) == (4, 4, 4)
    assert "have no label" in capsys.readouterr().out


def test_sets_that_cannot_be_scored_are_refused(trained, images, tmp_path):
    with pytest.raises(InputError, match="has no labels"):
        sslvit.score_knn(trained, images, images / "ant")
    with pytest.raises(InputError, match="lacks: Ant"):
        sslvit.score_knn(trained, images, write_images(tmp_path, {"Ant": 1, "bee": 1}))
    with pytest.raises(InputError, match="the one class a,"):
        sslvit.score_knn(trained, *[write_images(tmp_path / "one", {"a": 2})] * 2)
    with pytest.raises(InputError, match="k must be"):
        sslvit.score_knn(trained, images, images, k=0)
