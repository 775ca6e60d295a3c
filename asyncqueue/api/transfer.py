"""Bulk transfers: a selection to another queue, and a whole store to another store."""

from __future__ import annotations

from collections import Counter
from collections.abc import AsyncIterator, Mapping, Sequence
from operator import methodcaller
from typing import Any, Self

from pydantic_core import CoreSchema, core_schema

from asyncqueue.api.schedules import Schedules
from asyncqueue.api.selection import BULK_BATCH, OnProgress, Selection
from asyncqueue.api.selector import Selector
from asyncqueue.api.state import AppState
from asyncqueue.client import Client
from asyncqueue.client.batching import batches
from asyncqueue.durable.control import access, outbox
from asyncqueue.errors import ConfigurationError
from asyncqueue.logs import log
from asyncqueue.stores.contract.journal import Append, JournalRead, JournalWrite, Trim
from asyncqueue.stores.contract.records import QueueState, ScheduleWrite, StoredJob
from asyncqueue.stores.contract.store import Moved
from asyncqueue.values import meta
from asyncqueue.values.model import State

CHANGED = "changed meanwhile"
_TAKEN = "the id is taken"
_WORKFLOW = "a workflow or its child"
_COPY_BATCH = 2 * BULK_BATCH
_COPY_ORDER: tuple[State, ...] = (
    *("active", "waiting", "scheduled"),  # active jobs first, to be at the front of their lanes
    *("completed", "failed", "cancelled"),
)


class Transferred(int):
    """How many jobs were moved or copied. `skipped` counts the others, by reason."""

    skipped: Mapping[str, int]

    def __new__(cls, count: int, skipped: Mapping[str, int] | None = None) -> Self:
        transferred = super().__new__(cls, count)
        transferred.skipped = {reason: n for reason, n in (skipped or {}).items() if n}
        return transferred

    @classmethod
    def __get_pydantic_core_schema__(cls, source: object, handler: object) -> CoreSchema:
        """The form in which a workflow's history keeps one."""

        def dump(transferred: Transferred) -> list[Any]:
            return [int(transferred), dict(transferred.skipped)]

        return core_schema.no_info_plain_validator_function(
            lambda fields: cls(*fields),
            serialization=core_schema.plain_serializer_function_ser_schema(dump),
        )


def reported(transferred: Transferred) -> Transferred:
    """Log what was skipped, for callers that look only at the count."""
    if transferred.skipped:
        log.warning("some jobs were skipped", skipped=dict(transferred.skipped))
    return transferred


async def move(
    app: AppState,
    queue: str,
    to: str,
    selector: Selector,
    *,
    most: int | None = None,
    progress: OnProgress | None = None,
) -> Transferred:
    if to == queue:
        raise ConfigurationError(f"these jobs are in queue {to!r} already; name another queue")
    selection = Selection(app, queue, selector)

    async def send(jobs: Sequence[StoredJob], state: State) -> list[Moved]:
        ids, request = [job.id for job in jobs], meta.new_id()
        return await app.client.ask(
            lambda store: store.move(
                queue, to, ids, only=state, before=selection.before, request=request
            )
        )

    await send([], "waiting")  # this finishes an interrupted move, even if no job is chosen now
    moved = 0
    skipped: Counter[str] = Counter()
    async for page in selection.existing(most):
        workflows = await access.workflows_among(app.client, queue, page)
        reasons = {job.id: _why_it_stays(job, job.id in workflows) for job in page}
        skipped.update(filter(None, reasons.values()))
        if movable := [job for job in page if not reasons[job.id]]:
            for job, answer in zip(movable, await send(movable, page[0].state), strict=True):
                if answer == "moved":
                    moved += 1
                else:
                    skipped[_why_refused(job, answer)] += 1
        if progress:
            progress(moved)
    return Transferred(moved, skipped)


def _why_it_stays(job: StoredJob, is_workflow: bool) -> str | None:
    """A workflow's history and its children refer to each other by queue."""
    if job.state == "active":
        return "active"
    return _WORKFLOW if is_workflow or "parent" in meta.load(job.meta) else None


def _why_refused(job: StoredJob, answer: Moved) -> str:
    if answer != "tied":
        return _TAKEN if answer == "taken" else CHANGED
    if job.key is not None:
        return "keyed"
    return (
        "in a sequence" if job.sequence else "awaited by a workflow, still stopping, or too large"
    )


