import shutil

import numpy as np
import pytest
from PIL import Image

import sslvit
from sslvit.data.sources.opening import open_data
from sslvit.evaluation import splits
from sslvit.tasks.tags import Tags
from support import checks, contents, labelled, picture, tiny, write_images


@pytest.fixture(scope="module")
def patients(tmp_path_factory):
    """Each patient has a look of their own, and a label by the toss of a coin."""
    root, rng = tmp_path_factory.mktemp("patients"), np.random.default_rng(0)
    (root / "images").mkdir()
    rows = []
    for patient in range(60):
        look = rng.integers(30, 220, (4, 4, 3))
        for scan in range(5):
            pixels = (look + rng.integers(-25, 25, look.shape)).astype(np.uint8)
            Image.fromarray(pixels).resize((16, 16)).save(root / f"images/{patient}-{scan}.png")
            rows.append((f"{patient}-{scan}.png", ("well", "ill")[patient % 2], f"p{patient}"))
    for name, columns in (("grouped", 3), ("ungrouped", 2)):
        lines = [",".join(row[:columns]) for row in [("file", "label", "who"), *rows]]
        (root / "labels.csv").write_text("\n".join(lines))
        group = "who" if columns == 3 else None
        sslvit.pack(root / "images", root / name, labels=root / "labels.csv", group_column=group)
    return root


def test_where_the_patient_gives_the_label_away_only_the_grouped_score_is_at_chance(
    trained, patients
):
    grouped, ungrouped = (
        sslvit.score_knn(trained, patients / name, k=3, pool="mean")
        for name in ("grouped", "ungrouped")
    )
    assert (grouped["folds"], grouped["groups"], grouped["samples"]) == (5, 60, 300)
    assert grouped["top1_interval"][0] < 50 < grouped["top1_interval"][1]
    assert ungrouped["top1_interval"][0] > max(70, grouped["top1_interval"][1])
    probed = sslvit.score_probe(trained, patients / "grouped", pool="mean")
    assert probed["top1_interval"][0] < 50 < probed["top1_interval"][1]
    assert probed["held_out_top1"] < 68  # the tuning does not meet a patient twice either


def test_a_runs_checks_hold_out_the_whole_group(trained, patients, tmp_path):
    def start(name):
        more = [f"backbone.weights={trained}", "backbone.pool=mean", "train.steps=1"]
        more.append(f"data.labelled={patients / name}")
        return checks(sslvit.train("cifar/mae_vit", tiny(patients / name, tmp_path / name, *more)))[
            0
        ]

    assert start("grouped")["knn"] < 64 < start("ungrouped")["knn"]


def test_a_split_keeps_patients_whole_and_loses_nothing(trained, patients, tmp_path, capsys):
    train, val = map(open_data, sslvit.split(patients / "grouped", tmp_path / "a", val=0.3))
    assert not set(train.groups()) & set(val.groups())
    assert contents(train) | contents(val) == contents(open_data(patients / "grouped"))
    assert np.bincount(val.labels()).tolist() == pytest.approx([45, 45], abs=10)
    again, other = (
        open_data(sslvit.split(patients / "grouped", tmp_path / str(seed), val=0.3, seed=seed)[1])
        for seed in (0, 1)
    )
    assert again.keys() == val.keys() != other.keys()

    assert sslvit.score_knn(trained, tmp_path / "a/train", tmp_path / "a/val")["groups"] == 18
    shared = set(train.groups()) & set(other.groups())
    mixed = sslvit.score_knn(trained, tmp_path / "a/train", tmp_path / "1/val")
    assert (mixed["leaks"]["groups"], mixed["groups"]) == (sorted(shared), 18 - len(shared))
    assert f"{5 * len(shared)} of the 90 images in" in capsys.readouterr().out


def test_copies_stay_on_one_side_however_the_data_is_stored(trained, tmp_path):
    data = write_images(tmp_path / "data", {"ant": 15, "bee": 15})
    for path in list(data.rglob("*.png")):
        Image.open(path).resize((64, 64)).save(path.with_suffix(".jpg"), quality=98)
    sslvit.pack(data, tmp_path / "packed")
    sides = [
        sorted(open_data(sslvit.split(each, tmp_path / f"{each.name}-split")[1]).keys())
        for each in (data, tmp_path / "packed")
    ]
    assert sides[0] == sides[1]
    assert (len(sides[0]), len({key[:-4] for key in sides[0]})) == (12, 6)
    listed = (tmp_path / "data-split/duplicates.csv").read_text().splitlines()
    assert (listed[0], len(listed), listed[1]) == ("key,other", 31, "ant/0.png,ant/0.jpg")
    result = sslvit.score_knn(trained, data, k=1)
    assert result["groups"] == 30
    assert result["top1"] < 90


