"""The one path by which calls become jobs."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, TypeVar

from asyncqueue.api.call import Call
from asyncqueue.api.job import Job
from asyncqueue.client import Client, blocking
from asyncqueue.client.batching import batches
from asyncqueue.errors import ConfigurationError, PayloadTooLarge
from asyncqueue.stores.contract.records import NewJob
from asyncqueue.values import meta

R = TypeVar("R")

EnqueueHook = Callable[[Sequence[Call[Any]], dict[str, str]], AbstractContextManager[Any]]
"""Wraps an enqueue. The headers that it adds on entry travel with each job."""


class Producer:
    def __init__(self, client: Client, max_payload: int) -> None:
        self.client = client
        self.max_payload = max_payload
        self.hooks: list[EnqueueHook] = []

    def check(self, call: Call[R]) -> Call[R]:
        if not isinstance(call, Call):
            raise ConfigurationError(
                f"expected a call, such as task.call(1, 2), got a {type(call).__name__}"
            )
        if len(call._payload) > self.max_payload:
            raise PayloadTooLarge(
                f"{call._task}(): the arguments take {len(call._payload):,} bytes, over the limit "
                f"of {self.max_payload:,}; pass a reference to the data, or raise "
                "App(max_payload=...)"
            )
        return call

    async def send_one(self, call: Call[R]) -> Job[R]:
        """Concurrent calls share a round trip."""
        if self.hooks or call._options.tx is not None:
            return (await self.send([call]))[0]
        queue, new = call._options.queue, self.check(call)._job({})
        job: Job[R] = Job(self.client, queue, new.id, call._decode)
        job.created = await self.client.with_retries(
            lambda session: session.adds.submit(queue, new)
        )
        return job

    async def send(self, calls: Sequence[Call[R]]) -> list[Job[R]]:
        with self._sending(calls) as (jobs, parts):
            for tx, queue, batch in parts:
                _mark(batch, await self._add(tx, queue, [new for _, new in batch]))
        return jobs

    def send_sync(self, calls: Sequence[Call[R]]) -> list[Job[R]]:
        with self._sending(calls) as (jobs, parts):
            for tx, queue, batch in parts:
                _mark(batch, self._add_sync(tx, queue, [new for _, new in batch]))
        return jobs

    async def _add(self, tx: object, queue: str, jobs: list[NewJob]) -> list[bool]:
        if tx is not None:  # one try: only the caller can restart a transaction
            async with self.client.session() as session:
                return await session.store.add_in(tx, queue, jobs)
        if len(jobs) == 1:
            return [
                await self.client.with_retries(lambda session: session.adds.submit(queue, jobs[0]))
            ]
        return await self.client.ask(lambda store: store.add(queue, jobs))

    def _add_sync(self, tx: object, queue: str, jobs: list[NewJob]) -> list[bool]:
        if tx is None:
            return blocking.run(self._add(None, queue, jobs))
        return blocking.run(self.client.ask(lambda store: store.prepare_sync(tx)))(queue, jobs)

    @contextmanager
    def _sending(
        self, calls: Sequence[Call[R]]
    ) -> Iterator[tuple[list[Job[R]], list[tuple[object, str, list[_Entry]]]]]:
        """The calls' handles, and their jobs in batches. One bad call, and none is sent."""
        for call in calls:
            self.check(call)
        with ExitStack() as stack:
            headers: dict[str, str] = {}
            for hook in self.hooks:
                stack.enter_context(hook(calls, headers))
            extra: meta.Meta = {"headers": headers} if headers else {}
            jobs: list[Job[R]] = []
            routes: dict[tuple[object, str], list[_Entry]] = {}
            for call in calls:
                options, new = call._options, call._job(extra)
                jobs.append(Job(self.client, options.queue, new.id, call._decode))
                routes.setdefault((options.tx, options.queue), []).append((jobs[-1], new))
            yield (
                jobs,
                [
                    (tx, queue, batch)
                    for (tx, queue), entries in routes.items()
                    for batch in batches(entries, lambda entry: len(entry[1].payload))
                ],
            )


_Entry = tuple[Job[Any], NewJob]


def _mark(batch: list[_Entry], created: list[bool]) -> None:
    for (job, _), is_new in zip(batch, created, strict=True):
        job.created = is_new
