import json
import shutil

import pytest
import torch
from PIL import Image
from scipy.stats import binom

import sslvit
from sslvit.evaluation import comparison
from support import execute, write_images


def test_the_table_agrees_with_knn_and_probe_and_finds_copies(trained, images, tmp_path):
    val = write_images(tmp_path / "val", {"ant": 6, "bee": 5, "cat": 5}, seed=1)
    shutil.copy(images / "ant/0.png", val / "ant/copy.png")
    Image.open(images / "bee/1.png").resize((64, 64)).save(val / "bee/again.jpg", quality=98)
    (val / "cat/broken.png").write_bytes(b"no")
    sets = "--train", images, "--val", val, "--precision", "fp32"
    done = execute(
        "-m", "sslvit", "compare", trained, trained, *sets, "--json", tmp_path / "c.json"
    )
    result = json.loads((tmp_path / "c.json").read_text())

    assert result["duplicates"] == ["ant/copy.png", "bee/again.jpg"]
    assert "2 of 18 val images are duplicates" in done.stderr
    assert result["unreadable"]["val"] == ["cat/broken.png"]
    first, same, *floors = result["models"]
    assert [row["model"] for row in floors] == ["untrained", "raw pixels"]
    assert (first["verdict"], same["verdict"]) == (None, "cannot tell")
    assert f"{trained}: cannot tell" in done.stdout
    assert len(first["scores"]) == 6
    for score in first["scores"]:
        alone = getattr(sslvit, f"score_{score['method']}")(
            trained, images, val, label_fraction=score["label_fraction"], precision="fp32"
        )
        assert score["top1"] == alone["top1"]
        assert (
            "{:.1f} ({:.1f}-{:.1f})".format(alone["top1"], *alone["top1_interval"]) in done.stdout
        )


def test_faint_pictures_of_one_colour_are_duplicates_only_if_the_same():
    pink = torch.tensor([230.0, 150, 190]).repeat_interleave(256)
    faint = pink + torch.randint(-2, 3, (20, 768), generator=torch.Generator().manual_seed(0))
    bank, queries = torch.cat([faint[:10], pink[None]]), torch.cat([faint[9:], pink[None]])
    assert comparison.duplicates(bank, queries, torch.device("cpu")) == [0, 11]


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
    scores = [{} for _ in changes]
    assert comparison._test(scores, ours, theirs) == verdict
    for score, (won, lost) in zip(scores, changes, strict=True):
        assert score["p"] == pytest.approx(min(1, 2 * binom.cdf(min(won, lost), won + lost, 0.5)))
