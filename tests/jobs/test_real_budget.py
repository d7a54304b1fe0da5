"""`sslvit adapt` as it is shipped: public weights, real images and the real clock."""

import re

import pytest

import sslvit
from support import hub, unpacked


@pytest.mark.slow
def test_the_shipped_recipe_improves_dinov2_on_satellite_tiles(tmp_path):
    model, data = hub("facebook/dinov2-small"), unpacked("eurosat", tmp_path)
    size, out = 56, tmp_path / "out"

    def adapt(minutes):
        options = {"start": model, "image_size": size, "minutes": minutes, "out": out}
        return sslvit.adapt(data / "train", data / "labelled", **options)

    try:
        result = adapt(2)
    except sslvit.InputError as refusal:  # a slow machine names the budget that it needs
        result = adapt(float(re.search(r"Give --minutes (\S+) or more", str(refusal))[1]))
    assert result["steps"] >= 20
    before, after = (
        sslvit.score_knn(each, data / "labelled", data / "test", image_size=size)["top1"]
        for each in (model, out / "run")
    )
    assert after > before + 2
