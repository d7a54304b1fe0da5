"""The CUDA path, on a real GPU or else on the simulated card. The CPU's fp32 is the reference."""

import json
import math
import shutil
import signal

import numpy as np
import pytest
import torch

import gpu
import gpu_jobs as jobs
from gpu import on_cpu, on_gpu, on_two_gpus, real_only
from sslvit import RunError
from sslvit.features import neighbours
from sslvit.runtime.run_folder import RunFolder
from support import losses, metrics, tiny, write_images

pytestmark = pytest.mark.cuda
simulated_only = pytest.mark.skipif(gpu.REAL, reason="needs the simulator's insight")
MAE, DINO, SEGMENT = "mae_vit_b", "dino_vit_s", "finetune/segment"
# Every objective, without the random draws that are made on the device.
RECIPES = {
    MAE: [],
    "crossmae_vit_b": ["optim.name=muon"],
    "simmim_swin_b": ["objective.norm_window=5"],
    DINO: [],
    "dino_swin_t": ["objective.region_loss=true"],
    # With its usual tiny layer scale, KoLeo would measure only rounding.
    "dinov2_vit_l": ["objective.targets=sinkhorn", "backbone.layer_scale=1"],
    "adapt": [],
    # Under random weights, rounding decides who is a neighbour.
    "adapt_neighbours": ["objective.anchor_weight=10", "objective.crop_area=[0.02,0.02]"],
    "eurosat/distill_vit": ["objective.targets=cached"],
    "eurosat/distill_swin": ["objective.targets=live"],
    "finetune/swin_b": ["objective.erase_prob=0"],
    SEGMENT: [],
    "probe/mae": [],
}
ERROR = {"fp32": 2e-3, "bf16": 0.03, "fp16": 0.01}  # of a loss, relative


def settings(recipe, data, out, *more):
    short = ["train.steps=5", "train.checkpoint_every=3", "optim.lr=3e-4", "backbone.drop_path=0"]
    short += [f"data.val={data}", "data.keep_leaks=true"]
    return tiny(data, out, *short, *RECIPES.get(recipe, []), *more, recipe=recipe)


@pytest.fixture(scope="module")
def reference(shards, masked_shards, tmp_path_factory):
    gpu.require_a_card()
    runs = {}

    def of(recipe):
        if recipe not in runs:
            out = tmp_path_factory.mktemp("cpu")
            data = masked_shards if recipe == SEGMENT else shards
            runs[recipe] = on_cpu(jobs.train, recipe, settings(recipe, data, out))
        return runs[recipe]

    return of


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "precision"),
    [(MAE, "fp32"), *((recipe, half) for recipe in RECIPES for half in ("bf16", "fp16"))],
)
def test_each_objective_trains_resumes_scores_and_exports(
    shards, masked_shards, reference, tmp_path, recipe, precision
):
    shards = masked_shards if recipe == SEGMENT else shards
    overrides = settings(recipe, shards, tmp_path, f"train.precision={precision}")
    features = on_gpu(jobs.train_resume_score_and_export, recipe, overrides, shards, precision)
    assert losses(tmp_path) == pytest.approx(losses(reference(recipe)), rel=ERROR[precision])
    assert not any("skipped_steps" in line for line in metrics(tmp_path))
    (score,) = (path for path in (tmp_path / "knn.json", tmp_path / "val.json") if path.exists())
    assert json.loads(score.read_text())["samples"] == 53
    exact = on_cpu(jobs.embed, tmp_path / "export", shards)
    assert np.linalg.norm(features - exact) < ERROR[precision] * np.linalg.norm(exact)


@real_only
@pytest.mark.parametrize("recipe", [MAE, "simmim_swin_b", "dinov2_vit_l"])
def test_compiled_blocks_follow_the_cpu(shards, reference, tmp_path, recipe):
    more = ["train.precision=bf16", "train.compile=true", "data.workers=2"]
    jobs.train(recipe, settings(recipe, shards, tmp_path, *more))
    assert losses(tmp_path) == pytest.approx(losses(reference(recipe)), rel=ERROR["bf16"])


