"""The verdicts on a task's run time, on seeded data with known changes and with none."""

import random
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pytest

from asyncqueue.operations.trends import find_change, is_steady
from asyncqueue.values.model import TaskSample

START = datetime(2030, 1, 1, tzinfo=UTC)
RUNS = 100

SHAPES = {
    "even": lambda rng: rng.uniform(0.8, 1.2),
    "skewed": lambda rng: rng.lognormvariate(0, 1),
    "two kinds": lambda rng: rng.choice([0.1, 0.1, 0.1, 2]),
    "rare stalls": lambda rng: 60 if rng.random() < 0.005 else rng.uniform(0.8, 1.2),
}
TRAFFIC = {
    "thin": lambda rng, minute: rng.choice([0, 0, 1, 2]),
    "busy": lambda rng, minute: rng.randint(15, 25),
    "a surge": lambda rng, minute: 25 if minute >= 45 else rng.randint(3, 6),
}


def history(seed, shape="even", traffic="busy", factor=lambda minute: 1, length=60):
    rng, samples = random.Random(seed), []
    for minute in range(length):
        load = rng.lognormvariate(0, 0.1) * factor(minute)
        if runs := [SHAPES[shape](rng) * load for _ in range(TRAFFIC[traffic](rng, minute))]:
            at, counts = START + timedelta(minutes=minute), {"failed": 0, "retried": 0}
            samples.append(
                TaskSample(at=at, completed=len(runs), ran=sum(runs), longest=max(runs), **counts)
            )
    return samples


def step(at, factor):
    return lambda minute: factor if minute >= at else 1


def test_tasks_that_never_changed_raise_few_false_alarms():
    alarms = {
        (shape, traffic): sum(bool(find_change(history(n, shape, traffic))) for n in range(RUNS))
        for shape in SHAPES
        for traffic in TRAFFIC
    }
    print(f"{sum(alarms.values())} false alarms in {RUNS * len(alarms)}: {alarms}")
    assert sum(alarms.values()) <= 0.005 * RUNS * len(alarms)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("factor", [5, 1 / 5])
def test_a_fivefold_change_is_found_with_its_minute(shape, factor):
    right = reversed_ = 0
    for seed in range(RUNS):
        at = 10 + seed % 45
        samples = history(seed, shape, factor=step(at, factor))
        assert not is_steady(samples)
        if change := find_change(samples):
            reversed_ += (change.factor > 1) != (factor > 1)  # as after two stalls in three minutes
            right += abs(change.at - START - timedelta(minutes=at)) <= timedelta(minutes=2)
    print(f"{shape}, x{factor}: {right} of {RUNS} right, {reversed_} reversed")
    assert right >= 0.9 * RUNS and reversed_ <= 0.01 * RUNS


@pytest.mark.parametrize(("length", "at"), [(2, 1), (4, 2), (60, 59), (60, 58)])
def test_a_change_that_is_too_new_to_judge_is_called_neither_steady_nor_faster(length, at):
    for seed in range(20):
        samples = history(seed, factor=step(at, 5), length=length)
        change = find_change(samples)
        assert not is_steady(samples) and (change is None or change.factor > 1)


def test_an_even_task_is_steady_once_there_are_minutes_enough():
    assert all(is_steady(history(seed)) for seed in range(20))
    assert not is_steady(history(0, length=1)) and not is_steady([])
    assert find_change([]) is None


def test_a_slow_spell_that_has_passed_is_no_change():
    assert find_change(history(0, factor=lambda minute: 5 if 30 <= minute < 45 else 1)) is None


def test_a_slow_start_does_not_hide_a_later_slowdown():
    change = find_change(history(0, factor=lambda m: 100 if m < 4 else 5 if m >= 50 else 1))
    assert (round(change.factor), change.at) == (5, START + timedelta(minutes=50))
    assert str(replace(change, before=1, after=3)) == "3.0x slower"
    assert str(replace(change, before=20, after=1)) == "20x faster"


def test_a_task_that_now_fails_at_once_is_not_faster():
    samples = history(0, factor=step(40, 0.05))
    samples[40:] = [replace(each, completed=0, failed=each.completed) for each in samples[40:]]
    assert find_change(samples) is None


def test_milliseconds_are_no_change():
    assert find_change(history(0, factor=lambda minute: 0.004 if minute >= 30 else 0.001)) is None
