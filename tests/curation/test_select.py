import csv
import shutil

import numpy as np
import pytest
import tifffile
import torch
import torch.nn.functional as F
from PIL import Image, ImageOps

import sslvit
from sslvit.curation import rounds, selection
from sslvit.data.labels.attach import with_labels
from sslvit.data.labels.options import LabelOptions
from sslvit.data.sources.opening import open_data


def rows_of(out):
    with (out / "labels.csv").open(newline="", encoding="utf-8-sig") as stream:
        return list(csv.DictReader(stream))


def fill(out, delimiter=",", skipped=0):
    """Fills in a sheet from the folders' names, and saves it as a spreadsheet would."""
    rows = rows_of(out)
    for row in rows[: len(rows) - skipped]:
        row["label"] = row["file"].partition("/")[0]
    with (out / "labels.csv").open("w", newline="", encoding="utf-8-sig") as stream:
        writer = csv.DictWriter(stream, rows[0], delimiter=delimiter)
        writer.writeheader()
        writer.writerows(rows)
    return out / "labels.csv"


def test_rounds_never_ask_twice_and_their_sheets_are_read_together(data, model, tmp_path):
    first = sslvit.select(data, 20, model=model, out=tmp_path / "1")
    rows = rows_of(tmp_path / "1")
    assert [row["file"] for row in rows] == first and not any(row["label"] for row in rows)
    assert {key.partition("/")[0] for key in first[:5]} == {"red", "green", "blue"}
    assert [i for i, row in enumerate(rows) if row["by chance"] == "yes"] == [5, 15]
    for row in rows:
        copy = tmp_path / "1/images" / row["copy"]
        assert copy.read_bytes() == (data / row["file"]).read_bytes()

    sheets = [fill(tmp_path / "1", ";")]
    second = sslvit.select(data, 30, model=model, labels=sheets, out=tmp_path / "2")
    assert len({*first, *second}) == 50
    drawn = {row["file"] for row in rows + rows_of(tmp_path / "2") if row["by chance"] == "yes"}
    sheets.append(fill(tmp_path / "2", skipped=2))
    (source,) = with_labels([open_data(data)], LabelOptions(labels=sheets))
    keys, targets = np.array(source.keys()), source.targets()
    assert set(keys[targets.known]) == {*first, *second[:-2]}
    assert set(keys[targets.by_chance]) == drawn


def test_no_copy_blank_or_broken_file_is_asked_for(data, model, tmp_path):
    pool, known = data / "red", tmp_path / "known"
    ImageOps.flip(Image.open(pool / "r0.png")).save(pool / "s0.png")
    shutil.copy(pool / "r1.png", pool / "s1.png")
    Image.new("RGB", (48, 48), "white").save(pool / "white.png")
    (pool / "broken.png").write_bytes(b"")
    (known / "red").mkdir(parents=True)
    Image.open(pool / "r1.png").save(known / "red/seen.jpg", quality=95)
    shutil.copytree(data / "blue", known / "blue")
    chosen = sslvit.select(pool, 29, known, model=model, out=tmp_path / "out")
    assert set(chosen) == {f"r{i}.png" for i in range(30)} - {"r1.png"}
    with pytest.raises(sslvit.InputError, match="Only 29 images"):
        sslvit.select(pool, 30, known, model=model, out=tmp_path / "more")
    with pytest.raises(sslvit.InputError, match="has 34 images, so 35 cannot"):
        sslvit.select(pool, 35, model="never loaded", out=tmp_path / "more")


@pytest.mark.parametrize(
    "work", ["labels.csv", "labels.xlsx", ".~lock.labels.csv#", "images/a/1.png"]
)
def test_only_a_folder_that_nobody_has_worked_in_is_replaced(data, model, tmp_path, work):
    out = tmp_path / "out"
    sslvit.select(data, 12, model=model, out=out)
    sslvit.select(data, 3, model=model, out=out)
    assert len(list((out / "images").iterdir())) == 3
    (out / work).parent.mkdir(exist_ok=True)
    with (out / work).open("a") as stream:
        stream.write("red")
    before = {path: path.read_bytes() for path in out.rglob("*") if path.is_file()}
    with pytest.raises(sslvit.InputError, match="may hold someone's work"):
        sslvit.select(data, 5, model="never loaded", out=out)
    assert before == {path: path.read_bytes() for path in out.rglob("*") if path.is_file()}


