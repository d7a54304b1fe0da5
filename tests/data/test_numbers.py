"""Tables of measurements, as people write them."""

import json

import numpy as np
import pytest

import sslvit
from sslvit.data.labels.attach import with_labels
from sslvit.data.labels.options import LabelOptions
from sslvit.data.sources.opening import open_data
from support import picture, shared

NAN = float("nan")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("plain")
    for i in range(60):
        (root / f"p{i:02d}.png").write_bytes(picture(i))
    return root


@pytest.fixture
def read(folder, tmp_path):
    def targets(cells, title="size", separator=";", **flags):
        rows = [f"p{i:02d}.png{separator}{cell}" for i, cell in enumerate(cells)]
        (tmp_path / "t.csv").write_text("\n".join([f"file{separator}{title}", *rows]))
        options = LabelOptions(labels=str(tmp_path / "t.csv"), **flags)
        return with_labels([open_data(folder)], options)[0].targets().subset(np.arange(len(cells)))

    return targets


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["1.5", "2", "-0.25", "1e-3", "+.5"], [1.5, 2, -0.25, 0.001, 0.5]),
        (["1,5", "2", "-0,25", "\u22123,75"], [1.5, 2, -0.25, -3.75]),
        (["1,250", "2,500", "3,125"], [1.25, 2.5, 3.125]),
        (["1.234,5", "2.000", "7,25"], [1234.5, 2000, 7.25]),
        (["1,234.5", "2,000", "7.25"], [1234.5, 2000, 7.25]),
        (["1 234,5", "1\u00a0000,25", "2'000,5"], [1234.5, 1000.25, 2000.5]),
        (["1.5", "2,5"], [1.5, 2.5]),
        (["1.5", "", "NA", "n.a.", "-", "?", "None", "#DIV/0!", "2.5"], [1.5, *[NAN] * 7, 2.5]),
        (["1.5", "-999", "2.5"], [1.5, NAN, 2.5]),
        (["-1.5", "-999", "2.5"], [-1.5, -999, 2.5]),
    ],
)
def test_fractions_are_measurements(read, cells, values):
    targets = read(cells)
    assert (targets.kind, targets.names) == ("numbers", ["size"])
    np.testing.assert_array_equal(targets.values[:, 0], values)
    np.testing.assert_array_equal(targets.known, ~np.isnan(values))


@pytest.mark.parametrize(
    ("cells", "title", "kind"),
    [
        (list(range(5)) * 12, "grade", "classes"),
        (["1.0", "2.0", "3,0"] * 20, "grade", "classes"),
        (list(range(30)) * 2, "label", "classes"),
        (list(range(100, 400, 10)) * 2, "class_id", "classes"),
        (list(range(30)) * 2, "BreedID", "classes"),
        (list(range(30)) * 2, "class_label", "classes"),
        (["0.5", "1.5"], "lipid", "numbers"),
        (list(range(30)) * 2, "age", "numbers"),
        (list(range(18, 78)), "label", "numbers"),
        (["1", "2", "1,2"] * 20, "labels", "tags"),
        (["1.2.3", "1.2.4"] * 30, "version", "classes"),
    ],
)
def test_whole_numbers_are_classes_unless_they_are_many(read, cells, title, kind):
    assert read(cells, title).kind == kind


def test_the_task_flag_decides(read):
    assert read([0, 1, 4], task="Regression").values.tolist() == [[0], [1], [4]]
    assert read([0.5, 1.5, 0.5], task="class").names == ["0.5", "1.5"]
    assert read(["12 mm", "7,5mm", "3 mm"], task="regression").values.tolist() == [[12], [7.5], [3]]
    both = read(["1,5;10", "2;", ";"], "a;b", label_column="a,b")
    np.testing.assert_array_equal(both.values, [[1.5, 10], [2, NAN], [NAN, NAN]])
    assert (both.names, both.known.tolist()) == (["a", "b"], [True, True, False])


@pytest.mark.parametrize(
    ("cells", "title", "flags", "message"),
    [
        (["1.5"] * 5 + ["<0.5", "2.5"], "size", {}, r"Line 7 of column 2 \(size\).* '<0.5'"),
        (["1", "high"], "size", {"task": "regression"}, r"Line 3 of column 2 \(size\).*'high'"),
        (["1 mm", "2 cm"], "size", {"task": "regression"}, "Line 3 .*'2 cm'.* in mm"),
        (["1.5", "2.5", "3.5", "4.5", "1O"], "size", {}, "Line 6 .*'1O'.* plain numbers"),
        (["0.125", "12.345", "2,5"], "size", {}, "Line 3 .*'12.345'.*decimals or thousands"),
        (["928", "1.250"], "size", {}, "Line 3 .*decimals or thousands"),
        (list(range(30)) * 2, "breed", {}, "may be classes or measurements"),
        (["1,250", "2,500"], "size", {"separator": "\t"}, "Line 2 .*decimals or thousands"),
        (list(range(30)) * 2, "target", {}, "30 whole numbers .* --task regression"),
        (["5", "7", "7,5"], "size", {}, "a fraction, or two tags. Give --task regression"),
        (["1.1", "1.2"], "category", {}, "1.1 in .* may be a code or a number"),
        (["1", "2"], "size", {"task": "regresion"}, "Did you mean regression"),
    ],
)
def test_what_cannot_be_read_is_named(read, cells, title, flags, message):
    with pytest.raises(sslvit.InputError, match=message):
        read(cells, title, **flags)


def test_a_packed_copy_its_bare_tar_and_its_split_keep_the_numbers(folder, tmp_path):
    rows = [{"file": f"p{i:02d}.png", "a": i / 3, "b": None if i % 7 else -i} for i in range(50)]
    (tmp_path / "t.json").write_text(json.dumps(rows))
    flags = {"labels": tmp_path / "t.json", "label_column": "a,b"}
    assert sslvit.pack(folder, tmp_path / "packed", **flags).numbers == ["a", "b"]
    (tmp_path / "bare.tar").write_bytes((tmp_path / "packed/shard-000000.tar").read_bytes())
    sides = sslvit.split(folder, tmp_path / "split", **flags)

    def by_key(*paths):
        sources = [open_data(path) for path in paths]
        return {k: v for s in sources for k, v in zip(s.keys(), s.targets().values, strict=True)}

    expected = {f"p{i:02d}.png": [NAN, NAN] for i in range(60)}
    expected |= {row["file"]: [row["a"], NAN if row["b"] is None else row["b"]] for row in rows}
    for paths in ([tmp_path / "packed"], [tmp_path / "bare.tar"], sides):
        np.testing.assert_equal(by_key(*paths), {k: np.array(v) for k, v in expected.items()})


def test_a_measured_target_is_no_set_of_classes(tmp_path):
    data = shared("hard-inputs-2") / "measured_target"
    sslvit.pack(data / "images", tmp_path / "out", labels=data / "labels.csv")
    targets = open_data(tmp_path / "out").targets()
    assert (targets.names, len(np.unique(targets.values))) == (["target"], 30)
    assert (targets.values.min(), targets.values.max()) == (1.05, 11.78)
