import numpy as np
import pytest
import torch

import sslvit
from sslvit import distributed, run
from sslvit.data.locate import open_data
from sslvit.data.order import Order
from sslvit.data.stream import TrainingBatches
from sslvit.evaluation import knn
from sslvit.run_config import load_config
from sslvit.schedules import Step
from sslvit.training.trainer import Trainer
from support import ON_CPU, execute, launch, losses, tiny, train_until

pytestmark = pytest.mark.cuda
RECIPE = "cifar/mae_vit"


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


def test_a_step_never_waits_for_the_gpu(shards, tmp_path):
    config = load_config(RECIPE, tiny(shards, tmp_path, "train.precision=auto"))
    mae, source, accelerator = run.build_objective(config), open_data(shards), distributed.start()
    trainer = Trainer(mae, accelerator, config.train, config.optim, 12, 0)
    order = Order(source.shard_sizes, 0, 4)
    batches = TrainingBatches(source, mae.transform(), order, trainer.plan.split)
    with batches.steps(0, 3, 1, accelerator.device) as loaded:
        trainer.step(loaded, Step(0, 12))
        torch.cuda.set_sync_debug_mode("error")
        try:
            scalars = [trainer.step(loaded, Step(index, 12)) for index in (1, 2)]
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert all(each["loss"].is_cuda and each["loss"].isfinite() for each in scalars)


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
