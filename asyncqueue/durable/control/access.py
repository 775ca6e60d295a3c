"""The requests to a store that the rest of this folder is made of."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from asyncqueue.client import Client
from asyncqueue.client.journals import PAST_THE_END, Journals
from asyncqueue.durable.history import messages
from asyncqueue.durable.history.events import Event
from asyncqueue.durable.history.history import History
from asyncqueue.stores.contract.changes import Change
from asyncqueue.stores.contract.journal import (
    Append,
    Appended,
    Entry,
    JournalPage,
    JournalRead,
    JournalWrite,
)
from asyncqueue.stores.contract.records import StoredJob
from asyncqueue.values import meta

Reader = Callable[[Sequence[JournalRead]], Awaitable[tuple[int, list[JournalPage]]]]


@dataclass(slots=True)
class Loaded:
    """A workflow's history, as its next attempt will see it."""

    history: History
    first: int
    total: int
    """The positions of the oldest entry, and of the next one."""
    pending: list[Event]
    """Events that `history` has, and that its next writer must store."""
    cancel: list[Entry]
    now: int


async def load(client: Client, queue: str, job: str) -> Loaded:
    return await load_with(partial(read, client, queue), job)


async def load_with(read: Reader, job: str) -> Loaded:
    topics = [messages.HISTORY, messages.REQUESTS, messages.CANCEL]
    now, [page, requests, cancel] = await _read_whole(read, job, topics)
    history = History.of(page.entries, page.first)
    pending = history.requested(requests.entries, page.total)
    for event in pending:
        history.apply(event, b"", now)
    return Loaded(history, page.first, page.total, pending, cancel.entries, now)


async def read_whole(
    client: Client, queue: str, job: str, topics: Sequence[str]
) -> list[JournalPage]:
    """All the entries that each topic keeps."""
    _, pages = await _read_whole(partial(read, client, queue), job, topics)
    return pages


async def _read_whole(
    read: Reader, job: str, topics: Sequence[str]
) -> tuple[int, list[JournalPage]]:
    now, pages = await read([JournalRead(job, topic) for topic in topics])
    for topic, whole in zip(topics, pages, strict=True):
        while (start := whole.first + len(whole.entries)) < whole.total:
            _, [page] = await read([JournalRead(job, topic, start)])
            if page.first > start or page.total < start:  # it has been trimmed or removed
                whole.entries, whole.first = [], page.first
            whole.entries += page.entries
            whole.total = page.total
    return now, pages


async def read(
    client: Client, queue: str, reads: Sequence[JournalRead]
) -> tuple[int, list[JournalPage]]:
    return await client.with_retries(lambda session: Journals.of(session).read(queue, reads))


async def having(client: Client, queue: str, jobs: Sequence[str], topic: str) -> set[str]:
    """Those of the jobs that have had an entry in the topic."""
    if not jobs:
        return set()
    _, pages = await read(client, queue, [JournalRead(job, topic, PAST_THE_END) for job in jobs])
    return {job for job, page in zip(jobs, pages, strict=True) if page.total}


async def workflows_among(client: Client, queue: str, jobs: Sequence[StoredJob]) -> set[str]:
    """A workflow that was enqueued by its name alone is known only by its history."""
    declared = {job.id for job in jobs if meta.load(job.meta).get("workflow")}
    others = [job.id for job in jobs if job.id not in declared and _may_have_run(job)]
    return declared | await having(client, queue, others, messages.HISTORY)


async def append(client: Client, queue: str, writes: Sequence[JournalWrite]) -> list[Appended]:
    if not writes:
        return []
    return await client.with_retries(lambda session: Journals.of(session).append(queue, writes))


async def find(client: Client, queue: str, ids: Sequence[str]) -> list[StoredJob]:
    if not ids:
        return []
    found = await client.ask(lambda store: store.find(queue, ids, bodies=False))
    return [job for job in found if job is not None]


async def change(client: Client, queue: str, change: Change) -> int:
    """`Store.change`, as if sent once however often its reply is lost."""
    if not change.ids:
        return 0
    once = replace(change, request=meta.new_id())
    return await client.ask(lambda store: store.change(queue, once))


def task_of(jobs: Sequence[StoredJob]) -> str | None:
    """The task that all the jobs have, if they have the same. As a condition of a change, it spares
    a job of another task that has taken an id since these were read."""
    tasks = {job.task for job in jobs}
    return tasks.pop() or None if len(tasks) == 1 else None


def late_entry(job: str, topic: str, id: str, data: bytes) -> Append:
    """An entry that a finished workflow takes too, since it may yet be retried."""
    return Append(job, topic, id, data, finished_too=True)


def run_of(queue: str, job: StoredJob) -> str:
    return messages.run_id(queue, job.id, meta.load(job.meta), job.enqueued_at)


def _may_have_run(job: StoredJob) -> bool:
    return job.started_at is not None or job.attempts > 0 or job.state == "scheduled"
