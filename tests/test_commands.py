import json
import os
import re
import shutil
import sys
import zipfile

import numpy as np
import pytest
import timm

import sslvit
from sslvit import cli
from sslvit.runtime import hardware, yaml_config
from support import ON_CPU, ROOT, execute, launch, losses, shared, tiny


@pytest.fixture
def command(monkeypatch, capsys):
    def call(*words, status=0):
        monkeypatch.setattr(sys, "argv", ["sslvit", *map(str, words)])
        with pytest.raises(SystemExit) as ended:
            cli.main()
        assert ended.value.code == status
        return capsys.readouterr()

    return call


@pytest.mark.slow
def test_the_demo_learns_when_run_from_a_wheel_outside_the_checkout(tmp_path):
    execute("-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path, cwd=ROOT)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
    paths = os.pathsep.join(filter(None, [str(tmp_path / "site"), os.environ.get("PYTHONPATH")]))
    there = {"cwd": tmp_path, "env": {"PYTHONPATH": paths, "HF_HUB_OFFLINE": "1"}}
    listing = (
        "from sslvit.runtime.yaml_config import recipes\nfor x in recipes().values(): print(x)"
    )
    shipped = execute("-c", listing, **there).stdout.splitlines()
    assert shipped == [
        str(tmp_path / f"site/sslvit/configs/{n}.yaml") for n in yaml_config.recipes()
    ]

    done = execute("-m", "sslvit", "demo", **there)
    said = done.stdout
    assert "waits for data" not in said + done.stderr
    pixels, before, after = map(float, re.findall(r"^  \w.* ([\d.]+)%$", said, re.MULTILINE))
    assert after > max(pixels + 10, before + 25)
    assert timm.create_model(f"local-dir:{tmp_path}/sslvit-demo/export", pretrained=True)


@pytest.mark.slow
def test_the_main_command_trains_vit_b_on_photos_with_all_cores(tmp_path):
    overrides = [f"data.train={shared('photos')}", "train.steps=2", "train.batch_size=4"]
    overrides += ["train.log_every=1", "train.monitor_images=4"]
    recipe, env = ROOT / "configs" / "mae_vit_b.yaml", ON_CPU | {"OMP_NUM_THREADS": None}
    env["ACCELERATE_USE_CPU"] = None
    said = launch(
        1, "sslvit.pretrain", "--config", recipe, *overrides, cwd=tmp_path, env=env
    ).stdout
    assert "85.8M parameters" in said
    assert f"threads: {hardware.cores(physical=True)}" in said
    # Normalised patches have a variance of 1. Xavier's last layer adds 2 * 512 / (512 + 768).
    assert losses(tmp_path / "runs" / "mae_vit_b") == pytest.approx([1.8, 1.8], abs=0.1)
    shutil.rmtree(tmp_path / "runs")  # over a gigabyte


def test_from_a_folder_to_features_a_score_and_an_export(command, images, tmp_path):
    data, run, npz = tmp_path / "data", tmp_path / "run", tmp_path / "new" / "features.npz"
    assert "Packed 53 images" in command("pack", images, data).out
    command("pretrain", "--config", "mae_vit_b", *tiny(data, run))

    command("embed", run, data, npz, "--pool", "mean")
    arrays = np.load(npz, allow_pickle=False)
    assert arrays["features"].shape == (53, 32)
    assert all((images / key).is_file() for key in arrays["keys"])
    assert [key[:3] for key in arrays["keys"]] == arrays["classes"][arrays["labels"]].tolist()
    command("embed", run, images / "ant", npz)
    assert set(np.load(npz)) == {"features", "keys"}

    command("export", run, tmp_path / "out", "--format", "timm")
    flags = ["--train", data, "--val", images, "--k", 1, "--k", 3, "--json", tmp_path / "knn.json"]
    assert (
        "k=3" in command("knn", tmp_path / "out", *flags, "--keep-leaks", "--precision", "fp32").out
    )
    result = json.loads((tmp_path / "knn.json").read_text())
    assert (result["top1"], result["samples"]) == (100, 53)  # each image finds itself


def test_without_data_the_main_command_says_how_to_pack_some(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    said = command("pretrain", "--config", "configs/mae_vit_b.yaml", status=2).err
    assert "sslvit pack IMAGE_FOLDER data/train" in said
    assert "data.train" in said
    assert os.listdir(tmp_path) == []  # noqa: PTH208


def test_a_bad_output_is_refused_before_any_work(command, tmp_path):
    assert "is a folder" in command("embed", "no-model", "no-data", tmp_path, status=2).err
    (tmp_path / "0.tar").write_bytes(b"precious")
    assert "not replaced" in command("embed", "model", "data", tmp_path / "0.tar", status=2).err


def test_an_output_replaces_only_an_earlier_one_of_its_kind(command, shards, tmp_path):
    recipe = "cifar/finetune_vit"
    run = sslvit.train(recipe, tiny(shards, tmp_path / "run", "train.steps=1", recipe=recipe))
    np.savez(tmp_path / "mine.npz", features=np.ones(1), notes=np.ones(1))
    (tmp_path / "mine.csv").write_text("file,label\na.png,cat\n")
    (tmp_path / "mine.json").write_text('{"samples": 3}')
    commands = {
        ".npz": ["embed", run, shards],
        ".csv": ["predict", run, shards],
        ".json": ["knn", run, "--train", shards, "--json"],
    }
    for suffix, words in commands.items():
        before = (mine := tmp_path / f"mine{suffix}").read_bytes()
        assert "not replaced" in command(*words, mine, status=2).err
        assert mine.read_bytes() == before
        for _ in range(2):
            command(*words, run / f"output{suffix}")
    table = run / "output.csv"
    table.write_bytes(corrected := re.sub(rb",(ant|bee|cat),", b",dog,", table.read_bytes()))
    assert "has changed since" in command(*commands[".csv"], table, status=2).err
    assert table.read_bytes() == corrected
    (tmp_path / "link.json").symlink_to(run / "run.json")
    for part in ("run.json", "val.json", "checkpoints/last/checkpoint.json", "../link.json"):
        assert "is part of the run" in command(*commands[".json"], run / part, status=2).err


def test_the_version_is_shown(command):
    assert re.fullmatch(r"sslvit \d+\.\d+\.\d+\n", command("--version").out)


def test_a_pattern_that_the_shell_expanded_is_refused(command):
    words = [f"data.train=s/{i}.tar" for i in range(3)]
    assert "Quote the pattern" in command("pretrain", "--config", "mae_vit_b", *words, status=2).err


@pytest.mark.parametrize("name", ["pretrain", "finetune"])
@pytest.mark.parametrize("words", [["--data.train", "x"], ["--epochs=3"], ["--dryrun"]])
def test_a_setting_typed_as_a_flag_is_shown_the_right_form(command, name, words):
    said = command(name, *words, "--config", "mae_vit_b", status=2).err
    assert words[0] in said
    assert "key=value" in said


def test_an_export_named_like_a_file_is_refused(command, tmp_path):
    assert "--format" in command("export", "model", tmp_path / "model.ONNX", status=2).err


def test_a_folder_of_models_is_told_from_a_model(command, images, tmp_path):
    runs, out = tmp_path / "runs", tmp_path / "out"
    (runs / "notes").mkdir(parents=True)
    assert "Give a run folder" in command("export", runs, out, status=2).err
    command("pretrain", "--config", "mae_vit_b", *tiny(images, runs / "a", "train.steps=1"))
    assert f"in it: {runs / 'a'}." in command("export", runs, out, status=2).err
    assert "step-00000001" in command("export", runs / "a" / "checkpoints", out, status=2).err


def test_frozen_imports_are_released_at_exit_or_triton_would_report_leaks():
    script = """
import atexit, gc, sys
atexit.register(lambda: print(gc.get_freeze_count()))
from sslvit.cli.options import quick_imports
with quick_imports():
    sys.modules["triton"] = sys
"""
    assert execute("-c", script).stdout == "0\n"


def test_help_imports_nothing_heavy():
    done = execute("-X", "importtime", "-m", "sslvit", "--help")
    assert "pretrain" in done.stdout
    assert not re.search(r"\| +(torch|numpy|omegaconf|PIL)$", done.stderr, re.MULTILINE)


def test_pack_and_embed_import_no_slow_library_that_they_do_not_need():
    code = "import sys, sslvit.api.inference, sslvit.data.packing.pack; print(*sys.modules)"
    slow = {"sklearn", "pandas", "matplotlib", "scipy.stats", "scipy.ndimage", "scipy.optimize"}
    assert not slow & set(execute("-c", code).stdout.split())
