"""The one path by which calls become jobs: check them, run the hooks, and add them in batches."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

from asyncqueue.api.context import CURRENT
from asyncqueue.api.spec import JobAddress, JobSpec
from asyncqueue.client import Client, blocking
from asyncqueue.durable.control.current import DURABLE, refuse_in_workflow
from asyncqueue.errors import IdConflict, PayloadTooLarge
from asyncqueue.stores.contract.records import Added, IdTaken, NewJob
from asyncqueue.stores.contract.store import BATCH, BATCH_BYTES
from asyncqueue.values import checks, meta

EnqueueHook = Callable[[Sequence[JobSpec], dict[str, str]], AbstractContextManager[Any]]
"""Wraps an enqueue. The headers that it sets on entry travel with each job."""


@dataclass(slots=True)
class _Batch:
    """Jobs that go to the store in one request."""

    tx: object
    queue: str
    jobs: list[NewJob] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    """Where each job stands among the calls that were given."""
    size: int = 0
    answers: Sequence[Added] = ()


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

    async def send_one(self, spec: JobSpec) -> JobAddress:
        """`send` for one job. A job that needs no headers or transaction skips their set-up."""
        if self.hooks or spec.options.tx is not None or _inherits():
            return (await self.send([spec]))[0]
        queue, job = spec.options.queue, self.check(spec).new_job({})
        answer = await self._add_one(queue, job)
        if isinstance(answer, IdTaken):
            raise id_conflict(queue, job.id, job.task, answer)
        return _address(queue, job, answer)

    async def send(self, specs: Sequence[JobSpec]) -> Sequence[JobAddress]:
        """Check every job, and then add them in order."""
        self._check_all(specs)
        if workflow := DURABLE.get():
            return await workflow.enqueue(specs)
        with self.headers(specs) as headers:
            batches = _split(specs, headers)
            for batch in batches:
                batch.answers = await self._add(batch)
            return _collect(batches)

    def send_sync(self, specs: Sequence[JobSpec]) -> Sequence[JobAddress]:
        refuse_in_workflow("enqueue_sync()", "use `await task.enqueue()`")
        self._check_all(specs)
        with self.headers(specs) as headers:
            batches = _split(specs, headers)
            for batch in batches:
                batch.answers = self._add_sync(batch)
            return _collect(batches)

    @contextmanager
    def headers(self, specs: Sequence[JobSpec]) -> Iterator[Mapping[str, str]]:
        """Run the hooks around an enqueue, and give the headers that all its jobs get."""
        job = CURRENT.get(None)
        headers = {} if job is None else dict(job.meta.get("headers", {}))
        with ExitStack() as stack:
            for hook in self.hooks:
                stack.enter_context(hook(specs, headers))
            yield checks.headers(headers) if self.hooks else headers

    def _check_all(self, specs: Sequence[JobSpec]) -> None:
        tasks: dict[tuple[str, str], str] = {}
        for spec in specs:
            queue, id = self.check(spec).options.queue, spec.options.id
            if id is not None and (first := tasks.setdefault((queue, id), spec.task)) != spec.task:
                raise id_conflict(queue, id, spec.task, IdTaken(first))

    async def _add_one(self, queue: str, job: NewJob) -> Added:
        """Concurrent calls share a round trip."""
        return await self.client.with_retries(lambda session: session.adds.submit(queue, job))

    async def _add(self, batch: _Batch) -> Sequence[Added]:
        if batch.tx is not None:  # one try: only the caller can restart a transaction
            async with self.client.session() as session:
                return await session.store.add_in(batch.tx, batch.queue, batch.jobs)
        if len(batch.jobs) == 1:
            return [await self._add_one(batch.queue, batch.jobs[0])]
        return await self.client.ask(lambda store: store.add(batch.queue, batch.jobs))

    def _add_sync(self, batch: _Batch) -> Sequence[Added]:
        if batch.tx is None:
            return blocking.run(self._add(batch))
        writes = blocking.run(self.client.ask(lambda store: store.prepare_sync(batch.tx)))
        return writes.add(batch.queue, batch.jobs)


def id_conflict(queue: str, id: str, task: str, taken: IdTaken) -> IdConflict:
    return IdConflict(
        f"{task}(): the id {id!r} in queue {queue!r} belongs to a job of {taken.task}(); "
        "give each task ids of its own, such as by putting its name in them"
    )


def _inherits() -> bool:
    """Whether the running job, if there is one, has a say in the jobs that it enqueues."""
    job = CURRENT.get(None)
    return job is not None and ("headers" in job.meta or DURABLE.get() is not None)


def _split(specs: Sequence[JobSpec], headers: Mapping[str, str]) -> list[_Batch]:
    extra: meta.Meta = {"headers": dict(headers)} if headers else {}
    batches: list[_Batch] = []
    filling: dict[tuple[int, str], _Batch] = {}  # by identity: a tx needn't be hashable
    ids = meta.new_ids(len(specs))
    for position, spec in enumerate(specs):
        tx, queue = spec.options.tx, spec.options.queue
        batch = filling.get(route := (id(tx), queue))
        if batch is None or len(batch.jobs) == BATCH or batch.size >= BATCH_BYTES:
            batches.append(batch := _Batch(tx, queue))
            filling[route] = batch
        batch.jobs.append(spec.new_job(extra, ids[position]))
        batch.positions.append(position)
        batch.size += len(spec.payload)
    return batches


def _collect(batches: Sequence[_Batch]) -> list[JobAddress]:
    """The store's answers, in the order of the calls. Raises `IdConflict`."""
    found: list[Any] = [None] * sum(len(batch.jobs) for batch in batches)
    conflicts: list[IdConflict] = []
    for batch in batches:
        for position, job, answer in zip(batch.positions, batch.jobs, batch.answers, strict=True):
            if isinstance(answer, IdTaken):
                conflicts.append(id_conflict(batch.queue, job.id, job.task, answer))
            else:
                found[position] = _address(batch.queue, job, answer)
    if conflicts and len(found) > 1:
        enqueued = len(found) - len(conflicts)
        outcome = f"{len(conflicts):,} refused for this reason, {enqueued:,} enqueued"
        raise IdConflict(f"{conflicts[0]} (of the calls: {outcome})")
    if conflicts:
        raise conflicts[0]
    return found


def _address(queue: str, job: NewJob, answer: bool | str) -> JobAddress:
    if answer is True:
        return JobAddress(queue, job.id, job.task, job.meta, True)
    return JobAddress(queue, answer or job.id, job.task, b"")
