import csv
import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

import sslvit
from ranks import Ranks
from sslvit.api.opening import start_ranks
from sslvit.curation import suspects
from sslvit.data.sources.opening import open_data
from sslvit.features.duplicates import search


def issues(out):
    with (out / "issues.csv").open(newline="") as stream:
        return list(csv.DictReader(stream))


def of_kind(out, kind, *columns):
    return {tuple(row[c] for c in ("key", *columns)) for row in issues(out) if row["issue"] == kind}


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_each_planted_fault_is_listed_and_no_file_changes(data, model, tmp_path):
    out, val = tmp_path / "out", tmp_path / "val"
    (data / "red/<b>.png").write_text("no image")
    for name in ("black.png", "black.bmp"):
        Image.new("RGB", (48, 48)).save(data / "red" / name)
    Image.open(data / "red/r1.png").resize((32, 32)).save(data / "red/a-small.png")
    ImageOps.mirror(Image.open(data / "blue/b2.png")).save(data / "blue/z-mirrored.png")
    shutil.move(data / "green/g3.png", data / "blue/g3.png")
    checks = np.indices((48, 48)).sum(axis=0) // 8 % 2 * 255
    Image.fromarray(checks.astype(np.uint8)).save(data / "red/foreign.png")
    val.mkdir()
    Image.open(data / "green/g4.png").crop((2, 1, 46, 47)).save(val / "=cropped.png")
    shutil.move(data / "green/g5.png", val / "new.png")
    before = files(data) | files(val)

    result = sslvit.audit(data, val, model=model, out=out)
    assert of_kind(out, "unreadable") == {("red/<b>.png",)}
    assert of_kind(out, "blank") == {("red/black.png",), ("red/black.bmp",)}
    assert of_kind(out, "duplicate", "other") == {
        ("red/a-small.png", "red/r1.png"),
        ("blue/z-mirrored.png", "blue/b2.png"),
    }
    assert of_kind(out, "leak", "other") == {("'=cropped.png", "green/g4.png")}
    assert ("blue/g3.png", "green") in of_kind(out, "label", "suggestion")
    assert next(row for row in issues(out) if row["issue"] == "outlier")["key"] == "red/foreign.png"
    scores = [float(row["score"]) for row in issues(out)]
    assert scores == sorted(scores, reverse=True)
    assert result == json.loads((out / "result.json").read_text())
    assert sum(result["issues"].values()) == len(scores)
    assert result["classes"] == {"blue": 32, "green": 28, "red": 35}
    page = (out / "report.html").read_text()
    assert "red/&lt;b&gt;.png" in page and "likelier: green" in page and "A map of" in page
    assert files(data) | files(val) == before


def test_clean_data_has_few_issues_and_an_edited_table_is_kept(data, model, tmp_path):
    counts = sslvit.audit(data, model=model, out=tmp_path / "out")["issues"]
    assert counts.pop("outlier") <= 4 and not any(counts.values())
    with (tmp_path / "out/issues.csv").open("a") as stream:
        stream.write("my note\n")
    with pytest.raises(sslvit.InputError, match="has changed since"):
        sslvit.audit(data, model=model, out=tmp_path / "out")


def test_copies_are_looked_for_again_only_once_an_image_changes(data, model, tmp_path, monkeypatch):
    def copies():
        sslvit.audit(data / "red", model=model, out=tmp_path / "out")
        return of_kind(tmp_path / "out", "duplicate", "other")

    assert copies() == set()
    shutil.copy(data / "red/r0.png", data / "red/r1.png")
    assert copies() == {("r1.png", "r0.png")}
    monkeypatch.setattr(search, "_exact_copies", None)
    assert copies() == {("r1.png", "r0.png")}


