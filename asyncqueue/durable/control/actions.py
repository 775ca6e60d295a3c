"""Cancel and retry, for a batch of jobs of any task."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from time import monotonic

from asyncqueue.client import Client
from asyncqueue.durable.control import access, cancelling, outbox
from asyncqueue.durable.control.access import Loaded
from asyncqueue.durable.history import events, messages
from asyncqueue.durable.history.events import Event
from asyncqueue.durable.history.history import History
from asyncqueue.errors import ConfigurationError, StoreError
from asyncqueue.stores.contract.changes import Change
from asyncqueue.stores.contract.journal import JournalWrite
from asyncqueue.stores.contract.records import StoredJob
from asyncqueue.streams.chunks import NAMES
from asyncqueue.streams.stored import StoredStreams
from asyncqueue.values import checks, meta
from asyncqueue.values.backoff import backoff
from asyncqueue.values.model import FINISHED, State

_HISTORIES_AT_ONCE = 16
_CLEAN_UP_PATIENCE = 5.0
"""Seconds for which a retry waits for a workflow that is cleaning up to end."""


async def cancel(
    client: Client,
    queue: str,
    jobs: Sequence[StoredJob],
    *,
    force: bool = False,
    only: State | None = None,
    before: int | None = None,
) -> int:
    """Without `force`, a workflow that has started is asked to clean up, and counts too."""
    count = await cancelling.cancel(client, queue, jobs, force=force, only=only, before=before)
    if count:
        with suppress(StoreError):  # the change is made, and a worker delivers whatever is left
            await outbox.deliver(client, queue)
    return count


async def cancel_one(client: Client, queue: str, job: StoredJob, *, force: bool) -> bool:
    """Cancel a job whatever has become of it since it was read. False if it has finished."""
    for tries_left in reversed(range(cancelling.TRIES)):
        if job.state in FINISHED:
            break
        before = job.since if tries_left else None
        if await cancel(client, queue, [job], force=force, before=before):
            return True
        found = await access.find(client, queue, [job.id])
        if not found or found[0].task != job.task:
            break
        [job] = found
    return False


async def retry(
    client: Client,
    queue: str,
    jobs: Sequence[StoredJob],
    *,
    only: State | None = None,
    before: int | None = None,
) -> int:
    """Returns how many were retried. A workflow that needs `from_step` is left out."""
    jobs = [job for job in jobs if job.state != "completed" and cancelling.meets(job, only, before)]
    started = await access.having(client, queue, [job.id for job in jobs], messages.HISTORY)
    finished = [job.id for job in jobs if job.id not in started and job.state in FINISHED]
    streaming = await access.having(client, queue, finished, NAMES)
    others = [job for job in jobs if job.id not in started and job.id not in streaming]
    ids, task = [job.id for job in others], access.task_of(others)
    count = await access.change(
        client, queue, Change("retry", ids, only=only, before=before, task=task)
    )
    for job in jobs:
        if job.id in streaming:
            count += await _retry_and_withdraw(client, queue, job)
    workflows = [job for job in jobs if job.id in started]
    if any(job.state == "cancelled" for job in workflows):
        await outbox.deliver(client, queue)  # their children are cancelled now, and not later
    deadline = monotonic() + _CLEAN_UP_PATIENCE
    for start in range(0, len(workflows), _HISTORIES_AT_ONCE):
        some = workflows[start : start + _HISTORIES_AT_ONCE]
        count += sum(await asyncio.gather(*(_resume(client, queue, job, deadline) for job in some)))
    return count


async def retry_from(
    client: Client, queue: str, job: StoredJob, from_step: int, *, version: int | None = None
) -> bool:
    """Forget an entry and all later ones, and retry the job, in one step.

    Nothing changes if the job's state doesn't fit, or if its history is no longer at `version`.
    """
    loaded = await access.load(client, queue, job.id)
    if not loaded.total and not meta.load(job.meta).get("workflow"):
        raise ConfigurationError(
            f"job {job.id!r} in queue {queue!r} has no steps; retry it without from_step"
        )
    if version not in (None, loaded.total):
        return False
    checks.integer("from_step", from_step, 1, len(loaded.history.records) + 1)
    if job.state in ("waiting", "active"):
        return False
    if job.state == "cancelled":
        await outbox.deliver(client, queue)
    rewind: Event = {"rewind": from_step, "cancelled": True, "now": loaded.now}
    return await _retry(client, queue, job, loaded, [rewind] if loaded.total else [])


def needs_from_step(history: History, state: State) -> bool:
    """Whether the workflow made calls after its failure or its cancel, such as a refund."""
    if state == "failed":
        return history.stop is not None and not history.stop["resumable"]
    return state == "completed" or (state == "cancelled" and history.cleaned_up)


async def _retry_and_withdraw(client: Client, queue: str, job: StoredJob) -> int:
    """Its next attempt will look like a first, and so wouldn't withdraw what the job wrote."""
    journal = await StoredStreams(client, queue, job.id).emptying()
    return await access.change(
        client, queue, Change("retry", [job.id], only=job.state, before=job.since, journal=journal)
    )


async def _resume(client: Client, queue: str, job: StoredJob, deadline: float) -> bool:
    pauses = backoff(0.01, 0.25)
    loaded = await access.load(client, queue, job.id)
    while loaded.cancel and job.state not in FINISHED:
        unseen = job.state != "active" and not loaded.history.cancelled
        if unseen and await _withdraw_cancel(client, queue, job):
            return True
        if loaded.history.cleaned_up or monotonic() > deadline:
            return False
        await asyncio.sleep(next(pauses))
        if not (found := await access.find(client, queue, [job.id])):
            return False
        job, loaded = found[0], await access.load(client, queue, job.id)
        if job.state == "cancelled":
            await outbox.deliver(client, queue)
    if job.state in ("waiting", "active") or needs_from_step(loaded.history, job.state):
        return False
    # A failed workflow's next attempt finds its `stop` event, and resumes from that.
    reopening: Event = {"cancelled": True, "now": loaded.now}
    return await _retry(client, queue, job, loaded, [reopening] if job.state == "cancelled" else [])


async def _withdraw_cancel(client: Client, queue: str, job: StoredJob) -> bool:
    """Take back a request to cancel, unless a worker may have seen it."""
    await access.append(client, queue, [cancelling.withdrawal(job.id)])
    found = await access.find(client, queue, [job.id])
    unclaimed = [(each.state, each.since) for each in found] == [(job.state, job.since)]
    if unclaimed and not (await access.load(client, queue, job.id)).history.cancelled:
        return True
    await access.append(client, queue, [cancelling.request(job.id)])
    return False


async def _retry(
    client: Client, queue: str, job: StoredJob, loaded: Loaded, added: Sequence[Event]
) -> bool:
    """The job's `since` is the same only if no worker has had it since `loaded` was read."""
    journal: list[JournalWrite] = []
    if added:
        for event in added:
            loaded.history.apply(event, b"", loaded.now)
        [(data, _)] = events.to_entries([(event, b"") for event in (*loaded.pending, *added)])
        journal.append(access.late_entry(job.id, messages.HISTORY, meta.new_id(), data))
    if loaded.cancel and not loaded.history.cancelled:
        journal.append(cancelling.withdrawal(job.id))
    changed = await access.change(
        client, queue, Change("retry", [job.id], only=job.state, before=job.since, journal=journal)
    )
    return bool(changed)
