"""A workflow's history as others than its worker read it, and ask for it to be changed."""

from __future__ import annotations

from asyncqueue.client import Client
from asyncqueue.client.journals import Journals
from asyncqueue.durable.history import messages
from asyncqueue.durable.history.history import History, Request
from asyncqueue.errors import ConfigurationError
from asyncqueue.stores.contract.journal import Append
from asyncqueue.stores.contract.records import StoredJob
from asyncqueue.values import checks, meta


async def read_history(client: Client, queue: str, job: str) -> tuple[History, int]:
    """The history as the next replay will see it, and how many of its entries are stored."""
    topics = [messages.HISTORY, messages.REQUESTS]
    _, [entries, requests] = await client.with_retries(
        lambda session: Journals.of(session).entries(queue, job, topics)
    )
    history = History.of(entries)
    for event in history.requested(requests):
        history.apply(event, b"", 0, 0)
    return history, len(entries)


async def prepare_retry(client: Client, queue: str, job: StoredJob, from_step: int | None) -> bool:
    """Whether the job may be retried. With `from_step`, its next run forgets that step onwards."""
    if from_step is None:
        if job.state != "failed":
            return True
        history, _ = await read_history(client, queue, job.id)
        return history.stop is None or history.stop["resumable"]
    history, length = await read_history(client, queue, job.id)
    if not length and not meta.load(job.meta).get("workflow"):
        raise ConfigurationError(
            f"job {job.id!r} in queue {queue!r} has no steps; retry it without from_step"
        )
    checks.integer("from_step", from_step, 1, len(history.records) + 1)
    if job.state not in ("failed", "cancelled", "scheduled"):
        return False
    request: Request = {"rewind": from_step, "length": length}
    data = messages.pack(request)
    appends = [Append(job.id, messages.REQUESTS, meta.new_id(), data, finished_too=True)]
    await client.with_retries(lambda session: Journals.of(session).append(queue, appends))
    return True
