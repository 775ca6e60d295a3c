"""Typed messages to a running workflow."""

from __future__ import annotations

import re
from functools import cached_property, partial
from typing import Any, Generic, TypeVar, get_args
from weakref import WeakSet

from pydantic import PydanticUserError, TypeAdapter
from pydantic_core import from_json, to_json

from asyncqueue.api import call as calls
from asyncqueue.api.job import Job
from asyncqueue.client import blocking
from asyncqueue.client.outages import persist
from asyncqueue.durable.control.current import refuse_in_workflow
from asyncqueue.durable.control.reading import AwaitedSignal
from asyncqueue.durable.history import identity, messages
from asyncqueue.durable.history.identity import Digests
from asyncqueue.durable.history.messages import Error, Reason
from asyncqueue.durable.runtime.call import Call, Conclusion
from asyncqueue.durable.runtime.functions import not_negative
from asyncqueue.durable.runtime.runner import Runner
from asyncqueue.durable.runtime.running import Workflow, current_workflow
from asyncqueue.durable.runtime.sending import Delivery
from asyncqueue.durable.runtime.waits import Wait
from asyncqueue.errors import AsyncQueueError, ConfigurationError, InvalidArguments, PayloadTooLarge
from asyncqueue.logs import log
from asyncqueue.values import checks, meta
from asyncqueue.values.checks import Duration
from asyncqueue.values.codec import Codec

T = TypeVar("T")

_MAX_SIZE = 1 << 20
_MAX_SCHEMA = 16 << 10
_QUALIFIER = re.compile(r"(?:[\w<>]+\.)+")

_declared: WeakSet[Signal[Any]] = WeakSet()


