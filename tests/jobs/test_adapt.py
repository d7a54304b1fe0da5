import json
import re
import shutil

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image

import sslvit
from ranks import Ranks
from sslvit.backbones.families.vit import ViT
from sslvit.data.sources.opening import open_data
from sslvit.evaluation import labels
from sslvit.evaluation.eval_split import EvalSplit
from sslvit.features import bands
from sslvit.features.extraction import Extractor
from sslvit.interchange.load import load_backbone
from sslvit.jobs import held_out, planning, profiling, symmetries
from sslvit.jobs.adapt import AdaptJob, AdaptPlan
from sslvit.run import budget, datasets
from sslvit.run.config import load_config
from sslvit.runtime import clock, distributed, hardware
from sslvit.training.trainer import Trainer
from support import Killed, on_cpu_only, picture, text_of, timm_folder, write_images

STEPS = "from sslvit.run import budget; budget.fit_to_minutes = lambda *_: 3"
VIT = {"img_size": 32, "patch_size": 4, "embed_dim": 32, "depth": 3, "num_heads": 2}
pytestmark = pytest.mark.usefixtures("untimed")


@pytest.fixture
def extractor():
    return Extractor(distributed.start(), "fp32", workers=0)


def save(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(path)


def drawn(folder, draw, count=80, seed=0):
    rng = np.random.default_rng(seed)
    for i in range(count):
        save(folder / str(i % 2) / f"{i}.png", draw(i % 2, rng) + rng.normal(0, 4, (32, 32, 3)))
    return folder


def stripes(kind, rng):
    """Which way they run is the class."""
    return 60 + 120 * (abs(np.indices((32, 32))[kind, ..., None] - 15.5) < 6)


def halves(kind, rng):
    """Which side is bright is the class."""
    return 60 + 120 * (np.indices((32, 32))[1, ..., None] // 16 == kind)


def tints(kind, rng):
    return rng.uniform(60, 120, 3) + 80 * np.eye(3)[kind]


def patients(folder, tmp_path, per_patient):
    files = sorted(path.relative_to(folder) for path in folder.rglob("*.png"))
    rows = [f"{file},{file.parent},p{i // per_patient}" for i, file in enumerate(files)]
    (tmp_path / "labels.csv").write_text("\n".join(["file,label,patient", *rows]))
    sslvit.pack(folder, tmp_path / "patients", labels=tmp_path / "labels.csv")
    return tmp_path / "patients"


def features(model, data, **options):
    return sslvit.embed(model, data, precision="fp32", workers=0, **options)["features"]


def assert_is_the_start(model, start, size):
    ours, given = load_backbone(model), load_backbone(start, image_size=(size, size))
    assert ours.spec.preprocessing() == given.spec.seen_whole().preprocessing()
    torch.testing.assert_close(ours.net.state_dict(), given.net.state_dict())


def moved(trained, start):
    """The share of the parameters that training has changed."""
    ours = load_backbone(trained)
    given = load_backbone(start, image_size=ours.image_size, classes=())
    pairs = zip(ours.parameters(), given.parameters(), strict=True)
    return np.mean([not torch.equal(*pair) for pair in pairs])


def all_of(split):
    return planning.ScoringPlan([], len(split.train), len(split.val or ()))


@pytest.mark.slow
def test_a_start_that_is_not_beaten_is_the_model_at_its_best_size(start, images, tmp_path):
    val = write_images(tmp_path / "val", {"ant": 9, "bee": 9, "cat": 9}, seed=1)
    result = sslvit.adapt(images, images, val, start=start, out=tmp_path / "out")
    assert result == json.loads((tmp_path / "out/result.json").read_text())
    assert (result["verdict"], result["winner"]) == ("cannot tell", "start")
    assert result["needed"]["images"] > result["proof"]["samples"] == 27

    starts = [row for row in result["models"] if row["model"] == "start"]
    assert [row["image_size"] for row in starts] == [[8, 8], [16, 16], [24, 24], [32, 32]]
    best = max(starts, key=lambda row: row["knn"]["score"] + row["probe"]["score"])
    assert [row for row in result["models"] if row["winner"]] == [best]
    size = best["image_size"][0]
    assert_is_the_start(tmp_path / "out/model", start, size)

    for row, model in ((best, start), (result["models"][-1], tmp_path / "out/run")):
        size = row["image_size"][0]
        for method, score in (("knn", sslvit.score_knn), ("probe", sslvit.score_probe)):
            assert row[method]["score"] == score(model, images, val, image_size=size)["score"]
    page = (tmp_path / "out/report.html").read_text()
    assert "Cannot tell" in page
    assert "would take about" in page
    assert str(tmp_path) not in page + json.dumps(result)


@pytest.mark.slow
def test_measurements_in_a_table_are_the_proof_and_its_patients_count(start, tmp_path):
    rng, rows = np.random.default_rng(0), ["file,patient,thickness"]
    for i, share in enumerate(rng.random(90)):
        name = f"{'val' if i < 30 else 'all'}/{i}.png"
        save(tmp_path / name, 40 + 170 * share * np.eye(3)[0] + rng.normal(0, 4, (32, 32, 3)))
        # The last ten have no label, and are of the patients of ten val images.
        rows.append(f"{name},p{i % 80},{f'{500 + 100 * share:.2f}' if i < 80 else ''}")
    (table := tmp_path / "t.csv").write_text("\n".join(rows))
    data, val, out = tmp_path / "all", tmp_path / "val", tmp_path / "out"
    result = sslvit.adapt(data, val=val, labels=table, start=start, out=out)

    starts = [row for row in result["models"] if row["model"] == "start"]
    best = min(starts, key=lambda row: row["knn"]["score"] + row["probe"]["score"])
    assert [row for row in result["models"] if row["winner"]] == [best]
    probe = sslvit.score_probe(start, data, val, labels=table, image_size=best["image_size"][0])
    assert (result["metric"], best["probe"]["score"]) == ("rmse", probe["rmse"])
    page = (out / "report.html").read_text()
    assert "Lower is better." in page
    assert "10 are of groups that it has too." in page


@pytest.mark.slow
def test_a_model_that_learns_is_called_better_and_kept(start, tmp_path, monkeypatch):
    def faint(kind, rng):
        """The paper's brightness, which the two views do not share, swamps its tint."""
        return rng.uniform(70, 190) * (1 + 0.04 * np.eye(3)[kind])

    recipe = AdaptPlan.applied_to

    def faster(*arguments):
        config = recipe(*arguments)
        config.optim.lr, config.objective.jitter = 3e-3, [0.6, 0, 0, 0]
        return config

    # From twelve labels, rounding decides whether the start's own probe finds the tint.
    monkeypatch.setattr(hardware, "cpu_has_bf16", lambda: False)
    monkeypatch.setattr(ViT, "middle_dim", 0)  # so InfoNCE, which needs no pretrained neighbours
    monkeypatch.setattr(AdaptPlan, "applied_to", faster)
    monkeypatch.setattr(budget, "fit_to_minutes", lambda *_: 100)
    data, few, val = (drawn(tmp_path / f"{n}", faint, n, seed=n) for n in (200, 12, 100))
    result = sslvit.adapt(data, few, val, start=start, image_size=16, out=tmp_path / "out")
    assert (result["verdict"], result["winner"]) == ("better", "adapted"), text_of(result)
    kept, trained, given = (tmp_path / "out/model", tmp_path / "out/run", start)
    torch.testing.assert_close(*(load_backbone(model).state_dict() for model in (kept, trained)))
    ours, theirs = (load_backbone(model).net.blocks for model in (kept, given))
    same = [
        torch.equal(a.mlp.fc1.weight, b.mlp.fc1.weight) for a, b in zip(ours, theirs, strict=True)
    ]
    assert same == [True, True, False]
    sslvit.export(kept, tmp_path / "export")
    assert "Better" in (tmp_path / "export/README.md").read_text()


@pytest.mark.slow
def test_without_labels_the_start_stays_the_model_until_labels_score_the_other(
    start, images, tmp_path, monkeypatch
):
    result = sslvit.adapt(images, start=start, out=tmp_path)
    assert (result["verdict"], result["winner"], result["proof"]) == ("not scored", "start", None)
    assert "Not scored" in text_of(result)
    assert "Not scored" in (tmp_path / "report.html").read_text()
    assert_is_the_start(tmp_path / "model", start, 32)
    adapted = features(tmp_path / "run", images)
    assert not np.allclose(adapted, features(tmp_path / "model", images))

    monkeypatch.setattr(Trainer, "step", None)
    assert sslvit.adapt(images, images, start=start, out=tmp_path)["verdict"] == "cannot tell"
    np.testing.assert_array_equal(features(tmp_path / "run", images), adapted)


@pytest.mark.slow
def test_a_finished_job_refuses_other_content_and_rebuilds_what_is_missing(start, images, tmp_path):
    data, out = tmp_path / "data", tmp_path / "out"
    for i in range(10):
        save(data / f"{i}.bmp", np.random.default_rng(i).uniform(0, 255, (16, 16, 3)))
    result = sslvit.adapt(data, start=start, out=out)
    shutil.rmtree(out / "model")
    (out / "report.html").unlink()
    assert sslvit.adapt(shutil.copytree(data, tmp_path / "moved"), start=start, out=out) == result
    assert_is_the_start(out / "model", start, 32)
    assert (out / "report.html").exists()

    save(data / "0.bmp", np.zeros((16, 16, 3)))  # of the same name and size
    with pytest.raises(sslvit.InputError, match="differs in DATA"):
        sslvit.adapt(data, start=start, out=out)


@pytest.mark.slow
def test_too_short_a_budget_is_refused_and_names_one_that_works(start, images, tmp_path):
    with pytest.raises(sslvit.InputError, match="leaves no time to train") as refusal:
        sslvit.adapt(images, images, start=start, minutes=0.05, out=tmp_path)
    assert not list(tmp_path.glob("[!.]*"))
    least = float(re.search(r"Give --minutes (\S+) or more", str(refusal.value))[1])
    result = sslvit.adapt(images, images, start=start, minutes=least, out=tmp_path)
    assert least < 2
    assert result["views"] == result["steps"] * 32 == 96


@pytest.mark.slow
@on_cpu_only
def test_it_resumes_exactly_and_refuses_another_request(start, images, tmp_path, monkeypatch):
    def adapt(out, **changes):
        return sslvit.adapt(images, images, **{"start": start, "out": tmp_path / out} | changes)

    monkeypatch.setattr(budget, "fit_to_minutes", lambda *_: 54)
    monkeypatch.setattr(planning, "_CHECKPOINTS", 1e9)
    whole, step = adapt("whole", image_size=8), Trainer.step

    def killed(self, batches, at, *rest):
        if at.index == 52:
            raise Killed
        return step(self, batches, at, *rest)

    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(Trainer, "step", killed)
        adapt("broken", image_size=8)
    monkeypatch.setattr(budget, "fit_to_minutes", None)
    monkeypatch.setattr(AdaptJob, "measure", None)
    with pytest.raises(sslvit.InputError, match="differs in --minutes, --image-size"):
        adapt("broken", minutes=5)
    assert adapt("broken", image_size=8) | {"minutes": 0} == whole | {"minutes": 0}
    np.testing.assert_array_equal(
        *(features(tmp_path / x / "run", images) for x in ("whole", "broken"))
    )
    assert adapt("whole", image_size=8) == whole


@pytest.mark.slow
def test_two_ranks_leave_one_result(start, images, tmp_path):
    words = ["adapt", images, "--labelled", images, "--from", start, "--out", tmp_path]
    said = Ranks(2, *words, prelude=STEPS).end()
    assert said.count("Cannot tell whether") == 1
    assert "processes: 2" in said
    assert json.loads((tmp_path / "result.json").read_text())["steps"] == 3


@pytest.mark.slow
def test_it_counts_val_images_that_it_pretrained_on_or_has_labels_of(start, images, tmp_path):
    few = write_images(tmp_path / "few", {"ant": 4, "bee": 4}, seed=1)
    val = write_images(tmp_path / "val", {"ant": 6, "bee": 6}, seed=2)
    for i in range(5):
        Image.open(images / "ant" / f"{i}.png").save(val / "ant" / f"again{i}.bmp")
    for i in range(2):
        shutil.copy(few / "bee" / f"{i}.png", val / "bee" / f"known{i}.png")
    result = sslvit.adapt(images, few, val, start=start, out=tmp_path / "out")
    assert (result["proof"]["left_out"], result["proof"]["samples"]) == (2, 17)
    assert "5 of the 17 held-out images are also in the pretraining" in text_of(result)


def test_no_group_both_selects_and_is_tested(tmp_path, extractor):
    data = patients(drawn(tmp_path / "images", tints), tmp_path, per_patient=4)
    split = EvalSplit(labels.labelled(open_data(data)), None)
    for afforded in (80, 60):
        held = held_out.hold_out(split, planning.ScoringPlan([], afforded), extractor)
        tested = held.scored.subset(held.tested(held.scored))
        selecting, tested = (set(part.source.groups()) for part in (held.selection, tested))
        assert len(selecting) >= 4 <= len(tested)
        assert not selecting & tested


def test_val_images_of_a_labelled_patient_are_not_scored(tmp_path, extractor):
    every = labels.labelled(open_data(patients(drawn(tmp_path / "images", tints), tmp_path, 4)))
    groups = np.array(every.source.groups())
    known = np.isin(groups, ["p0", "p19"])
    known[np.flatnonzero(groups == "p5")[0]] = True
    sides = (every.subset(np.flatnonzero(side)) for side in (known, ~known))
    split = EvalSplit(*sides)
    held = held_out.hold_out(split, all_of(split), extractor)
    assert (held.split.leaks.left_out, len(held.scored)) == (3, 68)


def test_val_that_is_the_labelled_set_gives_way_to_cross_validation(images, extractor, capsys):
    both = labels.labelled(open_data(images))
    split = EvalSplit(both, both)
    assert held_out.hold_out(split, all_of(split), extractor).split.val is None
    assert "cross-validated instead" in "".join(capsys.readouterr())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("draw", "turns", "flip"),
    [(tints, "yes", "yes"), (stripes, "no; they change", "yes"), (halves, "no; the images", "no")],
)
def test_turns_and_flips_follow_from_images_and_labels(
    start, tmp_path, monkeypatch, draw, turns, flip
):
    if draw is stripes:  # so regular that an off-centre crop alone would give a turn away
        monkeypatch.setattr(symmetries, "turns_noticed", lambda *_: 0.5)
    data, val = (drawn(tmp_path / str(seed), draw, seed=seed) for seed in (0, 1))
    choices = sslvit.adapt(data, data, val, start=start, out=tmp_path / "out")["choices"]
    assert choices["Quarter turns"].startswith(turns)
    assert choices["Flips"].startswith(flip)
    objective = load_config(tmp_path / "out/run/config.yaml").objective
    assert (objective.turns, objective.flip) == (turns == "yes", flip == "yes")


@pytest.mark.slow
@pytest.mark.parametrize(("side", "minutes", "size"), [(8, 20, 32), (32, 0.7, 16), (99, 20, 48)])
def test_the_size_follows_from_the_images_and_the_budget(
    start, images, tmp_path, monkeypatch, side, minutes, size
):
    monkeypatch.setattr(profiling, "median_side", lambda _: side)
    monkeypatch.setattr(clock, "elapsed", lambda: 15)
    result = sslvit.adapt(images, start=start, minutes=minutes, out=tmp_path)
    assert result["models"][-1]["image_size"] == [size, size]


def five_bands(folder):
    """The fifth is brighter in one class."""
    rng = np.random.default_rng(0)
    for i in range(24):
        (folder / str(i % 2)).mkdir(parents=True, exist_ok=True)
        tile = rng.integers(0, 3000, (16, 16, 5), np.uint16)
        tile[..., 4] //= 1 + 3 * (i % 2)
        path = folder / str(i % 2) / f"{i}.tif"
        tifffile.imwrite(path, tile, photometric="minisblack", planarconfig="contig")
    return folder


@pytest.mark.slow
def test_further_bands_reach_the_features_and_the_start_gets_its_best_three(start, tmp_path):
    tiles = five_bands(tmp_path / "tiles")
    with pytest.raises(sslvit.InputError, match="--bands"):
        sslvit.adapt(tiles, tiles, start=start, out=tmp_path / "out")
    result = sslvit.adapt(tiles, tiles, start=start, bands=[3, 2, 1, 4, 5], out=tmp_path / "out")
    assert "5 bands" in result["choices"]["Trained"]
    filters = load_backbone(tmp_path / "out/run").net.patch_embed.proj.weight
    assert filters[:, 3:].abs().sum(dim=(0, 2, 3)).all()
    colours, best = dict.fromkeys(tuple(row["bands"]) for row in result["models"][:-1])
    assert (colours, best[0]) == ((3, 2, 1), 5)
    assert result["verdict"] != "better"

    sslvit.adapt(tiles, tiles, start=start, bands=[5, 3, 2], out=tmp_path / "three")
    assert load_backbone(tmp_path / "three/model").spec.bands == (5, 3, 2)


def test_labelled_images_of_other_bands_are_refused_at_the_start(start, images, tmp_path):
    tiles = five_bands(tmp_path / "tiles")
    with pytest.raises(sslvit.InputError, match=r"have 5 bands, and those in .* 3"):
        sslvit.adapt(tiles, images, start=start, bands=[3, 2, 1, 4, 5], out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
@pytest.mark.parametrize("metric", ["map", "miou"])
def test_tags_and_masks_are_scored_by_their_own_metric(start, tmp_path, metric):
    rows = ["file,tags"]
    for i in range(20):
        (tmp_path / "images").mkdir(exist_ok=True)
        (tmp_path / "images" / f"{i}.png").write_bytes(picture(i))
        save(
            tmp_path / "masks" / f"{i}.png",
            np.asarray(Image.open(tmp_path / "images" / f"{i}.png"))[..., 0] > 100,
        )
        rows.append(f"{i}.png,{['red', 'round', 'red|round'][i % 3]}")
    (tmp_path / "tags.csv").write_text("\n".join(rows))
    given = {"labels": tmp_path / "tags.csv"} if metric == "map" else {"masks": tmp_path / "masks"}
    sslvit.pack(tmp_path / "images", tmp_path / "packed", **given)
    result = sslvit.adapt(
        tmp_path / "images", tmp_path / "packed", start=start, out=tmp_path / "out"
    )
    assert result["metric"] == metric
    for row, model in zip(result["models"][-2:], (start, tmp_path / "out/run"), strict=True):
        alone = sslvit.score_knn(model, tmp_path / "packed", image_size=row["image_size"][0])
        assert row["knn"]["score"] == pytest.approx(alone[metric])
    assert moved(tmp_path / "out/run", start) > 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "args"),
    [
        ("test_resnet", {}),
        ("vit_small_patch16_dinov3", {"img_size": 64, "embed_dim": 24, "depth": 2, "num_heads": 2}),
        (
            "swin_tiny_patch4_window7_224",
            {
                "img_size": 32,
                "embed_dim": 8,
                "depths": [2, 2],
                "num_heads": [1, 2],
                "window_size": 4,
            },
        ),
    ],
)
def test_other_families_adapt(images, tmp_path, name, args):
    timm_folder(tmp_path / "start", name, **args)
    result = sslvit.adapt(images, images, start=tmp_path / "start", out=tmp_path / "out")
    assert sum(row["model"] == "start" for row in result["models"]) > 1
    assert 0 < moved(tmp_path / "out/run", tmp_path / "start") < 1
    size = result["models"][-1]["image_size"][0]
    ours, given = (features(tmp_path / m, images, image_size=size) for m in ("out/run", "start"))
    assert 0 < np.linalg.norm(ours - given) < np.linalg.norm(given) / 2


