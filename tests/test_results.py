import re
import runpy
import sys

import numpy as np
import pytest

import sslvit
from support import CLASSES, ROOT, write_images


@pytest.mark.slow
def test_the_results_script_prints_the_scores_that_the_commands_give(tmp_path, monkeypatch, capsys):
    train = write_images(tmp_path / "train", dict.fromkeys(CLASSES, 14))
    test = write_images(tmp_path / "test", dict.fromkeys(CLASSES, 40), seed=1)
    runs = tmp_path / "runs"
    short = ["train.steps=6", "train.batch_size=4", "train.report=false", "train.trackers=[]"]
    short += ["backbone.width=8", "backbone.depth=[1,1]", "backbone.heads=[1,1]", "data.workers=0"]
    short.append("optim.lr_batch_size=1")  # so that six steps change the scores
    options = ["--out", runs, "--only", "dino_swin", "few_dino_swin_pretrained", "--set", *short]
    script = ROOT / "benchmarks" / "results.py"
    monkeypatch.setattr(sys, "argv", list(map(str, [script, train, test, *options])))
    runpy.run_path(str(script), run_name="__main__")
    frozen, tuned = capsys.readouterr().out.splitlines()[-2:]

    def scores(model):
        methods = sslvit.score_knn, sslvit.score_probe
        knn, probe = (score(model, train, test, crop=True) for score in methods)
        return f"k-NN {knn['top1']:.1f}, probe {probe['top1']:.1f}"

    still = [f"data.train={train}", f"output_dir={tmp_path / 'still'}", "train.steps=1"]
    untrained = sslvit.train("cifar/dino_swin", [*short, *still])  # warm-up starts from a rate of 0
    expected = f"dino_swin: trained {scores(runs / 'dino_swin')}; untrained {scores(untrained)}; "
    assert frozen.startswith(expected)

    tried = re.findall(r"held out ([\d.]+) at a rate of ([\d.]+); ", tuned)
    assert [rate for _, rate in tried] == ["0.001", "0.003", "0.01", "0.03"]
    _, rate = max((float(top1), rate) for top1, rate in tried)
    rows = sslvit.predict(runs / f"dino_swin_few_{rate}", test)
    top1 = 100 * np.mean([key.startswith(name) for key, name, _ in rows])
    assert float(re.search(r"; test ([\d.]+),", tuned)[1]) == pytest.approx(top1, abs=0.05)


def test_the_seeds_script_prints_the_knn_of_each_pooling(tmp_path, monkeypatch, capsys):
    train = write_images(tmp_path / "train", dict.fromkeys(CLASSES, 14))
    test = write_images(tmp_path / "test", dict.fromkeys(CLASSES, 40), seed=1)
    short = ["train.steps=2", "train.batch_size=4", "train.report=false", "train.trackers=[]"]
    short += ["backbone.width=12", "backbone.depth=1", "data.workers=0"]
    options = ["--out", tmp_path, "--seeds", 1, "--attention", "fp32", "--set", *short]
    script = ROOT / "benchmarks" / "seeds.py"
    monkeypatch.syspath_prepend(script.parent)
    monkeypatch.setattr(sys, "argv", list(map(str, [script, train, test, *options])))
    runpy.run_path(str(script), run_name="__main__")
    printed = capsys.readouterr().out.splitlines()[-1]

    run = tmp_path / "fp32_1"
    cls, mean = (
        sslvit.score_knn(run, train, test, pool=pool, crop=True)["top1"] for pool in ("cls", "mean")
    )
    assert printed == f"fp32_1: class token {cls:.1f}, mean patch {mean:.1f}"
