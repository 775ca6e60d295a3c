"""The one path by which calls become jobs."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from asyncqueue.api.call import JobSpec
from asyncqueue.api.context import CURRENT
from asyncqueue.api.job import Job
from asyncqueue.client import Client, blocking
from asyncqueue.durable.control.current import DURABLE
from asyncqueue.errors import ConfigurationError, PayloadTooLarge
from asyncqueue.stores.contract.records import Added, NewJob
from asyncqueue.stores.contract.store import BATCH, BATCH_BYTES
from asyncqueue.values import checks
from asyncqueue.values.meta import Meta

EnqueueHook = Callable[[Sequence[JobSpec], dict[str, str]], AbstractContextManager[Any]]
"""Wraps an enqueue. The headers that it sets on entry travel with each job."""


@dataclass(slots=True)
class _Batch:
    """Jobs that go to the store in one request, and their handles."""

    tx: object
    queue: str
    jobs: list[NewJob]
    handles: list[Job[Any]]
    size: int = 0

    def record(self, answers: Sequence[Added]) -> None:
        for handle, answer in zip(self.handles, answers, strict=True):
            _record(handle, answer)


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
        options = spec.options
        if self.hooks or options.tx is not None or _inherits():
            return (await self.send([spec]))[0]
        new = self.check(spec).new_job({})
        if options.needs_upgrade:
            await self.client.require_upgrade(options.needs_upgrade)
        job: Job[Any] = Job(self.client, options.queue, new.id, spec.decode)
        _record(job, await self._add_one(options.queue, new))
        return job

    async def send(self, specs: Sequence[JobSpec]) -> list[Job[Any]]:
        """Check every job, and then add them in order."""
        feature = self._check_all(specs)
        if workflow := DURABLE.get():
            return await workflow.enqueue(specs)
        if feature:
            await self.client.require_upgrade(feature)
        with self.headers(specs) as headers:
            handles, parts = self._split(specs, headers)
            for part in parts:
                part.record(await self._add(part))
        return handles

    def send_sync(self, specs: Sequence[JobSpec]) -> list[Job[Any]]:
        if DURABLE.get():
            raise ConfigurationError(
                "enqueue_sync() in a workflow would add its job again on each replay; "
                "use `await task.enqueue()`, or move it into a step"
            )
        if feature := self._check_all(specs):
            blocking.run(self.client.require_upgrade(feature))
        with self.headers(specs) as headers:
            handles, parts = self._split(specs, headers)
            for part in parts:
                part.record(self._add_sync(part))
        return handles

    @contextmanager
    def headers(self, specs: Sequence[JobSpec]) -> Iterator[Mapping[str, str]]:
        """Run the hooks around an enqueue, and give the headers that all its jobs get."""
        job = CURRENT.get(None)
        headers = {} if job is None else dict(job.meta.get("headers", {}))
        with ExitStack() as stack:
            for hook in self.hooks:
                stack.enter_context(hook(specs, headers))
            yield checks.headers(headers) if self.hooks else headers

    def _check_all(self, specs: Sequence[JobSpec]) -> str:
        """Returns the name of a feature that needs an upgraded store, if any job has one."""
        feature = ""
        for spec in specs:
            feature = self.check(spec).options.needs_upgrade or feature
        return feature

    def _split(
        self, specs: Sequence[JobSpec], headers: Mapping[str, str]
    ) -> tuple[list[Job[Any]], list[_Batch]]:
        extra: Meta = {"headers": dict(headers)} if headers else {}
        handles: list[Job[Any]] = []
        parts: list[_Batch] = []
        filling: dict[tuple[int, str], _Batch] = {}  # by identity: a tx needn't be hashable
        for spec in specs:
            tx, queue, new = spec.options.tx, spec.options.queue, spec.new_job(extra)
            part = filling.get(route := (id(tx), queue))
            if part is None or len(part.jobs) == BATCH or part.size >= BATCH_BYTES:
                parts.append(part := _Batch(tx, queue, [], []))
                filling[route] = part
            handle: Job[Any] = Job(self.client, queue, new.id, spec.decode)
            handles.append(handle)
            part.jobs.append(new)
            part.handles.append(handle)
            part.size += len(new.payload)
        return handles, parts

    async def _add_one(self, queue: str, job: NewJob) -> Added:
        return await self.client.with_retries(lambda session: session.adds.submit(queue, job))

    async def _add(self, part: _Batch) -> Sequence[Added]:
        if part.tx is not None:  # one try: only the caller can restart a transaction
            async with self.client.session() as session:
                return await session.store.add_in(part.tx, part.queue, part.jobs)
        if len(part.jobs) == 1:
            return [await self._add_one(part.queue, part.jobs[0])]
        return await self.client.ask(lambda store: store.add(part.queue, part.jobs))

    def _add_sync(self, part: _Batch) -> Sequence[Added]:
        if part.tx is None:
            return blocking.run(self._add(part))
        add = blocking.run(self.client.ask(lambda store: store.prepare_sync(part.tx))).add
        return add(part.queue, part.jobs)


def _inherits() -> bool:
    """Whether the running job, if there is one, has a say in the jobs that it enqueues."""
    job = CURRENT.get(None)
    return job is not None and ("headers" in job.meta or DURABLE.get() is not None)


def _record(handle: Job[Any], answer: Added) -> None:
    if isinstance(answer, str):
        handle.id = answer
    else:
        handle.created = answer