QUIET = ["train.log_every=99", "train.checkpoint_every=99", "train.monitor_images=0"]
QUIET += ["train.micro_batch_size=4", "train.validate_every=99"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "precision"),
    [*((recipe, "bf16") for recipe in [*RECIPES, "finetune/few_labels"]), (DINO, "fp16")],
)
def test_a_step_that_logs_nothing_never_waits_for_the_gpu(
    shards, masked_shards, tmp_path, recipe, precision
):
    shards = masked_shards if recipe == SEGMENT else shards
    more = [*QUIET, f"train.precision={precision}", "backbone.drop_path=0.1"]
    more.append("train.micro_batch_size=5")
    more += ["data.workers=1"] if recipe == MAE else []
    run = on_gpu(jobs.train_without_waits, recipe, settings(recipe, shards, tmp_path, *more))
    assert [line["step"] for line in metrics(run)] == [5]


FP16 = ["train.precision=fp16", "train.steps=8", "train.checkpoint_every=4"]


@pytest.mark.slow
def test_the_loss_scalers_own_skips_are_no_divergence(shards, reference, tmp_path):
    factors = [1, 1, *[math.inf] * 5, 1]  # more in a row than a run of eight may skip
    overrides = settings(MAE, shards, tmp_path, *FP16)
    lines = metrics(on_gpu(jobs.train_with_gradients, MAE, overrides, factors))
    assert [line.get("overflowed_steps", 0) for line in lines] == [0, 0, 1, 1, 1, 1, 1, 0]
    assert not any("skipped_steps" in line for line in lines)
    assert losses(tmp_path)[:3] == pytest.approx(losses(reference(MAE))[:3], rel=0.01)
    assert all(math.isfinite(loss) for loss in losses(tmp_path))


@pytest.mark.slow
def test_the_first_step_finds_the_loss_scale(shards, tmp_path):
    overrides = settings(MAE, shards, tmp_path, *FP16)
    run = on_gpu(jobs.train_with_gradients, MAE, overrides, [2.0**12] * 8)
    assert all(line["grad_norm"] is not None for line in metrics(run))
    state = json.loads((RunFolder(run).latest_checkpoint() / "checkpoint.json").read_text())
    assert 1 <= state["loss_scale"]["scale"] < 2**12


@pytest.mark.slow
def test_gradients_that_no_loss_scale_fits_are_divergence(shards, tmp_path):
    overrides = settings(MAE, shards, tmp_path, *FP16)
    with pytest.raises(RunError, match="Training diverged"):
        on_gpu(jobs.train_with_gradients, MAE, overrides, [math.inf] * 8)


def test_the_probe_fits_on_the_gpu_as_on_the_host(shards, reference, tmp_path):
    sets = reference(MAE), shards, write_images(tmp_path, {"ant": 40, "bee": 40, "cat": 40}, seed=1)
    there, here = on_gpu(jobs.probe_on_the_device, *sets), on_cpu(jobs.probe_on_the_host, *sets)
    assert there["top1"] == pytest.approx(here["top1"], abs=2)


def test_neighbours_equal_the_cpus():
    generator = torch.Generator().manual_seed(0)
    queries, bank = (torch.randn(count, 32, generator=generator) for count in (100, 70_000))
    there = on_gpu(jobs.nearest, queries, bank)
    here = neighbours.nearest(queries, bank, 5, torch.device("cpu"))
    np.testing.assert_allclose(there[0], here[0], atol=1e-5)
    assert (there[1] == here[1].numpy()).mean() > 0.99


@simulated_only
def test_scoring_waits_once_for_many_batches(shards, reference):
    assert on_gpu(jobs.downloads_while_embedding, reference("simmim_swin_b"), shards) == 1