def test_bad_input_is_refused_before_anything_is_written(start, images, tmp_path):
    unlabelled, out = images / "ant", tmp_path / "out"
    for data, options, message in [
        (images, {"minutes": 0}, "--minutes must be above 0"),
        (images, {"minutes": float("nan")}, "--minutes must be above 0"),
        (images, {"image_size": 30}, "Use 28 or 32"),
        (images, {"labelled": unlabelled}, "has no labels"),
        (unlabelled, {"val": images}, "--val needs labels"),
        (unlabelled / "0.png", {}, "needs 8 or more"),
        (images, {"start": tmp_path / "absent"}, "No model at"),
    ]:
        with pytest.raises(sslvit.InputError, match=message):
            sslvit.adapt(data, **{"start": start, "out": out} | options)
        assert not list(out.glob("[!.]*"))
    (out / "model").mkdir(parents=True)
    with pytest.raises(sslvit.InputError, match="not written by sslvit adapt"):
        sslvit.adapt(images, start=start, out=out)


@pytest.mark.slow
def test_a_job_of_an_earlier_release_opens_without_named_colours(start, tmp_path, monkeypatch):
    tiles, out = five_bands(tmp_path / "tiles"), tmp_path / "out"
    with monkeypatch.context() as patch:
        patch.setattr(datasets, "RULES", 1)
        patch.setattr(bands, "red_green_blue", lambda *_: (1, 2, 3))
        result = sslvit.adapt(tiles, start=start, out=out)
    shutil.rmtree(out / "model")
    assert sslvit.adapt(tiles, start=start, out=out) == result
    assert load_backbone(out / "model").spec.bands == (1, 2, 3)
