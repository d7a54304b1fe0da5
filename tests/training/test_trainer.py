import math
import re
import sys
from unittest import mock

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch._dynamo.testing import CompileCounter

import sslvit
from ranks import Ranks
from sslvit.data.loading.batches import Split, TrainingBatches
from sslvit.data.loading.order import Order
from sslvit.data.sources.opening import open_data
from sslvit.run import assembly
from sslvit.run.config import load_config
from sslvit.run.monitoring import tracking
from sslvit.runtime import distributed, hardware
from sslvit.runtime.schedules import Step
from sslvit.training import plan, trial
from sslvit.training.trainer import Trainer
from support import batch_of, build, launch, losses, metrics, tiny, train_until

RECIPE = "cifar/mae_vit"


def parts(shards, tmp_path, *more):
    settings = load_config(RECIPE, tiny(shards, tmp_path, *more))
    objective, source = assembly.build_objective(settings), open_data(shards)
    order = Order(source.shard_sizes, settings.seed, 128)
    return settings, objective, TrainingBatches(source, objective.transform(), order, Split(10))


@pytest.mark.slow
@pytest.mark.parametrize("clip", [None, 0.1])
def test_the_trainer_equals_a_plain_loop(shards, tmp_path, clip):
    more = ["optim.warmup=0.25", "optim.min_lr=1e-4", "optim.lr_batch_size=20"]
    more += ["optim.weight_decay=2", f"optim.clip_norm={clip or 'null'}"]
    logged = metrics(sslvit.train(RECIPE, tiny(shards, tmp_path, *more)))

    _, mae, batches = parts(shards, tmp_path, *more)
    matrices, vectors = ([p for p in mae.parameters() if (p.ndim > 1) == x] for x in (True, False))
    groups = [{"params": matrices}, {"params": vectors, "weight_decay": 0}]
    adamw = torch.optim.AdamW(groups, betas=(0.9, 0.95), weight_decay=2)
    peak = 3e-3 * 10 / 20
    for step, line in enumerate(logged):
        falling = 1e-4 + (peak - 1e-4) * (1 + math.cos(math.pi * (step - 3) / 9)) / 2
        lr = peak * step / 3 if step < 3 else falling
        for group in adamw.param_groups:
            group["lr"] = lr
        loss = mae(batches[step], None)["loss"]
        loss.backward()
        torch.nn.utils.clip_grad_norm_(mae.parameters(), clip or math.inf)
        adamw.step()
        adamw.zero_grad()
        assert (line["step"], line["lr"]) == (step + 1, pytest.approx(lr))
        assert line["loss"] == pytest.approx(loss.item(), abs=1e-4)
        assert line["images_per_second"] > 0
    assert len(logged) == 12


@pytest.mark.slow
@pytest.mark.parametrize(
    "setting",
    [
        "train.micro_batch_size=5",
        "train.micro_batch_size=4",  # 4 + 3 + 3
        "train.gradient_checkpointing=true",
        "train.compile=true",
    ],
)
def test_speed_settings_leave_the_loss_curve_alone(shards, trained, tmp_path, setting):
    if "compile" in setting and plan.compile_error(distributed.start().device):
        pytest.skip("needs a compiler")
    other = sslvit.train(RECIPE, tiny(shards, tmp_path, setting))
    assert losses(other) == pytest.approx(losses(trained), abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "recipe",
    ["mae_vit_b", "crossmae_vit_b", "simmim_swin_b", "dino_vit_s", "dino_swin_t", "dinov2_vit_l"],
)
def test_what_is_compiled_has_no_break_and_compiles_once_for_any_depth_and_batch(recipe):
    torch.compiler.reset()
    counter = CompileCounter()

    def graphs_after(depth, steps):
        depth = f"[{depth},2]" if "swin" in recipe else depth
        objective = build(recipe, f"backbone.depth={depth}").train()
        for module in plan.compilable(objective):
            module.compile(backend=counter, fullgraph=True, dynamic=False)
        with torch._dynamo.config.patch(recompile_limit=99):
            for index in range(steps):
                objective(batch_of(objective, 2), Step(index, 3))["loss"].backward()
        return counter.frame_count

    assert 0 < graphs_after(depth=2, steps=1) == graphs_after(depth=4, steps=3)


@pytest.mark.slow
def test_bf16_is_really_used_and_stays_close(shards, trained, tmp_path):
    half = losses(sslvit.train(RECIPE, tiny(shards, tmp_path, "train.precision=bf16")))
    assert half != pytest.approx(losses(trained), abs=1e-5)
    assert half == pytest.approx(losses(trained), abs=0.03)


@pytest.mark.slow
def test_checks_in_bf16_leave_the_ranks_joined(shards, tmp_path):
    more = (
        "train.precision=bf16",
        "train.monitor_images=8",
        "train.monitor_every=2",
        "train.steps=6",
    )
    alone = sslvit.train(RECIPE, tiny(shards, tmp_path / "1", *more))
    launch(2, "sslvit.pretrain", "--config", RECIPE, *tiny(shards, tmp_path / "2", *more))
    assert losses(tmp_path / "2") == pytest.approx(losses(alone), abs=0.01)


def test_a_log_line_is_the_mean_since_the_last(shards, trained, tmp_path):
    more = ["train.log_every=5", "train.checkpoint_every=100"]
    sparse, each = metrics(sslvit.train(RECIPE, tiny(shards, tmp_path, *more))), losses(trained)
    assert [line["step"] for line in sparse] == [5, 10, 12]
    assert sparse[1]["loss"] == pytest.approx(sum(each[5:10]) / 5, abs=1e-4)


def test_epochs_become_steps(shards, tmp_path):
    done = sslvit.train(RECIPE, tiny(shards, tmp_path, "train.steps=null", "train.epochs=2"))
    assert len(losses(done)) == 11  # 106 images in batches of 10


