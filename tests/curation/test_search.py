import csv
import io

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.neighbors import NearestNeighbors
from typer.testing import CliRunner

import sslvit
from sslvit.cli import app
from sslvit.curation import features
from sslvit.features import neighbours


@pytest.mark.parametrize("most_with_middle", [0, 1000])
def test_the_nearest_are_those_of_the_models_own_features(
    data, model, monkeypatch, most_with_middle
):
    monkeypatch.setattr(features, "MOST_WITH_MIDDLE", most_with_middle)
    (data / "blue/a.png").write_bytes(b"")
    rows = sslvit.search(data, [data / "red/r3.png"], count=4, model=model)
    net, _ = sslvit.load(model)
    config, files = net.pretrained_cfg, sorted(set(data.rglob("*.png")) - {data / "blue/a.png"})
    pixels = np.stack([Image.open(file).resize((32, 32)) for file in files]) / 255
    images = torch.from_numpy((pixels - config["mean"]) / config["std"]).float().movedim(3, 1)
    pooled = net(images).detach()
    similarity = torch.cosine_similarity(pooled, pooled[files.index(data / "red/r3.png")], dim=1)
    values, index = similarity.topk(4)
    assert [data / row["key"] for row in rows] == [files[i] for i in index]
    assert [row["similarity"] for row in rows] == pytest.approx(values.tolist(), abs=2e-3)
    assert [row["rank"] for row in rows] == [1, 2, 3, 4]


def test_the_command_prints_only_its_table_and_reuses_the_audits_features(data, model, tmp_path):
    sslvit.audit(data, model=model, out=tmp_path / "audit")
    words = ["search", str(data), str(data / "red"), "--model", str(model)]
    printed = CliRunner().invoke(app, words)
    assert "90 images" in printed.stderr and "embedding none" in printed.stderr
    rows = list(csv.DictReader(io.StringIO(printed.stdout)))
    assert len(rows) == 300
    assert rows[0] == {"query": "r0.png", "rank": "1", "key": "red/r0.png", "similarity": "1.0"}
    CliRunner().invoke(app, [*words, "--out", str(tmp_path / "near.csv")])
    assert (tmp_path / "near.csv").read_text() == printed.stdout
    with pytest.raises(sslvit.InputError, match="has 90 images, so --count"):
        sslvit.search(data, data / "red", count=91, model=model)


@pytest.mark.parametrize(("most_pairs", "least_found"), [(1 << 31, 1), (0, 0.97)])
def test_neighbours_among_points_are_scikit_learns(monkeypatch, most_pairs, least_found):
    monkeypatch.setattr(neighbours, "_MOST_PAIRS", most_pairs)
    points = torch.randn(2000, 6, generator=torch.Generator().manual_seed(0))
    distances, index = neighbours.among(points, 5)
    expected = NearestNeighbors().fit(points).kneighbors()
    assert np.isclose(distances, expected[0], atol=1e-3).mean() >= least_found
    assert (index.numpy() == expected[1]).mean() >= least_found - 1e-3
    same = neighbours.among(torch.zeros(40, 3), 5)[1]
    assert same.min() >= 0 and not (same == torch.arange(40)[:, None]).any()