@pytest.mark.parametrize("name", ["red/1.png", "1-red.png", "empty"])
def test_labels_in_the_names_of_files_are_work_too(data, model, tmp_path, name):
    images = tmp_path / "out/images"
    sslvit.select(data, 3, model=model, out=tmp_path / "out")
    (images / name).parent.mkdir(exist_ok=True)
    (images / name).touch() if name == "empty" else min(images.glob("*.png")).rename(images / name)
    with pytest.raises(sslvit.InputError, match="may hold someone's work"):
        sslvit.select(data, 3, model=model, out=tmp_path / "out")
    assert (images / name).exists()


def test_excel_is_told_the_encoding_of_names_past_ascii(data, model, tmp_path):
    (data / "red").rename(data / "rød")
    sslvit.select(data, 9, model=model, out=tmp_path / "out")
    assert (tmp_path / "out/labels.csv").read_bytes().startswith(b"\xef\xbb\xbffile,")
    assert len(sslvit.select(data, 2, model=model, out=tmp_path / "out")) == 2


def read(data, *sheets, **flags):
    """Writes sheets from rows of a file and its label, and returns the labelled dataset."""
    paths = [data.parent / f"{i}.csv" for i in range(len(sheets))]
    for path, rows in zip(paths, sheets, strict=True):
        path.write_text("file,label,by chance\n" + "".join(f"{row},no\n" for row in rows))
    return with_labels([open_data(data)], LabelOptions(labels=paths, **flags))[0]


def test_an_empty_cell_in_a_sheet_of_tags_is_not_labelled_yet(data):
    targets = read(data / "red", ["r0.png,a|b", "r1.png,None", "r2.png,", "r3.png,b"]).targets()
    assert targets.names == ["a", "b"] and targets.known.sum() == 3
    assert targets.values[targets.known].tolist() == [[1, 1], [0, 0], [0, 1]]


def test_a_sheet_that_is_not_begun_or_has_lost_its_names_is_reported(data, capsys):
    filled, empty = ["r0.png,a", "r1.png,b", "r?.png,a"], ["r2.png,", "r3.png,"]
    assert read(data / "red", empty, filled).targets().known.sum() == 2
    printed = "".join(capsys.readouterr())
    assert "0.csv is not filled in yet" in printed and "not there: r?.png" in printed
    with pytest.raises(sslvit.InputError, match="not filled in yet"):
        read(data, empty)


@pytest.mark.parametrize("name", ["red/metadata.csv", "patients.csv"])
def test_patients_go_from_round_to_round_with_the_sheets(data, model, tmp_path, name):
    (data / name).write_text("file,patient\n" + "".join(f"r{i}.png,p{i // 2}\n" for i in range(30)))
    tables = [data / name] * (name == "patients.csv")
    flags, sheets = {"group_column": "patient"} if tables else {}, []
    for out in (tmp_path / "1", tmp_path / "2"):
        sslvit.select(data / "red", 3, model=model, labels=tables + sheets, out=out, **flags)
        sheets.append(out / "labels.csv")
        sheets[-1].write_text(sheets[-1].read_text().replace(".png,,", ".png,a,"))
    (source,) = with_labels([open_data(data / "red")], LabelOptions(labels=sheets))
    known = np.flatnonzero(source.targets().known)
    assert len(known) == 6
    assert all(source.groups()[i] == f"p{int(source.key(i)[1:-4]) // 2}" for i in known)


def test_a_datasets_own_labels_count_unless_every_image_has_one(data, model, tmp_path, capsys):
    assert len(sslvit.select(data, 90, model=model, out=tmp_path / "out")) == 90
    assert "They are ignored" in capsys.readouterr().out
    rows = "".join(f"r{i}.png,{i % 2}\n" for i in range(1, 30))
    (data / "red/metadata.csv").write_text(f"file_name,label\n{rows}")
    assert sslvit.select(data / "red", 1, model=model, out=tmp_path / "out") == ["r0.png"]


