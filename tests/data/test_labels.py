"""`pack --labels`, with the file as people save and type it."""

import csv
import re

import pytest

from sslvit import InputError
from sslvit.data.packing.pack import pack
from sslvit.data.sources.opening import open_data
from sslvit.evaluation.output_files import write_csv
from support import contents, notes, picture

LABELS = {"x/a.png": "cat", "x/b 1.png": "dog", "y/Ç.png": "cat"}
CLEAN = "file,label\nx/a.png,cat\nx/b 1.png,dog\ny/Ç.png,cat\n"


def packed(tmp_path, text, names=LABELS, **options):
    for i, name in enumerate(names):
        (tmp_path / "src" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "src" / name).write_bytes(picture(i))
    (tmp_path / "labels.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    pack(tmp_path / "src", tmp_path / "out", labels=tmp_path / "labels.csv", **options)
    return {key: name for key, (_, name) in contents(open_data(tmp_path / "out")).items()}


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
        "sep=;\n" + CLEAN.replace(",", " ; "),
        "My pets, 2026\n,\n" + CLEAN.replace("dog\n", "dog\n,\n\n"),
        CLEAN.partition("\n")[2],
        CLEAN.replace("/", "\\").replace("file,label", "Image,Class"),
        CLEAN.replace("x/", "C:\\photos\\x\\").replace("y/", "./y/"),
        CLEAN.replace("x/", "").replace("y/", "").replace(".png", ""),
        CLEAN.replace("png", "PNG").replace("Ç", "C\u0327"),
        CLEAN + "x/a.png,Cat\n",
        CLEAN.replace("dog", "dog\0"),
        ',Label,notes,path\n0,cat,"a, b",x/a.png\n1,"dog",,x/b 1.png\n2,cat,,y/Ç.png\n',
    ],
)
def test_every_form_gives_the_same_labels(tmp_path, text):
    assert packed(tmp_path, text) == LABELS
    assert (tmp_path / "out" / "notes.jsonl").read_text() == ""


def test_rows_without_a_file_and_files_without_a_row_are_reported(tmp_path, capsys):
    text = "file,label\ngone.png,owl\nx/a.png,cat\nz/b 1.png,dog\ny/Ç.png,\n"
    assert packed(tmp_path, text) == {"x/a.png": "cat", "x/b 1.png": None, "y/Ç.png": None}
    absent, loose = (notes(tmp_path / "out", kind) for kind in ("row without a file", "unlabelled"))
    assert [note["file"] for note in absent] == ["gone.png", "z/b 1.png"]
    assert [note["file"] for note in loose] == ["x/b 1.png", "y/Ç.png"]
    assert "name no image: gone.png" in capsys.readouterr().err


@pytest.mark.parametrize(
    "text", ["id,label\n0,1\n1,1\n2,0\n", "n,file,y\n1,0.png,1\n2,1.png,1\n0,2.png,0\n"]
)
def test_numbers_as_names_are_not_confused_with_numbers_as_labels(tmp_path, text):
    column = {"label_column": "Y"} if "y" in text else {}
    found = packed(tmp_path, text, ["0.png", "1.png", "2.png"], **column)
    assert found == {"0.png": "1", "1.png": "1", "2.png": "0"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.encode("utf-16"), "CSV UTF-8"),
        (CLEAN + "x/a.png,dog\n", "Line 5 .* only one class"),
        ("file,kind,colour\nx/a.png,cat,red\n", r"--label-column one of 2 \(kind\), 3 \(colour\)"),
        ("a.png,cat\n", "several files are called that"),
        ("name,label\nnone.png,cat\n", "No column"),
        ("file,label\nx/a.png,\n", r"2 \(label\) .* is empty"),
        ("", "No column"),
    ],
)
def test_an_ambiguous_file_names_the_cause_and_nothing_is_written(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        packed(tmp_path, text, [*LABELS, "y/a.png"])
    assert sorted(path.name for path in tmp_path.iterdir()) == ["labels.csv", "src"]


def test_a_class_for_each_image_is_taken_only_from_a_column_that_is_named(tmp_path):
    ids = {f"{i}.png": f"id-{i}" for i in range(24)}
    text = "file,code\n" + "".join(f"{name},{code}\n" for name, code in ids.items())
    with pytest.raises(InputError, match=r"a class of its own, 24 in all.*--label-column"):
        packed(tmp_path, text, ids)
    assert packed(tmp_path, text, ids, label_column="code") == ids


AWKWARD = {
    "key.png": "-1",
    "=1+1.png": "@home",
    "'=1+1.png": "'@home",
    "a;=1+1;.png": "b;=2+2",
    "a\t+1\n-1.png": 'b;"=2',
    'a;"@x,y.png': "'90s",
    "a.png": "cat",
    " a.png": "dog",
    "' a.png": "owl",
    "b\\c.png": "cat",
    "caf\udce9.png": "th\udce9",
    "é.png": "cat",
    "e\u0301.png": "dog",
}


@pytest.fixture
def predictions(tmp_path):
    rows = [(key, name, 0.5) for key, name in AWKWARD.items()]
    write_csv(tmp_path / "predicted.csv", rows, ("class", "confidence"))
    return tmp_path / "predicted.csv"


@pytest.mark.parametrize("separator", ",;\t")
def test_no_spreadsheet_finds_a_formula_in_predictions(predictions, separator):
    with predictions.open(encoding="utf-8", newline="") as stream:
        cells = [cell for row in csv.reader(stream, delimiter=separator) for cell in row]
    assert [cell for cell in cells if re.match(r'[\s"]*[=+@-]', cell) and cell != "-1"] == []


def test_predictions_read_back_as_labels(predictions, tmp_path):
    assert packed(tmp_path, predictions.read_bytes(), AWKWARD) == AWKWARD
