"""What earlier code stored still opens. `make.py` wrote the archives beside this file."""

import json
import tarfile
from pathlib import Path

import numpy as np
import pytest

import sslvit
from sslvit.data.sources.index import INDEX
from sslvit.data.sources.opening import open_data
from sslvit.interchange.timm_folder import BACKBONE
from sslvit.run.report import page
from sslvit.runtime.run_folder import CHECKPOINT, RUN, RunFolder
from support import contents, losses, on_cpu_only

ARCHIVES = sorted(Path(__file__).parent.glob("*.tar.xz"))


def unpack(archive, folder):
    with tarfile.open(archive) as stored:
        stored.extractall(folder, filter="data")
    return json.loads((folder / "expected.json").read_text())


@pytest.fixture(params=ARCHIVES, ids=lambda path: path.name)
def expected(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return unpack(request.param, tmp_path)


def test_every_version_of_every_format_has_a_fixture(tmp_path):
    found = set()
    for archive in ARCHIVES:
        unpack(archive, tmp_path / archive.name)
    for path in tmp_path.rglob("*.json"):
        stamp = json.loads(path.read_text())
        stamp = stamp.get("sslvit", stamp)
        found.add((stamp.get("format"), stamp.get("version")))
    for each in (INDEX, RUN, CHECKPOINT, BACKBONE):
        assert {(each.name, version + 1) for version in range(each.version)} <= found


@pytest.mark.parametrize("folder", ["packed", "indexed"])
def test_data_keeps_its_images_names_and_labels(expected, folder):
    found = contents(open_data(folder))
    assert {key: name for key, (_, name) in found.items()} == {
        f"{name}/{i}.png": name for name in ("ant", "bee") for i in range(3)
    }
    assert all(data.startswith(b"\x89PNG") for data, _ in found.values())


def test_checkpoints_and_exports_give_the_same_features(expected):
    for model, features in expected["features"].items():
        found = sslvit.embed(model, "packed", precision="fp32", workers=0)["features"]
        np.testing.assert_allclose(found, features, atol=2e-3, err_msg=model)


@on_cpu_only
def test_runs_resume_to_the_losses_they_would_have_had(expected):
    for run, whole in expected["losses"].items():
        assert len(losses(Path(run))) == 2
        assert losses(sslvit.train(f"{run}/config.yaml")) == pytest.approx(whole, rel=1e-4), run


def test_a_report_is_drawn_from_the_stored_images(expected):
    assert "Nearest neighbours" in page.write(RunFolder(Path("mae"))).read_text()
