import re

from support import ROOT, execute, write_images


def test_the_results_script_scores_and_tunes_on_any_labelled_images(tmp_path):
    train = write_images(tmp_path / "train", {"ant": 20, "bee": 20})
    test = write_images(tmp_path / "test", {"ant": 4, "bee": 4}, seed=1)
    short = ["train.steps=2", "train.batch_size=4", "train.report=false", "train.trackers=[]"]
    options = ["--out", tmp_path / "runs", "--only", "dino_swin", "few_swin_pretrained"]
    said = execute(ROOT / "benchmarks" / "results.py", train, test, *options, "--set", *short)
    frozen, tuned = said.stdout.splitlines()[-2:]
    assert re.match(r"dino_swin: trained k-NN [\d.]+, probe [\d.]+; untrained k-NN", frozen)
    assert re.match(r"few_swin_pretrained: (held out [\d.]+ at a rate of [\d.]+; ){4}test", tuned)
