import base64
import io
import shutil
from html.parser import HTMLParser

import numpy as np
import pytest
import torch
from PIL import Image

import sslvit
from ranks import Ranks
from sslvit import InputError
from sslvit.backbones.layers.patches import take_patches
from sslvit.run.report import page
from sslvit.runtime.run_folder import RunFolder
from support import batch_of, build, tiny, train_until, write_images


class Page(HTMLParser):
    def __init__(self, run):
        super().__init__()
        self.tags, self.sources, self.text = set(), [], ""
        self.feed((run / "report.html").read_text())

    def handle_starttag(self, tag, attributes):
        self.tags |= {tag, *(name for name, _ in attributes)}
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def reported(data, out, *more, recipe="cifar/mae_vit"):
    return tiny(data, out, "train.report=true", *more, recipe=recipe)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "setting", "expected"),
    [
        ("crossmae_vit_b", "backbone.channels=1", ["Reconstruction, given", "Attention"]),
        ("simmim_swin_b", "objective.norm_window=5", ["Reconstruction, given", "PCA"]),
        ("dinov2_vit_l", "backbone.image_size=[16,24]", ["A local view", "Teacher entropy"]),
        ("probe/dino", "seed=0", ["View", "Confusion"]),
    ],
)
def test_a_run_ends_with_a_page_that_needs_nothing_else(
    shards, tmp_path, recipe, setting, expected, unseen
):
    run = sslvit.train(
        recipe, reported(shards, tmp_path, f"data.val={unseen}", setting, recipe=recipe)
    )
    found = Page(run)
    for words in (*expected, "Nearest neighbours", "Images per second", "optim.lr", "finished"):
        assert words in found.text
    assert all(source.startswith("data:image/") for source in found.sources)
    pictures = [source for source in found.sources if "image/webp" in source]
    assert len(pictures) > 60
    assert np.ptp(Image.open(io.BytesIO(base64.b64decode(pictures[0].partition(",")[2])))) > 20


@pytest.mark.slow
def test_names_stay_text_and_the_command_needs_no_data(tmp_path):
    name = '<b onclick="x">{{7*7}} & $é$'
    data = write_images(tmp_path / "data", {name: 12, "plain": 12})
    recipe = "cifar/finetune_vit"
    more = f"data.val={data}", "data.keep_leaks=true"
    run = sslvit.train(recipe, reported(data, tmp_path / "run", *more, recipe=recipe))
    first = (run / "report.html").read_text()
    shutil.rmtree(data)
    (run / "report.html").unlink()
    Ranks(1, "report", run).end()
    found = Page(run)
    assert name in found.text.partition("Confusion")[2]
    assert not found.tags & {"b", "onclick", "script"}
    assert (run / "report.html").read_text().count("<img") == first.count("<img")


def test_a_live_run_is_reported_as_far_as_it_has_come(shards, tmp_path):
    train_until(2, "cifar/mae_vit", reported(shards, tmp_path))
    page.write(RunFolder(tmp_path))
    assert "no checkpoint yet" in Page(tmp_path).text
    train_until(6, "cifar/mae_vit", reported(shards, tmp_path))
    with (tmp_path / "metrics.jsonl").open("a") as log:
        log.write('{"step": 7, "lo')
    page.write(RunFolder(tmp_path))
    for words in ("step 6, 50% of the run", "As of step 4", "Reconstruction"):
        assert words in Page(tmp_path).text

    config = tmp_path / "config.yaml"  # a stranger's run must not get a module imported
    config.write_text(config.read_text().replace("name: mae", "name: absent.Objective"))
    page.write(RunFolder(tmp_path))
    assert "Nearest neighbours" in Page(tmp_path).text
    with pytest.raises(InputError, match="no run folder"):
        page.write(RunFolder(shards))


def test_a_run_that_fails_says_so_on_its_page(shards, tmp_path):
    with pytest.raises(sslvit.RunError, match="diverged"):
        sslvit.train("cifar/mae_vit", reported(shards, tmp_path, "optim.lr=1e30"))
    assert "Training diverged" in Page(tmp_path).text


def test_neither_a_long_strip_nor_broken_pictures_fail_a_run(tmp_path, monkeypatch, capsys):
    data = write_images(tmp_path / "data", {"": 9})
    Image.new("RGB", (17000, 20), "red").save(data / "strip.png")
    monkeypatch.setattr("sslvit.objectives.mae.MAE.pictures", lambda *_: 1 / 0)
    run = sslvit.train("cifar/mae_vit", reported(data, tmp_path / "run"))
    assert "ZeroDivisionError" in capsys.readouterr().err
    assert "among 10" in Page(run).text


@pytest.mark.parametrize("normalized", [True, False])
def test_a_perfect_prediction_is_shown_as_the_image_itself(normalized):
    mae = build("mae_vit_b", f"objective.normalize_pixels={normalized}")
    mae.predict = lambda images, _, masked: mae.target(images, masked)
    batch = batch_of(mae, 3)
    view, seen, rebuilt = mae.pictures(batch).values()
    assert torch.equal(mae.backbone.denormalize(rebuilt), batch["images"])
    hidden = take_patches(seen != view, 4, batch["shuffle"]).flatten(2).any(dim=2)
    assert hidden.tolist() == [[False] * 4 + [True] * 12] * 3


@pytest.mark.slow
def test_a_short_classifiers_page_is_about_its_best_step_and_enough_images(
    shards, tmp_path, unseen
):
    recipe, more = "cifar/finetune_vit", [f"data.val={unseen}", "train.validate_every=2"]
    run = RunFolder(sslvit.train(recipe, reported(shards, tmp_path, *more, recipe=recipe)))
    text, step = Page(run.path).text, run.best_checkpoint().step
    assert f"checkpoints/best, step {step}." in text
    assert f"among 53 images. As of step {step}." in text
    assert "teacher" not in text
