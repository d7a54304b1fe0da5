import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from sklearn.metrics import accuracy_score, jaccard_score

import sslvit
from ranks import Ranks
from sslvit.api import scoring
from sslvit.data.images.formats.base import Resolution
from sslvit.data.sources.opening import open_data
from sslvit.evaluation.predicted_masks import PredictedMasks
from sslvit.features.extraction import Extractor
from sslvit.interchange.load import load_backbone
from sslvit.runtime import distributed
from sslvit.tasks import segmentation
from support import checks, tiny

VALUES, VOID = np.array([0, 3, 10], np.uint8), 99


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    """Blocks of three colours, in images of several shapes. Val lacks the first class."""
    root, rng = tmp_path_factory.mktemp("scenes"), np.random.default_rng(0)
    for side, count, first in (("train", 14, 0), ("val", 7, 1)):
        for folder in ("images", "masks"):
            (root / f"{side}-{folder}").mkdir()
        for i in range(count):
            blocks = rng.integers(first, 3, (2, 2)).repeat(rng.integers(9, 14), 0).repeat(20, 1)
            pixels = rng.integers(0, 100, (*blocks.shape, 3)) + 150 * np.eye(3)[blocks]
            Image.fromarray(pixels.astype(np.uint8)).save(root / f"{side}-images/{i}.png")
            mask = VALUES[blocks]
            mask[:3] = VOID
            Image.fromarray(mask).save(root / f"{side}-masks/{i}.png")
        sslvit.pack(
            root / f"{side}-images", root / side, masks=root / f"{side}-masks", ignore_label=VOID
        )
    return root


@pytest.mark.slow
@pytest.mark.parametrize("family", ["vit", "swin"])
def test_miou_is_scikit_learns_on_the_masks_that_predict_writes(trained, scenes, tmp_path, family):
    if family == "swin":
        recipe = "cifar/simmim_swin"
        trained = sslvit.train(
            recipe, tiny(scenes / "train", tmp_path / "run", "train.steps=1", recipe=recipe)
        )
    sets = "--train", scenes / "train", "--val", scenes / "val", "--precision", "fp32"
    outputs = (
        "--save",
        tmp_path / "m",
        "--json",
        tmp_path / "s.json",
        "--pictures",
        tmp_path / "p.png",
    )
    assert "mIoU" in Ranks(1, "probe", trained, *sets, *outputs).end()
    Ranks(
        1, "predict", tmp_path / "m", scenes / "val-images", tmp_path / "out", "--precision", "fp32"
    ).end()
    truth, answers = (
        np.concatenate([np.asarray(Image.open(folder / f"{i}.png")).ravel() for i in range(7)])
        for folder in (scenes / "val-masks", tmp_path / "out")
    )
    truth, answers = truth[truth != VOID], answers[truth != VOID]
    result = json.loads((tmp_path / "s.json").read_text())
    assert result["score"] == pytest.approx(
        100 * jaccard_score(truth, answers, average="macro"), abs=0.1
    )
    assert result["pixel_accuracy"] == pytest.approx(100 * accuracy_score(truth, answers), abs=0.1)
    assert (result["metric"], result["pixel_accuracy"] > 90) == ("miou", True)
    assert np.asarray(Image.open(tmp_path / "p.png")).std() > 20


def test_a_run_from_a_probe_for_masks_leaves_its_task_behind(trained, scenes, tmp_path):
    sslvit.score_probe(trained, scenes / "train", scenes / "val", save=tmp_path / "probe")
    start = f"backbone.weights={tmp_path / 'probe'}", "train.steps=1"
    run = sslvit.train("cifar/mae_vit", tiny(scenes / "train", tmp_path / "run", *start))
    assert load_backbone(run).spec.task == "classification"
    sslvit.export(run, tmp_path / "out", format="transformers")


@pytest.mark.slow
def test_knn_compare_and_a_runs_checks_take_masks(trained, scenes, tmp_path):
    train, val = scenes / "train", scenes / "val"
    voted = sslvit.score_knn(trained, train, precision="fp32")
    assert (voted["folds"], voted["miou_interval"][0] > 60) == (5, True)
    compared = scoring.compare([trained], train, val)
    result = compared.to_json()
    assert "mIoU in percent" in compared.describe()
    assert all(row["scores"][-1]["pixel_accuracy"] > 85 for row in result["models"])

    more = [f"data.val={val}", f"backbone.weights={trained}", "train.steps=2", "train.report=true"]
    run = sslvit.train("cifar/mae_vit", tiny(train, tmp_path / "run", *more))
    assert (checks(run)[0]["metric"], checks(run)[0]["knn"] > 60) == ("miou", True)
    assert "k-NN mIoU" in (run / "report.html").read_text()


def test_what_needs_one_answer_for_an_image_is_refused(trained, scenes, images, tmp_path):
    with pytest.raises(sslvit.InputError, match="masks need --head linear"):
        sslvit.score_probe(trained, scenes / "train", head="attentive")
    with pytest.raises(sslvit.InputError, match="Use --config finetune/segment"):
        sslvit.train(
            "cifar/finetune_vit", tiny(scenes / "train", tmp_path, recipe="cifar/finetune_vit")
        )
    with pytest.raises(sslvit.InputError, match="--train has none"):
        sslvit.score_probe(trained, images, pictures=tmp_path / "p.png")
    with pytest.raises(sslvit.InputError, match="is not replaced"):
        sslvit.score_probe(trained, scenes / "train", pictures=scenes / "val-masks/0.png")


def test_shares_and_enlarging_follow_their_plain_formulas(monkeypatch):
    torch.manual_seed(0)
    mask = torch.randint(5, (12, 20))
    expected = F.avg_pool2d(F.one_hot(mask).movedim(-1, 0).float(), 4)[:4].flatten(1).T
    found = segmentation.patch_labels(mask.where(mask < 4, 255).byte().numpy(), (3, 5), 4)
    torch.testing.assert_close(found, expected)
    assert (
        segmentation.patch_labels(np.eye(2, dtype=np.uint8), (4, 4), 2).sum(dim=1).tolist()
        == [1] * 16
    )

    monkeypatch.setattr(segmentation, "_VALUES_AT_ONCE", 2 * 240)
    scores = torch.randn(3, 5, 7)
    whole = F.interpolate(scores.movedim(-1, 0)[None], (12, 20), mode="bilinear")[0].argmax(dim=0)
    np.testing.assert_array_equal(segmentation.mask_of(scores, (12, 20)), whole)


def test_a_probes_mask_has_the_size_of_a_jpeg_that_was_decoded_smaller(trained, scenes, tmp_path):
    sslvit.score_probe(trained, scenes / "train", scenes / "val", save=tmp_path / "probe")
    Image.open(scenes / "val-images/0.png").resize((640, 480)).save(tmp_path / "large.jpg")
    extractor = Extractor(distributed.start(), "fp32", 0, resolution=Resolution(0, 32))
    model, images = load_backbone(tmp_path / "probe"), open_data(tmp_path / "large.jpg")
    assert PredictedMasks(model, images, extractor).whole(0).shape == (480, 640)
