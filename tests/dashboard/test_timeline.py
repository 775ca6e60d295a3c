"""Where a workflow's steps, attempts and waits are drawn."""

from datetime import UTC, datetime, timedelta

from asyncqueue.dashboard.timeline import lay_out
from asyncqueue.values.model import AttemptError, StepInfo


def at(seconds):
    return (
        None if seconds is None else datetime(2030, 1, 1, tzinfo=UTC) + timedelta(seconds=seconds)
    )


def entry(state, start, end=None, *, kind="step", attempts=(), failures=()):
    errors = (
        AttemptError(attempt=1, at=at(each), type="E", message="", traceback="")
        for each in failures
    )
    return StepInfo(
        number=1,
        kind=kind,
        name="",
        state=state,
        started_at=at(start),
        finished_at=at(end),
        arguments="",
        result=None,
        errors=tuple(errors),
        attempt_starts=tuple(map(at, attempts)),
    )


def test_attempts_back_offs_and_waits_lie_against_one_axis():
    steps = [
        entry("completed", 0, 40, attempts=[0, 30], failures=[10]),
        entry("completed", 40, 70, kind="signal"),
        entry("running", 70, attempts=[70]),
        entry("waiting", 70, attempts=[70], failures=[80]),
    ]
    timeline = lay_out(steps, at(100))
    assert timeline.seconds == 100
    assert [[(s.tone, s.left, s.width) for s in bar.segments] for bar in timeline.bars] == [
        [("waiting", 0, 40), ("failed", 0, 10), ("completed", 30, 10)],
        [("waiting", 40, 30)],
        [("running", 70, 30)],
        [("waiting", 70, 30), ("failed", 70, 10)],
    ]


def test_an_instant_is_visible_and_inside_the_axis():
    steps = [entry("completed", 0, 86400, kind="sleep"), entry("failed", 86400, 86400)]
    (last,) = lay_out(steps, at(90000)).bars[1].segments
    assert last.width > 0.5 and last.left + last.width == 100
