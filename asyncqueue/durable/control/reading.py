"""A workflow as users and operators see it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime
from itertools import islice
from typing import Any, Literal, cast, get_args

from pydantic_core import from_json

from asyncqueue.client import Client
from asyncqueue.client.journals import PAST_THE_END
from asyncqueue.durable.control import access
from asyncqueue.durable.control.actions import needs_from_step
from asyncqueue.durable.history import messages
from asyncqueue.durable.history.children import add_ending, join_topics, queues_of
from asyncqueue.durable.history.history import History, Record
from asyncqueue.durable.history.messages import Ended, attempt_error
from asyncqueue.errors import ConfigurationError
from asyncqueue.stores.contract.journal import JournalRead
from asyncqueue.values import checks
from asyncqueue.values.data import decode_data
from asyncqueue.values.model import FINISHED, JobRef, StepInfo

ChildState = Literal["unfinished", "completed", "failed", "cancelled", "deleted"]

_SHOWN_SIGNALS = 10


@dataclass(frozen=True, kw_only=True, slots=True)
class AwaitedSignal:
    name: str
    type: str
    schema: dict[str, Any] | None
    until: datetime | None


@dataclass(frozen=True, kw_only=True, slots=True)
class UnreadSignals:
    name: str
    count: int
    values: list[Any]
    """The first ten, as plain JSON data."""


@dataclass(frozen=True, kw_only=True, slots=True)
class WorkflowInfo:
    steps: list[StepInfo]
    version: int
    """It changes whenever the history does."""
    started_at: datetime | None
    """When this history began, which is at the last restart if there was one."""
    restarts: int
    cancel_requested_at: datetime | None
    needs_from_step: bool
    """A plain retry would be refused."""
    causes: list[int]
    """The numbers of the entries whose failure failed the job."""
    awaited: list[AwaitedSignal]
    unread: list[UnreadSignals]
    job: JobRef
    run: str
    history: History = field(repr=False)


@dataclass(frozen=True, kw_only=True, slots=True)
class ChildInfo:
    index: int
    job: JobRef | None
    """None if the history doesn't say which job it is."""
    state: ChildState
    error: str | None


@dataclass(frozen=True, kw_only=True, slots=True)
class ChildPage:
    counts: dict[ChildState, int]
    children: list[ChildInfo]


async def steps(client: Client, queue: str, id: str) -> list[StepInfo]:
    history = (await access.load(client, queue, id)).history
    has_running = any(each.state == "running" for each in history.records.values())
    jobs = await access.find(client, queue, [id] if has_running else [])
    return _steps(history, stopped=any(job.state != "active" for job in jobs))


async def describe(
    client: Client, queue: str, id: str, *, results: int | None = None
) -> WorkflowInfo | None:
    """None for a job that is missing, or that has neither a history nor a signal.

    `results` is the most results of a gather to show.
    """
    jobs = await access.find(client, queue, [id])
    loaded = await access.load(client, queue, id)
    history = loaded.history
    unread = await unread_signals(client, queue, id, history, with_values=True)
    if not jobs or not (loaded.total or unread):
        return None
    state = jobs[0].state
    causes = {tuple(cause) for cause in history.stop["causes"]} if history.stop else set()
    waits = (each for each in history.records.values() if each.id.kind == "signal")
    awaited = {
        each.id.name: AwaitedSignal(
            name=each.id.name,
            type=each.arguments or "Any",
            schema=history.schemas.get(each.id.name) or None,
            until=checks.optional_datetime(each.until),
        )
        for each in waits
        if each.state == "waiting" and state not in FINISHED
    }
    return WorkflowInfo(
        steps=_steps(history, stopped=state != "active", results=results),
        version=loaded.total,
        started_at=checks.optional_datetime(history.started_at),
        restarts=history.restart["count"] if history.restart else 0,
        cancel_requested_at=checks.to_datetime(loaded.cancel[0].at) if loaded.cancel else None,
        needs_from_step=needs_from_step(history, state),
        causes=[number for number, call in enumerate(history.records, 1) if call in causes],
        awaited=list(awaited.values()),
        unread=unread,
        job=JobRef(queue=queue, id=id),
        run=access.run_of(queue, jobs[0]),
        history=history,
    )


async def unread_signals(
    client: Client, queue: str, id: str, history: History, *, with_values: bool
) -> list[UnreadSignals]:
    [page] = await access.read_whole(client, queue, id, [messages.SIGNAL_NAMES])
    waited = (call.name for call in history.records if call.kind == "signal")
    names = sorted({*(from_json(each.data) for each in page.entries), *history.taken, *waited})
    if not names:
        return []
    taken = [history.taken_from(name) for name in names]
    reads = [
        JournalRead(id, messages.mailbox(name), each.next if with_values else PAST_THE_END)
        for name, each in zip(names, taken, strict=True)
    ]
    _, pages = await access.read(client, queue, reads)
    return [
        UnreadSignals(
            name=name,
            count=count,
            values=[
                _signal_value(entry.data)
                for position, entry in enumerate(page.entries, each.next)
                if position >= each.count or position in each.returned
            ][:_SHOWN_SIGNALS],
        )
        for name, each, page in zip(names, taken, pages, strict=True)
        if (count := page.total - each.count + len(each.returned)) > 0
    ]


