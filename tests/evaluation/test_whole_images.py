"""Whatever learns from labels sees the whole image. Features keep their library's crop."""

import numpy as np
import pytest
from PIL import Image

import sslvit
from support import timm_folder


@pytest.mark.parametrize("shape", [(32, 32), (32, 44), (80, 32)])
def test_a_mark_at_the_very_edge_is_seen_by_a_probe_and_by_its_saved_model(tmp_path, shape):
    rng, start = np.random.default_rng(0), tmp_path / "start"
    small = {"img_size": 32, "patch_size": 4, "embed_dim": 16, "depth": 1, "num_heads": 2}
    timm_folder(start, "vit_tiny_patch16_224", num_classes=0, **small)
    for i in range(80):
        pixels = rng.integers(0, 30, shape, np.uint8)
        pixels[:, 0] = pixels[0] = 255 if i % 2 else pixels[1, 1]
        path = tmp_path / ("train", "val")[i // 40] / ("sound", "chipped")[i % 2] / f"{i}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(path)
    sets = tmp_path / "train", tmp_path / "val"
    assert sslvit.score_probe(start, *sets, save=tmp_path / "saved")["top1"] == 100
    assert all(key.startswith(name) for key, name, _ in sslvit.predict(tmp_path / "saved", sets[1]))
    if shape[0] > shape[1]:
        return  # whose long edge a centre crop nearly reaches
    assert sslvit.score_probe(start, *sets, crop=True)["top1"] < 100
    cropped, whole = (
        sslvit.embed(each, sets[1])["features"] for each in (start, tmp_path / "saved")
    )
    assert not np.allclose(cropped, whole, atol=1e-3)
