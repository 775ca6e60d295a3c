"""The one path by which calls become jobs."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

from asyncqueue.api.call import JobSpec
from asyncqueue.api.job import Job
from asyncqueue.client import Client, blocking
from asyncqueue.client.batching import batches
from asyncqueue.errors import PayloadTooLarge
from asyncqueue.stores.contract.records import NewJob
from asyncqueue.values import meta

EnqueueHook = Callable[[Sequence[JobSpec], dict[str, str]], AbstractContextManager[Any]]
"""Wraps an enqueue. The headers that it adds on entry travel with each job."""


class Producer:
    def __init__(self, client: Client, max_payload: int) -> None:
        self.client = client
        self.max_payload = max_payload
        self.hooks: list[EnqueueHook] = []

    def check(self, spec: JobSpec) -> JobSpec:
        if len(spec.payload) > self.max_payload:
            raise PayloadTooLarge(
                f"{spec.task}(): the arguments take {len(spec.payload):,} bytes, over the limit "
                f"of {self.max_payload:,}; pass a reference to the data, or raise "
                "App(max_payload=...)"
            )
        return spec

    async def send_one(self, spec: JobSpec) -> Job[Any]:
        """Concurrent calls share a round trip."""
        if self.hooks or spec.options.tx is not None:
            return (await self.send([spec]))[0]
        queue, new = spec.options.queue, self.check(spec).new_job({})
        job: Job[Any] = Job(self.client, queue, new.id, spec.decode)
        job.created = await self.client.with_retries(
            lambda session: session.adds.submit(queue, new)
        )
        return job

    async def send(self, specs: Sequence[JobSpec]) -> list[Job[Any]]:
        with self._sending(specs) as (jobs, parts):
            for tx, queue, batch in parts:
                _mark(batch, await self._add(tx, queue, [new for _, new in batch]))
        return jobs

    def send_sync(self, specs: Sequence[JobSpec]) -> list[Job[Any]]:
        with self._sending(specs) as (jobs, parts):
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
        self, specs: Sequence[JobSpec]
    ) -> Iterator[tuple[list[Job[Any]], list[tuple[object, str, list[_Entry]]]]]:
        """The calls' handles, and their jobs in batches. One bad call, and none is sent."""
        for spec in specs:
            self.check(spec)
        with ExitStack() as stack:
            headers: dict[str, str] = {}
            for hook in self.hooks:
                stack.enter_context(hook(specs, headers))
            extra: meta.Meta = {"headers": headers} if headers else {}
            jobs: list[Job[Any]] = []
            routes: dict[tuple[object, str], list[_Entry]] = {}
            for spec in specs:
                options, new = spec.options, spec.new_job(extra)
                jobs.append(Job(self.client, options.queue, new.id, spec.decode))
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
