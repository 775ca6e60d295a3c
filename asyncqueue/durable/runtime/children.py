"""A workflow's calls about other jobs: enqueueing them, gathering them, and awaiting a result.

This is their side in the workflow's code. `child_work.py` carries them out.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from pydantic_core import from_json

from asyncqueue.api.reading import too_slow
from asyncqueue.api.spec import JobAddress, JobSpec
from asyncqueue.api.state import AppState
from asyncqueue.durable.history import identity
from asyncqueue.durable.history.children import queues_of
from asyncqueue.durable.history.history import Record
from asyncqueue.durable.history.identity import Digests
from asyncqueue.durable.runtime import child_work
from asyncqueue.durable.runtime.child_work import Awaited, exception_of
from asyncqueue.durable.runtime.errors import WorkflowTooLarge
from asyncqueue.durable.runtime.launcher import id_of
from asyncqueue.durable.runtime.scheduler import Scheduler
from asyncqueue.errors import ConfigurationError, IdConflict
from asyncqueue.values import checks
from asyncqueue.values.data import decode_data

MAX_CHILDREN = 100_000


class Children:
    def __init__(self, app: AppState, run_id: str, scheduler: Scheduler) -> None:
        self._app = app
        self._run_id = run_id
        self._scheduler = scheduler
        self._enqueued: dict[tuple[str, str], tuple[int, JobSpec]] = {}

    async def enqueue(self, specs: Sequence[JobSpec]) -> list[JobAddress]:
        if not specs:
            return []
        name, digests = await self._identify(specs)
        work = partial(child_work.enqueue, specs)
        record = await self._scheduler.make("child", name, digests, _preview(specs), work)
        self._raise_conflict(record)
        assert record.children is not None
        joined: dict[str, str] = from_json(record.result)
        queues, jobs = queues_of(record.children), []
        # The recorded queue counts, since a deploy may have given the task another.
        for number, spec in enumerate(specs, record.children["first"]):
            queue = next(queues) or spec.options.queue
            id = joined.get(str(number)) or id_of(self._run_id, spec, number)
            jobs.append(JobAddress(queue, id, spec.task, b"", str(number) not in joined))
            self._enqueued[queue, id] = number, spec
        return jobs

    async def gather(
        self, specs: Sequence[JobSpec], limit: int | None, return_exceptions: bool
    ) -> list[Any]:
        if not specs:
            return []
        scheduler = self._scheduler
        name, digests = await self._identify(specs)
        work = partial(child_work.gather, specs, limit, return_exceptions)
        record = await scheduler.make("gather", name, digests, _preview(specs), work)
        self._raise_conflict(record)
        results = []
        for spec, ending in zip(specs, record.endings(), strict=True):
            if isinstance(ending, str):
                results.append(scheduler.decode(record, spec.decode, ending.encode()))
            elif return_exceptions:
                results.append(scheduler.failure(record, exception_of(ending)))
            else:
                raise scheduler.failure(record, exception_of(ending))
        return results

    async def result(
        self,
        queue: str,
        id: str,
        decode: Callable[[bytes], Any],
        timeout: float | None,
        task: str | None,
    ) -> Any:
        scheduler, known = self._scheduler, self._enqueued.get((queue, id))
        name = _name(f"result of {known[1].task}" if known else "result")
        digests = Digests.plain(identity.digest([queue, id]))
        work = partial(child_work.result, Awaited(queue, id, task, timeout, known))
        record = await scheduler.make("child", name, digests, f"job {id} in {queue}", work)
        for ending in record.endings():
            if isinstance(ending, str):
                return scheduler.decode(record, decode, ending.encode())
            raise scheduler.failure(record, exception_of(ending))
        raise scheduler.failure(record, too_slow(queue, id, timeout or 0))

    def _raise_conflict(self, record: Record) -> None:
        if record.state == "failed" and not record.result:
            raise self._scheduler.failure(record, IdConflict(record.errors[-1]["message"]))

    async def _identify(self, specs: Sequence[JobSpec]) -> tuple[str, Digests]:
        """The call's name, and its digests."""
        if len(specs) > MAX_CHILDREN:
            problem = f"one call can have at most {MAX_CHILDREN:,} children; split it into several"
            await self._scheduler.abort(WorkflowTooLarge(problem))
        effective, given = [], []
        for spec in specs:
            options = self._app.producer.check(spec).options
            if options.tx is not None:
                raise ConfigurationError(
                    "a workflow can't enqueue with tx=; open the transaction inside a step"
                )
            if task := self._app.tasks.get(spec.task):
                args, kwargs = task.codec.decode(spec.payload)
                views = identity.canonical_arguments(task.function, args, kwargs, spec.payload)
            else:
                views = (decode_data(spec.payload),) * 2
            effective.append((spec.task, views[0], options.id, options.key))
            given.append((spec.task, views[1], options.id, options.key))
        name = _name(", ".join(dict.fromkeys(spec.task for spec in specs)))
        return name, Digests.of(effective, given)


def _name(text: str) -> str:
    return checks.clean(text, checks.MAX_NAME)


def _preview(specs: Sequence[JobSpec]) -> str:
    more = f" and {len(specs) - 1:,} more" if len(specs) > 1 else ""
    return identity.preview(specs[0].payload) + more
