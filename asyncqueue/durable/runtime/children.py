"""The durable calls about other jobs: enqueueing them, gathering them, and awaiting a result."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from pydantic_core import from_json, to_json

from asyncqueue.api.call import JobSpec
from asyncqueue.api.job import Job, no_result, too_slow
from asyncqueue.client.batching import batches
from asyncqueue.durable.history import history, identity, messages
from asyncqueue.durable.history.history import MAX_LISTED, Event, Record, attempt_error
from asyncqueue.durable.history.messages import Ended, Reason
from asyncqueue.durable.runtime.calls import Call, Conclusion
from asyncqueue.durable.runtime.errors import WorkflowTooLarge
from asyncqueue.durable.runtime.joins import Join
from asyncqueue.durable.runtime.launcher import Child, Launcher
from asyncqueue.durable.runtime.run import Run
from asyncqueue.durable.runtime.waits import Wait
from asyncqueue.errors import AsyncQueueError, ConfigurationError
from asyncqueue.values import checks
from asyncqueue.values.codec import decode_data

MAX_CHILDREN = 100_000


class Children:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._calls = run.calls
        self._journal = run.calls.journal
        self._app = self._journal.host.app
        self.launcher = Launcher(self._journal)
        self._enqueued: dict[tuple[str, str], tuple[int, JobSpec]] = {}

    async def enqueue(self, specs: Sequence[JobSpec]) -> list[Job[Any]]:
        if not specs:
            return []
        name, digest = await self._identify(specs)
        work = partial(self._enqueue, specs)
        record = await self._calls.make("child", name, digest, _preview(specs), work)
        assert record.children is not None
        joined: dict[str, str] = from_json(record.result)
        jobs: list[Job[Any]] = []
        for number, spec in enumerate(specs, record.children["first"]):
            id = joined.get(str(number)) or self.launcher.id_of(spec, number)
            jobs.append(Job(self._app.client, spec.options.queue, id, spec.decode))
            jobs[-1].created = str(number) not in joined
            self._enqueued[spec.options.queue, id] = number, spec
        return jobs

    async def gather(
        self, specs: Sequence[JobSpec], limit: int | None, return_exceptions: bool
    ) -> list[Any]:
        if not specs:
            return []
        name, digest = await self._identify(specs)
        work = partial(self._gather, specs, limit, return_exceptions)
        record = await self._calls.make("gather", name, digest, _preview(specs), work)
        results = []
        for spec, ending in zip(specs, record.endings(), strict=True):
            if isinstance(ending, str):
                results.append(await self._calls.decode(spec.decode, ending.encode()))
            elif return_exceptions:
                results.append(self._calls.failure(record, _exception(ending)))
            else:
                raise self._calls.failure(record, _exception(ending))
        return results

    async def result(
        self, queue: str, id: str, decode: Callable[[bytes], Any], timeout: float | None
    ) -> Any:
        known = self._enqueued.get((queue, id))
        name = _name(f"result of {known[1].task}" if known else "result")
        digest, work = identity.digest([queue, id]), partial(self._result, queue, id, timeout)
        record = await self._calls.make("child", name, digest, "", work)
        for ending in record.endings():
            if isinstance(ending, str):
                return await self._calls.decode(decode, ending.encode())
            raise self._calls.failure(record, _exception(ending))
        raise self._calls.failure(record, too_slow(queue, id, timeout or 0))

    async def _enqueue(self, specs: Sequence[JobSpec], call: Call) -> Conclusion:
        unsure = call.record is not None
        record = call.record or await self._begin(call, specs, {})
        assert record.children is not None
        first, run = record.children["first"], self._journal.run_id
        with self._app.producer.headers(specs) as headers:
            children = [
                self.launcher.child(spec, number, messages.join_topic(run, number, 0), 0, headers)
                for number, spec in enumerate(specs, first)
            ]
            answers = await self._run.errand(self.launcher.launch(children, unsure=unsure))
        joined = {
            child.number: answer or child.job.id
            for child, answer in zip(children, answers, strict=True)
            if answer is not True
        }
        event: Event = {"outcome": "completed"}
        if joined:
            listed = [(c.queue, str(joined.get(c.number, c.job.id))) for c in children[:MAX_LISTED]]
            event["children"] = {"first": first, "count": len(specs), "listed": listed}
        return event, to_json(joined)

    async def _gather(
        self, specs: Sequence[JobSpec], limit: int | None, return_exceptions: bool, call: Call
    ) -> Conclusion:
        if call.record is None:
            await self._begin(call, specs, {"limit": limit} if limit and limit < len(specs) else {})
        join = await self._join(call, {spec.options.queue for spec in specs})
        size = len(join.members)
        reason: Reason = {"kind": "children", "name": call.id.name, "until": None}
        reason["join"] = join.shown
        while (count := await self._add(join, specs)) < size:
            await self._calls.wait(call, Wait(reason, join.topic, count, (call.id, size)))
        _, counts = await self._journal.count([join.topic])
        if counts[join.topic] < size:
            await self._calls.wait(call, Wait(reason, join.topic, size))
        endings = await join.endings()
        return self._conclude(call, [endings[n] for n in range(len(specs))], return_exceptions)

    async def _result(self, queue: str, id: str, timeout: float | None, call: Call) -> Conclusion:
        known = self._enqueued.get((queue, id))
        if call.record is None:
            first = known[0] if known else self._journal.history.next_child
            children: history.Children = {"first": first, "count": 1, "listed": [(queue, id)]}
            self._calls.note(call, {"children": children})
            if not known:
                await self._run.written()
        join = await self._join(call, {queue})
        if known and join.retried:
            await self._add(join, [known[1]])
        elif not known and not await join.endings():
            await self.launcher.follow(queue, [(id, self.launcher.callback(join.topic, 0))])
            await self.launcher.deliver(queue)
        if timeout is not None and call.until is None:
            until = await self._journal.exact_time() + checks.millis(timeout)
            self._calls.note(call, {"until": until})
        name, deadline = known[1].task if known else id, call.until
        reason: Reason = {"kind": "children", "name": name, "until": deadline}
        while not (endings := await join.endings()):
            if deadline is not None and self._journal.now() >= deadline:
                late = messages.error_of(too_slow(queue, id, timeout or 0), deadline)
                return {"outcome": "failed", "error": late}, b""
            await self._calls.wait(call, Wait(reason, join.topic, 1))
        return self._conclude(call, [endings[0]], return_exceptions=False)

    async def _begin(self, call: Call, specs: Sequence[JobSpec], event: Event) -> Record:
        """Number the children. None is added until the store has those numbers."""
        first = self._journal.history.next_child
        listed = [
            (spec.options.queue, self.launcher.id_of(spec, number))
            for number, spec in enumerate(specs[:MAX_LISTED], first)
        ]
        event["children"] = {"first": first, "count": len(specs), "listed": listed}
        record = self._calls.note(call, event)
        await self._run.written()
        return record

    async def _join(self, call: Call, queues: set[str]) -> Join:
        assert call.record is not None
        join = Join(self._journal, self.launcher, call.record)
        if join.retried and call.record.members is None:
            for queue in queues:
                await self.launcher.deliver(queue)
            self._calls.note(call, {"members": await join.unfinished()})
            await self._run.written()
            join = Join(self._journal, self.launcher, call.record)
        return join

    async def _add(self, join: Join, specs: Sequence[JobSpec]) -> int:
        def make(indices: Sequence[int]) -> list[Child]:
            with self._app.producer.headers([specs[index] for index in indices]) as headers:
                return [
                    self.launcher.child(specs[n], join.first + n, join.topic, n, headers)
                    for n in indices
                ]

        return await self._run.errand(join.add_children(make))

    def _conclude(
        self, call: Call, endings: Sequence[str | Ended], return_exceptions: bool
    ) -> Conclusion:
        """A long list of results goes in several entries, so that each write stays short."""
        *earlier, last = batches(map(to_json, endings), len)
        for part, items in enumerate(earlier):
            self._calls.note(call, {"part": part}, b"[%b]" % b",".join(items))
        event: Event = {"outcome": "completed"}
        failure = next((ending for ending in endings if not isinstance(ending, str)), None)
        if failure is not None and not return_exceptions:
            error = messages.error_of(_exception(failure), self._journal.now())
            event = {"outcome": "failed", "error": error}
        return event, b"[%b]" % b",".join(last)

    async def _identify(self, specs: Sequence[JobSpec]) -> tuple[str, str]:
        """The call's name, and its digest."""
        if len(specs) > MAX_CHILDREN:
            problem = f"one call can have at most {MAX_CHILDREN:,} children; split it into several"
            await self._calls.abort(WorkflowTooLarge(problem))
        calls = []
        for spec in specs:
            options = self._app.producer.check(spec).options
            if options.tx is not None:
                raise ConfigurationError(
                    "a workflow can't enqueue with tx=; open the transaction inside a step"
                )
            if task := self._app.tasks.get(spec.task):
                args, kwargs = task.codec.decode(spec.payload)
                arguments = identity.canonical_arguments(task.function, args, kwargs, spec.payload)
            else:
                arguments = decode_data(spec.payload)
            calls.append((spec.task, arguments, options.id, options.key))
        return _name(", ".join(dict.fromkeys(spec.task for spec in specs))), identity.digest(calls)


def _name(text: str) -> str:
    return checks.clean(text, checks.MAX_NAME)


def _preview(specs: Sequence[JobSpec]) -> str:
    more = f" and {len(specs) - 1:,} more" if len(specs) > 1 else ""
    return identity.preview(specs[0].payload) + more


def _exception(ending: Ended) -> AsyncQueueError:
    error = attempt_error(ending["error"]) if "error" in ending else None
    return no_result(ending["queue"], ending["job"], ending["state"], error)
