import json
import shutil

import pytest
from PIL import Image

import sslvit
from ranks import Ranks
from sslvit.api import scoring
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
    assert "2 of the 19 images in" in said
    assert result["samples"] == 16
    assert result["unreadable"]["val"] == ["cat/broken.png"]
    first, same, *baselines = result["models"]
    assert [row["model"] for row in baselines] == ["untrained", "raw pixels"]
    assert (first["verdict"], same["verdict"]) == (None, "cannot tell")
    assert f"{trained}: cannot tell" in said
    assert len(first["scores"]) == 6
    assert [score["shots"] for score in first["scores"][:3]] == [1, 5, None]
    for score in first["scores"]:
        if score["shots"] == 5:  # which no fraction of these classes gives
            continue
        fraction = 0.01 if score["shots"] else 1
        alone = getattr(sslvit, f"score_{score['method']}")(
            trained, images, val, label_fraction=fraction, precision="fp32"
        )
        assert score["top1"] == alone["top1"]
        assert "{:.1f} ({:.1f}-{:.1f})".format(alone["top1"], *alone["top1_interval"]) in said


@pytest.mark.slow
def test_a_first_model_that_was_resized_is_also_met_at_its_own_size(trained, images):
    compared = scoring.compare([trained, trained], images, image_size=8, precision="fp32")
    result = compared.to_json()
    _, second, as_given, *_ = result["models"]
    assert (as_given["model"], as_given["image_size"]) == (f"{trained} at its own size", [16, 16])
    alone = sslvit.score_knn(trained, images, precision="fp32")
    assert as_given["scores"][2]["top1"] == alone["top1"]
    assert f"against it at its own size: {second['verdict_at_own_size']}" in compared.describe()


@pytest.mark.slow
def test_each_model_may_have_its_size_and_many_labels_give_fractions(trained, tmp_path):
    many = write_images(tmp_path, {"ant": 100, "bee": 100})
    compared = scoring.compare([trained, f"{trained}@8x12"], many, precision="fp32")
    result = compared.to_json()
    assert [row["image_size"] for row in result["models"][:2]] == [[16, 16], [8, 12]]
    first = result["models"][0]["scores"]
    assert [(s["label_fraction"], s["train_samples"]) for s in first[:3]] == [
        (0.01, 2),
        (0.1, 16),
        (1, 160),
    ]
    assert first[2]["top1"] == sslvit.score_knn(trained, many, precision="fp32")["top1"]
    assert "200 images (5 folds)" in compared.describe()


def test_a_model_that_leaves_no_room_is_told_so(trained, tmp_path):
    for seed, side in enumerate(("train", "val")):
        for name, level in (("dark", 30), ("light", 200)):
            (tmp_path / side / name).mkdir(parents=True)
            for i in range(8):
                Image.new("RGB", (16, 16), (level + i, level + seed * 9, level)).save(
                    tmp_path / side / name / f"{i}.png"
                )
    compared = scoring.compare([trained], tmp_path / "train", tmp_path / "val")
    result = compared.to_json()
    assert [(s["score"], s["room"]) for s in result["models"][0]["scores"]] == [(100, False)] * 6
    assert "there is no room to improve" in compared.describe()


def test_amounts_of_labels_that_round_to_one_count_are_one_column(trained, tmp_path):
    first = sslvit.compare([trained], write_images(tmp_path, {"ant": 6, "bee": 7}))["models"][0]
    assert [score["train_samples"] for score in first["scores"]] == [2, 10] * 2