class Signal(Generic[T]):
    """`Signal[Decision]("approved")`. Each job has a first-in, first-out mailbox for each name."""

    def __init__(self, name: str) -> None:
        self.name = checks.name("a signal's name", name)
        _declared.add(self)

    def __repr__(self) -> str:
        return f"<Signal {self.name!r}>"

    async def wait(self, timeout: Duration | None = None) -> T:
        """Take the next signal, holding nothing until it comes. Raises `TimeoutError`."""
        limit = checks.optional_seconds("timeout", not_negative(timeout))
        workflow = current_workflow()
        if workflow is None:
            raise ConfigurationError(
                f"signal {self.name!r} can be waited for only in a workflow that a worker runs, "
                "and not inside a step"
            )
        self._codec.check()
        scheduler, work = workflow.scheduler, partial(self._wait, limit)
        record = await scheduler.make(
            "signal", self.name, Digests.plain(""), self._type_name, work, direct=True
        )
        if record.state == "failed":
            raise scheduler.failure(record, TimeoutError(record.errors[-1]["message"]))
        return scheduler.decode(record, self._decode, record.result)

    async def send(
        self,
        job: Job[Any] | calls.Call[Any],
        value: T,
        *,
        id: str | None = None,
        tx: object = None,
    ) -> bool:
        """Put a value in the job's mailbox. False if the job has finished or been cancelled.

        Given a call with an id in place of a job, it first adds that job unless it exists, in the
        same step. A repeated `id` is ignored. With `tx`, the signal is sent if that transaction
        commits. Raises `JobNotFound` or `MailboxFull`.
        """
        delivery, id = self._delivery(job, value), _checked(id)
        if workflow := current_workflow():
            if tx is not None:
                raise ConfigurationError(
                    "a workflow can't send a signal with tx=; open the transaction inside a step"
                )
            return await self._send_durably(workflow, delivery, id)
        id = id or meta.new_id()
        return delivery.was_taken(
            await (delivery.send(id) if tx is None else delivery.send_in(tx, id))
        )

    def send_sync(
        self,
        job: Job[Any] | calls.Call[Any],
        value: T,
        *,
        id: str | None = None,
        tx: object = None,
    ) -> bool:
        """`send`, for synchronous code in any thread."""
        refuse_in_workflow("send_sync()", "use `await signal.send()`")
        if tx is None:
            return blocking.run(self.send(job, value, id=id))
        delivery = self._delivery(job, value)
        return delivery.was_taken(delivery.send_in_sync(tx, _checked(id) or meta.new_id()))

    async def send_json(self, job: Job[Any], data: bytes, *, id: str | None = None) -> bool:
        """`send`, for a value that is JSON text. Raises `InvalidArguments` if it doesn't fit."""
        try:
            value = from_json(data)
        except ValueError as error:
            raise InvalidArguments(
                f"signal {self.name!r}: the value is not JSON ({error})"
            ) from None
        self._decode(b'{"value":%b}' % data)
        # It goes as it was given, since the workflow's version of the type may have more fields.
        return await Signal[Any](self.name).send(job, value, id=id)

    def schema(self) -> dict[str, Any] | None:
        """The JSON Schema of the signal's values; None if their type has none."""
        return self._schema

    @cached_property
    def _type(self) -> Any:
        # `Signal[T](...)` sets this attribute, though only after `__init__` has run.
        return (*get_args(getattr(self, "__orig_class__", None)), Any)[0]

    @cached_property
    def _type_name(self) -> str:
        kind = self._type
        return checks.clean(
            kind.__name__ if isinstance(kind, type) else _QUALIFIER.sub("", repr(kind)), 200
        )

    @cached_property
    def _schema(self) -> dict[str, Any] | None:
        try:
            return TypeAdapter(self._type).json_schema()
        except PydanticUserError:
            return None

    @cached_property
    def _codec(self) -> Codec:
        def shape(value: Any) -> None: ...

        shape.__annotations__["value"] = self._type
        return Codec(f"{self.name}.send", shape)

    def _decode(self, payload: bytes) -> T:
        value: T = self._codec.decode(payload)[1]["value"]
        return value

    def _delivery(self, target: object, value: T) -> Delivery:
        try:
            payload = self._codec.encode((value,), {}, _MAX_SIZE)
        except PayloadTooLarge:
            raise PayloadTooLarge(
                f"signal {self.name!r} is over the limit of {_MAX_SIZE:,} bytes; "
                "send a reference to the data"
            ) from None
        return Delivery.to(target, self.name, payload)

    async def _send_durably(self, workflow: Workflow, delivery: Delivery, id: str | None) -> bool:
        async def work(runner: Runner, call: Call) -> Conclusion:
            await runner.permit(call, "request")
            answer = await persist(partial(delivery.send, id or runner.key_of(call)))
            return Conclusion({"outcome": "completed"}, to_json(answer))

        scheduler, payload = workflow.scheduler, delivery.payload
        effective, given = identity.canonical_arguments(
            self._decode, *self._codec.decode(payload), payload
        )
        # One view leaves out the queue, so that a deploy may give the target's task another.
        digests = Digests.of(
            [delivery.queue, delivery.job, effective, id], [delivery.job, given, id]
        )
        name = checks.clean(f"send {self.name}", checks.MAX_NAME)
        record = await scheduler.make("step", name, digests, identity.preview(payload), work)
        try:
            return delivery.was_taken(from_json(record.result))
        except AsyncQueueError as error:
            raise scheduler.failure(record, error) from None

    async def _wait(self, timeout: float | None, runner: Runner, call: Call) -> Conclusion:
        """A signal that comes ends this work from outside, at the moment that it is handed over."""
        journal = runner.journal
        if timeout is not None and call.until is None:
            runner.note(call, {"until": journal.latest() + checks.millis(timeout)})
        if self.name not in journal.history.schemas:
            fits = self._schema and len(to_json(self._schema)) <= _MAX_SCHEMA
            runner.note(call, {"schema": (fits and self._schema) or {}})
        reason = Reason(kind="signal", name=self.name, until=call.until)
        await runner.wait(Wait(call, reason, check=partial(self._misfit, runner)))
        late = TimeoutError(f"signal {self.name!r} did not come in {timeout or 0:g} s")
        error = messages.error_of(late, journal.now())
        return Conclusion({"outcome": "failed", "error": error}, at=call.until)

    def _misfit(self, runner: Runner, payload: bytes) -> Error | None:
        """An untyped sender's mistake must not end the workflow, nor block its mailbox."""
        try:
            self._decode(payload)
        except InvalidArguments as error:
            log.warning("signal ignored", signal=self.name, error=str(error))
            return messages.error_of(error, runner.journal.now())
        return None


def declared(name: str, awaited: AwaitedSignal | None) -> Signal[Any] | None:
    """This program's own signal of that name, if just one type fits what the workflow awaits."""
    found = [each for each in list(_declared) if each.name == name and each._type is not Any]
    if awaited and awaited.schema:
        found = [each for each in found if each.schema() == awaited.schema]
    elif awaited:
        found = [each for each in found if each._type_name == awaited.type]
    return found[0] if found and all(each._type == found[0]._type for each in found) else None


def _checked(id: str | None) -> str | None:
    return None if id is None else checks.name("a signal's id", id)
