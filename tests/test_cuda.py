import numpy as np
import pytest
import torch

import sslvit
from sslvit import assembly, distributed
from sslvit.data.locate import open_data
from sslvit.data.order import Order
from sslvit.data.stream import TrainingBatches
from sslvit.evaluation import knn, probe
from sslvit.run_config import load_config
from sslvit.schedules import Step
from sslvit.training.trainer import Trainer
from support import CLASSES, ON_CPU, execute, launch, losses, tiny, train_until

pytestmark = pytest.mark.cuda
RECIPE = "cifar/mae_vit"
OTHERS = {
    "simmim_swin_b": "objective.norm_window=5",
    "dino_swin_t": "objective.region_loss=true",
    "dinov2_vit_l": "objective.targets=sinkhorn",
    "finetune/swin_b": "objective.erase_prob=0",  # its noise is drawn on the device
}


@pytest.fixture(scope="module")
def on_cpu(shards, tmp_path_factory):
    out = tmp_path_factory.mktemp("cpu")
    execute("-m", "sslvit.pretrain", "--config", RECIPE, *tiny(shards, out), env=ON_CPU)
    return out


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(("precision", "error"), [("fp32", 1e-3), ("bf16", 0.03), ("fp16", 0.03)])
def test_a_resumed_gpu_run_follows_the_cpu(shards, on_cpu, tmp_path, precision, error, compiled):
    more = [f"train.precision={precision}", f"train.compile={compiled}", "data.workers=2"]
    train_until(6, RECIPE, tiny(shards, tmp_path, *more))
    sslvit.train(RECIPE, tiny(shards, tmp_path, *more))
    assert losses(tmp_path) == pytest.approx(losses(on_cpu), abs=error)


@pytest.mark.parametrize(("precision", "compiled"), [("bf16", True), ("fp16", False)])
@pytest.mark.parametrize(("recipe", "setting"), OTHERS.items())
def test_each_method_follows_the_cpu(shards, tmp_path, recipe, setting, precision, compiled):
    def overrides(name, *more):
        return tiny(shards, tmp_path / name, setting, "backbone.drop_path=0", *more, recipe=recipe)

    command = "finetune" if "finetune" in recipe else "pretrain"
    execute("-m", "sslvit", command, "--config", recipe, *overrides("cpu"), env=ON_CPU)
    more = [f"train.precision={precision}", f"train.compile={compiled}", f"data.val={shards}"]
    found = losses(sslvit.train(recipe, overrides("gpu", *more)))
    assert found == pytest.approx(losses(tmp_path / "cpu"), rel=0.15)


def test_the_probe_fits_on_the_gpu_as_on_the_host(shards, on_cpu, monkeypatch):
    host = sslvit.score_probe(on_cpu, shards, shards, precision="fp32")["top1"]
    monkeypatch.setattr(probe, "_SMALL", 0)
    assert sslvit.score_probe(on_cpu, shards, shards)["top1"] == pytest.approx(host, abs=8)


@pytest.mark.parametrize(("recipe", "setting"), [(RECIPE, "seed=0"), *OTHERS.items()])
def test_a_step_never_waits_for_the_gpu(shards, tmp_path, recipe, setting):
    config = load_config(
        recipe, tiny(shards, tmp_path, "train.precision=auto", setting, recipe=recipe)
    )
    objective, source, accelerator = (
        assembly.build_objective(config, CLASSES),
        open_data(shards),
        distributed.start(),
    )
    trainer = Trainer(objective, accelerator, config.train, config.optim, 12, 0)
    order = Order(source.shard_sizes, 0, 4)
    batches = TrainingBatches(source, objective.transform(), order, trainer.plan.split)
    with batches.steps(0, 3, 1, accelerator.device) as loaded:
        trainer.step(loaded, Step(0, 12))
        torch.cuda.set_sync_debug_mode("error")
        try:
            scalars = [trainer.step(loaded, Step(index, 12)) for index in (1, 2)]
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert all(each.applied.is_cuda and each.applied for each in scalars)


def test_features_and_neighbours_equal_the_cpus(shards, on_cpu, tmp_path):
    out = tmp_path / "cpu.npz"
    execute("-m", "sslvit", "embed", on_cpu, shards, out, "--precision", "fp32", env=ON_CPU)
    features = sslvit.embed(on_cpu, shards, precision="fp32")["features"]
    np.testing.assert_allclose(features, np.load(out)["features"], atol=1e-2)

    queries, bank = torch.randn(100, 32), torch.randn(70_000, 32)
    there, here = (knn.nearest(queries, bank, 5, torch.device(name)) for name in ("cuda", "cpu"))
    torch.testing.assert_close(there[0], here[0])
    assert (there[1] == here[1]).float().mean() > 0.99


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_two_gpus_follow_the_cpu(shards, on_cpu, tmp_path):
    launch(2, "sslvit.pretrain", "--config", RECIPE, *tiny(shards, tmp_path), env={})
    assert losses(tmp_path) == pytest.approx(losses(on_cpu), abs=1e-3)
