import json
import math
import re
import shlex

import numpy as np
import onnx
import pytest
import tifffile
from PIL import Image

import sslvit
from ranks import Ranks
from servers import serve
from sslvit import cli
from sslvit.data.sources.opening import open_data
from sslvit.features import embedding, speed
from sslvit.interchange.load import load_backbone
from sslvit.jobs import scoring
from sslvit.jobs.distill import DistillJob, DistillPlan
from sslvit.jobs.folder import JobFolder
from sslvit.run import budget
from sslvit.run.config import load_config
from sslvit.training.trainer import Trainer
from support import (
    ROOT,
    Killed,
    on_cpu_only,
    picture,
    text_of,
    timm_folder,
    tiny_teacher,
    write_images,
    write_tar,
)

STEPS = "from sslvit.run import budget; budget.fit_to_minutes = lambda *_: 3"


def machine(monkeypatch, teacher, student=1000, decoded=5000):
    """In images per second: the teacher's at its own size, and a student's at 32 px."""

    def rate(net, *_):
        return teacher * 36 / net.num_patches if net.dim == 24 else student * 32 / net.image_size[0]

    monkeypatch.setattr(speed, "images_per_second", rate)
    monkeypatch.setattr(speed, "decoding_seconds", lambda *_: 1 / decoded)
    monkeypatch.setattr(scoring, "time_methods", lambda *_: (0.1, 1e-4))


@pytest.fixture(autouse=True)
def untimed(monkeypatch, tmp_path):
    monkeypatch.setenv("SSLVIT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(budget, "fit_to_minutes", lambda *_: 3)
    machine(monkeypatch, teacher=2)


def distill(*data, **options):
    return sslvit.distill(*data, **{"start": tiny_teacher()} | options)


def features(model, data):
    return sslvit.embed(model, data, precision="fp32", workers=0)["features"]


@pytest.mark.slow
@pytest.mark.parametrize(("student", "family"), [("vit", "ViT"), (" Swin", "Swin")])
def test_the_student_is_the_model_and_is_scored_as_it_is_handed_over(
    images, tmp_path, student, family
):
    val = write_images(tmp_path / "val", {"ant": 9, "bee": 9, "cat": 9}, seed=1)
    result, model = distill(images, images, val, student=student, out=tmp_path), tmp_path / "model"
    *teachers, ours = result["models"]
    assert result == json.loads((tmp_path / "result.json").read_text())
    assert result["verdict"] in ("cannot tell", "worse")
    assert [row["model"] for row in result["models"] if row["winner"]] == ["student"]
    assert [row["image_size"][0] for row in teachers] == [8, 12, 16, 24]
    assert result["tests"]["probe"]["start"] == pytest.approx(
        max(row["probe"]["score"] for row in teachers)
    )
    for row, its in ((teachers[-1], tiny_teacher()), (ours, model)):
        for method, score in (("knn", sslvit.score_knn), ("probe", sslvit.score_probe)):
            assert row[method]["score"] == score(its, images, val)["score"]

    backbone = load_backbone(model)
    assert backbone.family == family
    assert ours["parameters"] == sum(p.numel() for p in backbone.to_timm().parameters()) < 1.5e6
    stored = (model / "model.safetensors").stat().st_size
    assert ours["megabytes"] == pytest.approx(stored / 1e6, rel=0.01)
    page = (tmp_path / "report.html").read_text()
    assert all(title in page for title in ("parameters", "MB", "latency", "student at 32x32"))
    assert "adapted" not in page + text_of(result)
    assert str(tmp_path) not in page + json.dumps(result)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("teacher", "size", "targets"),
    [
        (2, 24, "cached"),  # a pass over all of them is quick
        (0.05, 12, "cached"),  # at a smaller size
        (100, 24, "live"),  # the few targets would be learned by heart
    ],
)
def test_the_teachers_work_follows_from_the_images_and_the_budget(
    images, tmp_path, monkeypatch, teacher, size, targets
):
    machine(monkeypatch, teacher)
    result = distill(images, out=tmp_path)
    objective = load_config(tmp_path / "run/config.yaml").objective
    assert (objective.teacher_size, objective.targets) == ([size, size], targets)
    assert (result["images"], result["verdict"]) == (53, "not scored")


def test_files_that_are_too_slow_to_decode_are_refused(images, tmp_path, monkeypatch):
    machine(monkeypatch, teacher=2, decoded=0.1)
    with pytest.raises(sslvit.InputError, match="--minutes 20 leaves no time to train"):
        distill(images, images, out=tmp_path)


@pytest.fixture
def tars(tmp_path):
    """The address of thirty, of four images each."""
    for tar in range(30):
        members = {f"{tar}-{i}.png": picture([tar, i]) for i in range(4)}
        write_tar(tmp_path / "www" / f"{tar:02d}.tar", members)
    with serve(tmp_path / "www") as server:
        yield f"{server.url}/{{00..29}}.tar"


