"""Tables beside plain folders, with no pack first."""

import json
import shutil
import zipfile

import pytest

import sslvit
from sslvit.data.labels.attach import with_labels
from sslvit.data.labels.options import LabelOptions
from sslvit.data.sources.opening import open_data
from sslvit.data.targets import decode_tags
from support import contents, losses, picture, shared, tiny, write_images

FINETUNE = "cifar/finetune_vit"
TREES = ["ash", "elm", "oak"] * 2
TAGS = [["red"], ["red", "round"], ["small"], ["round", "small"], ["round"]]
TAGS.append(["red", "round", "small"])


def write(root, names, seed=0):
    for i, name in enumerate(names):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(picture([seed, i], i))
    return root


def labels_of(source):
    names = [name for _, (_, name) in sorted(contents(source).items())]
    return [decode_tags(name or "") or name for name in names]


def attached(*folders, **flags):
    return with_labels(list(map(open_data, folders)), LabelOptions(**flags))


@pytest.fixture
def sides(tmp_path):
    """Two flat folders and one table, which leaves some of each without a label."""
    rows = ["file,patient,label"]
    for seed, side in enumerate(("train", "val")):
        write(tmp_path / side, [f"{side}{i}.png" for i in range(40)], seed)
        rows += [f"{side}{i}.png,{side}{i // 2},{'abc'[i % 3] * (i < 33)}" for i in range(36)]
    (tmp_path / "t.csv").write_text("\n".join(rows))
    return tmp_path / "train", tmp_path / "val"


@pytest.mark.slow
def test_a_table_gives_the_results_of_the_packed_copies(trained, sides, tmp_path):
    table, packs = tmp_path / "t.csv", [tmp_path / f"packed-{side.name}" for side in sides]
    for side, packed in zip(sides, packs, strict=True):
        sslvit.pack(side, packed, labels=table)
    for score in (sslvit.score_knn, sslvit.score_probe):
        for count in (1, 2):
            ours = score(trained, *sides[:count], labels=table, precision="fp32")
            theirs = score(trained, *packs[:count], precision="fp32")
            assert (ours["samples"], ours["groups"]) == (33, 17)
            for key in ("score", "per_class", "top1_interval"):
                assert ours[key] == theirs[key]
    assert (sslvit.embed(trained, sides[0], labels=table)["labels"] >= 0).sum() == 33


@pytest.mark.slow
def test_a_run_reads_a_table_and_refuses_to_resume_on_an_edited_one(sides, tmp_path):
    more = f"data.val={sides[1]}", f"data.labels={tmp_path / 't.csv'}", "train.report=true"
    settings = tiny(sides[0], tmp_path / "run", *more, "train.steps=3", recipe=FINETUNE)
    run = sslvit.train(FINETUNE, settings)
    assert (len(losses(run)), json.loads((run / "val.json").read_text())["samples"]) == (3, 33)
    page = (run / "report.html").read_text()
    assert all(title in page for title in ("By class", "Confusion", "Worst mistakes"))
    assert str(tmp_path) not in page
    table = tmp_path / "t.csv"
    table.write_text(table.read_text().replace("train0,a", "train0,b"))
    with pytest.raises(sslvit.InputError, match=r"data\.train holds other data"):
        sslvit.train(FINETUNE, settings)


def test_each_folder_may_have_its_own_table_or_its_own_classes(tmp_path):
    train, test = write(tmp_path / "train", ["1.png", "2.png"]), tmp_path / "test"
    write(test, ["3.png", "4.png"], 1)
    (tmp_path / "a.csv").write_text("file,grade\n1.png,3\n2.png,4")  # which names no test image
    (tmp_path / "b.csv").write_text("file,grade\n3.png,4\n4.png,3")
    tables = [tmp_path / "a.csv", tmp_path / "b.csv"]
    assert list(map(labels_of, attached(train, test, labels=tables))) == [["3", "4"], ["4", "3"]]
    sorted_out = write(tmp_path / "sorted", ["3/x.png", "4/y.png"])
    assert labels_of(attached(train, sorted_out, labels=tables[0])[1]) == ["3", "4"]
    with pytest.raises(sslvit.InputError, match=r"No column of .*a\.csv names the images"):
        attached(train, test, labels=tables[0])
    (tmp_path / "b.csv").write_text("file,grade\n1.png,4")
    with pytest.raises(sslvit.InputError, match=r"calls 1\.png 4, and an earlier table 3"):
        attached(train, labels=tables)


def test_a_row_never_labels_two_different_images(tmp_path):
    names = ["1.png", "2.png"]
    sides = write(tmp_path / "train", names), write(tmp_path / "test", names, 1)
    (table := tmp_path / "t.csv").write_text("1.png,a\n2.png,b")
    with pytest.raises(sslvit.InputError, match=r"Line 1 of .* fits 1\.png in both"):
        attached(*sides, labels=table)
    table.write_text("train/1.png,a\ntrain/2.png,b\ntest/1.png,b\ntest/2.png,a")
    assert list(map(labels_of, attached(*sides, labels=table))) == [["a", "b"], ["b", "a"]]


@pytest.mark.parametrize("inner", ["", "images/"])
def test_the_rows_of_train_never_label_test_but_do_label_images_taken_from_train(tmp_path, inner):
    names = ["1.png", "2.png"]
    train = write(tmp_path / f"Train/{inner}", names)
    test = write(tmp_path / f"test/{inner}", names, 1)
    (table := tmp_path / "t.csv").write_text(f"Train/{inner}1.png,a\nTrain/{inner}2.png,b")
    with pytest.raises(sslvit.InputError, match="names the images"):
        attached(test, labels=table)
    val = shutil.copytree(train, tmp_path / f"val/{inner}")
    assert labels_of(*attached(val, labels=table)) == ["a", "b"]


