"""From the files as they are published to scores that scikit-learn gives too."""

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from sklearn.metrics import average_precision_score, jaccard_score

import sslvit
from support import unpacked


@pytest.mark.slow
def test_map_on_uc_merced(trained, tmp_path):
    data = unpacked("ucmerced", tmp_path, every=5)
    sslvit.pack(data / "images", tmp_path / "all", labels=data / "tags.txt")
    train, val = sslvit.split(tmp_path / "all", tmp_path / "split", val=0.5)
    result = sslvit.score_probe(trained, train, val, save=tmp_path / "model", precision="fp32")
    rows = sslvit.predict(tmp_path / "model", val, probabilities=True, precision="fp32")
    scores = pd.DataFrame({key[:-4]: each for key, _, _, each in rows}).T
    truth = pd.read_csv(data / "tags.txt", sep="\t", index_col=0).loc[scores.index, scores.columns]
    assert scores.shape[1] == 17
    assert result["map"] == pytest.approx(100 * average_precision_score(truth, scores), abs=0.01)


@pytest.mark.slow
def test_miou_on_camvid(trained, tmp_path):
    data = unpacked("camvid", tmp_path, every=12)
    train, test = tmp_path / "train", tmp_path / "test"
    for out in (train, test):
        sslvit.pack(
            data / out.name / "images", out, masks=data / out.name / "masks", ignore_label=11
        )
    result = sslvit.score_probe(trained, train, test, save=tmp_path / "model", precision="fp32")
    rows = sslvit.predict(tmp_path / "model", data / "test/images", precision="fp32")
    masks = [Image.open(data / "test/masks" / f"{key[:-4]}.png") for key, *_ in rows]
    truth, answers = np.ravel(masks), np.ravel([mask for _, mask, _ in rows])
    expected = jaccard_score(truth[truth != 11], answers[truth != 11], average="macro")
    assert result["miou"] == pytest.approx(100 * expected, abs=0.01)
