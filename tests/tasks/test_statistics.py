import itertools

import numpy as np
import pytest
import torch
from scipy.stats import binom
from sklearn.metrics import average_precision_score

from sslvit.tasks import significance
from sslvit.tasks.base import calibration_error, coverage
from sslvit.tasks.significance import GroupErrors
from sslvit.tasks.tags import Tags
from support import answering, labelled

SETS = torch.tensor(list(itertools.product((False, True), repeat=3)))  # of three tags


@pytest.mark.parametrize(
    ("changes", "verdict"),
    [
        ([(12, 1), (3, 3)], "better"),
        ([(1, 12), (3, 3)], "worse"),
        ([(12, 1), (1, 12)], "split"),
        ([(6, 0)], "better"),
        ([(6, 0), (0, 0)], "cannot tell"),  # p = 0.031 is not enough for one of two tests
    ],
)
def test_only_images_that_changed_count(changes, verdict):
    def errors(first, second):
        return GroupErrors(0, [0] * first + [1] * second + [0] * 500)

    ours = {str(i): errors(won, lost) for i, (won, lost) in enumerate(changes)}
    theirs = {
        str(i): GroupErrors(0, [1] * won + [0] * (lost + 500))
        for i, (won, lost) in enumerate(changes)
    }
    comparison = significance.compare(ours, [theirs])
    tests = [test.paired for test in comparison.tests.values()]
    assert [(test.won, test.lost) for test in tests] == changes
    assert comparison.verdict == verdict
    for test, (won, lost) in zip(tests, changes, strict=True):
        assert test.p == pytest.approx(min(1, 2 * binom.cdf(min(won, lost), won + lost, 0.5)))


@pytest.mark.parametrize("seed", range(5))
def test_the_grouped_test_is_that_of_flipping_every_sign(seed):
    gains = np.random.default_rng(seed).integers(-3, 9, 10)
    flipped = np.array(list(itertools.product((-1, 1), repeat=10))) @ gains
    assert significance.sign_flip(gains).p == pytest.approx(
        np.mean(abs(flipped) >= abs(gains.sum()))
    )


def test_many_images_of_three_patients_prove_nothing():
    assert significance.sign_flip(np.array([200, 200, 200])).p == pytest.approx(0.25)
    assert (
        significance.paired_test(GroupErrors(90, (), [90] * 3), GroupErrors(50, (), [50] * 3)).p
        == 0.25
    )


def test_intervals_cover_the_truth_only_if_they_respect_groups():
    rng, groups = np.random.default_rng(0), np.repeat(np.arange(20), 30)
    truth = torch.arange(600) % 2
    covered = {"top1": 0, "balanced": 0, "ungrouped": 0}
    for _ in range(150):
        hits = torch.tensor(rng.random(600) < rng.beta(1.4, 0.6, 20)[groups])
        val = labelled(truth, groups)
        answers = answering(val, truth.where(hits, 1 - truth))
        score = val.score(answers).to_json()
        score["ungrouped_interval"] = significance.wilson(score["top1"] / 100, 600)
        for name in covered:
            covered[name] += score[f"{name}_interval"][0] < 70 < score[f"{name}_interval"][1]
    assert min(covered["top1"], covered["balanced"]) >= 136
    assert covered["ungrouped"] < 90


def test_the_jackknife_of_map_is_scikit_learns_without_each_group():
    torch.manual_seed(0)
    val = labelled(SETS[torch.randint(8, (120,))], np.arange(120) // 10, Tags("abc"))
    truth = val.task.targets(val.labels)
    scores = (truth + torch.randn(120, 3)).round()  # with ties
    without = [
        average_precision_score(truth[val.groups != g], scores[val.groups != g]) for g in range(12)
    ]
    evidence = val.group_errors(scores)
    assert evidence.replicates == pytest.approx(100 * np.array(without))
    assert evidence.score == pytest.approx(val.score(scores).to_json()["map"])


def test_a_perfect_map_on_eight_images_is_no_surer_than_a_perfect_accuracy():
    val = labelled(SETS[torch.arange(8)], task=Tags("abc"))
    score = val.score(val.task.targets(val.labels))
    assert [score.value, *score.interval] == pytest.approx([100, 67.56, 100], abs=0.01)


def test_equal_models_of_tags_are_seldom_told_apart_and_unequal_ones_are():
    torch.manual_seed(0)
    groups, alarms = np.arange(240) // 12, 0

    def evidence(skill):  # each model suits some patients better than others
        truth = val.task.targets(val.labels)
        return val.group_errors((skill + torch.randn(20, 1)[groups]) * truth + torch.randn(240, 3))

    for _ in range(200):
        val = labelled(SETS[torch.randint(8, (240,))], groups, Tags("abc"))
        alarms += significance.paired_test(evidence(1), evidence(1)).p < 0.05
    assert alarms <= 16
    assert significance.judge([significance.paired_test(evidence(3), evidence(1))]) == ["better"]


def test_the_temperature_undoes_a_factor_and_the_error_follows_its_formula():
    torch.manual_seed(0)
    logits = 2 * torch.randn(5000, 6)
    val = labelled(torch.multinomial(logits.softmax(dim=1), 1)[:, 0])
    for factor in (0.01, 4):
        found = val.task.temperature(factor * logits, val.labels)
        assert found == pytest.approx(factor, rel=0.05)
    error = calibration_error(np.array([0.9, 0.9, 0.5, 0.5]), np.array([1, 0, 1, 1]))
    assert error == pytest.approx(0.5 * 0.4 + 0.5 * 0.5)


@pytest.mark.parametrize("seed", range(5))
def test_coverage_is_the_largest_share_that_one_more_mistake_leaves_accurate(seed):
    rng = np.random.default_rng(seed)
    confidences = (1 - rng.random(600) ** 4).round(3)  # with ties
    hits = rng.random(600) < confidences
    for found in coverage(confidences, hits):
        answered = {least: hits[confidences >= least] for least in confidences}
        allowed = [
            least
            for least, its in answered.items()
            if 100 * its.sum() >= found["accuracy"] * (len(its) + 1)
        ]
        assert found["confidence"] == min(allowed)
        assert found["share"] == pytest.approx(100 * len(answered[min(allowed)]) / 600)


def test_a_few_right_answers_promise_no_accuracy():
    shares = [
        [each["share"] for each in coverage(np.ones(n), np.ones(n, bool))] for n in (18, 98, 99)
    ]
    assert shares == [[0, 0], [100, 0], [100, 100]]
