import shutil

import numpy as np
import pytest
import torch
from sklearn.metrics import accuracy_score, balanced_accuracy_score

import sslvit
from jobs.test_fit import table, tinted, weights, winner
from ranks import Ranks
from sslvit.data.sources.opening import open_data
from sslvit.evaluation.labels import labelled
from sslvit.features import graph
from sslvit.interchange.tensors import read_tensors
from sslvit.jobs.fit import heads, pool, runner
from sslvit.jobs.result import HEAD, MethodTest, Outcome
from sslvit.training.trainer import Trainer
from support import Killed, on_cpu_only, text_of

pytestmark = pytest.mark.usefixtures("untimed")
NAMES = np.array(["a", "b", "c"])


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """300 images of 30 patients. The first 24 have a label, and so have the 30 of val/."""
    root, classes = tmp_path_factory.mktemp("pool"), np.arange(300) % 3
    files = tinted(root / "images", np.eye(3)[classes])
    others = tinted(root / "val", np.eye(3)[classes[:30]], seed=1)
    names = [*NAMES[classes[:24]], *[""] * 276, *NAMES[classes[:30]]]
    patients = [f"p{i // 3 % 30}" for i in range(300)] + ["p29"] * 15 + ["new"] * 15
    table(root / "t.csv", "file,label,patient", files + others, names, patients)
    return root, dict(zip(files, patients, strict=False))


def fit(root, start, out, **more):
    options = {"labels": root / "t.csv", "start": start, "image_size": 16, "out": out}
    return sslvit.fit(more.pop("data", root / "images"), **options | more)


@pytest.mark.slow
def test_no_run_sees_the_patients_that_score_it(data, start, runs, tmp_path):
    root, patient = data
    result = fit(root, start, tmp_path)
    alone, taught = runs[:4], runs[4:]
    everything = alone[-1][1]
    assert len(taught) == 4
    for (_, labels), (config, seen) in zip(alone, taught, strict=True):
        held = {patient[key] for key in everything - labels}
        assert seen & everything == labels
        assert len(seen) > 150
        assert not held & {patient[key] for key in seen}
        assert config.objective.head == "kept"

    *_, before, after = result["models"]
    assert (before["model"], after["model"]) == ("finetuned", "selftrained")
    gain = result["pool"]
    assert (gain["images"], gain["alone"], gain["with_pool"]) == (
        276,
        before["score"],
        after["score"],
    )
    assert f"Self-training on {gain['learned']} unlabelled images took" in text_of(result)
    assert not (tmp_path / "folds").exists()

    pseudo = read_tensors(tmp_path / "pool/all.safetensors")
    keys = np.array(open_data(root / "images").keys())[pseudo["samples"]]
    truth = [int(key[2:-4]) % 3 for key in keys]
    assert pseudo["probabilities"].argmax(dim=1).tolist() == truth


@pytest.mark.slow
def test_val_stays_out_of_the_pool_and_a_later_one_is_not_scored_on_it(data, start, runs, tmp_path):
    root, patient = data
    images, out = shutil.copytree(root / "images", tmp_path / "images"), tmp_path / "out"
    shutil.copy(root / "val/1-20.png", images / "copy.png")
    result = fit(root, start, out, data=images, val=root / "val")
    seen = set().union(*(keys for _, keys in runs))
    assert "copy.png" not in seen
    assert "p29" not in {patient[key] for key in seen}
    keys, answers, _ = zip(*sslvit.predict(out / "selftrained", root / "val"), strict=True)
    right = accuracy_score([NAMES[int(key[2:-4]) % 3] for key in keys], answers)
    assert result["pool"]["with_pool"] == pytest.approx(100 * right)

    later = shutil.copytree(root / "val", tmp_path / "later")
    shutil.copy(images / "0-200.png", later / "1-20.png")
    runs.clear()
    proof = fit(root, start, out, data=images, val=later)["proof"]
    assert (proof["samples"], proof["left_out"], runs) == (29, 1, [])


@pytest.mark.slow
def test_the_table_names_the_pools_patients_beside_a_labelled_folder(data, start, runs, tmp_path):
    root, patient = data
    images, known = shutil.copytree(root / "images", tmp_path / "images"), tmp_path / "labelled"
    known.mkdir()
    for i in range(24):
        shutil.move(images / f"0-{i}.png", known)
    fit(root, start, tmp_path / "out", data=images, labelled=known, val=root / "val")
    assert len(runs[-1][1]) > 200
    assert "p29" not in {patient[key] for key in runs[-1][1]}


