"""What workflows are owed when jobs end. Each action here is safe to repeat."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from pydantic_core import from_json

from asyncqueue.client import Client
from asyncqueue.client.batching import batches
from asyncqueue.client.journals import PAST_THE_END, Journals
from asyncqueue.durable.history import messages
from asyncqueue.durable.history.history import MAX_LISTED, Request
from asyncqueue.durable.history.messages import Cancel, Deliver, Ended, Tell
from asyncqueue.stores.contract.journal import Append, Appended, Ending, JournalRead
from asyncqueue.stores.contract.records import StoredJob
from asyncqueue.stores.contract.store import Action
from asyncqueue.values import meta
from asyncqueue.values.model import FINISHED


async def act_on(client: Client, queue: str, endings: Iterable[Ending]) -> set[str]:
    """Returns the queues in which this has ended other jobs, whose endings are now owed too."""
    by_action: dict[str, list[tuple[Any, Ending]]] = defaultdict(list)
    for ending in endings:
        with suppress(ValueError, TypeError, KeyError):  # damage must not block the whole outbox
            callback = from_json(ending.callback)
            by_action[callback["do"]].append((callback, ending))
    await _tell_parents(client, queue, by_action["tell"])
    await _deliver_signals(client, queue, by_action["deliver"])
    touched: set[str] = set()
    for callback, ending in by_action["cancel"]:
        if await _orphans_children(client, queue, callback, ending):
            touched |= await _cancel_descendants(client, callback)
    return touched


async def _tell_parents(client: Client, queue: str, tells: Sequence[tuple[Tell, Ending]]) -> None:
    ids = [ending.job for _, ending in tells if ending.error is not None]
    failed = {job.id: job for job in await _find(client, queue, ids)}
    by_queue: dict[str, list[tuple[Append, Ending]]] = defaultdict(list)
    for tell, ending in tells:
        parent, entries = tell["job"], by_queue[tell["queue"]]
        if ending.state != "completed":
            entries.append((_entry(parent, messages.FAILURES, "any", b"{}"), ending))
        data = messages.pack(_ended(queue, tell, ending, failed.get(ending.job)), ending.result)
        entries.append((_entry(parent, tell["topic"], str(tell["index"]), data), ending))
    for target, entries in by_queue.items():
        answers = await _append(client, target, [append for append, _ in entries])
        repeats = [
            append
            for (append, ending), answer in zip(entries, answers, strict=True)
            if answer == "repeated" and ending.state == "completed"
        ]
        if repeats:
            await _keep_recovered(client, target, repeats)


def _ended(queue: str, tell: Tell, ending: Ending, job: StoredJob | None) -> Ended:
    if ending.state == "completed":
        return {"state": "completed", "job": ending.job}
    ended: Ended = {"state": ending.state, "queue": queue, "job": ending.job}
    if error := ending.error:
        ended["error"] = {
            "attempt": job.attempts if job else 1,
            "at": (job and job.finished_at) or 0,
            "type": error.type,
            "message": error.message,
            # When thousands of children fail, their tracebacks would fill the history.
            "traceback": error.traceback if tell["index"] < MAX_LISTED else "",
        }
    return ended


async def _keep_recovered(client: Client, queue: str, repeats: Sequence[Append]) -> None:
    """A join counts a child's first ending only. If that was a failure and the child has now been
    retried, its result is kept apart, since the child may be pruned before its parent looks."""
    parents = list({append.job for append in repeats})
    reads = [JournalRead(parent, messages.FAILURES, PAST_THE_END) for parent in parents]
    _, pages = await client.with_retries(lambda session: Journals.of(session).read(queue, reads))
    had_failures = {parent for parent, page in zip(parents, pages, strict=True) if page.total}
    kept = [
        replace(append, topic=messages.recovered(append.topic))
        for append in repeats
        if append.job in had_failures
    ]
    await _append(client, queue, kept)


async def _deliver_signals(
    client: Client, queue: str, couriers: list[tuple[Deliver, Ending]]
) -> None:
    couriers.sort(key=lambda courier: courier[0]["sent"])
    signals = [
        messages.signal(s["job"], s["name"], s["id"], s["payload"].encode()) for s, _ in couriers
    ]
    await _append(client, queue, signals)
    spent = [ending.job for _, ending in couriers if ending.state != "deleted"]
    await _change(client, queue, "delete", spent)


async def _orphans_children(client: Client, queue: str, callback: Cancel, ending: Ending) -> bool:
    """Whether the workflow was cancelled or deleted, and hasn't been retried since."""
    if ending.state != "cancelled":
        return ending.state == "deleted"
    for job in await _find(client, queue, [ending.job]):
        if _run_of(queue, job) != callback["run"]:
            break
        if job.state != "cancelled":
            return False
        request: Request = {"cancelled": True}
        id, data = f"cancelled {job.finished_at}", messages.pack(request)
        await _append(client, queue, [_entry(job.id, messages.REQUESTS, id, data)])
    return True


async def _cancel_descendants(client: Client, first: Cancel) -> set[str]:
    """A child workflow that this cancels sees to its own children. One that has finished can't."""
    touched: set[str] = set()
    callbacks = [first]
    while callbacks:
        callback = callbacks.pop()
        queue = callback["queue"]
        for ids in batches(messages.ids_to_cancel(callback), lambda id: 0):
            by_keep: dict[int, list[str]] = defaultdict(list)
            finished: list[str] = []
            for job in await _find(client, queue, ids):
                facts = meta.load(job.meta)
                if not messages.is_child_of(callback["run"], job.id, facts):
                    continue
                if job.state not in FINISHED:
                    by_keep[meta.retention(facts)].append(job.id)
                elif job.state != "cancelled":
                    finished.append(job.id)
            for keep, unfinished in by_keep.items():
                await _change(client, queue, "cancel", unfinished, keep)
                touched.add(queue)
            callbacks += await _followers_of(client, queue, finished)
    return touched


async def _followers_of(client: Client, queue: str, jobs: Sequence[str]) -> list[Cancel]:
    if not jobs:
        return []
    reads = [JournalRead(job, messages.DESCENDANTS, PAST_THE_END) for job in jobs]
    _, pages = await client.with_retries(lambda session: Journals.of(session).read(queue, reads))

    async def callbacks(job: str) -> list[Cancel]:
        _, [entries] = await client.with_retries(
            lambda session: Journals.of(session).entries(queue, job, [messages.DESCENDANTS])
        )
        return [from_json(entry.data) for entry in entries]

    parents = [job for job, page in zip(jobs, pages, strict=True) if page.total]
    return [callback for parent in parents for callback in await callbacks(parent)]


def _entry(workflow: str, topic: str, id: str, data: bytes) -> Append:
    """A workflow that has failed or been cancelled may yet be retried, so it takes these too."""
    return Append(workflow, topic, id, data, finished_too=True)


def _run_of(queue: str, job: StoredJob) -> str:
    return messages.run_id(queue, job.id, meta.load(job.meta), job.enqueued_at)


async def _find(client: Client, queue: str, ids: Sequence[str]) -> list[StoredJob]:
    if not ids:
        return []
    found = await client.ask(lambda store: store.find(queue, ids, bodies=False))
    return [job for job in found if job is not None]


async def _append(client: Client, queue: str, appends: Sequence[Append]) -> list[Appended]:
    if not appends:
        return []
    return await client.with_retries(lambda session: Journals.of(session).append(queue, appends))


async def _change(
    client: Client, queue: str, action: Action, ids: Sequence[str], keep: int | None = None
) -> None:
    if ids:
        await client.ask(lambda store: store.change(queue, action, ids, keep=keep))
