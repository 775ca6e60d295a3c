"""The reasons given for a stuck queue."""

from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pytest

from asyncqueue import STATES, Limit, QueueInfo, Sample, WorkerInfo
from asyncqueue.operations.diagnosis import Diagnosis
from asyncqueue.values.model import GroupInfo

NOW = datetime(2030, 1, 1, 12, 7, 30, tzinfo=UTC)
SOON = NOW + timedelta(seconds=90)
WORKER = WorkerInfo(id="w", host="h", pid=1, queues=(), concurrency=9, started_at=NOW, seen_at=NOW)


def queue(active=1, **facts):
    usual = {
        "name": "q",
        "at": NOW,
        "counts": {**dict.fromkeys(STATES, 0), "waiting": 10, "active": active},
        "oldest_age": 600,
        "paused": False,
        "limit": Limit(),
        "group_limit": Limit(),
        "limits_overridden": False,
        "workers": (WORKER,),
    }
    return QueueInfo(**usual | facts)


@pytest.mark.parametrize(
    ("info", "label", "reason"),
    [
        (queue(0, paused=True, workers=()), "Paused", "paused, with 10 jobs waiting"),
        (queue(0, paused=True, paused_until=SOON), "Paused", "for another 1m 30s"),
        (queue(0, workers=(), oldest_age=1), "No worker", "no worker serves it"),
        (queue(2, limit=Limit(concurrency=2)), "At limit", "at its limit of 2 at once"),
        (queue(9, limit=Limit(rate="5/s")), "Behind", "its workers' 9 slots are busy"),
        (queue(limit=Limit(rate="5/s")), "Limited", "it is limited to 5/s"),
        (queue(group_limit=Limit(concurrency=1)), "Limited", "each group is limited to 1 at once"),
        (queue(), "Behind", "the oldest for 10m: its workers aren't keeping up"),
        (
            queue(workers=(replace(WORKER, stuck_waits=("job a awaits b",)),)),
            "Deadlocked",
            "job a awaits b",
        ),
    ],
)
def test_a_backlog_is_given_its_reason(info, label, reason):
    headline = Diagnosis(info=info).headline
    assert headline.label == label
    assert reason in headline.message


def test_a_short_wait_is_explained_before_it_needs_attention():
    assert Diagnosis(info=queue(oldest_age=1)).problems == []
    brief = Diagnosis(info=queue(9, oldest_age=6))
    assert (brief.headline, [problem.level for problem in brief.problems]) == (None, ["note"])


def test_held_groups_are_blamed_only_if_they_are_the_whole_backlog():
    held = GroupInfo(name="acme", waiting=10, active=0, oldest=600, held_until=SOON)
    assert Diagnosis(info=queue(), groups=[held]).headline.label == "On hold"
    partly = Diagnosis(info=queue(), groups=[replace(held, waiting=4)])
    assert partly.headline.label == "Behind"
    assert (
        partly.problems[-1].message == "group 'acme' is on hold for another 1m 30s, with 4 waiting"
    )


@pytest.mark.parametrize(("completed", "label"), [(0, "Failing"), (1, None)])
def test_a_queue_is_failing_while_no_attempt_succeeds(completed, label):
    history = [Sample(at=NOW, completed=completed, failed=0, retried=100, waited=0)]
    headline = Diagnosis(info=queue(oldest_age=0), history=history).headline
    assert (headline and headline.label) == label