@pytest.mark.slow
def test_a_stream_is_taught_live_and_whole(tars, tmp_path):
    result = distill(tars, out=tmp_path / "out")
    assert result["images"] == 120
    assert load_config(tmp_path / "out/run/config.yaml").objective.targets == "live"
    assert distill(tars, out=tmp_path / "out") == result


@pytest.mark.slow
def test_a_part_of_remote_data_comes_from_a_few_shards_all_over_it(tars, tmp_path, monkeypatch):
    cli.app(["index", tars, str(tmp_path / "indexed")], standalone_mode=False)
    machine(monkeypatch, teacher=0.04)
    distill(tmp_path / "indexed", out=tmp_path / "out")
    plan = JobFolder(tmp_path / "out").read_plan("distill", DistillPlan).plan
    keys = plan.training_set(open_data(tmp_path / "indexed")).keys()
    shards = {int(key.split("-")[0]) for key in keys}
    assert len(set(keys)) == plan.images < 120
    assert len(shards) == math.ceil(plan.images / 4)
    assert {shard // 10 for shard in shards} == {0, 1, 2}


@pytest.mark.slow
def test_the_cache_holds_as_many_images_as_it_has_room_for(tmp_path, monkeypatch):
    monkeypatch.setenv(
        "SSLVIT_CACHE_GB", str(2 * 70.5 * embedding.room_needed(1, 24 + 36 * 24) / 1e9)
    )
    images = write_images(tmp_path / "images", {"ant": 90})
    assert distill(images, out=tmp_path / "out")["images"] == 70


@pytest.mark.slow
@pytest.mark.parametrize(
    ("side", "student", "size", "patch"),
    [(28, 1000, 32, 4), (64, 1000, 64, 8), (500, 1000, 224, 16)],
)
def test_the_student_suits_the_images_and_the_budget(
    tmp_path, monkeypatch, side, student, size, patch
):
    machine(monkeypatch, 2, student)
    for i, pixels in enumerate(np.random.default_rng(0).integers(0, 255, (8, 8, 8, 3), "u1")):
        Image.fromarray(pixels).resize((side, side)).save(tmp_path / f"{i}.png")
    distill(sorted(tmp_path.glob("*.png")), out=tmp_path / "out")
    model = load_backbone(tmp_path / "out/model")
    assert (model.image_size, model.patch_size) == ((size, size), patch)


@pytest.mark.slow
def test_a_student_may_be_an_architecture_or_a_model(images, tmp_path):
    distill(images, images, student="test_resnet", image_size=32, out=tmp_path / "fresh")
    assert load_backbone(tmp_path / "fresh/model").spec.architecture == "test_resnet"
    timm_folder(tmp_path / "given", "test_convnext")
    distill(images, student=tmp_path / "given", image_size="32x64", out=tmp_path / "on")
    ours, given = (load_backbone(tmp_path / name) for name in ("on/model", "given"))
    assert ours.image_size == (32, 64)
    assert 0 < (ours.net.stem[0].weight - given.net.stem[0].weight).abs().max() < 1e-3


@pytest.mark.slow
def test_an_onnx_file_teaches_at_its_one_size(images, tmp_path):
    sslvit.export(tiny_teacher(), tmp_path / "onnx", "onnx")
    result = distill(images, images, start=tmp_path / "onnx", out=tmp_path / "out")
    assert [row["model"] for row in result["models"]] == ["teacher", "student"]
    assert "times the speed of the teacher at 24x24." in text_of(result)


@pytest.mark.slow
def test_the_student_reads_bands_that_its_teacher_cannot(tmp_path):
    for i, tile in enumerate(np.random.default_rng(0).integers(0, 3000, (24, 16, 16, 5), "u2")):
        (folder := tmp_path / "tiles" / str(i % 2)).mkdir(parents=True, exist_ok=True)
        tifffile.imwrite(folder / f"{i}.tif", tile, photometric="minisblack", planarconfig="contig")
    tiles = tmp_path / "tiles"
    distill(tiles, tiles, bands=[4, 3, 2, 5], out=tmp_path / "out")
    assert load_backbone(tmp_path / "out/model").spec.bands == (4, 3, 2, 5)


@pytest.mark.slow
def test_measurements_score_the_student_by_its_error(images, tmp_path):
    files = sorted(images.rglob("*.png"))
    reds = [np.asarray(Image.open(file).convert("RGB"))[..., 0].mean() for file in files]
    rows = [f"{file},{red:.3f}" for file, red in zip(files, reds, strict=True)]
    (table := tmp_path / "t.csv").write_text("\n".join(["file,red", *rows]))
    result = distill(images, labels=table, out=tmp_path / "out")
    *teachers, student = (row["probe"]["score"] for row in result["models"])
    assert result["metric"] == "rmse"
    assert result["tests"]["probe"]["start"] == pytest.approx(min(teachers))
    assert student < np.std(reds)


@pytest.mark.slow
def test_masks_get_a_finer_grid_and_their_own_metric(tmp_path):
    for name in ("images", "masks"):
        (tmp_path / name).mkdir()
    for i, pixels in enumerate(np.random.default_rng(0).integers(0, 255, (12, 4, 4, 3), "u1")):
        image = Image.fromarray(pixels).resize((80, 60))
        image.save(tmp_path / "images" / f"{i}.png")
        Image.fromarray((np.asarray(image)[..., 0] > 128).astype("u1")).save(
            tmp_path / "masks" / f"{i}.png"
        )
    sslvit.pack(tmp_path / "images", tmp_path / "packed", masks=tmp_path / "masks")
    result = distill(tmp_path / "images", tmp_path / "packed", out=tmp_path / "out")
    assert result["metric"] == "miou"
    assert load_backbone(tmp_path / "out/model").grid == (16, 16)


@pytest.mark.slow
@on_cpu_only
def test_it_resumes_exactly_and_refuses_another_request(images, tmp_path, monkeypatch):
    def killed(self, batches, at, *rest, step=Trainer.step):
        if at.index == 2:
            raise Killed
        return step(self, batches, at, *rest)

    whole = distill(images, images, out=tmp_path / "whole")
    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(Trainer, "step", killed)
        distill(images, images, out=tmp_path / "broken")
    monkeypatch.setattr(DistillJob, "measure", None)
    with pytest.raises(sslvit.InputError, match="differs in --student"):
        distill(images, images, student="swin", out=tmp_path / "broken")
    with pytest.raises(sslvit.InputError, match="differs in the command"):
        sslvit.adapt(images, images, start=tiny_teacher(), out=tmp_path / "broken")
    resumed = distill(images, images, out=tmp_path / "broken")
    assert resumed | {"minutes": 0} == whole | {"minutes": 0}
    np.testing.assert_array_equal(
        *(features(tmp_path / name / "model", images) for name in ("whole", "broken"))
    )


@pytest.mark.slow
def test_two_ranks_leave_one_result(images, tmp_path):
    words = ["distill", images, "--labelled", images, "--from", tiny_teacher(), "--out", tmp_path]
    said = Ranks(2, *words, prelude=STEPS).end()
    assert said.count("times the speed of") == 1
    assert "processes: 2" in said


def test_bad_input_is_refused_before_anything_is_written(images, tmp_path):
    for options, message in [
        ({"student": "resnet_18"}, "Did you mean resnet18"),
        ({"student": ""}, "--student is empty"),
        ({"image_size": 30}, "Use 28 or 32"),
        ({"start": tmp_path / "absent"}, "No model at"),
    ]:
        with pytest.raises(sslvit.InputError, match=message):
            distill(images, out=tmp_path / "out", **options)
        assert not list((tmp_path / "out").glob("[!.]*"))


@pytest.mark.slow
def test_the_manuals_walk_ends_in_a_small_int8_classifier(tmp_path, monkeypatch, capsys):
    rng = np.random.default_rng(0)
    for name, count in {"images": 60, "labelled": 12, "test": 40}.items():
        for i in range(count):
            (folder := tmp_path / name / ("across", "down")[i % 2]).mkdir(
                parents=True, exist_ok=True
            )
            ink = np.indices((32, 32))[i % 2, ..., None] % 4 < 2
            pixels = rng.uniform(60, 140, 3) + 60 * ink + rng.normal(0, 3, (32, 32, 3))
            Image.fromarray(pixels.astype("u1")).save(folder / f"{i}.png")
    monkeypatch.chdir(tmp_path)
    walk = re.search(
        r"```sh\n(.*?)```", (ROOT / "docs/guides/distilling.md").read_text(), re.DOTALL
    )[1]
    for line in walk.splitlines():
        _, *words = shlex.split(line, comments=True)
        cli.app(
            [*words, *["--from", str(tiny_teacher())] * (words[0] == "distill")],
            standalone_mode=False,
        )
    assert (tmp_path / "shipped/model.onnx").stat().st_size < 3e6
    stem = load_backbone("classifier").net.patch_embed.proj.weight.detach().numpy()
    stored = onnx.load("shipped/model.onnx").graph.initializer
    assert any(np.array_equal(onnx.numpy_helper.to_array(each), stem) for each in stored)
    said = capsys.readouterr().out
    assert re.search(r"On the 40 images that have a label.*\s+top-1 100\.00%", said)
    assert all(key.startswith(name) for key, name, _ in sslvit.predict("shipped", "test"))
