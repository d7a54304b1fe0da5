"""Which columns `pack` takes from a table, and what it makes of their cells."""

import csv
import json

import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import parquet

from sslvit import InputError
from sslvit.data.packing.pack import pack
from sslvit.data.sources.opening import open_data
from sslvit.data.targets import decode_tags
from support import contents, notes, picture, shared

TREES = ["ash", "elm", "oak"] * 2
TAGS = [["red"], ["round"], ["red", "round"], ["round", "small"], ["small"]]
TAGS.append(["red", "round", "small"])


def read(out):
    """The labels and groups, in the order of the keys."""
    source = open_data(out)
    names = [name for _, (_, name) in sorted(contents(source).items())]
    labels = [name if decode_tags(name or "") is None else decode_tags(name) for name in names]
    groups = source.groups()
    return labels, groups and [g for _, g in sorted(zip(source.keys(), groups, strict=True))]


@pytest.fixture
def packed(tmp_path):
    def packed(text, names=("a", "b", "c", "d"), **options):
        for i, name in enumerate(names):
            (tmp_path / "src" / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / "src" / f"{name}.png").write_bytes(picture(i))
        table = tmp_path / "labels.csv"
        if isinstance(text, str):
            table.write_text(text.replace(" / ", "\n"))
        pack(
            tmp_path / "src",
            tmp_path / "out",
            labels=table if isinstance(text, str) else text,
            **options,
        )
        return read(tmp_path / "out")

    return packed


@pytest.mark.parametrize(
    ("table", "expected", "words"),
    [
        ("labels/tags_pipe.csv", TAGS, "tags from column 2 (tags)"),
        ("labels/tags_space.csv", TAGS, "tags from column 2 (tags)"),
        ("labels/one_hot.csv", TREES, "classes from columns 2 (ash), 3 (elm), 4 (oak)"),
        ("labels/metadata.jsonl", TREES, "file names from column 1 (file_name)"),
        ("labels/list.txt", list("012012"), "classes from column 2"),
        ("tables/book.xlsx", ["Käfer", "Möwe"] * 6, ""),
        ("tables/late.csv", {"a", "b"}, ""),
        ("tables/na.csv", {"cat", "dog", None}, "rows say #N/A, NA, NULL, nan"),
        ("tables/numeric-mixed.csv", {"1", "2", "10"}, ""),
    ],
)
def test_hard_tables(table, expected, words, tmp_path, capsys):
    table = shared("hard-inputs") / table
    pack(table.parent / "images", tmp_path / "out", labels=table)
    assert type(expected)(read(tmp_path / "out")[0]) == expected
    assert words in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "message"),
    [("empty-label-column", r"\(label\) .* is empty"), ("multi-unquoted", "Line 4 .* more cells")],
)
def test_hard_tables_that_are_refused(name, message, tmp_path):
    folder = shared("hard-inputs") / "tables"
    with pytest.raises(InputError, match=message):
        pack(folder / "images", tmp_path / "out", labels=folder / f"{name}.csv")


@pytest.mark.parametrize(
    ("name", "words"), [("one-typo", "name no image"), ("one-repeat", "several rows for")]
)
def test_row_numbers_never_name_the_images(name, words, tmp_path, capsys):
    table = shared("hard-inputs") / "row_numbers" / f"{name}.csv"
    pack(table.parent / "images", tmp_path / "out", labels=table)
    by_id = {row["id"]: row["label"] for row in csv.DictReader(table.read_text().splitlines())}
    found = {key: label for key, (_, label) in contents(open_data(tmp_path / "out")).items()}
    assert found == {f"{i}.jpg": by_id.get(str(i)) for i in range(100)}
    assert words in capsys.readouterr().err


