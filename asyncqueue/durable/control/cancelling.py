"""Cancelling jobs, of which some may be workflows that must first clean up."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from asyncqueue.client import Client
from asyncqueue.client.batching import batches
from asyncqueue.durable.control import access
from asyncqueue.durable.history import messages
from asyncqueue.stores.contract.changes import Change
from asyncqueue.stores.contract.journal import Append, Trim
from asyncqueue.stores.contract.records import StoredJob
from asyncqueue.values import meta
from asyncqueue.values.model import FINISHED, State

TRIES = 20
"""How often a job is looked at that keeps changing state. Then it is cancelled in any state."""


@dataclass(frozen=True, slots=True)
class Parent:
    """A workflow whose children are to be cancelled."""

    run: str
    force: bool
    owned: bool
    """False for children of format 2, which have no owner."""
    spare_from: int | None
    """The children from this number on are part of the workflow's clean-up."""
    is_cancelled: Callable[[], Awaitable[bool]]

    def may_cancel(self, job: StoredJob) -> bool:
        number = messages.child_number(self.run, job.id, meta.load(job.meta))
        return (
            job.state not in FINISHED
            and number is not None
            and (self.spare_from is None or number < self.spare_from)
            and (job.owner == self.run or not self.owned)
        )


def request(job: str) -> Append:
    return Append(job, messages.CANCEL, "request", b"{}")


def withdrawal(job: str) -> Trim:
    return Trim(job, messages.CANCEL, None)


def meets(job: StoredJob, only: State | None, before: int | None) -> bool:
    return only in (None, job.state) and (before is None or job.since <= before)


async def cancel(
    client: Client,
    queue: str,
    jobs: Sequence[StoredJob],
    *,
    force: bool,
    only: State | None = None,
    before: int | None = None,
    owner: str | None = None,
) -> int:
    """Returns how many were cancelled, or asked to clean up. It delivers no endings.

    A workflow that was enqueued by its name alone looks like any other job until it has a history.
    So every active job is asked first. And with `before`, a job must be in the state in which it
    was found, or it might have started since.
    """
    jobs = [job for job in jobs if job.state not in FINISHED and meets(job, only, before)]
    facts = {job.id: meta.load(job.meta) for job in jobs}
    workflows = {id for id in facts if facts[id].get("workflow")}
    told, cleaning_up = workflows, set[str]()
    if not force:
        active = {job.id for job in jobs if job.state == "active"}
        resting = [job for job in jobs if job.id not in active]
        workflows |= await access.workflows_among(client, queue, resting)
        told = workflows | active
        cleaning_up = await _ask(client, queue, [job.id for job in jobs if job.id in told])
    groups: dict[tuple[int, bool, State | None], list[str]] = defaultdict(list)
    for job in jobs:
        if job.id not in cleaning_up:
            state = only if before is None else job.state
            groups[meta.retention(facts[job.id]), job.id in workflows, state].append(job.id)
    count, task = len(cleaning_up), access.task_of(jobs)
    for (keep, are_workflows, state), ids in groups.items():
        withdrawals = [withdrawal(id) for id in ids if id in told]
        change = Change("cancel", ids, keep=keep, task=task, journal=withdrawals)
        # A workflow that has taken the request refuses signals, so it must end in any state.
        if force or not are_workflows:
            change = replace(change, only=state, before=before, owner=owner)
        count += await access.change(client, queue, change)
    return count


async def cancel_children(client: Client, parent: Parent, queue: str, ids: Iterable[str]) -> bool:
    """Cancel those of the jobs that the parent alone has asked for. Says whether there were any.

    The parent may be retried meanwhile, and its children with it. So a child is cancelled only in a
    state that it had while the parent was still cancelled.
    """
    found = False
    owner = parent.run if parent.owned else None
    for batch in batches(ids, lambda id: 0):
        for tries_left in reversed(range(TRIES)):
            jobs = list(filter(parent.may_cancel, await access.find(client, queue, batch)))
            if not jobs:
                break
            if not await parent.is_cancelled():
                return found
            found = True
            before = max(job.since for job in jobs) if tries_left else None
            done = await cancel(client, queue, jobs, force=parent.force, before=before, owner=owner)
            if done == len(jobs):
                break
    return found


async def _ask(client: Client, queue: str, ids: Sequence[str]) -> set[str]:
    """Ask workflows to clean up. Returns those that have started, and so will.

    The request comes first: a workflow with no history after that starts no step.
    """
    answers = await access.append(client, queue, [request(id) for id in ids])
    told = [id for id, answer in zip(ids, answers, strict=True) if answer in ("added", "repeated")]
    started = await access.having(client, queue, told, messages.HISTORY)
    # The request itself doesn't wake one that waits for a retry, or that format 2 suspended.
    await access.change(client, queue, Change("retry", list(started), only="scheduled"))
    return started
