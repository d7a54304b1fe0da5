"""`train.resolutions`."""

import itertools
import random
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.testing import CompileCounter
from torch.utils.data import default_collate

import sslvit
from sslvit import InputError
from sslvit.data.images.decoder import Decoder
from sslvit.objectives.mae import MAE
from sslvit.run.assembly import phases_of
from sslvit.run.config import load_config
from sslvit.run.monitoring.health import Health
from sslvit.runtime import clock
from sslvit.runtime.run_folder import RunFolder
from sslvit.runtime.schedules import Step
from sslvit.training import plan
from sslvit.training.trainer import Trainer
from support import (
    assert_bit_identical,
    build,
    launch,
    losses,
    metrics,
    on_cpu_only,
    picture,
    tiny,
    train_until,
)

RECIPES = [
    *("mae_vit_b", "crossmae_vit_b", "simmim_vit_b", "simmim_swin_b"),
    *("dino_vit_s", "dino_swin_t", "dinov2_vit_l", "cifar/lejepa_vit", "cifar/infonce_vit"),
]
GROWING = "backbone.image_size=24", "train.resolutions=[12,16,24]"


def batch_at(objective, side):
    transform = objective.transform_at((side, side))
    return default_collate([transform(Decoder()(picture(i))) for i in range(2)])


def test_phases_come_in_order_with_equal_shares_and_any_run_ends_in_the_last():
    rng = random.Random(0)
    for _ in range(300):
        total, phases = rng.randint(1, 60), range(rng.randint(1, 6))
        picked = [Step(index, total).pick(phases) for index in range(total)]
        shares = [Counter(picked)[phase] for phase in phases]
        assert picked == sorted(picked)
        assert picked[-1] == phases[-1]
        assert max(shares) - min(shares) <= 1


@pytest.mark.slow
@on_cpu_only
@pytest.mark.parametrize("recipe", RECIPES)
def test_views_grow_and_a_run_resumes_exactly_within_and_between_phases(
    shards, tmp_path, monkeypatch, recipe
):
    gradients, seen = Trainer._gradients, []

    def watched(self, batches, *rest):
        (batch,) = batches
        seen.append(batch.get("images", batch.get("global")).shape[-2:])
        return gradients(self, [batch], *rest)

    def settings(name):
        short = "train.steps=6", "train.checkpoint_every=1", "train.monitor_images=0"
        return tiny(shards, tmp_path / name, *GROWING, *short, recipe=recipe)

    monkeypatch.setattr(Trainer, "_gradients", watched)
    whole, sides = sslvit.train(recipe, settings("whole")), [12, 12, 16, 16, 24, 24]
    assert seen == [(side, side) for side in sides]
    assert [line["resolution"] for line in metrics(whole)] == sides
    assert None not in losses(whole)
    for step in (1, 4):
        train_until(step, recipe, settings("broken"))
    assert_bit_identical(sslvit.train(recipe, settings("broken")), whole)


@pytest.mark.slow
def test_ranks_workers_and_accumulation_change_size_at_the_same_step(shards, tmp_path):
    recipe, more = "cifar/mae_vit", ("data.workers=1", "train.micro_batch_size=3")
    alone = sslvit.train(recipe, tiny(shards, tmp_path / "one", *GROWING))
    launch(2, "sslvit.pretrain", "--config", recipe, *tiny(shards, tmp_path / "2", *GROWING, *more))
    assert losses(tmp_path / "2") == pytest.approx(losses(alone), abs=1e-4)


def test_a_smaller_mae_is_the_mae_of_that_size_with_resized_positions():
    large, small = (build("mae_vit_b", f"backbone.image_size={side}") for side in (24, 16))

    def resized(table):  # 6 x 6 to 4 x 4
        return F.interpolate(table.T.view(1, -1, 6, 6), size=4, mode="bicubic")[0].flatten(1).T

    weights = large.state_dict()
    first, table = weights["backbone.net.pos_embed"][0].split([1, 36])
    weights["backbone.net.pos_embed"] = torch.cat([first, resized(table)])[None]
    small.load_state_dict(weights)
    small.decoder_positions = resized(large.decoder_positions)
    batch = batch_at(large, 16)
    torch.testing.assert_close(large(batch, Step(0, 1)), small(batch, Step(0, 1)))