@pytest.mark.slow
def test_a_pool_that_does_harm_is_not_handed_over(data, start, tmp_path, monkeypatch):
    held_out_logits = heads.held_out_logits

    def spoiled(checkpoints, labels, extractor):
        right = labels.train.task.targets(labels.held_out.labels)
        assert held_out_logits(checkpoints, labels, extractor).shape == right.shape
        return right.roll(int("pool-" in str(checkpoints[0].parents[1].name)), dims=1)

    monkeypatch.setattr(heads, "held_out_logits", spoiled)
    result = fit(data[0], start, tmp_path)
    assert (result["pool"]["kept"], winner(result)["model"]) == (False, "finetuned")
    assert result["tests"]["head"]["trained"] == 100
    torch.testing.assert_close(weights(tmp_path / "model"), weights(tmp_path / "finetuned"))
    assert "That is likely harm" in text_of(result)


@pytest.mark.slow
@pytest.mark.parametrize(("val", "handed_over"), [(None, "selftrained"), ("val", "probe")])
def test_only_val_can_show_that_a_probe_is_likely_better_than_self_training(
    data, start, tmp_path, monkeypatch, val, handed_over
):
    trails = Outcome(verdict="cannot tell", tests={HEAD: MethodTest(80, 84, 0.16, -1.4)})
    monkeypatch.setattr(runner, "judge", lambda *_: trails)
    result = fit(data[0], start, tmp_path, val=val and data[0] / val)
    assert (result["pool"]["kept"], result["winner"]) == (True, handed_over)


@pytest.mark.slow
@on_cpu_only
def test_a_job_that_is_killed_in_self_training_ends_as_a_whole_one(
    data, start, tmp_path, monkeypatch
):
    whole, step = fit(data[0], start, tmp_path / "whole"), Trainer.step

    def killed(self, *arguments):
        if (tmp_path / "broken/pool/fold-3.safetensors").exists():
            raise Killed
        return step(self, *arguments)

    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(Trainer, "step", killed)
        fit(data[0], start, tmp_path / "broken")
    (tmp_path / "broken").rename(tmp_path / "moved")
    assert fit(data[0], start, tmp_path / "moved") | {"minutes": 0} == whole | {"minutes": 0}
    models = (weights(tmp_path / out / "selftrained") for out in ("whole", "moved"))
    torch.testing.assert_close(*models, rtol=0, atol=0)


@pytest.mark.slow
def test_two_ranks_self_train_beside_another_labelled_folder(data, start, images, tmp_path):
    prelude = "from sslvit.run import budget; budget.fit_to_minutes = lambda *_: 2"
    words = ["fit", data[0] / "images", "--labelled", images, "--from", start, "--image-size", 16]
    said = Ranks(2, *words, "--out", tmp_path, prelude=prelude).end()
    assert said.count("Run 4 of 4: self-training") == said.count("Self-training on") == 1


def test_labels_fill_clusters_of_any_size_and_leave_out_a_foreign_one():
    sizes, generator = [900, 100, 40, 200], torch.manual_seed(0)
    truth = torch.cat(
        [torch.arange(3).repeat(2), torch.arange(4).repeat_interleave(torch.tensor(sizes))]
    )
    features = 8 * torch.eye(16)[truth] + torch.randn(len(truth), 16, generator=generator)
    logits = torch.randn(len(truth), 3, generator=generator)  # of a model that knows nothing
    found, is_reached = pool.spread_labels(graph.link(features), truth[:6], torch.ones(6), logits)
    is_known = truth[6:] < 3
    assert balanced_accuracy_score(truth[6:][is_known], found.argmax(dim=1)[is_known]) == 1
    assert is_reached[is_known].float().mean() > 0.97
    assert not is_reached[~is_known].any()
    torch.testing.assert_close(found[is_reached].sum(dim=1), torch.ones(int(is_reached.sum())))


def test_a_lopsided_pool_is_drawn_in_the_labels_shares(data, images):
    train, source = labelled(open_data(images)), open_data(data[0] / "images")
    guesses = torch.eye(3)[[0] * 290 + [1] * 10]  # and none of the third class
    drawn = pool.training_set(train, source, pool.PseudoLabels(torch.arange(300), guesses))
    classes, shares = drawn.targets().values.argmax(axis=1), train.targets.counts() / len(train)
    np.testing.assert_allclose(np.bincount(classes) / len(drawn), shares, atol=0.02)

    theirs = dict(zip(source.keys(), guesses.argmax(dim=1).tolist(), strict=True))
    theirs |= dict(zip(train.source.keys(), train.labels.tolist(), strict=True))
    assert set(train.source.keys()) <= set(drawn.keys())
    assert classes.tolist() == [theirs[key] for key in drawn.keys()]
    last = source.keys().index(drawn.keys()[-1])
    assert list(drawn.iterate([len(drawn) - 1, 0])) == [source.read(last), train.source.read(0)]
