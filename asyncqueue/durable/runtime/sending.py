"""Putting a signal in a job's mailbox."""

from __future__ import annotations

import copy
from dataclasses import dataclass, replace
from typing import Any, Literal

from asyncqueue.api.call import Call, app_of, spec_of
from asyncqueue.api.context import CURRENT
from asyncqueue.api.job import Job, app_of_job, job_record, task_of
from asyncqueue.api.reading import no_result
from asyncqueue.api.spec import JobSpec
from asyncqueue.api.state import AppState
from asyncqueue.client import blocking
from asyncqueue.durable.control import access
from asyncqueue.durable.history import messages
from asyncqueue.durable.runtime.errors import MailboxFull
from asyncqueue.errors import ConfigurationError, IdConflict, JobNotFound
from asyncqueue.stores.contract.journal import Append, Appended
from asyncqueue.values import checks, meta

Answer = Appended | Literal["plain"]
"""The store's answer, or that the job is not a workflow's."""


@dataclass(slots=True)
class Delivery:
    """One signal on its way to one job."""

    app: AppState
    queue: str
    job: str
    name: str
    payload: bytes
    handle: Job[Any] | None
    start: JobSpec | None
    """The call that makes the job, if there is none with its id."""

    @classmethod
    def to(cls, target: object, name: str, payload: bytes) -> Delivery:
        if isinstance(target, Job):
            app = app_of_job(target)
            return cls(app, target.queue, target.id, name, payload, copy.copy(target), None)
        if not isinstance(target, Call):
            raise ConfigurationError(
                f"a signal is sent to a job, such as workflow.job(id), got {checks.brief(target)}"
            )
        app = app_of(target)
        spec = app.producer.check(spec_of(target))
        options = spec.options
        if options.id is None or options.key is not None or options.tx is not None:
            raise ConfigurationError(
                "a signal that starts its job needs a call with an id, and without key= or tx=, "
                "as in workflow.options(id=...).call(...); give tx= to send() itself"
            )
        return cls(app, options.queue, options.id, name, payload, None, spec)

    async def send(self, id: str) -> Answer:
        if refusal := await self._refusal():
            return refusal
        client, signal = self.app.client, self._append(id)
        writes = [signal, messages.signal_name(self.job, self.name)]
        answer, _ = await access.append(client, self.queue, writes)
        if answer == "finished" and self._is_to_parent():
            # The parent may be retried, and this child, having sent the signal, won't be.
            late = [replace(each, finished_too=True, unless=None) for each in writes]
            await access.append(client, self.queue, late)
        return answer

    async def send_in(self, tx: object, id: str) -> Answer:
        """A job that the store doesn't show yet may be in the caller's transaction."""
        if await self._refusal() == "plain":
            return "plain"
        async with self.app.client.session() as session:
            [answer] = await session.store.append_in(tx, self.queue, [self._append(id)])
        return answer

    def send_in_sync(self, tx: object, id: str) -> Answer:
        writes = blocking.run(self.app.client.ask(lambda store: store.prepare_sync(tx)))
        if blocking.run(self._refusal()) == "plain":
            return "plain"
        return writes.append(self.queue, [self._append(id)])[0]

    def was_taken(self, answer: Answer) -> bool:
        """False if the job has finished or is being cancelled. Raises for any other refusal."""
        job = f"job {self.job!r} in queue {self.queue!r}"
        if answer == "missing":
            raise no_result(self.queue, self.job, "deleted")
        if answer == "conflict":
            raise IdConflict(f"{job} belongs to another task; give each task ids of its own")
        if answer == "plain":
            raise ConfigurationError(
                f"{job} is not a workflow's, so it could never read signal {self.name!r}; "
                "declare its task with @app.workflow"
            )
        if answer == "full":
            raise MailboxFull(
                f"{job} has {messages.MAILBOX_SIZE:,} signals named {self.name!r}, which is all "
                "that it can take; have its workflow read them and restart()"
            )
        return answer != "finished"

    async def _refusal(self) -> Answer | None:
        """Find the job, which may have been moved or merged, and see that it is a workflow's."""
        task = self.start.task if self.start else None
        if self.handle is not None:
            task = task_of(self.handle)
            try:
                job = await job_record(self.handle)
            except JobNotFound:
                return "plain" if self._is_plain(task) else "missing"
            self.queue, self.job, task = self.handle.queue, job.id, job.task
            if meta.load(job.meta).get("workflow"):
                return None
        return "plain" if self._is_plain(task) else None

    def _is_plain(self, task: str | None) -> bool:
        definition = self.app.tasks.get(task or "")
        return definition is not None and definition.workflow is None

    def _append(self, id: str) -> Append:
        signal = messages.signal(self.job, self.name, id, self.payload)
        if self.start is not None:
            with self.app.producer.headers([self.start]) as headers:
                signal.start = self.start.new_job({"headers": dict(headers)} if headers else {})
        return signal

    def _is_to_parent(self) -> bool:
        running = CURRENT.get(None)
        return running is not None and running.meta.get("parent") == (self.queue, self.job)