async def children(
    client: Client,
    workflow: WorkflowInfo,
    number: int,
    *,
    state: ChildState | None = None,
    offset: int = 0,
    limit: int = 50,
) -> ChildPage:
    """The children of one entry. It reads their parent's journal, and none of the jobs."""
    queue, id, run = workflow.job.queue, workflow.job.id, workflow.run
    records = list(workflow.history.records.values())
    record = records[checks.integer("a step's number", number, 1, len(records)) - 1]
    if record.children is None:
        raise ConfigurationError(f"step {number} of job {id!r} has no children")
    first = record.children["first"]
    endings = await _endings(client, queue, id, run, record)
    by_state: dict[ChildState, list[int]] = {each: [] for each in get_args(ChildState)}
    for index in range(record.children["count"]):
        by_state[_state_of(endings.get(index))].append(index)
    listed, queues = record.children["listed"], list(queues_of(record.children))
    generated = all(job == messages.child_id(run, n) for n, (_, job) in enumerate(listed, first))

    def child(index: int) -> ChildInfo:
        ending, job = endings.get(index), None
        if isinstance(ending, dict):
            job = JobRef(queue=ending["queue"], id=ending["job"])
        elif index < len(listed):
            job = JobRef(queue=listed[index][0], id=listed[index][1])
        elif generated:
            job = JobRef(queue=queues[index] or listed[-1][0], id=f"{run}-{first + index}")
        return ChildInfo(index=index, job=job, state=_state_of(ending), error=_error_of(ending))

    shown: Sequence[int] = range(record.children["count"]) if state is None else by_state[state]
    return ChildPage(
        counts={each: len(indices) for each, indices in by_state.items()},
        children=[child(index) for index in shown[offset : offset + limit]],
    )


async def _endings(
    client: Client, queue: str, id: str, run: str, record: Record
) -> dict[int, str | Ended]:
    assert record.children is not None
    if record.result.startswith(b"["):
        return dict(enumerate(record.endings()))
    first, count = record.children["first"], record.children["count"]
    endings: dict[int, str | Ended] = {}
    if record.id.kind == "gather" or count == 1:
        topics = join_topics(run, first, record)
        pages = await access.read_whole(client, queue, id, topics)
        for page in pages:
            for entry in page.entries:
                add_ending(endings, entry, latest_round=page is pages[-1])
        return endings
    # Each job of an `enqueue_many` has a topic of its own.
    topics = [messages.join_topic(run, number, 0) for number in range(first, first + count)]
    pages = await access.read_whole(client, queue, id, topics)
    for index, page in enumerate(pages):
        for entry in page.entries:
            entry.id = str(index)
            add_ending(endings, entry, latest_round=True)
    return endings


def _state_of(ending: str | Ended | None) -> ChildState:
    if ending is None:
        return "unfinished"
    return "completed" if isinstance(ending, str) else cast(ChildState, ending["state"])


def _error_of(ending: str | Ended | None) -> str | None:
    if not isinstance(ending, dict) or "error" not in ending:
        return None
    return str(attempt_error(ending["error"]))


def _steps(history: History, *, stopped: bool, results: int | None = None) -> list[StepInfo]:
    """With `stopped`, no worker has the job, so a step whose end isn't recorded isn't running."""
    return [
        StepInfo(
            number=number,
            kind=record.id.kind,
            name=record.id.name,
            state="waiting" if stopped and record.state == "running" else record.state,
            started_at=checks.to_datetime(record.started_at),
            finished_at=checks.optional_datetime(record.finished_at),
            arguments=record.arguments,
            result=_result(record, results),
            errors=tuple(map(attempt_error, record.errors)),
            children=tuple(JobRef(queue=queue, id=id) for queue, id in listed),
            child_count=record.children["count"] if record.children else 0,
            attempts=_attempts(record),
            attempt_starts=tuple(map(checks.to_datetime, record.starts)),
            until=checks.optional_datetime(record.until),
        )
        for number, record in enumerate(history.records.values(), 1)
        for listed in [record.children["listed"] if record.children else []]
    ]


def _attempts(record: Record) -> int:
    if record.id.kind != "step":
        return 0
    return record.failures + (record.state in ("running", "completed"))


def _result(record: Record, most: int | None) -> Any:
    kind = record.id.kind
    if kind == "signal":
        return _signal_value(record.result)
    if kind not in ("child", "gather"):
        return decode_data(record.result)
    if not record.result.startswith(b"["):  # an enqueue, which says only which jobs it joined
        return None
    results = [
        decode_data(each.encode())
        if isinstance(each, str)
        else {"error": _error_of(each) or each["state"]}
        for each in islice(record.endings(), most)
    ]
    if kind == "gather":
        return results
    return results[0] if record.state == "completed" else None


def _signal_value(payload: bytes) -> Any:
    data = decode_data(payload)
    return data.get("value") if isinstance(data, dict) else None
