"""Saved probes and fine-tuning from few labels."""

import csv

import numpy as np
import pytest
import timm
import torch
from PIL import Image

import sslvit
from ranks import Ranks
from sslvit.evaluation import attentive_probe, linear_probe
from sslvit.evaluation.examples import Examples, PatchExamples
from sslvit.evaluation.mask_files import new_stem
from sslvit.features.row_file import RowFile
from sslvit.runtime.run_folder import RunFolder, read_state
from sslvit.tasks.base import calibration_error
from sslvit.tasks.classification import Classification
from support import CLASSES, labelled, tiny, train_until, write_images

FEW = "finetune/few_labels"


@pytest.fixture(scope="module")
def val(tmp_path_factory):
    return write_images(tmp_path_factory.mktemp("val"), dict.fromkeys(CLASSES, 15), seed=1)


def top1_and_ece(rows):
    hits = np.array([key.startswith(name) for key, name, *_ in rows])
    return 100 * hits.mean(), calibration_error(np.array([row[2] for row in rows]), hits)


@pytest.mark.slow
@pytest.mark.parametrize("head", ["linear", "attentive"])
def test_a_saved_probe_predicts_what_was_scored(trained, shards, val, tmp_path, monkeypatch, head):
    monkeypatch.setattr(attentive_probe, "_LEAST_STEPS", 40)
    result = sslvit.score_probe(
        trained, shards, val, head=head, save=tmp_path / "m", precision="fp32"
    )
    rows = sslvit.predict(tmp_path / "m", val, precision="fp32")
    assert top1_and_ece(rows) == pytest.approx((result["top1"], result["ece"]), abs=1e-3)
    with pytest.raises(sslvit.InputError, match="already exists"):
        sslvit.score_probe(trained, shards, val, save=tmp_path / "m")

    more = [f"backbone.weights={tmp_path / 'm'}", "train.steps=1"]
    tuned = sslvit.train(FEW, tiny(shards, tmp_path / "tuned", *more, recipe=FEW))
    assert timm.create_model(f"local-dir:{tuned}/checkpoints/last/backbone", pretrained=True)
    assert '"attentive": false' in (tuned / "checkpoints/last/backbone/config.json").read_text()


