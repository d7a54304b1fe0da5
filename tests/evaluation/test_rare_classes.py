"""Where some classes are rare, heads are fitted, chosen and compared by balanced accuracy."""

import numpy as np
import pytest
import torch
from scipy import stats
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import balanced_accuracy_score

import sslvit
from sslvit.evaluation import linear_probe, weighted_knn
from sslvit.evaluation.examples import Examples
from sslvit.runtime import distributed
from sslvit.tasks import significance
from sslvit.tasks.balanced import Balanced
from sslvit.tasks.classification import Classification
from support import answering, labelled, write_images

COUNTS = [400, 40, 16]
TRUTH = np.repeat(np.arange(3), COUNTS)


def examples(task, seed):
    noise = torch.randn(len(TRUTH), 6, generator=torch.Generator().manual_seed(seed))
    return Examples(labelled(TRUTH, task=task), 1.3 * torch.eye(6)[TRUTH] + noise)


def test_the_probe_is_scikit_learns_with_balanced_class_weights():
    train = examples(Balanced("abc"), 0)
    probe = linear_probe.fit(train, {"cls": slice(None)}, torch.device("cpu"))
    x = train.features.double().numpy()
    x = (x - x.mean(axis=0)) / (
        x.std(axis=0) if probe.settings()["standardized"] else x.var(0).mean() ** 0.5
    )
    theirs = LogisticRegression(C=probe.settings()["c"], class_weight="balanced", tol=1e-8).fit(
        x, TRUTH
    )
    ours = probe.linear.logits(train.features).argmax(dim=1).numpy()
    assert (ours == theirs.predict(x)).mean() > 0.99


def test_neither_a_probe_nor_a_vote_loses_the_rare_classes():
    def scores(task):
        train, val = examples(task, 0), examples(task, 1)
        probe = linear_probe.fit(train, {"cls": slice(None)}, torch.device("cpu")).predict(val)
        knn = weighted_knn.predict(train, val, [20], distributed.start())
        return np.array(
            [val.labelled.score(each[0]).to_json()["balanced"] for each in (probe, knn)]
        )

    assert (scores(Balanced("abc")) > scores(Classification("abc")) + 8).all()


def test_a_head_that_trains_on_batches_learns_no_preference_for_the_common_class():
    task, bias = Balanced("abc", COUNTS), torch.zeros(3, requires_grad=True)
    targets = task.targets(torch.from_numpy(TRUTH))
    task.training_loss(bias.expand(len(TRUTH), 3), targets, smoothing=0.1).backward()
    torch.testing.assert_close(bias.grad, torch.zeros(3))


def test_the_paired_test_weighs_each_class_alike_and_knows_how_few_images_decide():
    val, common = labelled(TRUTH, task=Balanced("abc")), np.zeros(len(TRUTH), int)
    better = np.where(np.arange(len(TRUTH)) < 30, 1, TRUTH)  # 30 common ones lost, 56 rare won
    ours, theirs = (val.group_errors(answering(val, each)) for each in (better, common))
    assert ours.score == pytest.approx(100 * balanced_accuracy_score(TRUTH, better))
    assert significance.compare({"a": ours}, [{"a": theirs}]).verdict == "better"

    gains = np.array([12.5, 12.5, 12.5, 0.4, -0.4, -0.4, 3.1, -3.1, 3.1])
    exact = stats.permutation_test([gains], np.sum, permutation_type="samples").pvalue
    assert significance.sign_flip(gains).p == pytest.approx(exact, abs=0.01)


@pytest.mark.slow
def test_the_labels_choose_the_metric_and_a_flag_overrules_them(trained, images, tmp_path):
    rare = write_images(tmp_path / "rare", {"ant": 30, "bee": 6, "cat": 5}, seed=1)
    for train, val in ((rare, None), (rare, images), (images, rare)):
        result = sslvit.score_probe(trained, train, val)
        assert (result["metric"], result["score"]) == ("balanced", result["balanced"])
        assert result["top1"] != result["score"]
    assert sslvit.score_knn(trained, images)["metric"] == "top1"
    assert sslvit.score_knn(trained, images, metric="Balanced")["metric"] == "balanced"
    assert sslvit.score_knn(trained, rare, metric="top1")["metric"] == "top1"
    scores = sslvit.compare([trained], rare, images)["models"][1]["scores"]
    assert {score["metric"] for score in scores} == {"balanced"}
    with pytest.raises(sslvit.InputError, match="balanced or top1, and not miou"):
        sslvit.score_knn(trained, images, metric="miou")
