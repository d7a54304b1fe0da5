"""What every shipped recipe, and so every objective, must do. New ones are found by themselves."""

import dataclasses
import itertools
from collections import Counter

import pytest
import torch

import sslvit
from sslvit import objectives
from sslvit.interchange.export import export
from sslvit.run import assembly
from sslvit.run.config import load_config
from sslvit.runtime import distributed, yaml_config
from sslvit.runtime.run_folder import RunFolder
from sslvit.runtime.schedules import Step
from sslvit.tasks.classification import Classification
from sslvit.training.trainer import Trainer
from support import (
    CLASSES,
    assert_bit_identical,
    batch_of,
    build,
    losses,
    on_cpu_only,
    saved_tensors,
    shrunk,
    tiny,
    train_until,
)

RECIPES = list(yaml_config.recipes())


def traits(recipe):
    """What is left of a recipe once it is shrunk: its choices, and which numbers are in use."""

    def kind(value):
        if isinstance(value, list):
            return tuple(map(kind, value))
        return (value if value in (0, 1) else "some") if isinstance(value, int | float) else value

    config = load_config(recipe, tiny("data", "run", recipe=recipe))
    method, family = config.objective.name, config.backbone.name.partition("_")[0]
    readers = {"objective": method, "backbone": family, "optim": config.optim.name}
    return {(method, family, config.optim.name)} | {
        (reader, key, kind(value))
        for section, reader in readers.items()
        for key, value in dataclasses.asdict(getattr(config, section)).items()
        if key != "name"
    }


def distinct(recipes):
    """LabelBudget of them, which among them have every trait that any has."""
    left, chosen = {recipe: traits(recipe) for recipe in recipes}, []
    while any(left.values()):
        chosen.append(max(left, key=lambda recipe: len(left[recipe])))
        left = {recipe: own - left[chosen[-1]] for recipe, own in left.items()}
    return chosen


def weights(checkpoint):
    """Without moments, centres and running statistics, which move at any learning rate."""
    named = (pair for file in saved_tensors(checkpoint).values() for pair in file.items())
    found = {name: each.flatten() for name, each in named if name.endswith(".weight")}
    return torch.cat([found[name] for name in sorted(found)])


def test_every_objective_has_a_recipe():
    assert {load_config(each).objective.name for each in RECIPES} == set(objectives.available())


@pytest.mark.slow
@on_cpu_only
@pytest.mark.parametrize("recipe", distinct(RECIPES))
def test_it_steps_resumes_bit_identically_and_exports(shards, masked_shards, tmp_path, recipe):
    has_masks = load_config(recipe).objective_class.dense
    shards = masked_shards if has_masks else shards

    def overrides(name):
        short = ["train.steps=5", "train.checkpoint_every=2", "train.micro_batch_size=5"]
        short.append("train.keep_checkpoints=3")
        return tiny(shards, tmp_path / name, *short, recipe=recipe)

    whole = sslvit.train(recipe, overrides("whole"))
    assert len(set(losses(whole))) == 5
    early, late = (weights(RunFolder(whole).checkpoint(step)) for step in (2, 5))
    assert not torch.equal(early, late)
    asked = load_config(recipe, overrides("whole")).resolved(None)
    settled = {"data.metric": "top1", "data.calibration_fraction": 0.2} if asked.supervised else {}
    settled = {"data.metric": "miou"} if has_masks else settled
    assert load_config(RunFolder(whole).config) == asked.with_settings(settled)
    train_until(3, recipe, overrides("broken"))
    assert_bit_identical(sslvit.train(recipe, overrides("broken")), whole)
    assert export(whole, tmp_path / "export") < 1e-5


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*copying from a non-meta parameter")  # a teacher's weights
@pytest.mark.parametrize("recipe", RECIPES)
def test_it_builds_at_full_size(recipe):
    offline = ["backbone.weights=null", "backbone.trained_blocks=null"]
    offline += [each for each in shrunk(recipe) if each.startswith("objective.teacher")]
    with torch.device("meta"):
        objective = build(recipe, *offline, shrink=False)
    assert objective.encoder().image_size[0] == (load_config(recipe).backbone.image_size or 224)


@pytest.mark.slow
@pytest.mark.parametrize("recipe", RECIPES)
def test_a_step_descends_reaches_every_parameter_and_reads_nothing_back(shards, tmp_path, recipe):
    """On a GPU, each of these operators would make the host wait. DDP needs every gradient."""
    settings = load_config(recipe, tiny(shards, tmp_path, recipe=recipe))
    objective, world = (
        assembly.build_objective(settings, Classification(CLASSES)),
        distributed.start(),
    )
    trainer = Trainer(objective, world, settings.train, settings.optim, 12, 0, "fp32")
    batch = {name: each.to(world.device) for name, each in batch_of(objective, 10).items()}
    before, gradients = {}, {}
    for each in filter(lambda each: each.requires_grad, objective.parameters()):
        before[each] = each.detach().clone()
        each.register_hook(lambda gradient, each=each: gradients.update({each: gradient.clone()}))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        trainer.step(itertools.repeat(batch), Step(11, 12))
    assert sum((gradients[each] * (each - old)).sum() for each, old in before.items()) < 0

    def inside_adamw(event):  # its CPU kernel reads the step counts
        return event is not None and ("adamw" in event.name or inside_adamw(event.cpu_parent))

    used = Counter(event.name for event in profile.events() if not inside_adamw(event))
    assert used["aten::addmm"]
    assert used["aten::nonzero"] == used["aten::masked_select"] == 0
    assert used["aten::_local_scalar_dense"] == 0
    assert len(trainer.optimizer.inner.state) == len(trainer.optimizer.parameters)
