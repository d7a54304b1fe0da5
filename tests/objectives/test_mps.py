"""Every objective keeps to what Apple's MPS can do, as far as a CPU can tell."""

import itertools
from importlib.resources import files

import pytest
import torch
import torch.nn.functional as F
import yaml
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from sslvit import objectives
from sslvit.objectives.distill import average_pool, sample_at
from sslvit.run.config import load_config
from sslvit.runtime import distributed
from sslvit.runtime.schedules import Step
from sslvit.training.trainer import Trainer
from support import batch_of, build, on_cpu_only, shrunk

RECIPES = {
    "adapt_neighbours": [],
    "mae_vit_b": [],
    "crossmae_vit_b": ["optim.name=muon"],
    "simmim_swin_b": ["objective.norm_window=5"],
    "dino_swin_t": ["objective.region_loss=true"],
    "dinov2_vit_l": ["objective.targets=sinkhorn"],
    "cifar/lejepa_vit": [],
    "adapt": [],
    "eurosat/distill_vit": ["objective.teacher_size=40"],  # a map of 10 x 10, pooled to 8 x 8
    "finetune/vit_b": [],
    "finetune/segment": [],
    "probe/mae": [],
    "probe/dino": [],
}


@pytest.fixture(scope="module")
def missing():
    """The operators that torch's own table gives a CPU kernel and none that runs on MPS."""
    table = files("torchgen") / "packaged/ATen/native/native_functions.yaml"
    entries = yaml.load(table.read_text(), getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    kernels = {e["func"].partition("(")[0]: ", ".join(e.get("dispatch", ())) for e in entries}
    for entry in entries:
        kernels[entry["func"].partition("(")[0]] += kernels.get(
            entry.get("structured_delegate"), ""
        )
    return {
        name
        for name, keys in kernels.items()
        if "CPU" in keys.split(", ")
        and not ("MPS" in keys.split(", ") or "Composite" in keys or "_for_cpu" in name)
    }


class LikeMPS(TorchDispatchMode):
    def __init__(self, missing):
        super().__init__()
        self.missing = missing

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        name, kwargs = operator.name().removeprefix("aten::"), kwargs or {}
        assert name not in self.missing, f"MPS has no {name}"
        if name == "_adaptive_avg_pool2d":
            sides = zip(args[0].shape[-2:], args[1], strict=True)
            assert not any(old % new for old, new in sides), "MPS needs sizes that divide"
        if name == "grid_sampler_2d":
            assert args[3] == 0, "MPS may pad only with zeros"
        result = operator(*args, **kwargs)
        tensors = [each for each in tree_leaves(result) if isinstance(each, torch.Tensor)]
        assert all(each.dtype != torch.float64 for each in tensors), f"MPS has no float64: {name}"
        return result


class BlockingCopies(torch.overrides.TorchFunctionMode):
    """On a CPU, `to` returns before any operator is dispatched."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        assert not (kwargs or {}).get("non_blocking"), "MPS may read the source after it is freed"
        return function(*args, **kwargs or {})


@pytest.mark.slow
@on_cpu_only
@pytest.mark.parametrize("recipe", RECIPES)
def test_an_objective_starts_steps_and_draws(missing, recipe):
    config = load_config(recipe, [*shrunk(recipe), *RECIPES[recipe], "train.batch_size=4"])
    objective = build(recipe, *RECIPES[recipe])
    batch = batch_of(objective, 4)
    trainer = Trainer(objective, distributed.start(), config.train, config.optim, 9, 0, "fp32")
    with LikeMPS(missing):
        with BlockingCopies(), torch.no_grad():  # AdamW's own copies stay on the device
            objective.initialise(batch)
            objective.pictures(batch)
            objective(batch, Step(0, 9))
        assert trainer.step(itertools.repeat(batch), Step(8, 9)).applied


def test_those_recipes_have_every_objective():
    assert {load_config(each).objective.name for each in RECIPES} == set(objectives.available())


@pytest.mark.parametrize(
    "refused",
    [
        lambda x: F.adaptive_avg_pool2d(x, 3),
        lambda x: F.grid_sample(x, x[:, :, :, :2], padding_mode="border", align_corners=False),
        lambda x: x.double(),
        lambda x: x.to(x.device, non_blocking=True),
    ],
)
def test_the_check_refuses(missing, refused):
    with LikeMPS(missing), BlockingCopies(), pytest.raises(AssertionError, match="MPS"):
        refused(torch.zeros(1, 1, 4, 4))


@pytest.mark.parametrize("size", [(8, 8), (10, 13), (5, 1), (7, 9)])
def test_pooling_and_sampling_equal_torchs(size):
    torch.manual_seed(0)
    maps, places = torch.randn(2, 3, 10, 13), 2 * torch.rand(2, 99, 2) - 1
    pooled = F.adaptive_avg_pool2d(maps, size)
    torch.testing.assert_close(average_pool(maps, size), pooled)
    bordered = F.grid_sample(pooled, places[:, None], padding_mode="border", align_corners=False)
    torch.testing.assert_close(sample_at(pooled, places), bordered[:, :, 0].mT)
