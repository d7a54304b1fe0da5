"""Plans for real machines and datasets, from their rates alone."""

import json
from dataclasses import asdict, replace
from functools import partial

import pytest

from sslvit.features.speed import Machine
from sslvit.jobs import adapt, distill, planning
from sslvit.jobs.fit import plan as fit
from sslvit.jobs.planning import LabelCosts, Measurements, ModelCost

# The machine, and the images a second that DINOv2-S embeds on one device at 224 px.
MACHINES = {
    "laptop": (Machine(1, 2, True, 0), 4),
    "two cores": (Machine(1, 2, True, 0), 45),
    "H100": (Machine(1, 16, False, 15), 9000),
    "8 H100s": (Machine(8, 14, False, 13), 9000),
}
TILE, PHOTO, LARGE_PHOTO = 3e-4, 3e-3, 0.06  # seconds to decode one


def cost(side, rate, parameters=22e6):
    return ModelCost((side, side), parameters, 4e-6 * parameters, 1.0, rate)


def measured(machine, images, decoding=TILE, labels=200, val=1000):
    machine, rate = MACHINES[machine]
    sizes = [cost(side, rate * (224 / side) ** 2) for side in (224, 168, 112, 84, 56)]
    costs = labels and LabelCosts(labels, val, 32, decoding, 0.5, 64, 1e-4)
    scored = [size for size in sizes if size.image_size != (84, 84)]
    return Measurements(machine, 20, images, False, decoding, sizes, scored, costs or None)


def adapting(measurements, seconds):
    return adapt.plan(adapt.Training(4, "", 5 / 3), measurements, seconds)


def distilling(measurements, seconds, sides=(64, 32)):
    rate = min(65 * measurements.options[0].images_per_second, 100_000)
    students = [
        distill.Student(cost(side, rate * min(1, 100 / side), 8e5), "ViT", 8, 0.25, 250_000)
        for side in sides
    ]
    return distill.plan(students, "", measurements, seconds)


def epochs(plan, images):
    return plan.steps * plan.batch_size / (getattr(plan, "images", None) or images)


@pytest.mark.parametrize(
    ("machine", "images", "side", "batch", "steps"),
    [
        ("laptop", 200, 168, 32, (80, 130)),
        ("laptop", 2_000_000, 168, 32, (80, 130)),
        ("two cores", 200, 224, 32, (625, 625)),  # a hundred epochs, which end a little early
        ("two cores", 2_000_000, 224, 32, (700, 950)),
        ("H100", 200, 224, 32, (625, 625)),
        ("H100", 2_000_000, 224, 256, (5000, 6000)),
        ("8 H100s", 200, 224, 32, (625, 625)),
        ("8 H100s", 2_000_000, 224, 2048, (5000, 6000)),
    ],
)
def test_twenty_minutes_of_adapting(machine, images, side, batch, steps):
    plan = adapting(measured(machine, images), 1200)
    assert (plan.trained.image_size, plan.batch_size) == ((side, side), batch)
    assert steps[0] <= plan.steps <= steps[1]


@pytest.mark.parametrize(
    ("machine", "images", "teacher", "targets", "cached", "batch"),
    [
        ("laptop", 200, 224, "cached", (200, 200), 128),
        ("laptop", 2_000_000, 112, "cached", (5000, 7000), 64),
        ("two cores", 200, 224, "live", None, 32),  # which can afford a new crop for every view
        ("two cores", 2_000_000, 224, "cached", (15_000, 22_000), 256),
        ("H100", 200, 224, "live", None, 32),
        ("H100", 2_000_000, 224, "live", None, 256),
        ("8 H100s", 200, 224, "live", None, 32),
        ("8 H100s", 2_000_000, 224, "live", None, 2048),
    ],
)
def test_twenty_minutes_of_distilling(machine, images, teacher, targets, cached, batch):
    plan = distilling(measured(machine, images), 1200)
    assert (plan.trained.image_size, plan.pretrained.image_size[0]) == ((64, 64), teacher)
    assert (plan.targets, plan.batch_size) == (targets, batch)
    assert cached[0] <= plan.images <= cached[1] if cached else plan.images is None
    assert plan.steps >= 500


@pytest.mark.slow
@pytest.mark.parametrize("machine", MACHINES)
@pytest.mark.parametrize("images", [16, 200, 2_000_000])
@pytest.mark.parametrize("decoding", [TILE, PHOTO, LARGE_PHOTO])
@pytest.mark.parametrize(("planner", "most_epochs"), [(adapting, 100), (distilling, 400)])
def test_every_plan_is_sound_and_the_least_budget_is_the_least(
    machine, images, decoding, planner, most_epochs
):
    found = measured(machine, images, decoding)
    least = 60 * planning.least_minutes(planner, found, 1)
    too_short = planner(found, least / 1.6)
    assert too_short.steps < too_short.least_steps
    for seconds in (*(least * 1.3**n for n in range(12)), 36_000):
        plan = planner(found, seconds)
        assert plan.least_steps <= plan.steps <= plan.most_steps
        assert epochs(plan, images) <= most_epochs
        assert plan.batch_size <= images
        assert plan.batch_size % found.machine.ranks == 0
        assert plan.workers < found.machine.cores


def test_slow_decoding_and_fitting_leave_fewer_images_to_score():
    def scored(found):
        plan = planning.plan_scoring(found, found.options[0], found.options[0], 300)
        assert plan.seconds <= 0.29 * 300 + 1
        return plan.train + plan.val

    tiles = measured("two cores", 5000)
    slow_fits = replace(tiles, labels=replace(tiles.labels, fitting=5.0))
    assert scored(tiles) > 1.5 * scored(slow_fits)
    assert scored(tiles) > 5 * scored(measured("two cores", 5000, LARGE_PHOTO))
    assert scored(measured("H100", 5000)) == 1200


