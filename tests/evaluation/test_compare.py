import json
import shutil

import pytest
import torch
from PIL import Image
from scipy.stats import binom

import sslvit
from ranks import Ranks
from sslvit.evaluation import significance
from sslvit.evaluation.comparison_table import table
from sslvit.evaluation.duplicates import duplicates
from support import write_images

STRENGTHS = [0.01, 1.0]


@pytest.fixture(autouse=True)
def short_search(monkeypatch):
    monkeypatch.setattr("sslvit.evaluation.linear_probe.STRENGTHS", STRENGTHS)


def test_the_table_agrees_with_knn_and_probe_and_finds_copies(trained, images, tmp_path):
    val = write_images(tmp_path / "val", {"ant": 6, "bee": 5, "cat": 5}, seed=1)
    shutil.copy(images / "ant/0.png", val / "ant/copy.png")
    Image.open(images / "bee/1.png").resize((64, 64)).save(val / "bee/again.jpg", quality=98)
    (val / "cat/broken.png").write_bytes(b"no")
    sets = "--train", images, "--val", val, "--precision", "fp32"
    prelude = f"from sslvit.evaluation import linear_probe; linear_probe.STRENGTHS = {STRENGTHS}"
    words = "compare", trained, trained, *sets, "--json", tmp_path / "c.json"
    said = Ranks(1, *words, prelude=prelude).end()
    result = json.loads((tmp_path / "c.json").read_text())

    assert result["duplicates"] == ["ant/copy.png", "bee/again.jpg"]
    assert "Warning: 2 of 18 val images are duplicates" in said
    assert result["unreadable"]["val"] == ["cat/broken.png"]
    first, same, *baselines = result["models"]
    assert [row["model"] for row in baselines] == ["untrained", "raw pixels"]
    assert (first["verdict"], same["verdict"]) == (None, "cannot tell")
    assert f"{trained}: cannot tell" in said
    assert len(first["scores"]) == 6
    for score in first["scores"]:
        alone = getattr(sslvit, f"score_{score['method']}")(
            trained, images, val, label_fraction=score["label_fraction"], precision="fp32"
        )
        assert score["top1"] == alone["top1"]
        assert "{:.1f} ({:.1f}-{:.1f})".format(alone["top1"], *alone["top1_interval"]) in said


def test_faint_pictures_of_one_colour_are_duplicates_only_if_the_same():
    pink = torch.tensor([230.0, 150, 190]).repeat_interleave(256)
    faint = pink + torch.randint(-2, 3, (20, 768), generator=torch.Generator().manual_seed(0))
    bank, queries = torch.cat([faint[:10], pink[None]]), torch.cat([faint[9:], pink[None]])
    assert duplicates(bank, queries, torch.device("cpu")) == [0, 11]


@pytest.mark.parametrize(
    ("changes", "verdict"),
    [
        ([(12, 1), (3, 3)], "better"),
        ([(1, 12), (3, 3)], "worse"),
        ([(12, 1), (1, 12)], "cannot tell"),
        ([(6, 0)], "better"),
        ([(6, 0), (0, 0)], "cannot tell"),  # p = 0.031 is not enough for one of two tests
    ],
)
def test_only_images_that_changed_count(changes, verdict):
    def hits(first, second):
        return torch.tensor([True] * first + [False] * second + [True] * 500)

    ours = [hits(won, lost) for won, lost in changes]
    theirs = [torch.cat([~each[:-500], each[-500:]]) for each in ours]
    tests = list(map(significance.pair, ours, theirs))
    assert tests == changes
    assert significance.overall(significance.judge(tests)) == verdict
    for test, (won, lost) in zip(tests, changes, strict=True):
        assert test.p == pytest.approx(min(1, 2 * binom.cdf(min(won, lost), won + lost, 0.5)))


def test_a_first_model_that_was_resized_is_also_met_at_its_own_size(trained, images):
    result = sslvit.compare([trained, trained], images, images, image_size=8, precision="fp32")
    _, second, as_given, *_ = result["models"]
    assert (as_given["model"], as_given["image_size"]) == (f"{trained} at its own size", [16, 16])
    alone = sslvit.score_knn(trained, images, images, precision="fp32")
    assert as_given["scores"][2]["top1"] == alone["top1"]
    assert f"against it at its own size: {second['verdict_at_own_size']}" in table(result)
