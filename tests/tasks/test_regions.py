import numpy as np
import pytest
import torch
from sklearn.metrics import f1_score, jaccard_score

from sslvit.data.targets import IGNORED
from sslvit.tasks import read_score
from sslvit.tasks.segmentation import Segmentation, compare_masks


def score(pairs, classes=("0", "1", "2")):
    counts = torch.stack([compare_masks(*pair, len(classes)) for pair in pairs])
    return Segmentation(classes).measure(counts, torch.empty(0), np.arange(len(pairs)))


def test_iou_and_dice_are_scikit_learns():
    rng = np.random.default_rng(0)
    predicted, true = rng.integers(3, size=(2, 4, 20, 30), dtype=np.uint8)
    true[:, :5] = IGNORED
    found, known = score(list(zip(predicted, true, strict=True))).per_class, true != IGNORED
    for key, metric in {"miou": jaccard_score, "dice": f1_score}.items():
        expected = 100 * metric(true[known], predicted[known], average=None)
        assert [each[key] for each in found.values()] == pytest.approx(expected)


def test_regions_are_found_missed_and_false():
    true, predicted = np.zeros((2, 40, 40), np.uint8)
    line = np.arange(12)
    true[line, line] = 1  # one crack, though its pixels meet only at their corners
    predicted[line[:2], line[:2]] = predicted[line[5:7], line[5:7]] = 1  # found, in two pieces
    true[20, :20] = predicted[20, :2] = 1  # only touched
    true[30:33, :3], predicted[30:33, :3] = 2, 1  # missed, and false for the other class
    true[35:, 35:], predicted[37, 37] = IGNORED, 2  # which counts nowhere
    blank = np.zeros_like(true)
    found = score([(predicted, true), (blank, blank)])
    assert found.regions == {"regions": 3, "found": pytest.approx(100 / 3), "false_per_image": 0.5}
    assert [each["found"] for each in found.per_class.values()] == [100, 50, 0]
    assert "33% of 3 regions were found, with 0.50 false ones" in found.describe()
    assert read_score(found.to_json()).describe() == found.describe()


def test_painting_everything_is_one_false_region():
    true = np.zeros((40, 40), np.uint8)
    true[5, 5:15] = 1
    assert score([(np.ones_like(true), true)]).regions["false_per_image"] == 1
