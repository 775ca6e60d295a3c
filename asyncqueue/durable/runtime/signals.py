"""Typed messages to a running workflow."""

from __future__ import annotations

import time
from functools import cached_property, partial
from typing import Any, Generic, TypeVar, get_args

from pydantic_core import from_json, to_json

from asyncqueue.api.job import Job, client_of, no_result
from asyncqueue.client import Client, blocking
from asyncqueue.client.journals import Journals
from asyncqueue.durable.history import identity, messages
from asyncqueue.durable.history.messages import Deliver, Reason
from asyncqueue.durable.runtime.calls import Call, Conclusion
from asyncqueue.durable.runtime.errors import MailboxFull
from asyncqueue.durable.runtime.journal import persist
from asyncqueue.durable.runtime.waits import Wait
from asyncqueue.durable.runtime.workflow import Workflow, current_workflow
from asyncqueue.errors import AsyncQueueError, ConfigurationError, InvalidArguments, PayloadTooLarge
from asyncqueue.logs import log
from asyncqueue.stores.contract.journal import Appended, Entry
from asyncqueue.stores.contract.records import NewJob
from asyncqueue.stores.contract.store import BATCH
from asyncqueue.values import checks, meta
from asyncqueue.values.checks import Duration
from asyncqueue.values.codec import Codec
from asyncqueue.values.model import FINISHED

T = TypeVar("T")

_MAX_SIZE = 1 << 20


