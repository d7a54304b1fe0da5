"""A stored run resumes by the name of its recipe, though that has gained or lost keys since."""

import json
import tarfile
from pathlib import Path

import pytest

import sslvit
from formats.make import RUNS, SHORT
from sslvit.run.config import load_config
from support import losses, on_cpu_only, tiny


@pytest.mark.slow
@on_cpu_only
@pytest.mark.parametrize("run", ["dinov2", "lejepa", "infonce", "classify", "lars", "sgd"])
def test_a_stored_run_resumes_by_its_command(tmp_path, monkeypatch, run):
    monkeypatch.chdir(tmp_path)
    with tarfile.open(Path(__file__).parent / "v2.tar.xz") as stored:
        stored.extractall(filter="data")
    whole = json.loads(Path("expected.json").read_text())["losses"][run]
    recipe, *more = RUNS[run]
    if run == "infonce":  # it was stored before its recipe's colours were tuned
        more += ["objective.jitter=[0.4,0.4,0.2,0.1]", "objective.grey_prob=0.2"]
    overrides = tiny("packed", run, *SHORT, *more, recipe=recipe)
    assert losses(sslvit.train(recipe, overrides)) == pytest.approx(whole, rel=1e-4)
    assert load_config(f"{run}/config.yaml").train.loss_batch_size is None
    assert sslvit.train(recipe, overrides) == sslvit.train(f"{run}/config.yaml")
