"""Bulk transfers: a selection to another queue, and a whole store to another store."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Self

from asyncqueue.api.moving import restore, start_moves
from asyncqueue.api.schedules import Schedules
from asyncqueue.api.selection import BULK_BATCH, OnProgress, Selection, Selector
from asyncqueue.api.state import AppState
from asyncqueue.client import Client
from asyncqueue.durable.control import outbox
from asyncqueue.errors import ConfigurationError
from asyncqueue.logs import log
from asyncqueue.stores.contract.journal import Append, JournalRead
from asyncqueue.stores.contract.records import QueueState, ScheduleWrite, StoredJob
from asyncqueue.stores.contract.transfer import JobCopy
from asyncqueue.values import meta
from asyncqueue.values.model import State

CHANGED = "changed meanwhile"
_TAKEN = "the id is taken"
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


async def move(
    app: AppState,
    queue: str,
    to: str,
    selector: Selector,
    *,
    most: int | None = None,
    progress: OnProgress | None = None,
) -> Transferred:
    client = getattr(app, "client", app)
    if to == queue:
        raise ConfigurationError(f"these jobs are in queue {to!r} already; name another queue")
    await outbox.deliver(client, queue)  # an interrupted move's jobs come first, to keep the order
    moved = 0
    skipped: Counter[str] = Counter()
    async for page in Selection(app, queue, selector).existing(most):
        taken = await _ids_in(client, to, page)
        movable = []
        for copy in await _export(client, queue, page):
            reason = _TAKEN if copy.job.id in taken else _why_it_stays(copy, page[0].state)
            if reason:
                skipped[reason] += 1
            else:
                movable.append(copy)
        started = await start_moves(client, queue, to, movable)
        await outbox.deliver(client, queue)
        moved += started
        skipped[CHANGED] += len(movable) - started
        if progress:
            progress(moved)
    return Transferred(moved, skipped)


def _why_it_stays(copy: JobCopy, seen_as: State) -> str | None:
    """Locks, keys, parents and children all refer to a job by its queue."""
    facts = meta.load(copy.job.meta)
    if copy.job.state == "active":
        return "active"
    if copy.job.state != seen_as:
        return CHANGED
    if copy.job.key is not None:
        return "keyed"
    if copy.journal or copy.callbacks or "workflow" in facts or "parent" in facts:
        return "a workflow or its child"
    return None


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
    copied = taken = 0
    # Delivering may have finished a move into a new queue.
    for queue in await source.ask(lambda store: store.queues()):
        await _copy_settings(source, target, queue)
        await _copy_schedules(source, target, queue)
        selection = Selection(source, queue, Selector(states=_COPY_ORDER))
        async for page in selection.pages(size=2 * BULK_BATCH):
            copies = await _export(source, queue, page)
            refused = await _copy_jobs(source, target, queue, copies)
            copied, taken = copied + len(copies) - refused, taken + refused
            if progress:
                progress(copied)
    return Transferred(copied, {_TAKEN: taken})


def _place(client: Client) -> tuple[object, str]:
    description = client.backend.description
    # Each memory store is its own, though all have one description.
    return client.backend if description.startswith(
        "memory:"
    ) else description, client.options.prefix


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


async def _copy_jobs(source: Client, target: Client, queue: str, copies: list[JobCopy]) -> int:
    """Returns how many were refused."""
    refused = {copy.job.id for copy in await restore(target, queue, copies)}
    for copy in copies:
        for topic in () if copy.job.id in refused else copy.journal:
            read = JournalRead(copy.job.id, topic)
            while read.start < copy.journal[topic] and (
                count := await _copy_entries(source, target, queue, read)
            ):
                read = JournalRead(read.job, topic, read.start + count)
    return len(refused)


async def _copy_entries(source: Client, target: Client, queue: str, read: JournalRead) -> int:
    _, [page] = await source.ask(lambda store: store.read_journal(queue, [read]))
    appends = [
        Append(read.job, read.topic, entry.id, entry.data, finished_too=True, at=entry.at)
        for entry in page.entries
    ]
    if appends:
        await target.ask(lambda store: store.append(queue, appends))
    return len(appends)


async def _export(client: Client, queue: str, jobs: Sequence[StoredJob]) -> list[JobCopy]:
    ids = [job.id for job in jobs]
    found = await client.ask(lambda store: store.export(queue, ids)) if ids else []
    return [copy for copy in found if copy]


async def _ids_in(client: Client, queue: str, jobs: Sequence[StoredJob]) -> set[str]:
    ids = [job.id for job in jobs]
    found = await client.ask(lambda store: store.find(queue, ids, bodies=False))
    return {id for id, job in zip(ids, found, strict=True) if job}


def reported(transferred: Transferred) -> Transferred:
    """Log what was skipped, for callers that look only at the count."""
    if transferred.skipped:
        log.warning("some jobs were skipped", skipped=dict(transferred.skipped))
    return transferred
