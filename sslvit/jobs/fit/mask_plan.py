"""Plans `sslvit fit` on masks from measured rates: the zoom, the window, and the steps."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from sslvit.backbones.spec import Size
from sslvit.data.transforms.paired import cache_bytes
from sslvit.jobs import planning
from sslvit.jobs.fit.mask_survey import MaskSurvey
from sslvit.jobs.fit.plan import LEAST_LEFT, POOL, Training
from sslvit.jobs.planning import JobPlan, Measurements, ModelCost, ScoringPlan
from sslvit.run.config import RunConfig

HELD_OUT, MOST_HELD_OUT = 0.2, 200  # as a share, and in images
_POOL_SHARE = 0.08  # of the budget, at most, goes into predicting the masks of the pool
_PROBE_SHARE, _VAL_SHARE, _READING_SHARE = 0.04, 0.1, 0.1  # of the budget, at most
_LEAST_LABELS = 16  # that are used, probed and scored, however short the budget
_READS = 6  # times that a labelled image or its mask is decoded before training
_AMPLE_WIDTH, _MOST_ZOOM = 8, 4  # pixels, to which the thinnest class may be shrunk
_FEWEST_CROPS, _MOST_CROPS = 4, 8  # in a batch on a CPU
_LARGEST_SPECK = 32  # pixels
_MOST_EPOCHS = 400  # of the labelled pixels
_DECODER_PASSES = 1.0  # what training it costs, in forward passes of the backbone
_OVERLAP = 1.8  # forward passes for each pixel that is predicted, with the decoder's
_CROP_SECONDS, _OTHER_SECONDS = 0.002, 20  # to cut a crop; and to load, save and report
_BYTES_PER_PIXEL, _DECODES = 4, 4  # of a photo with its mask; and what both cost for one crop
_SPARSE = {
    "objective.pastes": 3,
    "objective.by_class": 0.3,
    "objective.prior_correction": 0.375,
    "optim.head_lr_scale": 60.0,
}


class _Needs(NamedTuple):
    """What training takes, before the window may be larger."""

    steps: int
    pixels: int  # in each batch
    context: float  # the window's side, in lengths of a region


# The backbone knows large things, and needs to see them. Fine detail is learned by the decoder
# from nothing, which takes many steps and few pixels.
_FOR_LARGE, _FOR_FINE = _Needs(2500, 100_000, 2), _Needs(8000, 25_000, 1)


@dataclass(frozen=True, kw_only=True)
class MaskPlan(JobPlan):
    """Its steps are those of both runs together."""

    least_steps, steps_at_full_rate = 20, 20_000

    trained_blocks: int | None
    has_new_bands: bool
    labels: int  # that are used
    zoom: float
    min_region: int
    is_sparse: bool
    is_sided: bool
    ranks: int
    image_seconds: float  # to predict one image's mask
    pool: int = 0  # unlabelled images, whose predicted masks the second run learns too

    @property
    def first_share(self) -> float:
        """The share of the training time that the run without the held-out images gets."""
        return 0.5 if self.pool else 0.7

    @property
    def is_long_enough(self) -> bool:
        return self.steps >= 2 * self.least_steps

    def with_symmetries(self, turns: bool, flip: bool, why: dict[str, str]) -> Self:
        why = why | {"Flips": "yes; no two classes mirror each other."}
        if self.is_sided:
            turns = flip = False
            why = dict.fromkeys(why, "no; two classes mirror each other, as left and right do.")
        return super().with_symmetries(turns, flip, why)

    def _with_job_settings(self, recipe: RunConfig) -> RunConfig:
        settings = {
            "backbone.trained_blocks": self.trained_blocks,
            "objective.zoom": self.zoom,
            "objective.min_region": self.min_region,
            "train.loss_batch_size": self.batch_size // self.ranks,
        }
        stem = {"optim.stem_lr_scale": 10} if self.has_new_bands else {}
        return recipe.with_settings(settings | stem | (_SPARSE if self.is_sparse else {}))


def plan(masks: MaskSurvey, training: Training, measured: Measurements, seconds: float) -> MaskPlan:
    """Take the largest window that the regions need, and at which the time allows enough steps."""
    needs = _FOR_LARGE
    if masks.is_sparse and masks.thinnest < _AMPLE_WIDTH:
        needs, training = _FOR_FINE, _mostly_frozen(training)
    plans = [_plan_at(size, masks, needs, training, measured, seconds) for size in measured.options]
    context = needs.context * masks.extent
    ample = [each for each in plans if min(each.trained.image_size) >= context * each.zoom]
    plans = plans[max(len(ample) - 1, 0) :]
    half = [each for each in plans if math.prod(each.trained.image_size) >= training.ample_area]
    enough = (each for each in half if each.steps >= min(needs.steps, each.most_steps or 0))
    chosen = next(enough, half[-1] if half else plans[0])
    chosen = chosen if chosen.is_long_enough else plans[-1]

    why = training.why_size or (
        "ample for these regions" if ample else "the pretrained model's own"
    )
    why = why if chosen == plans[0] else "the largest that the time allows"
    reasons = {
        "Zoom": _describe_zoom(chosen.zoom, masks),
        "Window": "{}x{} px; {}.".format(*chosen.trained.image_size, why),
        "Trained": f"a decoder, and {training.why}",
        "Held out": "a part of the images; then a shorter run goes on with all of them.",
    }
    if masks.is_sparse:
        reasons["Copy-paste"] = "yes; small regions on a wide background may lie anywhere."
    if chosen.min_region > 1:
        why = "no more than half of the smallest labelled ones"
        reasons["Specks"] = f"regions under {chosen.min_region} px are dropped, which is {why}."
    return _with_pool(replace(chosen, reasons=reasons), training, measured, seconds)


def _with_pool(
    alone: MaskPlan, training: Training, measured: Measurements, seconds: float
) -> MaskPlan:
    assert measured.labels
    available = measured.images - measured.labels.train * training.labels_are_of_data
    afforded, least = (
        int(_POOL_SHARE * seconds / alone.image_seconds),
        max(LEAST_LEFT, alone.labels),
    )
    if not available:
        return alone
    pool = 0
    if alone.is_sparse:
        why = "not used, since a defect that the model misses would be learned as background."
    elif measured.streamed:
        why = "not used, since a stream needs sslvit index first."
    elif available < least:
        why = f"not used, since under {least:,} would add little to these masks."
    elif afforded < least:
        why = "not used, since the masks need this time. With more --minutes, they are."
    else:
        pool = min(available, afforded)
        why = f"the second run also learns the first one's masks of up to {pool:,}."
    return replace(alone, pool=pool, reasons=alone.reasons | {POOL: why})


def _mostly_frozen(training: Training) -> Training:
    if not training.blocks:
        return training._replace(ample_area=0)
    blocks = math.ceil(training.blocks / 3)
    why = f"the last {blocks} blocks; fine detail gains more from further steps."
    passes = 1 + (training.passes - 1) * blocks / training.blocks
    return training._replace(blocks=blocks, why=why, passes=passes, ample_area=0)


def zoom_for(masks: MaskSurvey, window: Size) -> float:
    """Shrink images as far as their thinnest class allows, but let them fill a window."""
    filling = min(side / length for side, length in zip(window, masks.shape, strict=True))
    zoom = min(max(min(_AMPLE_WIDTH / masks.thinnest, 1), filling, 0.01), _MOST_ZOOM)
    return 1.0 if 0.75 < zoom < 1.15 else float(f"{zoom:.3g}")  # resampling is not worth so little


def min_region_for(masks: MaskSurvey) -> int:
    return int(min(max(masks.smallest / 2, 1), _LARGEST_SPECK)) if masks.is_sparse else 1


def plan_probe(measured: Measurements, plan: MaskPlan, seconds: float) -> ScoringPlan:
    """Choose how many masks the probe learns from, at its largest size, and how many it scores."""
    labels = measured.labels
    largest = max(measured.baselines, key=lambda cost: math.prod(cost.image_size))
    assert labels
    embedding = measured.embedding(largest, labels.decoding)
    train = min(max(int(_PROBE_SHARE * seconds / embedding), _LEAST_LABELS), plan.labels)
    each_val = embedding + plan.image_seconds + labels.predicting
    val = min(max(int(_VAL_SHARE * seconds / each_val), _LEAST_LABELS), labels.val)
    baselines = [cost for cost in measured.baselines if cost.image_size == largest.image_size]
    probing = len(baselines) * (train * embedding + labels.fitting)
    return ScoringPlan(baselines, train, val, seconds=probing + val * each_val)


def _plan_at(
    size: ModelCost,
    masks: MaskSurvey,
    needs: _Needs,
    training: Training,
    measured: Measurements,
    seconds: float,
) -> MaskPlan:
    machine, costs, area = measured.machine, measured.labels, math.prod(size.image_size)
    assert costs
    reading = _READS * machine.seconds_per_image(0, costs.decoding, None)
    labels = min(costs.train, max(int(_READING_SHARE * seconds / reading), _LEAST_LABELS))
    zoom = zoom_for(masks, size.image_size)
    network = (training.passes + _DECODER_PASSES) / size.images_per_second
    windows = max(math.prod(masks.shape) * zoom**2 / area, 1)  # that an image fills
    decoded = labels * math.prod(masks.shape) * _BYTES_PER_PIXEL
    misses = max(1 - cache_bytes() / decoded, 0)  # the share of the crops that wait for decoding
    cropping = _CROP_SECONDS + misses * _DECODES * costs.decoding
    workers = planning.loader_workers(machine, network, cropping)
    bare = MaskPlan(
        trained=size,
        pretrained=size,
        batch_size=0,
        steps=0,
        workers=workers,
        trained_blocks=training.blocks,
        has_new_bands=training.has_new_bands,
        labels=labels,
        zoom=zoom,
        min_region=min_region_for(masks),
        is_sparse=masks.is_sparse,
        is_sided=masks.is_sided,
        ranks=machine.ranks,
        image_seconds=(_OVERLAP * windows / size.images_per_second + costs.decoding)
        / machine.ranks,
    )
    held_out = 0 if costs.val else min(HELD_OUT * labels, MOST_HELD_OUT)
    other = measured.spent + _OTHER_SECONDS + labels * reading + held_out * bare.image_seconds
    left = max(seconds - other - plan_probe(measured, bare, seconds).seconds, 0)

    views = left / machine.seconds_per_image(network, cropping, workers)
    most = int(_MOST_EPOCHS * labels * windows)
    least = min(max(round(needs.pixels / area), _FEWEST_CROPS), _MOST_CROPS)
    batch = machine.ranks * least
    if not machine.on_cpu:  # a GPU takes a larger batch in the same time
        batch = max(batch, planning.batch_size(machine, min(views, most), most, least))
    most_steps = max(most // batch, 4 * MaskPlan.least_steps)
    steps = min(planning.steps(views, batch, left), most_steps)
    return replace(bare, batch_size=batch, steps=steps, most_steps=most_steps)


def _describe_zoom(zoom: float, masks: MaskSurvey) -> str:
    if zoom > 1:
        return f"{zoom:g}; the images are smaller than a window."
    scale = "1, the images' own scale" if zoom == 1 else f"{zoom:g}"
    return f"{scale}; the thinnest regions are {masks.thinnest:.0f} px wide."
