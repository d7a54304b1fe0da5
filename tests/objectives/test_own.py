import json
import re
import sys

import pytest
import torch

import sslvit
from sslvit import InputError, objectives
from sslvit.objectives.mae import MAE
from sslvit.run.config import load_config
from sslvit.runtime.run_folder import RunFolder
from support import ROOT, build, metrics, saved_tensors, tiny


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A folder with the files of the manual's example, as the current one."""
    page = (ROOT / "docs/guides/own-objective.md").read_text()
    for name, text in re.findall(r"`(rotation\.\w+)`:\n\n```\w+\n(.*?)```", page, re.DOTALL):
        (tmp_path / name).write_text(text)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    yield tmp_path
    sys.modules.pop("rotation", None)


@pytest.mark.slow
def test_the_manuals_example_trains_and_its_run_loads_without_the_module(project, shards):
    overrides = [f"data.train={shards}", "data.workers=1", "train.log_every=10"]
    run = sslvit.train("rotation.yaml", overrides)
    first, last = metrics(run)
    assert last["loss"] < first["loss"]
    assert 0 < last["right"] <= 1
    assert sslvit.train("rotation.yaml", overrides) == run

    (project / "rotation.py").unlink()
    del sys.modules["rotation"]
    assert sslvit.embed(run, shards)["features"].shape == (53, 192)


def test_a_module_that_only_a_checkpoint_names_is_never_imported(project, shards):
    overrides = [f"data.train={shards}", "train.steps=1"]
    state = (
        RunFolder(sslvit.train("rotation.yaml", overrides)).latest_checkpoint() / "checkpoint.json"
    )
    content = json.loads(state.read_text())
    content["settings"]["objective.name"] = "other.Rotation"
    state.write_text(json.dumps(content))
    (project / "other.py").write_text("raise SystemExit")
    with pytest.raises(InputError, match=r"objective\.name was other\.Rotation"):
        sslvit.train("rotation.yaml", overrides)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("objective.name=rotaton.Rotation", "no module rotaton"),
        ("objective.name=rotation.rotation", "Did you mean Rotation"),
        ("objective.name=rotation.Turn", "no subclass"),
        ("objective.name=rotation.py", "module.Class"),
        ("objective.name=./rotation.py:Rotation", "module.Class"),
        ("objective.name=rotation", "module.Class"),
        ("objective.least_are=1", "Did you mean objective.least_area"),
    ],
)
def test_mistakes_are_named(project, override, message):
    with pytest.raises(InputError, match=message):
        load_config("rotation.yaml", [override])


class Counting(MAE):
    """Returns only scalars, and its fourth step fails."""

    def __init__(self, config, backbone):
        super().__init__(config, backbone)
        self.register_buffer("count", torch.zeros((), dtype=torch.long))

    def forward(self, batch, step):
        assert not batch["unreadable"].any()  # also in the trial before training
        return {"loss": super().forward(batch, step)["loss"] / (step.index != 3)}

    def after_step(self, step, means):
        self.count += 1


def test_buffers_are_put_back_after_a_skipped_step(shards, tmp_path, monkeypatch):
    monkeypatch.setitem(objectives.available(), "mae", Counting)
    run = RunFolder(sslvit.train("cifar/mae_vit", tiny(shards, tmp_path)))
    assert saved_tensors(run.latest_checkpoint())["objective.safetensors"]["count"] == 11


@pytest.mark.parametrize("size", [(8, 8), (16, 12), (24, 16)])
def test_kept_patches_have_their_positions_at_any_size(size):
    backbone, images = build("mae_vit_b").backbone, torch.randn(2, 3, *size)
    everything = torch.arange(size[0] * size[1] // 16).expand(2, -1)
    torch.testing.assert_close(backbone.forward_kept(images, everything), backbone(images))


class WithLayers(MAE):
    """Its attributes have names that a researcher might well choose."""

    def __init__(self, config, backbone):
        super().__init__(config, backbone)
        self.blocks = torch.nn.Sequential(torch.nn.TransformerEncoderLayer(8, 2, 8))
        self.head_blocks = torch.nn.Sequential(torch.nn.Linear(8, 8))
        self.resolution = self.task = self.teacher = 16

    def forward(self, batch, step):
        extra = self.head_blocks(self.blocks(torch.ones(2, 8, device=batch["labels"].device)))
        return {"loss": super().forward(batch, step)["loss"] + extra.mean()}


def test_common_names_are_free_and_muon_moves_only_linear_layers(shards, tmp_path, monkeypatch):
    monkeypatch.setitem(objectives.available(), "mae", WithLayers)
    run = sslvit.train("cifar/mae_vit", tiny(shards, tmp_path, "optim.name=muon", "train.steps=1"))
    state = saved_tensors(RunFolder(run).latest_checkpoint())["optimizer.safetensors"]
    assert "blocks.0.linear1.weight/momentum" in state
    assert {"blocks.0.self_attn.in_proj_weight/exp_avg", "head_blocks.0.weight/exp_avg"} < set(
        state
    )
    objective = build("cifar/mae_vit")
    assert {objective.blocks[0], objective.head_blocks[0]} < set(objective.list_blocks())