XY = [["x"], ["y"], ["x", "y"], []]
MULTI = {"multi_label": True}


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("file,tags / a,x / b,Y / c,y|x / d,", {}),
        ("file,tags / a,x / b,y / c,x; y / d,", {}),
        ('file,tags / a,x / b,y / c,"x, y" / d,', {}),
        ("file,tags / a,['x'] / b,['y'] / c,\"['x', 'y']\" / d,[]", {}),
        ("file,tags / a,['x'] / b,['y'] / c,['x' 'y'] / d,[]", {}),
        ('file\ttags / a\t["x"] / b\t["y"] / c\t["x", "y"] / d\t[]', {}),
        ("a.png x / b.png y / c.png x y / d.png", {}),
        ("file,x,y / a,1,0 / b,0,1.0 / c,1,1 / d,0,0 / Total,2,2", {}),
        ("file,x,y,notes / a,x, / b,,x,odd / c,x,x / d,,", {}),
        ("file x y / a 1 -1 / b -1 1 / c 1 1 / d -1 -1", {}),
        ("file,sex,x,y / a,f,TRUE,no / b,m,0,yes / c,f,1,1 / d,f,0,0", {"label_column": "x:y"}),
        ("file,label / a,x / b,y / c,x / c,y / d,", MULTI),
        ("a,x / b,y / c,x,y / d,", MULTI),
        ("key,class,confidence,x,y / a,x,1,1,0 / b,y,1,0,1 / c,x|y,1,1,1 / d,,1,0,0", {}),
    ],
)
def test_every_form_of_tags(packed, text, options):
    labels = packed(text, **options)[0]
    assert [sorted(map(str.lower, tags)) for tags in labels] == XY


@pytest.mark.parametrize(
    "names",
    [
        ["golden retriever", "labrador retriever", "dog", "hot dog"],
        ["tench, Tinca tinca", "goldfish, Carassius auratus", "hen", "None"],
        ["red car", "blue car", "red bus", "blue bus"],
        ["1.1", "1.10", "1,5", "2b"],
    ],
)
@pytest.mark.parametrize("row", ['{},"{}"', "{}.png {}"])
def test_names_with_separators_stay_classes(packed, names, row):
    if row.endswith(" {}") and names[0] == "red car":
        names = ["bus", *names[1:]]  # or else the spaces would part columns
    assert packed("\n".join(map(row.format, "abcd", names)))[0] == names


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ("file,label / a,x|y / b,x / c,NA", {"multi_label": False}, ["x|y", "x", None, None]),
        ("file,label / a,x / b,y / c,NA", MULTI, [["x"], ["y"], None, None]),
        ("file,x,y,Remarks / a,1.00e+00,0,odd / b,0,1 / c,, / d,NA,0", {}, ["x", "y", None, None]),
        ("file,x,y / a,1,0 / b,0,1 / elsewhere,1,1", {}, [["x"], ["y"], None, None]),
        ('file,label / a,"[0, 1]" / b,"[1, 0]"', {}, ["1", "0", None, None]),
        ("file,kind,width,split / a,x,64,val / b,y,80,val", {}, ["x", "y", None, None]),
        ("file,scene / a,sea / b,sea / c,hill", {}, ["sea", "sea", "hill", None]),
        ("key,class,confidence / a,NA,1 / b,01,1 / c,,", {}, ["NA", "01", None, None]),
    ],
)
def test_readings(packed, text, options, expected):
    assert packed(text, **options) == (expected, None)


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("file,kind,depth / a,,640 / b,,800", {}, "Which column .* labels"),
        ("file,width / a,640 / b,800", {}, "no labels beside"),
        ("file,dx,x,y / a,m,1,0 / b,m,0,1 / c,n,0,1 / d,n,0,1", {}, "Which column .* labels"),
        ("file,x,y / a,1,-1 / b,0,1", {"label_column": "x,y"}, "-1 means uncertain"),
        ("file,tags / a,haze primary / b,clear primary road / c,cloudy", {}, "--multi-label"),
        ("scan,label,age / a,x,y,1 / b,x,z,2", {}, "more cells than the header"),
        ("one,two,label / a,b,x / b,a,y", {}, r"--file-column one of 1 \(one\), 2 \(two\)"),
        ("file,label / a,p q / b,p r / c,q r / d,p q r", {}, "--multi-label"),
        ('file,label / a,"x / b,y / c,y / ', {}, "quote in line 2"),
        ("file,label / a,x", {"group_column": "who"}, "no column who"),
        ("file,label,who / a,x,1 / a,x,2", {"group_column": "who"}, "only one group"),
        ("file,label,patient,slide / a,x,1,1 / b,x,1,1 / c,y,2,2", {}, "--group-column one of"),
    ],
)
def test_two_readings_are_refused(packed, text, options, message):
    with pytest.raises(InputError, match=message):
        packed(text, **options)


