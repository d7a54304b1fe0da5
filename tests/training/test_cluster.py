"""FSDP, the dry run, and the settings and scripts in launch/."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch
from accelerate.commands.config.config_args import load_config_from_file

import sslvit
from ranks import Ranks, free_port
from servers import serve
from sslvit.data.packing.pack import pack
from sslvit.runtime.run_folder import RunFolder
from support import ON_CPU, ROOT, losses, metrics, saved_tensors, tiny, write_images


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["dinov2_vit_l", "dino_swin_t", "finetune/vit_b"])
def test_fsdp_follows_ddp_and_each_resumes_the_other(shards, tmp_path, recipe, unseen):
    def train(name, fsdp):
        more = ["train.steps=8", "train.micro_batch_size=3", "optim.lr=3e-4", f"data.val={unseen}"]
        if "v2" in recipe:  # among images this alike, rounding would pick KoLeo's neighbours
            more += ["objective.koleo_weight=0", "objective.targets=sinkhorn"]
        overrides = tiny(shards, tmp_path / name, *more, f"train.fsdp={fsdp}", recipe=recipe)
        command = "finetune" if "finetune" in recipe else "pretrain"
        return Ranks(2, command, "--config", recipe, *overrides, "train.keep_checkpoints=9").end()

    def last(name):
        return saved_tensors(RunFolder(tmp_path / name).checkpoint(8))

    train("ddp", False)
    assert "FSDP" in train("fsdp", True)
    expected, weights = losses(tmp_path / "ddp"), last("ddp")
    for resumed in (False, True):
        for name in ("ddp", "fsdp"):
            if resumed:
                shutil.rmtree(RunFolder(tmp_path / name).checkpoint(8))
                assert "Resuming" in train(name, name == "ddp")
            assert losses(tmp_path / name) == pytest.approx(expected, abs=1e-4)
            torch.testing.assert_close(last(name), weights, rtol=0, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(("count", "recipe"), [(1, "finetune/vit_b"), (2, "dino_vit_s")])
def test_a_dry_run_goes_through_every_stage_and_keeps_nothing(
    shards, tmp_path, count, recipe, unseen
):
    more = ["train.steps=5000", "train.batch_size=40", "train.micro_batch_size=4"]
    more += [f"data.val={unseen}"] if count == 1 else []
    command = "finetune" if "finetune" in recipe else "pretrain"
    overrides = tiny(shards, tmp_path / "run", *more, recipe=recipe)
    said = Ranks(count, command, "--config", recipe, "--dry-run", *overrides).end()
    for part in ("would take 5,000 steps of 40", "Resuming from step 1", "and exported"):
        assert part in said
    assert list(tmp_path.iterdir()) == []


def test_a_dry_run_finds_out_that_the_real_one_would_not_resume(shards, trained):
    overrides = tiny(shards, trained, "seed=5")
    said = Ranks(1, "pretrain", "--config", "cifar/mae_vit", "--dry-run", *overrides).end(2)
    assert "seed was 0, now 5" in said


def test_accelerate_reads_the_shipped_settings():
    files = sorted((ROOT / "launch" / "accelerate").iterdir())
    kinds = {file.stem: load_config_from_file(str(file)).distributed_type.value for file in files}
    assert kinds == {"one_gpu": "NO", "one_node": "MULTI_GPU"} | {"several_nodes": "MULTI_GPU"}


@pytest.mark.slow
def test_two_nodes_train_on_five_times_their_caches_and_each_fetches_about_half(tmp_path):
    data = tmp_path / "served" / "data"
    pack(write_images(tmp_path / "images", {"a": 400, "b": 400}), data, shard_samples=20)
    total = sum(tar.stat().st_size for tar in data.glob("*.tar"))
    more = [
        "train.steps=null",
        "train.epochs=2",
        "train.batch_size=16",
        "train.checkpoint_every=99",
    ]
    port, nodes = free_port(), []
    with serve(data.parent) as first, serve(data.parent) as second:
        for node, server in enumerate((first, second)):
            there = {"SSLVIT_CACHE": tmp_path / f"cache{node}", "SSLVIT_CACHE_GB": total / 5e9}
            there |= {"NODES": 2, "NODE": node, "GPUS": 1, "HEAD": "127.0.0.1", "PORT": port}
            there["PATH"] = f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"  # noqa: PTH120
            overrides = tiny(f"{server.url}/data", tmp_path / "run", *more)
            command = [ROOT / "launch" / "train.sh", "pretrain", "--config", "cifar/mae_vit"]
            environment = os.environ | ON_CPU | {key: str(value) for key, value in there.items()}
            nodes.append(subprocess.Popen([*command, *overrides], env=environment))
        try:
            assert [node.wait(300) for node in nodes] == [0, 0]
        finally:
            for node in nodes:
                node.terminate()

    for node, server in enumerate((first, second)):
        assert 0.4 < server.sent / (2 * total) <= 0.65
        kept = (tmp_path / f"cache{node}" / "shards").glob("*.tar")
        assert sum(file.stat().st_size for file in kept) <= total / 5
    state = RunFolder(tmp_path / "run").latest_checkpoint() / "checkpoint.json"
    lanes = f"data.lanes={json.loads(state.read_text())['lanes']}"
    local = sslvit.train("cifar/mae_vit", tiny(data, tmp_path / "local", *more, lanes))
    assert losses(tmp_path / "run") == pytest.approx(losses(local), abs=1e-3)


@pytest.mark.slow
def test_ranks_wait_for_one_that_indexes_for_longer_than_any_other_wait(shards, tmp_path):
    prelude = """
import datetime, time
from sslvit.run import setup as run
from sslvit.runtime import distributed
def open_datasets(*arguments, whole=run.open_datasets):
    distributed.all_reduce_max.__defaults__ = (datetime.timedelta(seconds=1),)
    time.sleep(3 * rank)
    return whole(*arguments)
def wait_for_data(whole=distributed.wait_for_data, usual=distributed.all_reduce_max.__defaults__):
    whole()
    distributed.all_reduce_max.__defaults__ = usual
run.open_datasets, distributed.wait_for_data = open_datasets, wait_for_data
"""
    words = ["pretrain", "--config", "cifar/mae_vit", *tiny(shards, tmp_path, "train.steps=2")]
    assert "processes: 2" in Ranks(2, *words, prelude=prelude).end()


@pytest.mark.slow
def test_the_script_passes_a_signal_to_the_ranks_which_save(shards, tmp_path):
    overrides = tiny(shards, tmp_path, "train.steps=9999", "train.checkpoint_every=9999")
    there = {"GPUS": "2", "PORT": str(free_port()), "TORCH_ELASTIC_SHUTDOWN_TIMEOUT": "0"}
    there["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    command = [ROOT / "launch" / "train.sh", "pretrain", "--config", "cifar/mae_vit", *overrides]
    with subprocess.Popen(command, env=os.environ | ON_CPU | there) as script:
        while not (RunFolder(tmp_path).metrics.exists() and metrics(tmp_path)):
            assert script.poll() is None
            time.sleep(0.05)
        (launcher,) = psutil.Process(script.pid).children()
        for process in (launcher, script):  # as Slurm does
            process.send_signal(signal.SIGUSR1)
    assert script.returncode != 0
    assert RunFolder(tmp_path).latest_checkpoint() == RunFolder(tmp_path).checkpoint(
        len(metrics(tmp_path))
    )