def test_where_loading_is_the_limit_no_model_is_shrunk_for_it():
    found = measured("H100", 2_000_000, decoding=2.0, labels=0)
    assert adapting(found, 300).trained.image_size == (224, 224)
    plan = partial(distilling, sides=(224, 128, 64))(found, 1200)
    assert (plan.trained.image_size, plan.pretrained.image_size) == ((224, 224), (224, 224))


def test_large_photos_get_a_worker_on_a_cpu_and_tiles_do_not():
    assert adapting(measured("two cores", 500, LARGE_PHOTO), 1200).workers == 1
    assert adapting(measured("two cores", 500), 1200).workers == 0


@pytest.mark.parametrize("decoding", [TILE, PHOTO, LARGE_PHOTO])
@pytest.mark.parametrize("images", [200, 2_000_000])
def test_a_longer_budget_is_never_refused_where_a_shorter_one_works(images, decoding):
    found = measured("laptop", images, decoding)
    for planner in (adapting, partial(distilling, sides=(224, 128, 64, 32))):
        works = [planner(found, 20 * 1.06**n).is_long_enough for n in range(75)]
        assert works == sorted(works)


def test_the_bank_grows_with_the_budget_and_its_time_is_not_trained_in():
    found, training = measured("two cores", 50_000), adapt.Training(4, "", 2.1, has_bank=True)
    banks = [adapt.plan(training, found, 60 * minutes).bank_size for minutes in (10, 20, 60)]
    assert banks[0] < banks[1] < banks[2] == 20_000
    without = adapt.plan(training._replace(has_bank=False), found, 1200)
    assert without.bank_size is None
    assert adapt.plan(training, found, 1200).steps == pytest.approx(0.7 * without.steps, abs=2)


def fitting(machine, labels, minutes, student=None, images=30_000, has_classes=False, **others):
    measurements = measured(machine, images, labels=labels, **{"val": 0} | others)
    blocks = 6 if labels < 1000 else None
    training = fit.Training(blocks, "", 2 if blocks else 3, 14, 0.5, ample_area=100**2)
    training = training._replace(has_classes=has_classes)
    measurements = replace(measurements, options=measurements.options[1:])
    return fit.plan(training, student, measurements, 60 * minutes)


@pytest.mark.parametrize(
    ("machine", "labels", "minutes", "side", "folding", "steps"),
    [
        ("two cores", 200, 20, 168, (3, 3), (125, 125)),  # twenty epochs, which end early
        ("two cores", 200, 3, 112, (3, 3), (75, 125)),
        ("two cores", 40, 20, 168, (3, 3), (80, 80)),  # in smaller batches
        ("two cores", 4000, 20, 112, (8, 1), (700, 1200)),
        ("two cores", 15_000, 20, 112, (10, 1), (1500, 2500)),
        ("laptop", 200, 20, 112, (3, 3), (60, 110)),
        ("H100", 200, 20, 168, (3, 3), (125, 125)),
        ("H100", 100_000, 20, 168, (50, 1), (7000, 8000)),
    ],
)
def test_fit_takes_the_largest_size_that_all_its_runs_can_afford(
    machine, labels, minutes, side, folding, steps
):
    plan = fitting(machine, labels, minutes)
    assert (plan.trained.image_size[0], plan.folding, plan.labels) == (side, folding, labels)
    assert steps[0] <= plan.steps <= steps[1]


def test_fit_reads_only_the_labels_that_it_can_learn_from():
    assert 10_000 < fitting("two cores", 5_000_000, 20).labels < 100_000
    assert fitting("two cores", 50_000, 20, decoding=LARGE_PHOTO).labels == 2000


def test_many_gpus_take_enough_steps_on_a_few_labels():
    assert fitting("8 H100s", 10, 20).is_long_enough


def test_too_short_a_fit_is_no_plan():
    assert not fitting("laptop", 200, 1).is_long_enough


@pytest.mark.parametrize(
    ("labels", "minutes", "others", "why"),
    [
        (200, 20, {"has_classes": False}, "only classes"),
        (200, 20, {"images": 700}, "under 600 would add little"),
        (200, 3, {}, "the labels need this time"),
        (4000, 20, {}, "the labels need this time"),
        (6000, 600, {}, "so many labels"),
    ],
)
def test_where_a_pool_cannot_help_the_labels_get_all_the_time(labels, minutes, others, why):
    plan = fitting("two cores", labels, minutes, **{"has_classes": True} | others)
    assert why in plan.reasons[fit.POOL]
    assert replace(plan, reasons={}) == replace(fitting("two cores", labels, minutes), reasons={})


@pytest.mark.parametrize(
    ("machine", "images"), [("two cores", (9000, 13_000)), ("H100", (20_000, 20_000))]
)
def test_a_pool_gets_the_time_that_the_labels_leave(machine, images):
    plan, alone = (fitting(machine, 200, 20, has_classes=each) for each in (True, False))
    assert (plan.trained, plan.steps, plan.folding) == (alone.trained, alone.steps, alone.folding)
    assert images[0] <= plan.pool.images <= images[1]
    assert fit.FitPlan.from_json(json.loads(json.dumps(asdict(plan)))) == plan


def test_a_plan_with_a_student_is_stored_whole():
    plan = fitting("two cores", 200, 20, student=distilling)
    assert plan.is_long_enough
    assert plan.student.pretrained == plan.trained
    assert fit.FitPlan.from_json(json.loads(json.dumps(asdict(plan)))) == plan