def test_two_tables_share_their_groups_and_spellings_and_keep_to_their_folders(tmp_path):
    names = ["1.png", "2.png", "3.png"]
    sides = write(tmp_path / "train", names), write(tmp_path / "test", names, 1)
    rows = {"train": ["p1,Cat", "p1,Dog", "p2,Cat"], "test": ["P1,dog", "p3,cat", "p4,cat"]}
    for side, cells in rows.items():
        lines = [f"{side}/{name},{rest}" for name, rest in zip(names, cells, strict=True)]
        (tmp_path / f"{side}.csv").write_text("\n".join(["file,patient,label", *lines]))
    _, test = attached(*sides, labels=[tmp_path / "test.csv", tmp_path / "train.csv"])
    assert (labels_of(test), test.groups()) == (["Dog", "Cat", "Cat"], ["p1", "p3", "p4"])


def test_metadata_gives_no_labels_by_a_guess(tmp_path):
    folder = write(tmp_path, ["cat/1.png", "cat/2.png", "dog/3.png"])
    rows = "cat/1.png,p1,A", "cat/2.png,p1,B", "dog/3.png,p2,A"
    (folder / "metadata.csv").write_text("\n".join(["file_name,patient,scanner", *rows]))
    for flags in ({"group_column": "patient"}, {"task": "class"}):
        assert labels_of(attached(folder, **flags)[0]) == ["cat", "cat", "dog"]


@pytest.mark.parametrize(
    "splits", [("Training", "Testing"), ("train", "valid", "test"), ("seg_train", "seg_test", "x")]
)
def test_splits_are_never_classes(trained, tmp_path, splits):
    for seed, name in enumerate(splits):
        write_images(tmp_path / "all" / name, {"ash": 2, "elm": 2}, seed)
    data, message = tmp_path / "all", f"are splits, and not classes.*{splits[0]}"
    with pytest.raises(sslvit.InputError, match=message):
        sslvit.pack(data, tmp_path / "out")
    with pytest.raises(sslvit.InputError, match=message):
        sslvit.score_knn(trained, data)
    assert "labels" not in sslvit.embed(trained, data)


def test_a_train_among_vehicles_is_a_class(tmp_path):
    classes = ["bus", "car", "test tube", "tram", "train"]
    assert open_data(write_images(tmp_path, dict.fromkeys(classes, 1))).classes == sorted(classes)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        *((name, TREES) for name in ("upload.csv", "upload_min.json", "local_files.csv")),
        *((f"several_choices{end}", TAGS) for end in (".csv", "_min.json", "_plain_names.csv")),
    ],
)
def test_label_studio_exports(tmp_path, name, expected):
    data = shared("hard-inputs-2") / "label_studio"
    sslvit.pack(data / "images", tmp_path / "out", labels=data / name)
    assert labels_of(open_data(tmp_path / "out")) == expected
    assert labels_of(attached(data / "images", labels=data / name)[0]) == expected


def test_label_studios_full_json_with_a_name_that_the_upload_changed(tmp_path):
    def task(name, *choices):
        done = [{"result": [{"from_name": "kind", "value": {"choices": [c]}}]} for c in choices]
        return {"id": 1, "data": {"image": f"/data/upload/1/0a1b2c3d-{name}"}, "annotations": done}

    folder = write(tmp_path / "images", ["a (1).png", "b.png", "c.png"])
    tasks = [task("a_1.png", "elm", "ash"), task("b.png", "elm"), task("c.png")]
    (tmp_path / "t.json").write_text(json.dumps(tasks))
    assert labels_of(attached(folder, labels=tmp_path / "t.json")[0]) == ["ash", "elm", None]


def test_a_folders_own_metadata_is_read_if_it_has_labels(tmp_path, capsys):
    data = shutil.copytree(shared("hard-inputs-2") / "metadata_csv", tmp_path / "data")
    sslvit.pack(data, tmp_path / "out")
    assert labels_of(open_data(tmp_path / "out")) == labels_of(attached(data)[0]) == TREES
    (data / "metadata.csv").write_text("file_name,text\nimages/p0.png,a tree by a lake")
    assert attached(data)[0].classes == ["images"]
    assert "metadata.csv is not used" in capsys.readouterr().err


def test_a_name_in_two_letter_cases_is_refused_for_that_cause(tmp_path):
    folder, table = write(tmp_path / "images", ["a.png", "b.png", "c.png"]), tmp_path / "t.csv"
    table.write_text("file,label\na.png,x\nA.PNG,y")
    with pytest.raises(sslvit.InputError, match=r"a\.png, A\.PNG differ only in letter case"):
        attached(folder, labels=table)
    table.write_text("file,label\na.png,Red;round\nb.png,red\nc.png,ROUND")
    assert attached(folder, labels=table)[0].targets().counts().tolist() == [2, 2]


def test_an_archive_is_to_be_unpacked(tmp_path):
    (tmp_path / "in").mkdir()
    with zipfile.ZipFile(tmp_path / "in/photos.zip", "w") as archive:
        archive.writestr("ash/0.png", picture(0))
    for src in (tmp_path / "in", tmp_path / "in/photos.zip"):
        with pytest.raises(sslvit.InputError, match=r"photos\.zip.*Unpack"):
            sslvit.pack(src, tmp_path / "out")