def test_local_crops_long_views_and_decoding_shrink_in_proportion():
    dino = build("dino_vit_s", "backbone.image_size=[224,448]", shrink=False)
    (small, views), (full, _) = phases_of(dino, [112, 224])
    sample = views(Decoder()(picture(0)))
    assert (sample["global"].shape[2:], sample["local"].shape[2:]) == ((112, 224), (48, 48))
    assert small.resolution.size_for(8000, 4000) == pytest.approx(
        [side / 2 for side in full.resolution.size_for(8000, 4000)], abs=1
    )


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["crossmae_vit_b", "simmim_swin_b", "dino_vit_s"])
def test_each_size_compiles_once(recipe):
    torch.compiler.reset()
    objective, counter, graphs = build(recipe).train(), CompileCounter(), []
    for module in plan.compilable(objective):
        module.compile(backend=counter, fullgraph=True, dynamic=False)
    with torch._dynamo.config.patch(recompile_limit=99):
        for side in (12, 12, 16, 16, 12):
            objective(batch_at(objective, side), Step(0, 1))["loss"].backward()
            graphs.append(counter.frame_count)
    assert 0 < graphs[0] == graphs[1] < graphs[2] == graphs[4]


@pytest.mark.slow
def test_a_time_budget_counts_the_cheap_steps_as_cheap(shards, tmp_path, monkeypatch):
    now, gradients = [0.0], Trainer._gradients

    def by_area(self, batches, *rest):
        (batch,) = batches
        now[0] += batch["images"].shape[-1] ** 2 / 100
        return gradients(self, [batch], *rest)

    ticks = itertools.count(0, 1e-4)  # so that other work takes some time too
    monkeypatch.setattr(clock, "now", lambda: now[0] + next(ticks))
    monkeypatch.setattr(Trainer, "_gradients", by_area)
    run = sslvit.train("cifar/mae_vit", tiny(shards, tmp_path, *GROWING, "train.minutes=4"))
    assert 0.95 * 240 < now[0] < 1.02 * 240
    assert len(losses(run)) == load_config(RunFolder(run).config).train.steps


def test_a_higher_loss_on_larger_views_is_no_divergence():
    def warnings(second_side):
        health = Health(MAE, pretrained=False, batch_size=1)
        for step, loss in enumerate([0.3, 0.2, 0.2, 0.2, 0.6, 0.6, 0.6, 0.6], start=1):
            side = 16 if step < 5 else second_side
            health.read_metrics({"step": step, "progress": 0.1, "loss": loss, "resolution": side})
        return list(health.warnings)

    assert (warnings(32), warnings(16)) == ([], ["divergence"])


@pytest.mark.parametrize(
    ("recipe", "sides", "message"),
    [
        ("mae_vit_b", "[16,8]", "from small to large"),
        ("mae_vit_b", "[0,16]", "at least 1"),
        ("mae_vit_b", "[8,12]", "must end with 16"),
        ("mae_vit_b", "10,16", "stride of 4. Use 8 or 12"),
        ("mae_vit_b", "[4,16]", "keeps 0 of 1 patches"),
        ("simmim_vit_b", "[4,16]", "hides all 1 cells of an image of 4x4"),
        ("dinov2_vit_l", "[8,16]", "grid of 2x2"),
        ("cifar/finetune_vit", "[8,16]", "trains at one size"),
    ],
)
def test_sizes_that_cannot_work_are_refused_before_the_run(
    shards, tmp_path, recipe, sides, message
):
    with pytest.raises(InputError, match=message):
        sslvit.train(recipe, tiny(shards, tmp_path, f"train.resolutions={sides}", recipe=recipe))
    assert not RunFolder(tmp_path).config.exists()


def test_a_run_cannot_resume_with_other_sizes(shards, tmp_path):
    train_until(5, "cifar/mae_vit", tiny(shards, tmp_path, *GROWING))
    with pytest.raises(InputError, match=r"train.resolutions was \[12, 16, 24\]"):
        sslvit.train("cifar/mae_vit", tiny(shards, tmp_path, *GROWING, "train.resolutions=[16,24]"))