def test_the_only_picture_is_chosen(data, model, tmp_path):
    shutil.copy(data / "red/r0.png", data / "s0.png")
    both = [data / "red/r0.png", data / "s0.png"]
    assert len(sslvit.select(both, 1, model=model, out=tmp_path / "out")) == 1


def test_copies_never_land_among_the_images(data, model):
    with pytest.raises(sslvit.InputError, match="lies within"):
        sslvit.select(data, 3, model=model, out=data / "runs/select")
    assert not (data / "runs").exists()


def test_many_bands_in_16_bits_are_handed_over_as_pictures(model, tmp_path):
    (tmp_path / "tiles").mkdir()
    for i, tile in enumerate(np.random.default_rng(0).integers(900, 3000, (12, 5, 24, 40))):
        tile[3, :, :20] = 2900
        tifffile.imwrite(
            tmp_path / f"tiles/{i}.tif",
            tile.astype(np.uint16),
            planarconfig="separate",
            photometric="minisblack",
        )
    sslvit.select(tmp_path / "tiles", 2, model=model, bands=[4, 3, 2], out=tmp_path / "out")
    for row in rows_of(tmp_path / "out"):
        pixels = np.asarray(Image.open(tmp_path / "out/images" / row["copy"]))
        assert pixels.shape == (24, 40, 3) and pixels[:, :20, 0].min() > 230
        assert np.ptp(pixels[..., 1]) > 200


def test_a_large_set_is_thinned_to_the_same_candidates_in_every_round(
    data, model, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(rounds, "_LEAST_CANDIDATES", 60)
    sslvit.select(data, 6, model=model, out=tmp_path / "1")
    sslvit.select(data, 6, model=model, labels=fill(tmp_path / "1"), out=tmp_path / "2")
    assert "cached features of 60 images" in capsys.readouterr().out


@pytest.mark.parametrize("seed", range(3))
def test_lazy_covering_equals_the_plain_greedy_choice(seed, monkeypatch):
    monkeypatch.setattr(selection, "_PAIRS_AT_ONCE", 500)
    generator = torch.Generator().manual_seed(seed)
    points = F.normalize(torch.randn(120, 5, generator=generator))
    weights, is_free = torch.rand(120, generator=generator), torch.arange(120) >= 9
    distances = 1 - points @ points.T
    likeness, taken = (-distances / (0.7 * distances.median())).exp(), [0, 1]
    for _ in range(15):
        totals = {i: likeness[[*taken, i]].amax(dim=0) @ weights for i in range(9, 120)}
        taken.append(max(totals.keys() - taken, key=totals.get))
    assert selection.cover(points, weights, [0, 1], is_free, 15) == taken[2:]


def test_matching_means_equals_the_plain_greedy_choice():
    x, classes = (
        torch.randn(60, 4, generator=torch.Generator().manual_seed(0)),
        torch.arange(60) % 3,
    )

    def error(taken):
        means = ((x[taken][classes[taken] == c], x[classes == c]) for c in range(3))
        return sum((some.mean(dim=0) - every.mean(dim=0)).square().sum() for some, every in means)

    taken = [0, 1, 2, 3]
    for _ in range(10):
        taken.append(min(set(range(60)) - set(taken), key=lambda i: error([*taken, i])))
    is_free = torch.arange(60) >= 4
    assert (
        selection.match_means(x, F.one_hot(classes).float(), classes[:4], is_free, 10) == taken[4:]
    )


@pytest.mark.parametrize("seed", range(3))
def test_rare_classes_get_more_than_their_share(seed):
    generator = torch.Generator().manual_seed(seed)
    classes = torch.tensor([0, 1]).repeat(400)
    classes[-16:] = torch.tensor([2, 3]).repeat(8)
    rows = 2 * torch.randn(4, 24, generator=generator)[classes] + torch.randn(
        800, 24, generator=generator
    )
    picks = selection.choose(rows, 24, classes[:20].numpy(), torch.arange(800) >= 20, 20)
    assert set(classes[picks].tolist()) >= {2, 3}