def test_a_header_without_a_title_for_the_files(packed):
    text = "4 / x y z  / a.png  1 -1 -1 / b.png -1  1 -1 / c.png  1  1  1 / d.png -1 -1 -1"
    assert packed(text)[0] == [["x"], ["y"], ["x", "y", "z"], []]


def test_row_numbers_do_not_stand_in_for_names_that_match_nothing(packed):
    with pytest.raises(InputError, match="--file-column"):
        packed(",id,label / 0,p,x / 1,q,y", names="01")


def test_the_file_column_can_be_named(packed):
    assert packed("one,two,label / a,b,x / b,a,y", "ab", file_column="Two")[0] == ["y", "x"]


PATIENTS = "file,dx,Patient ID / a,x,7 / b,y,7.0 / c,x,P9 / d,y,"


@pytest.mark.parametrize("column", [None, "patient_id", "3"])
def test_a_column_of_patients_gives_the_groups(packed, column, tmp_path, capsys):
    assert packed(PATIENTS, group_column=column) == (list("xyxy"), ["7", "7", "P9", ""])
    assert "2 groups from column 3 (Patient ID)" in capsys.readouterr().out
    assert [note["file"] for note in notes(tmp_path / "out", "ungrouped")] == ["d.png"]


def test_groups_can_be_declined(packed):
    assert packed(PATIENTS, group_column="none") == (list("xyxy"), None)


def test_a_table_of_groups_alone_leaves_the_subfolders_as_classes(packed):
    text, names = "file,patient / a,1 / b,1 / c,2", ["x/a", "x/b", "y/c"]
    with pytest.raises(InputError, match="none to take the classes from the subfolders"):
        packed(text, names)
    assert packed(text, names, group_column="patient") == (list("xxy"), list("112"))


@pytest.mark.parametrize("kind", ["jsonl", "json", "parquet"])
def test_records_with_lists(packed, tmp_path, kind):
    frame = pd.DataFrame({"image": list("abcd"), "labels": XY, "slide": [1, 1, 2, None]})
    table = tmp_path / f"table.{kind}"
    if kind == "parquet":
        frame.set_index("image").to_parquet(table)
    else:
        frame.to_json(table, orient="records", lines=kind == "jsonl")
    assert packed(table) == (XY, ["1", "1", "2", ""])


def test_parquet_images_have_tags_and_groups(tmp_path):
    features = {"info": {"features": {"labels": {"feature": {"names": ["x", "y"]}}}}}
    columns = {"image": [picture(i) for i in range(4)], "labels": [[0], [1], [1, 0], []]}
    rows = pa.table(columns | {"who": list("ppqq")}, metadata={"huggingface": json.dumps(features)})
    (tmp_path / "in").mkdir()
    for part in (0, 1):
        parquet.write_table(rows.slice(2 * part, 2), tmp_path / "in" / f"{part}.parquet")
    pack(tmp_path / "in", tmp_path / "out", group_column="who", multi_label=True)
    assert read(tmp_path / "out") == (XY, list("ppqq"))


@pytest.mark.parametrize("path", ["{}/{}.png", "/data/{}/{}.png", "C:\\set\\{}\\{}.png"])
def test_rows_of_another_folder_with_the_same_names_are_not_this_ones(packed, path):
    rows = [("val", "a", "red|big"), ("src", "a", "round"), ("src", "b", "red|small")]
    rows.append(("val", "c", "big"))
    text = " / ".join(f"{path.format(folder, name)},{tags}" for folder, name, tags in rows)
    labels, _ = packed(f"file,tags / {text}", names="abc")
    assert labels == [["round"], ["red", "small"], None]


def test_two_other_folders_with_the_same_name_are_ambiguous(packed):
    with pytest.raises(InputError, match=r"names val/a\.png, and several files"):
        packed("file,tags / train/a.png,red|big / val/a.png,round / train/b.png,red")