async def copy_store(
    source: Client, target: Client, *, progress: OnProgress | None = None
) -> Transferred:
    if _place(source) == _place(target):
        raise ConfigurationError(
            f"both apps keep their jobs in {source.backend.description}; copy to another store, "
            "or to another prefix"
        )
    for client in (source, target):
        await _refuse_workers(client)
    queues = await source.ask(lambda store: store.queues())
    for queue in queues:
        await outbox.deliver(source, queue)
        await source.ask(methodcaller("prune", queue))  # this finishes an interrupted move
    copied = taken = 0
    # That move may have made a new queue.
    for queue in await source.ask(lambda store: store.queues()):
        await _copy_settings(source, target, queue)
        await _copy_schedules(source, target, queue)
        async for ids in _in_copy_order(source, queue):
            there, refused = await _copy_jobs(source, target, queue, ids)
            copied, taken = copied + there, taken + refused
            if progress:
                progress(copied)
    return Transferred(copied, {_TAKEN: taken})


def _place(client: Client) -> tuple[object, str]:
    description = client.backend.description
    # Each memory store is its own, though all have one description.
    store = client.backend if description.startswith("memory:") else description
    return store, client.options.prefix


async def _inspect(client: Client, queue: str) -> QueueState:
    return await client.ask(lambda store: store.inspect(queue))


async def _refuse_workers(client: Client) -> None:
    for queue in await client.ask(lambda store: store.queues()):
        if (await _inspect(client, queue)).workers:
            raise ConfigurationError(
                f"queue {queue!r} at {client.backend.description} has live workers, so a job could "
                "run in both stores; stop the workers of both, and copy again"
            )


async def _copy_settings(source: Client, target: Client, queue: str) -> None:
    state = await _inspect(source, queue)
    if state.declared:
        await target.ask(lambda store: store.set_limits(queue, "declared", state.declared))
    if state.override:
        await target.ask(lambda store: store.set_limits(queue, "override", state.override))
    if state.paused:
        left = None if state.paused_until is None else max(1, state.paused_until - state.now)
        await target.ask(lambda store: store.set_paused(queue, True, left))


async def _copy_schedules(source: Client, target: Client, queue: str) -> None:
    """A schedule that the target has already stays as it is there."""
    schedules = Schedules(target, queue)
    async for stored in Schedules(source, queue).all():
        await schedules.write([ScheduleWrite(stored.id, None, stored)])


async def _in_copy_order(client: Client, queue: str) -> AsyncIterator[list[str]]:
    """Batches of ids. A job that waits for its turn comes after those before it in its sequence."""
    sequences: set[str | None] = set()
    for state in _COPY_ORDER:
        async for page in _scan(client, queue, state):
            sequences.update(job.sequence for job in page if job.behind_sequence)
            if ids := [job.id for job in page if not job.behind_sequence]:
                yield ids
    for name in sequences:
        async for page in _scan(client, queue, "scheduled", name):
            if ids := [job.id for job in page if job.behind_sequence]:
                yield ids


async def _scan(
    client: Client, queue: str, state: State, sequence: str | None = None
) -> AsyncIterator[list[StoredJob]]:
    cursor = None
    while True:
        page, cursor = await client.ask(
            methodcaller("scan", queue, state, sequence=sequence, cursor=cursor, limit=_COPY_BATCH)
        )
        yield page
        if cursor is None:
            return


async def _copy_jobs(source: Client, target: Client, queue: str, ids: list[str]) -> tuple[int, int]:
    """Returns how many are in the target now, and how many it refused."""
    copies = [copy for copy in await source.ask(lambda store: store.export(queue, ids)) if copy]
    answers: list[bool] = []
    for batch in batches(copies, lambda copy: len(copy.job.payload) + len(copy.job.result)):
        answers += await target.ask(methodcaller("restore", queue, batch))
    for copy, there in zip(copies, answers, strict=True):
        for topic in copy.journal if there else ():
            await _copy_topic(source, target, queue, copy.job.id, topic)
    return answers.count(True), answers.count(False)


async def _copy_topic(source: Client, target: Client, queue: str, job: str, topic: str) -> None:
    """Each entry keeps its position, its time, and its order among the job's entries."""
    start = 0
    while True:
        read = JournalRead(job, topic, start)
        _, [page] = await source.ask(methodcaller("read_journal", queue, [read]))
        if page.first > start:
            await target.ask(methodcaller("append", queue, [Trim(job, topic, page.first)]))
        appends: list[JournalWrite] = [
            Append(job, topic, each.id, each.data, finished_too=True, at=each.at, order=each.order)
            for each in page.entries
        ]
        if appends:
            await target.ask(methodcaller("append", queue, appends))
        start = max(start, page.first) + len(appends)
        if start >= page.total or not appends:
            return
