"""The promises that span jobs: limits, keys, limiters, workflows, and that the queues keep moving.

Each check yields a problem with its evidence.
"""

from bisect import bisect_right
from collections import defaultdict
from itertools import pairwise

from scripts.chaos_kit import records, workload

OVER_LIMIT = "times over a queue's or a group's limit"
KEY_OVERLAP = "times that two jobs with one key ran at once"
KEY_DROPPED = "triggers of a key that no run followed"
OVER_LIMITER = "times over the limiter"
STEP_AGAIN = "steps that ran again, or changed, once recorded"
CHILD_TWICE = "children that were enqueued twice"
UNRELEASED = "cancelled workflows that did not clean up"
STANDSTILL = "standstills that no fault of the store explains"
PROBLEMS = (
    OVER_LIMIT,
    KEY_OVERLAP,
    KEY_DROPPED,
    OVER_LIMITER,
    STEP_AGAIN,
    CHILD_TWICE,
    UNRELEASED,
    STANDSTILL,
)

_CLOCK_STEP = 0.002
"""The store's clock counts whole milliseconds."""
_STANDSTILL = 20.0
"""Seconds, beyond a lease, in which unlucky faults may keep every worker or producer away."""


def check(audit, found, queues, ends):
    """`queues` has the ids of each queue's jobs, and `ends` what the store says of each."""
    yield from _limits(audit, found, queues)
    yield from _keys(audit, found)
    yield from _limiter(audit, found)
    yield from _workflows(found)
    yield from _movement(audit, queues, ends)


def _limits(audit, found, queues):
    """A run whose outcome was accepted held its lock throughout, so the store was counting it."""
    spans = defaultdict(list)
    for each in found[records.Occupied]:
        if audit.outcome(each) == "completed":
            spans[each.scope].append((each.began, each.ended))
    most = {"queue": workload.QUEUE_CONCURRENCY, "group": workload.GROUP_CONCURRENCY, "key": 1}
    for scope, taken in spans.items():
        kind = scope.partition(" ")[0]
        for at in _overlaps(taken, most[kind]):
            yield KEY_OVERLAP if kind == "key" else OVER_LIMIT, f"{scope} at {at}"
    claims = [run.claimed for job in queues["limited"] for run in audit.runs.get(job, ())]
    for at in _bursts(zip(claims, claims, strict=True), workload.QUEUE_RATE):
        yield OVER_LIMIT, f"the rate at {at}"


def _keys(audit, found):
    key_of = {trigger.job: trigger.key for trigger in found[records.Triggered]}
    key_of.update(
        (each.job, each.scope.removeprefix("key "))
        for each in found[records.Occupied]
        if each.scope.startswith("key ")
    )
    latest = defaultdict(float)
    for job, key in key_of.items():
        latest[key] = max([latest[key], *(run.began for run in audit.runs.get(job, ()))])
    for trigger in found[records.Triggered]:
        # The job that took the trigger can't have started before it, unless it was superseded.
        runs = audit.runs.get(trigger.job)
        if (runs[0].began if runs else latest[trigger.key]) < trigger.sent:
            yield KEY_DROPPED, str(trigger)


def _limiter(audit, found):
    """A share lapses after a lease, so those of hindered processes may overlap with others."""
    shares, lease = found[records.Acquired], audit.lease
    safe = [
        (each.got, each.ended)
        for each in shares
        if not audit.faults.could_lose_lock(each.pid, each.got - lease, each.ended, lease)
    ]
    for at in _overlaps(safe, workload.LIMITER_CONCURRENCY):
        yield OVER_LIMITER, f"the concurrency at {at}"
    for at in _bursts([(each.asked, each.got) for each in shares], workload.LIMITER_RATE):
        yield OVER_LIMITER, f"the rate at {at}"


def _workflows(found):
    first = {}
    for each in sorted(found[records.StepReturned], key=lambda each: each.at):
        if first.setdefault((each.workflow, each.step), each).value != each.value:
            yield STEP_AGAIN, str(each)
    for each in found[records.StepRan]:
        recorded = first.get((each.workflow, each.step))
        if recorded and each.claimed > recorded.at:
            yield STEP_AGAIN, str(each)
    ran = {(each.workflow, each.step) for each in found[records.StepRan]}
    for workflow, step in ran:
        if step == "reserve" and (workflow, "release") not in ran:
            yield UNRELEASED, f"job {workflow}"
    children = {}
    for each in found[records.ChildRan]:
        if children.setdefault((each.workflow, each.part), each.job) != each.job:
            yield CHILD_TWICE, str(each)


def _movement(audit, queues, ends):
    """Jobs arrive throughout, so a long gap between first starts means that a queue was blocked."""
    allowed = audit.lease + _STANDSTILL
    for queue in ("a", "b"):
        # A job with an error may have been claimed long before, by a worker that died at once.
        clean = (job for job in queues[queue] if ends[job] and not ends[job].error)
        jobs = (job for job in clean if job.isdecimal() and job in audit.runs)
        for began, ended in pairwise(sorted(audit.runs[job][0].claimed for job in jobs)):
            gap = ended - began
            if gap > allowed and gap - audit.faults.hindrance(None, began, ended) > allowed:
                yield STANDSTILL, f"queue {queue}, for {gap:.0f} s from {began}"


def _overlaps(spans, most):
    """The times at which more than `most` of the spans were open."""
    open_spans = 0
    for at, change in sorted(edge for began, ended in spans for edge in [(began, 1), (ended, -1)]):
        open_spans += change
        if change > 0 and open_spans > most:
            yield at


def _bursts(spans, most):
    """The times from which more than `most` events surely fell within one second.

    Each event is known only to lie within its span.
    """
    spans = sorted(spans)
    for index, (began, _) in enumerate(spans):
        limit = began + 1 - _CLOCK_STEP
        candidates = spans[index : bisect_right(spans, (limit,))]
        if sum(ended < limit for _, ended in candidates) > most:
            yield began
