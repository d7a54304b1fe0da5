"""What earlier code stored still opens. `make.py` wrote the archives beside this file."""

import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import sslvit
from sslvit.data.sources import opening
from sslvit.data.sources.index import INDEX
from sslvit.data.sources.opening import open_data
from sslvit.features import fitting
from sslvit.interchange.export import export
from sslvit.interchange.load import load_backbone
from sslvit.interchange.timm_folder import BACKBONE
from sslvit.jobs.folder import ADAPTATION
from sslvit.run.report import page
from sslvit.runtime.run_folder import CHECKPOINT, RUN, RunFolder, read_state
from support import contents, losses, on_cpu_only, tiny, train_until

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
    for each in (INDEX, RUN, CHECKPOINT, BACKBONE, ADAPTATION):
        assert {(each.name, version + 1) for version in range(each.version)} <= found


@pytest.mark.parametrize("folder", ["packed", "indexed"])
def test_data_keeps_its_images_names_and_labels(expected, folder):
    found = contents(open_data(folder))
    assert {key: name for key, (_, name) in found.items()} == {
        f"{name}/{i}.png": name for name in ("ant", "bee") for i in range(3)
    }
    assert all(data.startswith(b"\x89PNG") for data, _ in found.values())


@pytest.mark.slow
def test_checkpoints_and_exports_give_the_same_features(expected):
    for data, key in (("packed", "features"), ("tiles", "features of tiles")):
        for model, features in expected.get(key, {}).items():
            found = sslvit.embed(model, data, precision="fp32", workers=0)["features"]
            np.testing.assert_allclose(found, features, atol=2e-3, err_msg=model)


def test_tags_groups_and_masks_give_the_same_scores_and_their_probes_the_same_answers(expected):
    for data, score in expected.get("scores", {}).items():
        found = sslvit.score_knn("start", data, crop=data != "masked", precision="fp32")
        assert found["score"] == pytest.approx(score, abs=0.5)
    for model, confidences in expected.get("confidences", {}).items():
        found = [row[2] for row in sslvit.predict(model, "photos", precision="fp32")]
        assert found == pytest.approx(confidences, abs=2e-3), model
    for model, values in expected.get("measurements", {}).items():
        found = [row[1:] for row in sslvit.predict(model, "photos", precision="fp32")]
        np.testing.assert_allclose(found, values, rtol=1e-2, atol=1e-2)


@pytest.mark.slow
def test_a_job_gives_its_result_again_and_resumes_by_its_plan(expected):
    for command, options in expected.get("jobs", {}).items():
        result = Path(options["out"], "result.json")
        stored = json.loads(result.read_text())
        assert getattr(sslvit, command)("photos", **options) == stored
        result.unlink()
        again = getattr(sslvit, command)("photos", **options)
        assert again["choices"] == stored["choices"]
        scored_anew = dict.fromkeys(["winner", "score", "interval"])
        for row, was in zip(again["models"], stored["models"], strict=True):
            assert row | scored_anew == {"bands": None} | was | scored_anew


def test_a_first_version_model_sees_deep_files_in_eight_bits_as_it_did(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    unpack(ARCHIVES[0], tmp_path)
    deep = np.random.default_rng(0).integers(0, 30_000, (20, 20), np.uint16)
    for name, values in (("deep", deep), ("shown", (deep / 257).round().astype(np.uint8))):
        (tmp_path / name).mkdir()
        Image.fromarray(values).save(tmp_path / name / "a.png")
    export("mae", tmp_path / "again")
    for model in ("mae", "again"):
        spec = fitting.for_scoring(load_backbone(model).spec, open_data("deep"))
        assert spec == load_backbone(model).spec
        found = (sslvit.embed(model, data)["features"] for data in ("deep", "shown"))
        np.testing.assert_array_equal(*found)


def test_a_run_keeps_the_files_that_its_folder_listed_when_it_began(images, tmp_path, monkeypatch):
    data = shutil.copytree(images, tmp_path / "data")
    shutil.copy(data / "ant" / "0.png", data / "ant" / "IMG0001")
    overrides = tiny(data, tmp_path / "run")
    with monkeypatch.context() as patch:
        patch.setattr(opening, "LISTING", 1)
        train_until(5, "cifar/mae_vit", overrides)
    state = read_state(RunFolder(sslvit.train("cifar/mae_vit", overrides)).latest_checkpoint())
    assert (state["data_samples"], len(open_data(data))) == (53, 54)


@pytest.mark.slow
@on_cpu_only
def test_runs_resume_to_the_losses_they_would_have_had(expected):
    for run, whole in expected["losses"].items():
        assert len(losses(Path(run))) == 2
        assert losses(sslvit.train(f"{run}/config.yaml")) == pytest.approx(whole, rel=1e-4), run


def test_a_report_is_drawn_from_the_stored_images(expected):
    assert "Nearest neighbours" in page.write(RunFolder(Path("mae"))).read_text()
