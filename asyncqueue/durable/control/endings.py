"""What workflows are owed when jobs end. Each action here is safe to repeat."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from pydantic_core import from_json

from asyncqueue.client import Client
from asyncqueue.durable.control import access, cancelling
from asyncqueue.durable.control.access import late_entry
from asyncqueue.durable.history import messages
from asyncqueue.durable.history.events import MAX_LISTED
from asyncqueue.durable.history.messages import Cancel, Ended, Tell
from asyncqueue.stores.contract.journal import Append, Ending
from asyncqueue.stores.contract.records import StoredJob


async def act_on(client: Client, queue: str, endings: Iterable[Ending]) -> set[str]:
    """Returns the queues in which this has ended other jobs, whose endings are now owed too."""
    by_action: dict[str, list[tuple[Any, Ending]]] = defaultdict(list)
    for ending in endings:
        with suppress(ValueError, TypeError, KeyError):  # damage must not block the whole outbox
            callback = from_json(ending.callback)
            by_action[callback["do"]].append((callback, ending))
    await _tell_parents(client, queue, by_action["tell"])
    return {
        callback["queue"]
        for callback, ending in by_action["cancel"]
        if await _cancel_children(client, queue, callback, ending)
    }


async def _tell_parents(client: Client, queue: str, tells: Sequence[tuple[Tell, Ending]]) -> None:
    ids = [ending.job for _, ending in tells if ending.error is not None]
    failed = {job.id: job for job in await access.find(client, queue, ids)}
    by_queue: dict[str, list[tuple[Append, Ending]]] = defaultdict(list)
    passed_on: list[tuple[str, bytes]] = []
    for tell, ending in tells:
        job = failed.get(ending.job)
        if job and job.superseded_by:  # before it got this callback, or the store had passed it on
            passed_on.append((job.superseded_by, ending.callback))
            continue
        parent, entries = tell["job"], by_queue[tell["queue"]]
        if ending.state != "completed":
            entries.append((late_entry(parent, messages.FAILURES, "any", b"{}"), ending))
        data = messages.pack(_ended(queue, tell, ending, job), ending.result)
        entries.append((late_entry(parent, tell["topic"], str(tell["index"]), data), ending))
    if passed_on:
        await client.ask(lambda store: store.add_callbacks(queue, passed_on))
    for target, entries in by_queue.items():
        answers = await access.append(client, target, [append for append, _ in entries])
        repeats = [
            append
            for (append, ending), answer in zip(entries, answers, strict=True)
            if answer == "repeated" and ending.state == "completed"
        ]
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
    had_failures = await access.having(client, queue, parents, messages.FAILURES)
    kept = [
        replace(append, topic=messages.recovered(append.topic))
        for append in repeats
        if append.job in had_failures
    ]
    await access.append(client, queue, kept)


async def _cancel_children(client: Client, queue: str, callback: Cancel, ending: Ending) -> bool:
    """A child workflow that this cancels sees to its own children."""
    run = callback["run"]

    async def is_cancelled() -> bool:
        """Not if the workflow has been retried since. A job that is gone can't be."""
        jobs = await access.find(client, queue, [ending.job])
        return all(job.state == "cancelled" or access.run_of(queue, job) != run for job in jobs)

    if ending.state not in ("cancelled", "deleted"):
        return False
    [page] = await access.read_whole(client, queue, ending.job, [messages.CANCEL])
    clean_up = (from_json(each.data) for each in page.entries if each.id == messages.CLEAN_UP)
    parent = cancelling.Parent(
        run=run,
        force=not page.entries,
        owned=callback.get("owned", False),
        spare_from=next(clean_up, None),
        is_cancelled=is_cancelled,
    )
    ids = messages.ids_to_cancel(callback)
    return await cancelling.cancel_children(client, parent, callback["queue"], ids)