@pytest.mark.slow
def test_the_commands_go_from_labels_to_probabilities_and_an_export(trained, shards, val, tmp_path):
    model, table = tmp_path / "model", tmp_path / "out.csv"
    assert (
        "53 images (5 folds)"
        in Ranks(1, "probe", trained, "--train", shards, "--save", model).end()
    )
    for _ in range(2):  # it replaces its own output
        Ranks(1, "predict", model, val, table, "--probabilities", "--precision", "fp32").end()
    first = next(csv.DictReader(table.open()))
    assert list(first) == ["key", "class", "confidence", *CLASSES]

    sslvit.export(model, tmp_path / "export")
    net = timm.create_model(f"local-dir:{tmp_path / 'export'}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(net))
    expected = net(transform(Image.open(val / first["key"]))[None]).softmax(dim=1)[0].tolist()
    assert [float(first[name]) for name in CLASSES] == pytest.approx(expected, abs=1e-3)
    card = (tmp_path / "export/README.md").read_text()
    assert "from 53 labelled images" in card
    assert str(trained) not in card

    table.write_text("key,class,confidence,checked\na.png,ant,0.9,1\n")
    Ranks(1, "predict", model, val, table).end(2)


def test_attention_finds_the_one_patch_that_a_mean_drowns():
    torch.manual_seed(0)
    y, patches = torch.arange(600) % 4, torch.randn(600, 64, 16)
    patches[torch.arange(600), torch.randint(64, (600,))] += (
        3 * torch.eye(16)[y] + 5 * torch.eye(16)[9]
    )
    rows = RowFile.temporary(600, 64 * 16)
    rows.write(patches.flatten(1))
    dense = PatchExamples(labelled(y), features=rows, grid=(8, 8), pooled_width=0)
    pooled, train, val = (
        Examples(labelled(y), patches.mean(dim=1)),
        np.arange(400),
        np.arange(400, 600),
    )
    cpu = torch.device("cpu")
    attentive = attentive_probe.fit(dense.subset(train), cpu)
    (answers,) = attentive.predict(dense.subset(val))
    (of_mean,) = linear_probe.fit(pooled.subset(train), {"mean": slice(None)}, cpu).predict(
        pooled.subset(val)
    )
    assert (of_mean[:, 0] == y[val]).float().mean() < 0.5
    assert (answers[:, 0] == y[val]).float().mean() > 0.8


def test_attention_learns_a_few_images_in_a_few_steps(monkeypatch):
    torch.manual_seed(0)
    y, steps, smoothed = torch.arange(56) % 2, [], Classification.smooth
    monkeypatch.setattr(Classification, "smooth", lambda *a: steps.append(1) or smoothed(*a))
    rows = RowFile.temporary(56, 4 * 16)
    rows.write((torch.randn(56, 4, 16) + 4 * torch.eye(16)[y, None]).flatten(1))
    dense = PatchExamples(labelled(y), features=rows, grid=(2, 2), pooled_width=0)
    probe = attentive_probe.fit(dense.subset(np.arange(16)), torch.device("cpu"))
    (answers,) = probe.predict(dense.subset(np.arange(16, 56)))
    assert (answers[:, 0] == y[16:]).float().mean() > 0.9
    assert len(steps) <= 6 * 90 + 3  # of six fits, and three temperatures


def test_fine_tuning_starts_as_the_probe_and_keeps_it_if_it_loses(
    trained, shards, val, tmp_path, capsys
):
    more = [f"backbone.weights={trained}", f"data.val={val}", "backbone.pool=mean", "optim.lr=1"]
    overrides = tiny(shards, tmp_path, *more, recipe=FEW)
    train_until(2, FEW, overrides)
    run = RunFolder(sslvit.train(FEW, overrides))
    probe = sslvit.score_probe(trained, shards, val, pool="mean", precision="fp32")
    assert read_state(run.checkpoint(0))["score"]["top1"] == probe["top1"]
    assert top1_and_ece(sslvit.predict(tmp_path, val, precision="fp32"))[0] == probe["top1"]
    assert "has not beaten the linear probe" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize("validated", [True, False])
def test_a_timid_classifier_is_calibrated_also_in_its_export(tmp_path, validated):
    for i in range(60):
        (tmp_path / "data" / str(i % 6)).mkdir(parents=True, exist_ok=True)
        colour = [40 + 170 * ((i % 6 + 1) >> bit & 1) + i // 6 for bit in range(3)]
        Image.new("RGB", (16, 16), tuple(colour)).save(tmp_path / f"data/{i % 6}/{i}.png")
    data, recipe = tmp_path / "data", "finetune/vit_b"
    more = ["train.steps=30", "objective.rand_augment=null", "data.keep_leaks=true"]
    more += [f"data.val={data}"] * validated
    run = sslvit.train(recipe, tiny(data, tmp_path / "run", *more, recipe=recipe))
    sslvit.export(RunFolder(run).last, tmp_path / "export")
    for model in (RunFolder(run).last, tmp_path / "export"):
        top1, ece = top1_and_ece(sslvit.predict(model, data))
        assert (top1, ece < (0.05 if validated else 0.1)) == (100, True)  # 12 images prove less
    raw = timm.create_model(f"local-dir:{run}/checkpoints/last/backbone", pretrained=True).eval()
    assert raw(sslvit.load(run)[1](data / "0/0.png")[None]).softmax(dim=1).max() < 0.8


def test_no_predicted_mask_replaces_another():
    taken = set()
    assert len({new_stem(key, taken) for key in ("a.jpg", "a-2.jpg", "A.png", "../a.png")}) == 4