def test_checkpointing_saves_memory_and_the_micro_batch_fits_the_machine(
    shards, tmp_path, monkeypatch
):
    world = distributed.start()

    def planned(*more):
        settings, mae, _ = parts(shards, tmp_path, "train.batch_size=600", *more)
        split = Trainer(mae, world, settings.train, settings.optim, 1, 0, "fp32").plan.split
        return split, trial.cost(mae, world.device, "fp32").activation_bytes

    roomy, per_image = planned()
    assert roomy.micro_batch_size == 600
    assert planned("train.gradient_checkpointing=true")[1] < per_image / 3
    monkeypatch.setattr(hardware, "memory", lambda _: 200 * per_image)
    tight, _ = planned()
    assert 50 <= tight.micro_batch_size < 200
    assert tight.micro_batch_size * tight.accumulation == 600


@pytest.mark.parametrize(
    ("ranks", "limit", "size"), [(8, 60, 52), (1, 60, 59), (8, 70, 64), (8, 34, 32)]
)
def test_micro_batches_are_equal_only_if_that_costs_little(ranks, limit, size):
    accumulation = plan._accumulation(load_config("dinov2_vit_l").train, ranks, limit)
    assert Split(2048, 0, ranks, accumulation).micro_batch_size == size


@pytest.mark.slow
@pytest.mark.parametrize("broken", ["compiler", "one graph"])
def test_auto_goes_on_when_compiling_fails(shards, trained, tmp_path, broken):
    prelude = f"""
import torch._inductor.compile_fx as inductor, torch._inductor.config as config
from sslvit.training import plan
plan._WORTH_COMPILING["cpu"] = 0
def compile_fx(graph, inputs, **_):
    assert len(graph.graph.nodes) < 9, "too hard"
    return graph.forward
if {broken == "compiler"}:
    config.cpp.cxx, config.force_disable_caches = ("/bin/false",), True
else:
    inductor.compile_fx = compile_fx
"""

    def run(name, *more):
        words = ["pretrain", "--config", RECIPE, *tiny(shards, tmp_path / name, *more)]
        return Ranks(1, *words, prelude=prelude)

    said = run("auto").end()
    assert losses(tmp_path / "auto") == pytest.approx(losses(trained), abs=1e-4)
    if broken == "compiler":
        assert "goes on uncompiled" in said
        assert "fp32, compiled" not in said
        assert "goes on uncompiled" in run("dry", "--dry-run").end()
        assert "set train.compile=false" in run("forced", "train.compile=true").end(2)
    else:
        assert "too hard" in said


def test_a_long_run_is_timed_before_any_other_work_and_told_what_to_run(
    shards, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(plan, "_WORTH_COMPILING", {})
    train_until(0, RECIPE, tiny(shards, tmp_path, "train.steps=1e9"))
    said = capsys.readouterr().out
    assert re.search(r"about [\d,]+ (days|years), at the [\d,.]+", said)
    assert said.index("This will take") < said.index("steps of 10 images")
    if "on cpu" in said:
        assert f"sslvit adapt {shards}\n" in said
        assert "train.minutes=60 train.batch_size=10" in said


def test_timing_a_run_does_not_change_it(shards, trained, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(plan, "_WORTH_TIMING", 0)
    assert losses(sslvit.train(RECIPE, tiny(shards, tmp_path))) == pytest.approx(losses(trained))
    said = capsys.readouterr().out
    assert "This will take" in said
    assert "instead" not in said


def test_a_resumed_run_goes_on_in_its_wandb_run(shards, tmp_path, monkeypatch):
    wandb = mock.Mock()
    wandb.init.side_effect = lambda **options: mock.Mock(id=options.get("id", "first"))
    monkeypatch.setitem(sys.modules, "wandb", wandb)
    monkeypatch.setattr(tracking, "get_available_trackers", lambda: ["wandb"])
    monkeypatch.setenv("WANDB_PROJECT", "ours")
    overrides = tiny(shards, tmp_path, "train.trackers=wandb")
    train_until(5, RECIPE, overrides)
    sslvit.train(RECIPE, overrides)
    assert [call.kwargs for call in wandb.init.call_args_list] == [
        {"project": "ours"},
        {"project": "ours", "id": "first", "resume": "allow"},
    ]


def test_tensorboard_gets_each_step_once_across_a_resume(shards, tmp_path):
    overrides = tiny(shards, tmp_path, "train.trackers=tensorboard")
    train_until(7, RECIPE, overrides)
    sslvit.train(RECIPE, overrides)
    events = EventAccumulator(str(tmp_path / "tensorboard" / "sslvit")).Reload().Scalars("loss")
    assert [event.step for event in events] == list(range(1, 13))
    assert [event.value for event in events] == pytest.approx(losses(tmp_path))


@pytest.mark.parametrize(("name", "message"), [("wanbd", "mean wandb"), ("aim", "install it")])
def test_a_tracker_that_would_not_record_is_refused(shards, tmp_path, name, message):
    with pytest.raises(sslvit.InputError, match=message):
        sslvit.train(RECIPE, tiny(shards, tmp_path, f"train.trackers=[{name}]"))


def test_a_diverged_run_stops_and_saves_nothing_broken(shards, tmp_path):
    with pytest.raises(sslvit.RunError, match=r"lower optim\.lr"):
        sslvit.train(RECIPE, tiny(shards, tmp_path, "optim.lr=1e30", "train.checkpoint_every=1"))
    model, _ = sslvit.load(tmp_path)
    assert all(parameter.isfinite().all() for parameter in model.parameters())
    assert all(loss is None or math.isfinite(loss) for loss in losses(tmp_path))
