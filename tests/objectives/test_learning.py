"""Pretraining without labels improves k-NN on held-out images. For MAE, the demo shows it."""

import numpy as np
import pytest
from PIL import Image

import sslvit
from sslvit.data.packing.pack import pack
from support import metrics, tiny

SHORT = ["train.steps=200", "train.batch_size=32", "train.log_every=25", "train.monitor_images=0"]
SHORT += ["train.checkpoint_every=999", "backbone.depth=1", "optim.betas=[0.9,0.95]"]
SHORT += ["objective.flip=false", "objective.crop_area=[1,1]"]  # these would move the stripes
DISTILLATION = ["objective.prototypes=64", "objective.head_width=128", "objective.bottleneck=32"]
DISTILLATION += ["objective.jitter=[0.6,0,0.4,0.5]", "objective.jitter_prob=1"]
DISTILLATION += ["objective.grey_prob=0", "objective.freeze_last_layer=0", "optim.lr=2e-3"]
# In so short a run, a teacher that drifts faster than its centre follows gives all one target.
DISTILLATION += ["objective.momentum=[0.97,0.97]", "objective.centre_momentum=0.5"]
DISTILLATION += ["objective.teacher_temp=[0.02,0.02]", "optim.head_lr_scale=0.1"]
RECIPES = {
    "adapt": ["objective.jitter=[0.6,0,0.4,0.5]", "optim.lr=2e-3"],
    "cifar/dino_vit": DISTILLATION,
    "cifar/dinov2_vit": DISTILLATION,
    "cifar/simmim_vit": ["objective.norm_window=7", "backbone.layer_scale=1", "train.steps=150"],
}


def stripes(folder, count, seed):
    """The class is the direction of faint stripes, which the colour of the paper swamps."""
    rng, (y, x) = np.random.default_rng(seed), np.mgrid[:16, :16]
    for number in range(count):
        ink = (x, y, x + y, x - y)[number % 4] % 4 < 2
        pixels = rng.uniform(30, 190, 3) + 36 * ink[..., None] + rng.normal(0, 2, (16, 16, 3))
        path = folder / "images" / str(number % 4) / f"{number}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels.astype(np.uint8)).save(path)
    pack(folder / "images", folder / "packed")
    return folder / "packed"


@pytest.fixture(scope="module")
def sets(tmp_path_factory):
    return [stripes(tmp_path_factory.mktemp("stripes"), 200, seed) for seed in (0, 1)]


@pytest.mark.parametrize("recipe", RECIPES)
def test_pretraining_improves_the_features(sets, tmp_path, recipe):
    def top1(name, *more):
        overrides = tiny(sets[0], tmp_path / name, *SHORT, *RECIPES[recipe], *more, recipe=recipe)
        run = sslvit.train(recipe, overrides)
        return sslvit.score_knn(run, *sets, label_fraction=0.1, precision="fp32", workers=0)["top1"]

    assert top1("untrained", "train.steps=1", "optim.lr=1e-12") < 70
    assert top1("trained") > 85
    # Merely growing blind to colour would raise the score too, so the task must be solved as well.
    last = metrics(tmp_path / "trained")[-1]
    solved = 3 if recipe == "adapt" else 0.4  # guessing among 63 views gives 4.1
    assert last["teacher_information"] > 1 if "dino" in recipe else last["loss"] < solved
