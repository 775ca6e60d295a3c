"""Following one stream of one job, through outages and moves."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import AsyncExitStack, nullcontext
from typing import Any

from asyncqueue.api.context import CURRENT
from asyncqueue.api.job import Job, app_of_job, job_record
from asyncqueue.api.reading import JobReader
from asyncqueue.api.spec import JobAddress
from asyncqueue.errors import ConfigurationError, StoreUnavailable
from asyncqueue.stores.contract.journal import Entry
from asyncqueue.streams.chunks import Chunk, topic_of
from asyncqueue.streams.cursors import Item, Place, Rewind
from asyncqueue.streams.stored import StoredStreams
from asyncqueue.values.model import FINISHED

Events = Iterator[Item[Any] | Rewind]


async def stored_streams(job: Job[Any]) -> StoredStreams:
    """Where the job is now. Raises `JobNotFound`."""
    await job_record(job)
    return StoredStreams(app_of_job(job).client, job.queue, job.id)


async def pages(
    job: Job[Any], place: Place, decode: Callable[[bytes], Any], *, follow: bool
) -> AsyncGenerator[Events]:
    """The events of one reply of the store at a time. Each must be used up before the next."""
    client, topic, running = app_of_job(job).client, topic_of(place.name), CURRENT.get(None)
    async with client.session() as session, AsyncExitStack() as loans:
        stored = await stored_streams(job)
        if follow and running and (running.queue, running.claimed.id) == (job.queue, job.id):
            raise ConfigurationError(
                f"job {job.id!r} would wait for ever for its own stream to end; pass follow=False"
            )
        if follow and running and (record := await job_record(job)).behind_sequence:
            reader = JobReader(client, JobAddress(job.queue, job.id))
            loans.callback(reader.lend_to_jobs_ahead(record))
        place.join(await stored.last_chunk(place.name))
        while True:
            watching = session.watchers.watch(stored.queue, stored.job) if follow else nullcontext()
            with watching as changed:
                while True:
                    if changed:
                        changed.clear()
                    try:
                        page = await stored.page(topic, place.position, watch=follow)
                        if page.state is None:  # the job has been moved, or is gone
                            stored = await stored_streams(job)
                            break
                    except StoreUnavailable:
                        if not follow:
                            raise
                        continue  # the job outlasts an outage, and so does reading it
                    if page.total < place.position:
                        raise place.foreign()
                    start = max(place.position, page.first)
                    if page.entries:
                        yield _events(place, start, page.entries, decode)
                    if start + len(page.entries) < page.total:
                        continue
                    if not changed or page.state in FINISHED:
                        return
                    # A handler that waits for a job lends it its slot.
                    with running.lending(stored.queue, stored.job) if running else nullcontext():
                        await changed.wait()


def _events(
    place: Place, start: int, entries: list[Entry], decode: Callable[[bytes], Any]
) -> Events:
    for position, entry in enumerate(entries, start):
        yield from place.advance(position, Chunk.load(entry.data), decode)
