"""The work of a workflow's calls about other jobs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from pydantic_core import to_json

from asyncqueue.api.reading import no_result, too_slow
from asyncqueue.api.spec import JobSpec
from asyncqueue.client.batching import batches
from asyncqueue.client.outages import persist
from asyncqueue.durable.history import messages
from asyncqueue.durable.history.children import children_event, queues_of
from asyncqueue.durable.history.events import Event
from asyncqueue.durable.history.history import Record
from asyncqueue.durable.history.messages import Ended, Reason, attempt_error
from asyncqueue.durable.runtime.call import Call, Conclusion
from asyncqueue.durable.runtime.joins import Join
from asyncqueue.durable.runtime.journal import Journal
from asyncqueue.durable.runtime.launcher import Child, Launcher, id_of
from asyncqueue.durable.runtime.runner import Runner
from asyncqueue.durable.runtime.waits import Wait
from asyncqueue.errors import AsyncQueueError, ConfigurationError, IdConflict
from asyncqueue.values import checks


@dataclass(frozen=True, slots=True)
class Awaited:
    """A job whose result the workflow waits for."""

    queue: str
    id: str
    task: str | None
    timeout: float | None
    known: tuple[int, JobSpec] | None
    """Its number and its call, if this history enqueued it."""


async def enqueue(specs: Sequence[JobSpec], runner: Runner, call: Call) -> Conclusion:
    journal = runner.journal
    unsure = call.record is not None and call.record.children is not None
    first, specs = _number(runner, call, specs, {})
    await runner.permit(call, "children")
    launcher = Launcher(journal)
    with journal.host.app.producer.headers(specs) as headers:
        children = [
            launcher.child(spec, n, messages.join_topic(journal.run_id, n, 0), 0, headers)
            for n, spec in enumerate(specs, first)
        ]
        try:
            answers = await launcher.launch(children, unsure=unsure)
        except IdConflict as error:
            return _refused(journal, error)
    joined = {
        child.number: answer or child.job.id
        for child, answer in zip(children, answers, strict=True)
        if answer is not True
    }
    event: Event = {"outcome": "completed"}
    if joined:
        jobs = [(child.queue, str(joined.get(child.number, child.job.id))) for child in children]
        event["children"] = children_event(first, jobs)
    return Conclusion(event, to_json(joined))


async def gather(
    specs: Sequence[JobSpec], limit: int | None, return_exceptions: bool, runner: Runner, call: Call
) -> Conclusion:
    await _refuse_deadlock(runner.journal, specs)
    _, specs = _number(
        runner, call, specs, {"limit": limit} if limit and limit < len(specs) else {}
    )
    join = await _join(runner, call, {spec.options.queue for spec in specs})
    reason = Reason(kind="children", name=call.id.name, until=None, join=join.shown)
    try:
        while (count := await _add(runner, call, join, specs)) < join.size:
            await runner.wait(Wait(call, reason, join.topic, count, (call.id, join.size)))
    except IdConflict as error:
        return _refused(runner.journal, error)
    await runner.wait(Wait(call, reason, join.topic, join.size))
    endings = await join.endings(partial(runner.check_size, call))
    for n in join.members[join.size :]:
        id = id_of(runner.journal.run_id, specs[n], join.first + n)
        endings[n] = {"state": "cancelled", "queue": specs[n].options.queue, "job": id}
    return _conclude(runner, call, join, [endings[n] for n in range(len(specs))], return_exceptions)


async def result(awaited: Awaited, runner: Runner, call: Call) -> Conclusion:
    journal, queue, id, known = runner.journal, awaited.queue, awaited.id, awaited.known
    if known:
        await _refuse_deadlock(journal, [known[1]])
    if call.record is None or call.record.children is None:
        first = known[0] if known else journal.history.next_child
        runner.note(call, {"children": children_event(first, [(queue, id)])})
    if awaited.timeout is not None and call.until is None:
        runner.note(call, {"until": journal.latest() + checks.millis(awaited.timeout)})
    join = await _join(runner, call, {queue})
    if known and join.retried:
        await _add(runner, call, join, [_in_queue(known[1], queue)])
    elif not known and not await join.endings():
        [job] = await persist(lambda: journal.store.find(queue, [id], bodies=False))
        if job and job.task and awaited.task not in (None, job.task):
            missing: Ended = {"state": "deleted", "queue": queue, "job": id}
            return _conclude(runner, call, join, [missing], return_exceptions=False)
        if job and job.behind_sequence and queue == journal.host.queue:
            await _refuse_own_sequence(journal, {job.sequence})
        await runner.permit(call, "children")
        await join.launcher.follow(queue, [(id, join.launcher.callback(join.topic, 0))])
        await join.launcher.deliver(queue)
    deadline = call.until
    if join.members:
        reason = Reason(kind="children", name=known[1].task if known else id, until=deadline)
        await runner.wait(Wait(call, reason, join.topic, 1))
    endings = await join.endings(partial(runner.check_size, call))
    # A job that had ended before the wait began is in time, though its ending comes only now.
    if deadline is None or (endings and (join.last[0] <= deadline or not awaited.timeout)):
        return _conclude(runner, call, join, [endings[0]], return_exceptions=False)
    late = messages.error_of(too_slow(queue, id, awaited.timeout or 0), deadline)
    return Conclusion({"outcome": "failed", "error": late}, at=deadline)


def exception_of(ending: Ended) -> AsyncQueueError:
    error = attempt_error(ending["error"]) if "error" in ending else None
    return no_result(ending["queue"], ending["job"], ending["state"], error)


def _number(
    runner: Runner, call: Call, specs: Sequence[JobSpec], event: Event
) -> tuple[int, Sequence[JobSpec]]:
    """The number of the first child, and the calls with the queues that they were first given."""
    if call.record and (children := call.record.children):
        return children["first"], list(map(_in_queue, specs, queues_of(children)))
    run, first = runner.journal.run_id, runner.journal.history.next_child
    jobs = [(spec.options.queue, id_of(run, spec, n)) for n, spec in enumerate(specs, first)]
    runner.note(call, {**event, "children": children_event(first, jobs)})
    return first, specs


def _in_queue(spec: JobSpec, queue: str | None) -> JobSpec:
    if queue is None or queue == spec.options.queue:
        return spec
    return replace(spec, options=replace(spec.options, queue=queue))


async def _join(runner: Runner, call: Call, queues: set[str]) -> Join:
    record: Record | None = call.record
    assert record is not None
    join = Join(runner.journal, record)
    if join.retried and record.members is None:
        for queue in queues:
            await join.launcher.deliver(queue)
        runner.note(call, {"members": await join.unfinished()})
        join = Join(runner.journal, record)
    return join


async def _add(runner: Runner, call: Call, join: Join, specs: Sequence[JobSpec]) -> int:
    def make(indices: Sequence[int]) -> list[Child]:
        producer = runner.journal.host.app.producer
        with producer.headers([specs[index] for index in indices]) as headers:
            return [
                join.launcher.child(specs[n], join.first + n, join.topic, n, headers)
                for n in indices
            ]

    return await join.add_children(make, partial(runner.permit, call, "children"))


def _conclude(
    runner: Runner, call: Call, join: Join, endings: Sequence[str | Ended], return_exceptions: bool
) -> Conclusion:
    """A long list of results goes in several entries, so that each write stays short."""
    *earlier, last = batches(map(to_json, endings), len)
    for part, items in enumerate(earlier):
        runner.note(call, {"part": part}, b"[%b]" % b",".join(items))
    event: Event = {"outcome": "completed"}
    failure = next((ending for ending in endings if not isinstance(ending, str)), None)
    if failure is not None and not return_exceptions:
        error = messages.error_of(exception_of(failure), runner.journal.now())
        event = {"outcome": "failed", "error": error}
    return Conclusion(event, b"[%b]" % b",".join(last), *join.last)


def _refused(journal: Journal, error: IdConflict) -> Conclusion:
    return Conclusion({"outcome": "failed", "error": messages.error_of(error, journal.now())})


async def _refuse_deadlock(journal: Journal, specs: Sequence[JobSpec]) -> None:
    options = (spec.options for spec in specs)
    if sequences := {o.sequence for o in options if o.sequence and o.queue == journal.host.queue}:
        await _refuse_own_sequence(journal, {*sequences})


async def _refuse_own_sequence(journal: Journal, sequences: set[str | None]) -> None:
    queue, id = journal.host.queue, journal.host.claimed.id
    [own] = await persist(lambda: journal.store.find(queue, [id], bodies=False))
    if own and own.sequence and own.sequence in sequences:
        raise ConfigurationError(
            f"job {id!r} would wait for ever for a job that is behind it in sequence "
            f"{own.sequence!r}; give that job another sequence, or don't wait for it"
        )
