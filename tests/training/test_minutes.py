"""`train.minutes`, on a clock that only the work moves."""

import itertools
import re
from unittest.mock import Mock

import pytest

import sslvit
from ranks import Ranks
from sslvit.features import speed
from sslvit.features.extraction import Extractor
from sslvit.run import budget, runner
from sslvit.run.config import load_config
from sslvit.runtime import clock
from sslvit.runtime.run_folder import RunFolder, read_state
from sslvit.training.trainer import Trainer
from support import assert_bit_identical, losses, on_cpu_only, tiny, train_until

RECIPE = "cifar/dino_vit"  # whose teacher and centre the trial steps move too


class Machine:
    now, per_step, per_image, per_decoding = 20.0, 6.0, 0.1, 0.15


@pytest.fixture
def machine(monkeypatch):
    machine, step, embed = Machine(), Trainer.step, Extractor.run
    ticks = itertools.count(0, 1e-6)

    def slow_step(*arguments):
        machine.now += machine.per_step
        return step(*arguments)

    def slow_embedding(self, work, source, sink):
        machine.now += (machine.per_image + machine.per_decoding) * len(source)
        return embed(self, work, source, sink)

    monkeypatch.setattr(clock, "elapsed", lambda: machine.now)
    monkeypatch.setattr(clock, "now", lambda: machine.now + next(ticks))
    monkeypatch.setattr(Trainer, "step", slow_step)
    monkeypatch.setattr(Extractor, "run", slow_embedding)
    monkeypatch.setattr(speed, "images_per_second", lambda *_: 1 / machine.per_image)
    monkeypatch.setattr(speed, "decoding_seconds", lambda *_: machine.per_decoding)
    return machine


def steps_of(run):
    return load_config(RunFolder(run).config).train.steps


@pytest.mark.slow
@pytest.mark.parametrize("recipe", [RECIPE, "cifar/finetune_vit"])
def test_the_budget_covers_starting_up_checks_and_scoring(
    shards, tmp_path, machine, recipe, unseen
):
    settings = tiny(shards, tmp_path, "train.minutes=5", f"data.val={unseen}", recipe=recipe)
    run = sslvit.train(recipe, settings)
    assert 0.9 * 300 < machine.now <= 300
    assert len(losses(run)) == steps_of(run) != 12


@pytest.mark.slow
@on_cpu_only
def test_it_is_the_run_of_that_many_steps_even_if_resumed_on_a_faster_machine(
    shards, tmp_path, machine
):
    settings = tiny(shards, tmp_path / "timed", "train.minutes=3", recipe=RECIPE)
    train_until(5, RECIPE, settings)
    machine.per_step = 1
    with pytest.raises(sslvit.InputError, match=r"train.minutes was 3.0, now 4.0"):
        sslvit.train(RECIPE, [*settings, "train.minutes=4"])
    timed = sslvit.train(RECIPE, settings)
    assert 15 < steps_of(timed) < 30
    counted = tiny(shards, tmp_path / "counted", f"train.steps={steps_of(timed)}", recipe=RECIPE)
    assert_bit_identical(timed, sslvit.train(RECIPE, counted))


def test_a_budget_that_is_already_spent_is_refused_and_names_one_that_works(
    shards, tmp_path, machine
):
    with pytest.raises(sslvit.InputError, match="leaves no time to train") as refusal:
        sslvit.train(RECIPE, tiny(shards, tmp_path, "train.minutes=0.5", recipe=RECIPE))
    least, machine.now = re.search(r"Give it (\S+) or more", str(refusal.value))[1], Machine.now
    run = sslvit.train(RECIPE, tiny(shards, tmp_path, f"train.minutes={least}", recipe=RECIPE))
    assert 2 <= len(losses(run)) < 8
    assert machine.now <= 60 * float(least)


@pytest.mark.parametrize(("least", "steps"), [(2, 5), (7, 7)])
def test_a_deadline_saves_the_step_that_passed_it(shards, tmp_path, machine, least, steps):
    config = load_config(RECIPE, tiny(shards, tmp_path, "train.monitor_images=0", recipe=RECIPE))
    run = runner.run(config, limits=budget.Limits(least, deadline=20 + 4.5 * 6))
    assert read_state(RunFolder(run).latest_checkpoint())["step"] == steps


def test_a_limit_on_steps_ends_the_run_early(shards, tmp_path, machine):
    config = load_config(RECIPE, tiny(shards, tmp_path, "train.minutes=60", recipe=RECIPE))
    assert steps_of(runner.run(config, limits=budget.Limits(most_steps=4))) == 4


def test_queued_batches_do_not_hide_a_slow_loader(machine):
    def batches():
        yield from range(10)
        while True:
            machine.now += 30
            yield 0

    trainer = Mock(**{"step.side_effect": lambda batches, _: Mock(batch=next(batches))})
    assert budget._time_steps(trainer, batches(), 9, 1e-6) == pytest.approx(30)


@pytest.mark.slow
@pytest.mark.parametrize("more", [[], ["train.fsdp=true", "optim.name=adamw"]])
def test_ranks_agree_on_the_steps_and_undo_their_trial(shards, tmp_path, more):
    ticks = "import itertools, sslvit.runtime.clock as c; t = itertools.count(0, 2 + rank)\n"
    ticks += "c.now = lambda: next(t)"
    timed, counted = (tiny(shards, tmp_path / name, *more, recipe=RECIPE) for name in "ab")
    Ranks(2, "pretrain", "--config", RECIPE, *timed, "train.minutes=2", prelude=ticks).end()
    steps = f"train.steps={steps_of(tmp_path / 'a')}"
    Ranks(2, "pretrain", "--config", RECIPE, *counted, steps).end()
    assert_bit_identical(tmp_path / "a", tmp_path / "b")