def test_flat_colours_that_differ_are_no_copies(tmp_path):
    for i in range(60):
        Image.new("RGB", (16, 16), (40 + i, 210 - i // 2, 40)).save(tmp_path / f"{i}.png")
    with start_ranks("fp32", 0) as extractor:
        source = open_data(tmp_path)
    assert not len(search.find(source, extractor))


def test_a_shared_patient_is_a_leak_and_measurements_are_not_judged(data, model, tmp_path):
    rows = [f"{c[0]}{i}.png,{i / 7},{c[0]}{i // 2}" for c in ("red", "blue") for i in range(30)]
    table = tmp_path / "table.csv"
    table.write_text("\n".join(["file,label,patient", *rows]).replace(",b3", ",R0"))
    result = sslvit.audit(
        data / "red", data / "blue", model=model, labels=table, out=tmp_path / "o"
    )
    leaks = {(f"b{i}.png", "r0.png", "group r0") for i in (6, 7)}
    assert {
        (*row[:2], row[2].lower()) for row in of_kind(tmp_path / "o", "leak", "other", "suggestion")
    } == leaks
    assert result["checked_labels"] == 0


@pytest.mark.parametrize("names", [["r0", "r1"], ["r0", "r0"], ["r0"] * 12, ["black", "black"]])
def test_the_smallest_and_dullest_sets_get_a_page(data, model, tmp_path, names):
    Image.new("RGB", (48, 48)).save(data / "red/black.png")
    (tmp_path / "few").mkdir()
    for i, name in enumerate(names):
        shutil.copy(data / f"red/{name}.png", tmp_path / f"few/{i}.png")
    counts = sslvit.audit(tmp_path / "few", model=model, out=tmp_path / "out")["issues"]
    spare = 0 if "black" in names else len(names) - len(set(names))
    assert (counts["duplicate"], counts["blank"]) == (spare, names.count("black"))


def test_a_dark_frame_is_blank_unless_it_shows_a_speck(data, model, tmp_path):
    rng = np.random.default_rng(0)
    for name in ("cap", "star"):
        pixels = rng.integers(0, 6, (256, 256), np.uint8)
        pixels[90:92, 40:42] += np.uint8(120 * (name == "star"))
        Image.fromarray(pixels).save(data / f"red/{name}.png")
    sslvit.audit(data / "red", model=model, out=tmp_path / "out")
    assert of_kind(tmp_path / "out", "blank") == {("cap.png",)}


def test_a_dim_picture_in_16_bits_is_not_blank(data, model, tmp_path):
    (tmp_path / "deep").mkdir()
    for i in range(10):
        pixels = np.asarray(Image.open(data / f"red/r{i}.png"))[..., 0].astype(np.uint16)
        noise = np.random.default_rng(0).integers(0, 200, pixels.shape, np.uint16)
        Image.fromarray([noise, pixels, 300 * pixels][min(i, 2)]).save(tmp_path / f"deep/{i}.png")
    sslvit.audit(tmp_path / "deep", model=model, out=tmp_path / "out")
    assert of_kind(tmp_path / "out", "blank") == {("0.png",)}


def test_of_two_copies_the_one_with_the_right_label_is_kept(data, model, tmp_path):
    shutil.copy(data / "red/r0.png", data / "blue/a.png")
    sslvit.audit(data, model=model, out=tmp_path / "out")
    assert of_kind(tmp_path / "out", "duplicate", "other", "suggestion") == {
        ("blue/a.png", "red/r0.png", "labels differ")
    }


def test_vals_broken_and_blank_images_are_listed_as_such(data, model, tmp_path):
    val, out = tmp_path / "val", tmp_path / "out"
    val.mkdir()
    (val / "broken.png").write_text("no image")
    with pytest.raises(sslvit.InputError, match="can be read"):
        sslvit.audit(data, val, model=model, out=out)
    for path in (val / "black.png", data / "red/z.png"):
        Image.new("RGB", (48, 48)).save(path)
    assert sslvit.audit(data, val, model=model, out=out)["issues"]["leak"] == 0
    assert of_kind(out, "unreadable", "suggestion") == {("broken.png", "in val")}
    assert of_kind(out, "blank", "suggestion") == {("black.png", "in val"), ("red/z.png", "")}
    assert "broken.png (in val)" in (out / "report.html").read_text()


def test_labels_that_the_features_cannot_tell_are_not_all_doubted():
    generator = torch.Generator().manual_seed(0)
    points = torch.nn.functional.normalize(torch.randn(600, 96, generator=generator))
    labels = np.random.default_rng(0).choice(3, 600, p=[0.8, 0.15, 0.05])
    assert suspects.doubt_labels([points], labels, np.arange(600)).is_suspect.sum() < 6


def test_a_foreign_cluster_cannot_vouch_for_itself():
    rows = torch.randn(3000, 16, generator=torch.Generator().manual_seed(0)) + 3
    rows[:30] = rows[:30] / 100 - 3
    scores = suspects.outlier_scores(rows, 8)
    assert scores[:30].min() > max(scores[30:].max(), suspects.FENCE)


@pytest.mark.parametrize("command", ["audit", "select", "search"])
@pytest.mark.parametrize(("images", "message"), [(0, "No images in"), (1, "has one image")])
def test_too_few_images_get_a_clear_message(data, model, tmp_path, command, images, message):
    (tmp_path / "few").mkdir()
    if images:
        shutil.copy(data / "red/r0.png", tmp_path / "few")
    more = {"audit": (), "select": (1,), "search": (data / "red/r1.png",)}[command]
    with pytest.raises(sslvit.InputError, match=message):
        getattr(sslvit, command)(tmp_path / "few", *more, model=model, out=tmp_path / "out")


@pytest.mark.slow
def test_two_ranks_write_what_one_does(data, model, tmp_path):
    shutil.copy(data / "red/r0.png", data / "red/s0.png")
    sslvit.audit(data, model=model, out=tmp_path / "one")
    keys = sslvit.select(data, 9, model=model, out=tmp_path / "sheet")
    for words in (["audit"], ["select", "--count", 9]):
        Ranks(2, *words, data, "--model", model, "--out", tmp_path / words[0]).end()
    assert issues(tmp_path / "audit") == issues(tmp_path / "one")
    sheet = (tmp_path / "select/labels.csv").read_text().splitlines()
    assert [line.partition(",")[0] for line in sheet[1:]] == keys
