"""`current_job().complete(result, tx=)`: an outcome that the handler's own transaction stores.

It works from any thread, event loop or child process. Each write gets one try, because only the
handler can restart its transaction.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from asyncqueue.api.context import STEP_KEY
from asyncqueue.api.definition import TaskDefinition
from asyncqueue.api.state import AppState
from asyncqueue.client import Client, blocking
from asyncqueue.errors import ConfigurationError, LockLost
from asyncqueue.stores.contract.journal import Append
from asyncqueue.stores.contract.records import ClaimedJob, Outcome
from asyncqueue.stores.contract.store import BlockingWrites
from asyncqueue.values import meta
from asyncqueue.worker import outcomes


@dataclass(frozen=True, slots=True)
class JobCompletion:
    """Completes a job, or the items of a batch."""

    app: AppState
    queue: str
    task: TaskDefinition
    locks: Sequence[tuple[ClaimedJob, str]]
    """The jobs, each with its token."""
    on_write: Callable[[], None]

    async def write(self, result: Any, tx: object) -> None:
        completed = self._outcomes(result, tx)
        async with self.app.client.session() as session:
            _require(self.task, all(await session.store.complete_in(tx, self.queue, completed)))

    def write_sync(self, result: Any, tx: object) -> None:
        completed = self._outcomes(result, tx)
        _require(self.task, all(_blocking_writes(self.app, tx).complete(self.queue, completed)))

    def _outcomes(self, result: Any, tx: object) -> list[Outcome]:
        _check_call(tx, None)
        task, limit, completed = self.task, self.app.producer.max_payload, []
        values = outcomes.batch_results(task, result, len(self.locks)) if task.batch else [result]
        for (job, token), value in zip(self.locks, values, strict=True):
            if not (task.batch and isinstance(value, BaseException)):
                encoded = task.codec.encode_result(value, limit)
                completed.append(outcomes.completed(job, token, task, meta.load(job.meta), encoded))
        self.on_write()
        return completed


@dataclass(frozen=True, slots=True)
class StepCompletion:
    """Records a step's result. The workflow looks for that entry once the attempt has ended."""

    app: AppState
    queue: str
    step: TaskDefinition
    key: str | None
    entry: Callable[[bytes], Append] | None

    async def write(self, result: Any, tx: object) -> None:
        entries = self._entries(result, tx)
        async with self.app.client.session() as session:
            _require(self.step, await session.store.append_in(tx, self.queue, entries) == ["added"])

    def write_sync(self, result: Any, tx: object) -> None:
        entries = self._entries(result, tx)
        _require(self.step, _blocking_writes(self.app, tx).append(self.queue, entries) == ["added"])

    def _entries(self, result: Any, tx: object) -> list[Append]:
        _check_call(tx, self.key)
        assert self.entry is not None
        return [self.entry(self.step.codec.encode_result(result, self.app.producer.max_payload))]


async def committed_results(client: Client, queue: str, ids: Sequence[str]) -> dict[str, bytes]:
    """The results of those of these jobs that are completed, by their ids."""
    found = await client.ask(lambda store: store.find(queue, ids, bodies=False, results=True))
    return {job.id: job.result for job in found if job and job.state == "completed"}


def _check_call(tx: object, step_key: str | None) -> None:
    if tx is None:
        raise ConfigurationError(
            "complete() needs the handler's open transaction as tx=; without one, return the result"
        )
    if STEP_KEY.get(None) != step_key:
        raise ConfigurationError(
            "complete() would end the task or the step that called this step, since only a step "
            "that a workflow calls is recorded; call complete() in the caller instead"
        )


def _blocking_writes(app: AppState, tx: object) -> BlockingWrites:
    return blocking.run(app.client.ask(lambda store: store.prepare_sync(tx)))


def _require(task: TaskDefinition, accepted: bool) -> None:
    if not accepted:
        raise LockLost(
            f"{task.name}(): complete() was refused, because the job was cancelled, deleted, taken "
            "over or already completed, if only in this transaction; let this error roll it back"
        )
