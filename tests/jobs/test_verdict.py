"""The verdict, on made-up features whose worth is known."""

import itertools

import numpy as np
import pytest
import torch

from sslvit.evaluation.eval_split import EvalSplit
from sslvit.evaluation.examples import Examples
from sslvit.jobs import scoring
from sslvit.jobs.held_out import HeldOut
from sslvit.jobs.result import MethodScore, best_of
from sslvit.runtime import distributed
from sslvit.tasks import significance
from sslvit.tasks.significance import GroupErrors
from support import labelled


def scored(rng, held, signal, by_group=0.0):
    """A model that sees the class through noise, of which a part may be its group's."""

    def embed(part):
        noise = rng.normal(size=(len(part), 4))
        noise += by_group * rng.normal(size=(part.groups.max() + 1, 4))[part.groups]
        return Examples(part, signal * torch.eye(4)[part.labels] + torch.tensor(noise).float())

    folds, heads = held.split.folds(embed), {"cls": slice(None)}
    return scoring.score_features(folds, heads, held, distributed.start())


def with_errors(knn, probe=None):
    evidence = {
        method: GroupErrors(100 * (1 - np.mean(errors)), errors=list(errors))
        for method, errors in (("knn", knn), ("probe", knn if probe is None else probe))
    }
    return scoring.Scored({}, evidence, len(knn))


def wrong(first, last, of=200):
    return [int(first <= i < last) for i in range(of)]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["val", "cross-validated", "patients"])
def test_a_model_that_is_no_better_is_called_so_at_most_once_in_twenty(kind):
    truth = np.arange(120) // 10 % 3
    val = labelled(truth, np.arange(120) // 10 if kind == "patients" else None)
    split = EvalSplit(val, None) if kind == "cross-validated" else EvalSplit(labelled(truth), val)
    held, by_group, count = HeldOut(split, None), 2.0 * (kind == "patients"), 30
    rng = np.random.default_rng(0)
    models = [scored(rng, held, 1.5, by_group) for _ in range(count)]
    trials = itertools.permutations(models, 2)
    verdicts = [scoring.judge(adapted, [start]).verdict for adapted, start in trials]
    assert verdicts.count("better") <= len(verdicts) / 20
    assert scoring.judge(scored(rng, held, 20, by_group), models[:1]).verdict == "better"


def test_a_win_over_the_small_start_is_no_win():
    adapted, small, large = with_errors(wrong(0, 40)), wrong(0, 100), wrong(0, 10)
    assert scoring.judge(adapted, [with_errors(small)]).verdict == "better"
    starts = [with_errors(small), with_errors(large)]
    assert scoring.judge(adapted, starts).verdict == "worse"
    scores = [{"knn": MethodScore(each.errors["knn"].score, [])} for each in starts]
    assert best_of(scores, "top1") == 1


def test_a_clear_gain_by_one_method_does_not_outweigh_a_loss_by_the_other():
    start = with_errors(wrong(0, 60), wrong(0, 20))
    assert scoring.judge(with_errors(wrong(0, 30), wrong(0, 20)), [start]).verdict == "better"
    result = scoring.judge(with_errors(wrong(0, 30), wrong(0, 23)), [start])
    assert (result.verdict, result.won, result.lost) == ("split", ["knn"], ["probe"])
    slightly = with_errors(wrong(0, 30), wrong(3, 27))  # 3 won and 7 lost: 1.26 standard errors
    assert scoring.judge(slightly, [start]).verdict == "split"


def test_the_labels_that_it_asks_for_show_such_a_gain_four_times_in_five():
    result = scoring.judge(with_errors(wrong(12, 36)), [with_errors(wrong(0, 30))])  # 12 to 6
    assert result.verdict == "cannot tell"
    assert result.needed.points == pytest.approx(3)
    rng, count = np.random.default_rng(0), result.needed.images
    draws = (rng.choice([1, -1, 0], count, p=[0.06, 0.03, 0.91]) for _ in range(300))
    shown = [significance.sign_flip(gains).p < significance.LEVEL / 2 for gains in draws]
    assert np.mean(shown) == pytest.approx(0.8, abs=0.07)


def test_no_number_of_labels_is_promised_where_both_are_perfect():
    result = scoring.judge(with_errors(wrong(0, 0)), [with_errors(wrong(0, 0))])
    assert (result.verdict, result.needed) == ("cannot tell", None)