def test_what_cannot_be_split_is_refused(trained, images, tmp_path):
    for name in "ab":
        (tmp_path / "one" / name).mkdir(parents=True)
        (tmp_path / "one" / name / "0.png").write_bytes(picture(0))
    with pytest.raises(sslvit.InputError, match="all one group or one picture"):
        sslvit.score_knn(trained, tmp_path / "one")
    with pytest.raises(sslvit.InputError, match="Nothing in"):
        sslvit.split(tmp_path / "one", tmp_path / "out")
    with pytest.raises(sslvit.InputError, match=r"such as 0\.2"):
        sslvit.split(images, tmp_path / "out", val=20)
    with pytest.raises(sslvit.InputError, match="already exists"):
        sslvit.split(images, shutil.copytree(images, tmp_path / "taken"))
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("seed", range(40))
def test_no_fold_or_split_cuts_a_group_or_takes_a_whole_class(seed):
    rng = np.random.default_rng(seed)
    count = rng.integers(4, 200)
    strata, groups = rng.integers(0, rng.integers(2, 30), count), rng.permutation(count)
    groups = groups // rng.integers(1, count // 2)
    val = splits.held_out(strata, groups, rng.uniform(0.02, 0.9))
    for sides in (splits.folds(strata, groups), val):
        assert all(len(set(sides[groups == group])) == 1 for group in groups)
    assert set(strata[~val]) == set(strata)
    tuning = splits.for_tuning(labelled(strata, groups), enough=5000)
    assert all(set(strata[tuning != fold]) == set(strata) for fold in range(tuning.max() + 1))


@pytest.mark.parametrize("share", [0.003, 0.05, 0.15, 0.2, 0.33, 0.5, 0.9])
def test_a_split_is_of_the_share_asked_for_in_each_class(share):
    strata = np.arange(6000) % 3
    val = splits.held_out(strata, np.arange(6000), share)
    assert np.bincount(strata[val]) == pytest.approx([2000 * share] * 3, rel=0.06, abs=1)


@pytest.mark.parametrize("seed", range(20))
def test_twenty_patients_with_tags_of_their_own_are_split_as_asked(seed):
    rng = np.random.default_rng(seed)
    groups = np.repeat(rng.permutation(20), rng.integers(3, 12, 20))
    strata = rng.integers(0, rng.choice([8, 16, 1000]), 20)[groups]  # each one's rarest tag
    val = splits.held_out(strata, groups, 0.2, whole_strata=True)
    assert val.mean() == pytest.approx(0.2, abs=0.03)
    assert not set(groups[val]) & set(groups[~val])


def test_one_huge_group_is_not_taken_for_a_fifth():
    groups = np.concatenate([np.zeros(300, int), 1 + np.arange(200) // 5])
    assert splits.held_out(np.arange(500) % 2, groups, 0.2).mean() == pytest.approx(0.2, abs=0.021)


def test_classes_that_are_smaller_than_the_number_of_folds_stay_in_proportion():
    groups = np.random.default_rng(0).permutation(200)
    folds = splits.folds(np.arange(200) // 2, groups)
    assert (np.bincount(folds).tolist(), (folds[::2] == folds[1::2]).sum()) == ([40] * 5, 0)
    strata = np.arange(150) // 15
    val = splits.held_out(strata, groups[:150], 0.15)
    assert set(np.bincount(strata[val], minlength=10)) == {2, 3}


@pytest.mark.slow
def test_a_class_of_one_image_is_learned_and_not_scored(trained, tmp_path, capsys):
    data = write_images(tmp_path / "data", {"ant": 9, "bee": 9, "cat": 1})
    result = sslvit.score_probe(trained, data, save=tmp_path / "probe")
    assert (result["samples"], list(result["per_class"])) == (18, ["ant", "bee"])
    assert "label cat, so 1 images are always learned from" in capsys.readouterr().out
    assert list(sslvit.predict(tmp_path / "probe", data, probabilities=True)[0][3])[-1] == "cat"
    assert sslvit.compare([trained], data)["samples"] == 18


def test_the_only_group_with_some_tag_is_never_held_out():
    tags = [[tag in own for tag in "abc"] for own in ("", "a", "ab", "a", "ac", "ac")]
    folds = splits.for_scoring(labelled(tags, [0, 1, 2, 2, 3, 4], Tags("abc")))
    assert np.flatnonzero(folds == splits.NEVER).tolist() == [2, 3]
