import numpy as np
import pytest
import timm
from PIL import Image
from sklearn.metrics import average_precision_score, roc_auc_score
from sklearn.neighbors import KNeighborsClassifier

import sslvit
from sslvit.api import scoring
from sslvit.data.sources.opening import open_data
from sslvit.runtime.run_folder import RunFolder
from support import checks, metrics, tiny

TAGS = ["blue", "green", "red"]


@pytest.fixture(scope="module")
def tagged(tmp_path_factory):
    """A tag brightens its channel. Train has no image with all three, and val has."""
    root, rng = tmp_path_factory.mktemp("tagged"), np.random.default_rng(0)
    for side, count, sets in (("train", 70, 7), ("val", 48, 8)):
        (root / f"{side}-images").mkdir()
        rows = ["file,tags"]
        for i in range(count):
            has = (i % sets >> np.arange(3)) & 1
            pixels = rng.integers(0, 200, (4, 4, 3)) + 45 * has[::-1]
            Image.fromarray(pixels.astype(np.uint8)).resize((20, 20)).save(
                root / f"{side}-images/{i}.png"
            )
            rows.append(f"{i}.png," + "|".join(np.array(TAGS)[has > 0]))
        (root / "tags.csv").write_text("\n".join(rows))
        sslvit.pack(
            root / f"{side}-images", root / side, labels=root / "tags.csv", multi_label=True
        )
    return root / "train", root / "val"


def by_scikit_learn(model, val, truth):
    rows = sslvit.predict(model, val, probabilities=True, precision="fp32")
    for _, answer, confidence, each in rows:
        assert set(answer.split("|")) - {""} == {tag for tag, p in each.items() if p >= 0.5}
        assert confidence == max(each.values())
    scores = np.array([[row[3][tag] for tag in TAGS] for row in rows])
    return 100 * average_precision_score(truth, scores), 100 * roc_auc_score(truth, scores)


def test_knn_equals_scikit_learns(trained, tagged):
    bank, queries = (sslvit.embed(trained, data, precision="fp32") for data in tagged)
    assert (bank["classes"].tolist(), queries["labels"].shape) == (TAGS, (48, 3))
    vote = KNeighborsClassifier(50, metric="cosine", weights=lambda d: np.exp(-d / 0.07))
    votes = vote.fit(bank["features"], bank["labels"]).predict_proba(queries["features"])
    truth, scores = queries["labels"], np.array(votes)[..., 1].T
    result = sslvit.score_knn(trained, *tagged, k=50, precision="fp32")
    assert (result["metric"], result["classes"]) == ("map", 3)
    assert result["score"] == pytest.approx(100 * average_precision_score(truth, scores), abs=0.1)
    assert result["auroc"] == pytest.approx(100 * roc_auc_score(truth, scores), abs=0.1)


def test_a_saved_probe_gives_its_score_through_predict_and_timm(trained, tagged, tmp_path):
    result = sslvit.score_probe(trained, *tagged, save=tmp_path / "model", precision="fp32")
    assert result["map_interval"][0] > result["chance"] == 50
    truth = sslvit.embed(trained, tagged[1])["labels"]
    expected = pytest.approx((result["map"], result["auroc"]), abs=0.1)
    sslvit.export(tmp_path / "model", tmp_path / "export")
    assert by_scikit_learn(tmp_path / "export", tagged[1], truth) == expected

    image = tagged[1].with_name("val-images") / "3.png"
    net = timm.create_model(f"local-dir:{tmp_path / 'export'}", pretrained=True).eval()
    theirs = net(sslvit.load(tmp_path / "model")[1](image)[None]).sigmoid()[0].tolist()
    ((*_, ours),) = sslvit.predict(tmp_path / "model", image, probabilities=True, precision="fp32")
    assert list(ours.values()) == pytest.approx(theirs, abs=1e-4)


@pytest.mark.parametrize("recipe", ["finetune/few_labels", "finetune/vit_b"])
def test_fine_tuning_validates_by_map(trained, tagged, tmp_path, recipe):
    train, val = tagged
    more = [f"data.val={val}", f"backbone.weights={trained}", f"train.report={'few' in recipe}"]
    run = RunFolder(sslvit.train(recipe, tiny(train, tmp_path, *more, recipe=recipe)))
    score, truth = run.best_checkpoint().score, sslvit.embed(trained, val)["labels"]
    assert score["map"] >= max(line.get("val_map", 0) for line in metrics(tmp_path)) > 50
    assert by_scikit_learn(tmp_path, val, truth) == pytest.approx(
        (score["map"], score["auroc"]), abs=0.1
    )
    assert "few" not in recipe or "mAP on the val images" in run.report.read_text()


def test_compare_checks_and_split_take_tags(trained, tagged, images, tmp_path):
    train, val = tagged
    assert "mAP in percent" in scoring.compare([trained], train, val).describe()
    more = [f"data.val={val}", f"backbone.weights={trained}", "train.steps=2"]
    start = checks(sslvit.train("cifar/mae_vit", tiny(train, tmp_path / "run", *more)))[0]
    assert (start["metric"], start["classes"], start["chance"]) == (
        "map",
        3,
        pytest.approx(300 / 7),
    )
    assert len(open_data(sslvit.split(train, tmp_path / "split")[1])) == 14
    with pytest.raises(sslvit.InputError, match="labelled for tags"):
        sslvit.score_knn(trained, train, images)
