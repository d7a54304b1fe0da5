"""Pretraining without labels improves k-NN on held-out images."""

import numpy as np
import pytest
from PIL import Image

import sslvit
from sslvit import objectives
from sslvit.data.packing.pack import pack
from sslvit.objectives.mae import MAE
from sslvit.objectives.parts.multicrop import MultiView
from sslvit.objectives.simmim import SimMIM
from support import metrics, tiny

SHORT = ["train.steps=200", "train.batch_size=32", "train.log_every=25", "train.monitor_images=0"]
SHORT += ["train.checkpoint_every=999", "backbone.depth=1", "optim.betas=[0.9,0.95]"]
SHORT += ["objective.flip=false", "objective.crop_area=[1,1]"]  # these would move the stripes
SHORT += ["train.resolutions=null", "backbone.whitened_stem=false", "optim.stem_lr_scale=1"]
COLOUR = ["objective.jitter=[0.6,0,0.4,0.5]", "objective.grey_prob=0", "optim.lr=2e-3"]
HEAD = [*COLOUR, "objective.jitter_prob=1", "objective.head_width=128", "objective.bottleneck=32"]
DISTILLATION = [*HEAD, "objective.prototypes=64", "objective.freeze_last_layer=0"]
# In so short a run, a teacher that drifts faster than its centre follows gives all one target.
DISTILLATION += ["objective.momentum=[0.97,0.97]", "objective.centre_momentum=0.5"]
DISTILLATION += ["objective.teacher_temp=[0.02,0.02]", "optim.head_lr_scale=0.1"]
MASKED = ["objective.mask_ratio=0.5", "backbone.pool=mean", "optim.name=muon", "optim.lr=1e-2"]
# A recipe, its changes, and a logged term with what it stays under once the task is solved.
CASES = {
    "crossmae": ("cifar/fast_mae_vit", MASKED, "loss", 0.6),
    "dino": ("cifar/dino_vit", DISTILLATION, "loss", 2.5),  # guessing gives ln 64, or 4.2
    "dinov2": ("cifar/dinov2_vit", DISTILLATION, "view_loss", 3.5),
    "infonce": ("adapt", COLOUR, "loss", 3),  # guessing among 63 views gives 4.1
    "lejepa": ("cifar/lejepa_vit", [*HEAD, "objective.sigreg_weight=0.01"], "loss", 0.1),
    "mae": ("cifar/mae_vit", MASKED, "loss", 0.6),
    "simmim": ("cifar/simmim_vit", ["train.steps=150", "objective.mask_ratio=0.3"], "loss", 0.4),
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


def mismatch(patch):
    """Breaks every loss in one way: it compares each image with its neighbour."""

    def rolled(method):
        return lambda *given: method(*given).roll(1, 0)

    def views(self, batch, whole=MultiView.views):
        (both,) = whole(self, batch)
        return [both.roll(1, 0)]

    patch.setattr(MAE, "target", rolled(MAE.target))
    patch.setattr(SimMIM, "_pixels", rolled(SimMIM._pixels))
    patch.setattr(MultiView, "views", views)


def test_every_objective_without_labels_or_a_teacher_has_a_case():
    kinds = objectives.available().items()
    found = {name for name, k in kinds if not (k.supervised or k.frozen_models)}
    assert set(CASES) == found - {"neighbours"}  # whose teacher is its start


@pytest.mark.slow
@pytest.mark.parametrize("objective", CASES)
def test_it_improves_the_features_unless_its_loss_is_broken(sets, tmp_path, monkeypatch, objective):
    recipe, changes, term, solved = CASES[objective]

    def outcome(name, *more):
        overrides = tiny(sets[0], tmp_path / name, *SHORT, *changes, *more, recipe=recipe)
        run = sslvit.train(recipe, overrides)
        score = sslvit.score_knn(run, *sets, label_fraction=0.1, precision="fp32", workers=0)
        return score["top1"], metrics(run)[-1]

    assert outcome("untrained", "train.steps=1", "optim.lr=1e-12")[0] < 60
    top1, last = outcome("trained")
    assert top1 > (80 if objective == "crossmae" else 85)
    assert last[term] < solved  # merely growing blind to colour would raise the score too
    assert "dino" not in objective or last["teacher_information"] > 1
    mismatch(monkeypatch)
    assert outcome("broken")[1][term] > solved
