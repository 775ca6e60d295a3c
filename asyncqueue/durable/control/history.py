"""What the handles called before `actions` and `reading`. It goes once they have switched."""

from __future__ import annotations

from asyncqueue.client import Client
from asyncqueue.durable.control import access, actions, reading
from asyncqueue.durable.history import messages
from asyncqueue.stores.contract.records import StoredJob
from asyncqueue.values import meta
from asyncqueue.values.model import StepInfo


class _Steps(list[StepInfo]):
    def steps(self) -> list[StepInfo]:
        return list(self)


async def read_history(client: Client, queue: str, job: str) -> tuple[_Steps, int]:
    return _Steps(await reading.steps(client, queue, job)), 0


async def prepare_retry(client: Client, queue: str, job: StoredJob, from_step: int | None) -> bool:
    loaded = await access.load(client, queue, job.id)
    if from_step is None:
        return not actions.needs_from_step(loaded.history, job.state)
    data = messages.pack({"rewind": from_step, "cancelled": True, "now": loaded.now})
    entry = access.late_entry(job.id, messages.HISTORY, meta.new_id(), data)
    await access.append(client, queue, [entry])
    return True