@pytest.mark.slow
@pytest.mark.parametrize("recipe", [MAE, DINO])
@pytest.mark.parametrize(("precision", "fsdp"), [("bf16", False), ("fp16", False), ("bf16", True)])
def test_two_ranks_train_resume_and_score(shards, reference, tmp_path, recipe, precision, fsdp):
    more = [f"train.precision={precision}", f"train.fsdp={fsdp}", "train.micro_batch_size=3"]
    more.append("train.monitor_images=8")
    words = ["--config", recipe, *settings(recipe, shards, tmp_path, *more)]
    said = on_two_gpus("pretrain", *words)
    assert "processes: 2" in said
    assert f"on cuda, {precision}{', FSDP' * fsdp}\n" in said
    whole = losses(tmp_path)
    assert whole == pytest.approx(losses(reference(recipe)), rel=ERROR[precision])
    assert json.loads((tmp_path / "knn.json").read_text())["samples"] == 53

    shutil.rmtree(RunFolder(tmp_path).checkpoint(5))
    assert "Resuming from step 3" in on_two_gpus("pretrain", *words)
    assert losses(tmp_path) == pytest.approx(whole, rel=1e-3)
    assert on_cpu(jobs.embed, tmp_path, shards).shape == (53, 32)


@pytest.mark.slow
def test_two_ranks_fit_within_a_budget(shards, reference, tmp_path):
    words = [shards, "--from", reference(MAE), "--out", tmp_path, "--minutes", "30"]
    prelude = "from sslvit.run import budget; budget.fit_to_minutes = lambda *_: 2"
    assert on_two_gpus("fit", *words, prelude=prelude).count("Run 4 of 4") == 1
    result = json.loads((tmp_path / "result.json").read_text())
    assert (result["device"], result["proof"]["samples"]) == ("cuda", 53)
    assert on_cpu(jobs.embed, tmp_path / "model", shards).shape == (53, 32)


@pytest.mark.slow
def test_two_ranks_adapt_within_a_budget(shards, reference, tmp_path):
    words = [shards, "--labelled", shards, "--from", reference(MAE), "--out", tmp_path]
    said = on_two_gpus("adapt", *words, "--minutes", "30")  # which the limit on epochs ends early
    assert "processes: 2" in said
    result = json.loads((tmp_path / "result.json").read_text())
    assert (result["device"], result["winner"]) == ("cuda", "start")
    assert on_cpu(jobs.embed, tmp_path / "model", shards).shape == (53, 32)


@pytest.mark.slow
@simulated_only
@pytest.mark.parametrize("fsdp", [False, True])
def test_two_ranks_never_wait_and_fsdp_gathers_each_block_once_a_step(shards, tmp_path, fsdp):
    prelude = """
import gpu_jobs
gpu_jobs.forbid_waits(2, 4, gpu_jobs.ExitStack()).start()
from torch.distributed.fsdp._fully_shard._fsdp_collectives import DefaultAllGather
def gather(self, *args, whole=DefaultAllGather.__call__, **options):
    if rank == 0:
        print("Gathered", (args or [options["output_tensor"]])[0].dtype, flush=True)
    return whole(self, *args, **options)
DefaultAllGather.__call__ = gather
"""
    more = [*QUIET, "train.precision=bf16", f"train.fsdp={fsdp}"]  # two micro-batches a step
    words = ["--config", DINO, *settings(DINO, shards, tmp_path, *more)]
    said = on_two_gpus("pretrain", *words, prelude=prelude)
    assert said.count("No waits.") == 2
    assert said.count("Gathered torch.bfloat16") == fsdp * 5 * 4  # the student's and the teacher's
    assert said.count("Gathered") == fsdp * 5 * 5  # and the rest, in fp32


@pytest.mark.slow
@simulated_only
def test_under_nccl_a_dead_rank_ends_the_others_at_once(shards, tmp_path):
    gpu.require_a_card()
    prelude = """
import os
from sslvit.data.loading.batches import TrainingBatches
def make(self, piece, whole=TrainingBatches.make):
    return os.kill(os.getpid(), 9) if (rank, piece.batch) == (1, 3) else whole(self, piece)
TrainingBatches.make = make
"""
    words = ["pretrain", "--config", MAE, *settings(MAE, shards, tmp_path)]
    said = gpu.simulated_ranks(*words, prelude=prelude).end(1, -signal.SIGKILL)
    assert "Lost contact with another process" in said
    assert "Traceback" not in said