class Signal(Generic[T]):
    """`Signal[Decision]("approved")`. Each job has a first-in, first-out mailbox for each name."""

    def __init__(self, name: str) -> None:
        self.name = checks.name("a signal's name", name)

    def __repr__(self) -> str:
        return f"<Signal {self.name!r}>"

    async def wait(self, timeout: Duration | None = None) -> T:
        """Take the next signal, holding nothing until it comes. Raises `TimeoutError`."""
        limit = checks.optional_seconds("timeout", timeout)
        workflow = current_workflow()
        if workflow is None:
            raise ConfigurationError(
                f"signal {self.name!r} can be waited for only in a workflow that a worker runs, "
                "and not inside a step"
            )
        self._codec.check()
        calls = workflow.calls
        record = await calls.make("signal", self.name, "", "", partial(self._take, workflow, limit))
        if record.state == "failed":
            raise calls.failure(record, TimeoutError(record.errors[-1]["message"]))
        return await calls.decode(self._decode, record.result)

    async def send(
        self, job: Job[Any], value: T, *, id: str | None = None, tx: object = None
    ) -> bool:
        """Put a value in the job's mailbox. False if the job has finished.

        A repeated `id` is ignored. With `tx`, the signal is sent if that transaction commits.
        Raises `JobNotFound` or `MailboxFull`.
        """
        payload, id = self._check(job, value, id)
        if workflow := current_workflow():
            return await self._send_durably(workflow, job, payload, id, tx)
        client, id = client_of(job), id or meta.new_id()
        if tx is None:
            return self._answer(job, await self._append(client, job, payload, id))
        if not await _may_take_signals(client, job):
            return False
        async with client.session() as session:
            await session.store.add_in(tx, job.queue, [self._courier(job, payload, id)])
        return True

    def send_sync(
        self, job: Job[Any], value: T, *, id: str | None = None, tx: object = None
    ) -> bool:
        """`send`, for synchronous code in any thread."""
        if current_workflow():
            raise ConfigurationError("in a workflow, use `await signal.send()`, not send_sync()")
        if tx is None:
            return blocking.run(self.send(job, value, id=id))
        payload, id = self._check(job, value, id)
        client = client_of(job)
        add = blocking.run(client.ask(lambda store: store.prepare_sync(tx))).add
        if not blocking.run(_may_take_signals(client, job)):
            return False
        add(job.queue, [self._courier(job, payload, id or meta.new_id())])
        return True

    @cached_property
    def _codec(self) -> Codec:
        def shape(value: Any) -> None: ...

        # `Signal[T](...)` sets this attribute, though only after `__init__` has run.
        shape.__annotations__["value"] = (*get_args(getattr(self, "__orig_class__", None)), Any)[0]
        return Codec(f"{self.name}.send", shape)

    def _decode(self, payload: bytes) -> T:
        value: T = self._codec.decode(payload)[1]["value"]
        return value

    def _check(self, job: Job[Any], value: T, id: str | None) -> tuple[bytes, str | None]:
        if not isinstance(job, Job):
            raise ConfigurationError(
                f"a signal is sent to a job, such as workflow.job(id), got {checks.brief(job)}"
            )
        payload = self._codec.encode((value,), {})
        if len(payload) > _MAX_SIZE:
            raise PayloadTooLarge(
                f"signal {self.name!r} takes {len(payload):,} bytes, over the limit of "
                f"{_MAX_SIZE:,}; send a reference to the data"
            )
        return payload, None if id is None else checks.name("a signal's id", id)

    async def _append(self, client: Client, job: Job[Any], payload: bytes, id: str) -> Appended:
        appends = [messages.signal(job.id, self.name, id, payload)]
        [answer] = await client.with_retries(
            lambda session: Journals.of(session).append(job.queue, appends)
        )
        return answer

    def _answer(self, job: Job[Any], answer: Appended) -> bool:
        if answer == "missing":
            raise no_result(job.queue, job.id, "deleted")
        if answer == "full":
            raise MailboxFull(
                f"job {job.id!r} in queue {job.queue!r} has been sent {messages.MAILBOX_SIZE:,} "
                f"signals named {self.name!r}, which is all that one job can take"
            )
        return answer != "finished"

    def _courier(self, job: Job[Any], payload: bytes, id: str) -> NewJob:
        """A transaction can add a job, but can't wake one without holding up its queue. So it adds
        a job that has already expired, and whoever delivers that job's ending sends the signal."""
        callback: Deliver = {
            "do": "deliver",
            "job": job.id,
            "name": self.name,
            "id": id,
            "payload": payload.decode(),
            "sent": time.time_ns(),
        }
        return NewJob(
            meta.new_id(), messages.COURIER, b"{}", expires_at=1, callback=to_json(callback)
        )

    async def _send_durably(
        self, workflow: Workflow, job: Job[Any], payload: bytes, id: str | None, tx: object
    ) -> bool:
        if tx is not None:
            raise ConfigurationError(
                "a workflow can't send a signal with tx=; open the transaction inside a step"
            )
        calls = workflow.calls

        async def work(call: Call) -> Conclusion:
            send = partial(self._append, client_of(job), job, payload, id or calls.key_of(call))
            return {"outcome": "completed"}, to_json(await persist(send))

        value = identity.canonical_arguments(self._decode, *self._codec.decode(payload), payload)
        digest = identity.digest([job.queue, job.id, value, id])
        name = checks.clean(f"send {self.name}", checks.MAX_NAME)
        record = await calls.make("step", name, digest, identity.preview(payload), work)
        try:
            return self._answer(job, from_json(record.result))
        except AsyncQueueError as error:
            raise calls.failure(record, error) from None

    async def _take(self, workflow: Workflow, timeout: float | None, call: Call) -> Conclusion:
        journal, calls = workflow.journal, workflow.calls
        until = call.until
        while True:
            position = journal.history.taken[self.name]
            now, entry = await self._look(workflow, position)
            if position != journal.history.taken[self.name]:  # another branch has taken it
                continue
            if until is None and timeout is not None and entry is None:
                until = now + checks.millis(timeout)
            if entry is not None and (until is None or entry.at <= until):
                del workflow.mailboxes[self.name, position]
                if self._fits(workflow, call, entry):
                    return {"outcome": "completed", "taken": True}, entry.data
            elif until is not None and (entry is not None or now >= until):
                late = TimeoutError(f"signal {self.name!r} did not come in {timeout or 0:g} s")
                return {"outcome": "failed", "error": messages.error_of(late, now)}, b""
            else:
                if call.record is None or call.until != until:
                    calls.note(call, {} if until is None else {"until": until})
                reason: Reason = {"kind": "signal", "name": self.name, "until": until}
                await calls.wait(call, Wait(reason, messages.mailbox(self.name), position + 1))

    async def _look(self, workflow: Workflow, position: int) -> tuple[int, Entry | None]:
        now = workflow.journal.now()
        if (self.name, position) not in workflow.mailboxes:
            topics = [messages.mailbox(self.name)]
            now, [entries] = await workflow.journal.read(topics, position, position + BATCH)
            for number, entry in enumerate(entries, position):
                workflow.mailboxes[self.name, number] = entry
        return now, workflow.mailboxes.get((self.name, position))

    def _fits(self, workflow: Workflow, call: Call, entry: Entry) -> bool:
        """An untyped sender's mistake must not end the workflow, nor block its mailbox."""
        try:
            self._decode(entry.data)
        except InvalidArguments as error:
            log.warning("signal ignored", signal=self.name, error=str(error))
            stored = messages.error_of(error, workflow.journal.now())
            workflow.calls.note(call, {"taken": True, "error": stored})
            return False
        return True


async def _may_take_signals(client: Client, job: Job[Any]) -> bool:
    """A job that isn't there may have been enqueued in the caller's transaction."""
    [found] = await client.ask(lambda store: store.find(job.queue, [job.id], bodies=False))
    return found is None or found.state not in FINISHED
