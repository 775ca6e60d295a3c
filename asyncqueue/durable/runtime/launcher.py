"""Adding a workflow's children to their queues, once each, whatever is interrupted."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import takewhile

from pydantic_core import to_json

from asyncqueue.api.producer import id_conflict
from asyncqueue.api.spec import JobSpec
from asyncqueue.client.batching import batches
from asyncqueue.client.outages import persist
from asyncqueue.durable.control import access, actions, cancelling, outbox
from asyncqueue.durable.control.cancelling import Parent
from asyncqueue.durable.history import messages
from asyncqueue.durable.history.children import queues_of
from asyncqueue.durable.history.identity import CANCEL
from asyncqueue.durable.history.messages import Cancel, Tell
from asyncqueue.durable.runtime.journal import Journal
from asyncqueue.errors import LockLost
from asyncqueue.stores.contract.changes import Change
from asyncqueue.stores.contract.records import IdTaken, NewJob, StoredJob
from asyncqueue.values import meta
from asyncqueue.values.model import FINISHED

Answer = bool | str
"""Whether the workflow made the job; or the id of the pending job that it was merged into."""
Unfinished = Callable[[], Awaitable[Sequence[int]]]
"""Reads the indices of the children that their parent has no result of."""


@dataclass(slots=True)
class Child:
    """Its ending becomes the entry `index` of `topic`, in its parent's journal."""

    number: int
    topic: str
    index: int
    queue: str
    job: NewJob


class Launcher:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._store = journal.store
        self._host = journal.host

    def child(
        self, spec: JobSpec, number: int, topic: str, index: int, headers: Mapping[str, str]
    ) -> Child:
        facts: meta.Meta = {"parent": (self._host.queue, self._host.claimed.id)}
        if headers:
            facts["headers"] = dict(headers)
        id = id_of(self._journal.run_id, spec, number)
        if spec.options.id is not None:
            facts["nonce"] = messages.child_id(self._journal.run_id, number)
            spec = replace(spec, options=replace(spec.options, id=None))
        job = spec.new_job(facts)
        job.id, job.callback, job.owner = id, self.callback(topic, index), self._journal.run_id
        return Child(number, topic, index, spec.options.queue, job)

    def callback(self, topic: str, index: int) -> bytes:
        queue, job = self._host.queue, self._host.claimed.id
        tell: Tell = {"do": "tell", "queue": queue, "job": job, "topic": topic, "index": index}
        return to_json(tell)

    async def launch(
        self, children: Sequence[Child], *, unsure: bool, again: Unfinished | None = None
    ) -> list[Answer]:
        """With `unsure`, an earlier try may have added some. With `again`, some have run before.

        Raises `IdConflict`.
        """

        async def send() -> list[Answer]:
            nonlocal unsure
            look_first, unsure = unsure, True  # a request whose reply is lost may have worked
            return await self._send(children, unsure=look_first, again=again)

        return await persist(send)

    async def follow(self, queue: str, follows: Sequence[tuple[str, bytes]]) -> None:
        for batch in batches(follows, lambda follow: len(follow[1])):
            await self._follow_batch(queue, batch)

    async def deliver(self, queue: str) -> None:
        await persist(lambda: outbox.deliver(self._host.app.client, queue))

    async def _send(
        self, children: Sequence[Child], *, unsure: bool, again: Unfinished | None
    ) -> list[Answer]:
        answers: dict[int, Answer] = {}
        await self._delete_forgotten(children)
        present = await self._find(children) if unsure or again else {}
        # A child that isn't in its queue may have run and been pruned. Its ending is then in that
        # queue's outbox or in the journal, so they are read in the order that an ending travels.
        ended = await self._ended(children) if unsure else {}
        for queue, batch in _by_queue(children):
            new, known = [], []
            for child in batch:
                if job := present.get(child.number):
                    if job.task and job.task != child.job.task:
                        raise id_conflict(queue, job.id, child.job.task, IdTaken(job.task))
                    answers[child.number] = self._owns(job) if job.id == child.job.id else job.id
                    if (child.topic, child.index) not in ended:
                        known.append((job, child))
                elif id := ended.get((child.topic, child.index)):
                    answers[child.number] = id == child.job.id or id
                else:
                    new.append(child)
            async with self._cancelled_with_parent(batch):
                if again:
                    new += await self._retry(queue, known, again)
                if new:
                    added = await self._store.add(queue, [child.job for child in new])
                    for child, answer in zip(new, added, strict=True):
                        if isinstance(answer, IdTaken):
                            raise id_conflict(queue, child.job.id, child.job.task, answer)
                        answers[child.number] = answer
            await self.follow(queue, [(job.id, child.job.callback) for job, child in known])
            if known or any(answers[child.number] is not True for child in new):
                await self.deliver(queue)  # a job that had already ended owes its ending now
        return [answers[child.number] for child in children]

    @asynccontextmanager
    async def _cancelled_with_parent(self, batch: Sequence[Child]) -> AsyncIterator[None]:
        """Wraps the adding of one queue's batch. Raises `LockLost`."""
        journal, callbacks = self._journal, self._cancel_callbacks(batch)
        await self._follow_self([each for each in callbacks if each not in journal.callbacks])
        journal.callbacks.update(callbacks)
        yield
        try:
            await journal.check_lock()
        except LockLost:
            # If the workflow was cancelled, its children may have been looked for before these
            # arrived. Following a job that has ended makes it owe its ending again.
            await self._follow_self(callbacks)
            await self.deliver(self._host.queue)
            raise

    async def _find(self, children: Sequence[Child]) -> dict[int, StoredJob]:
        present: dict[int, StoredJob] = {}
        for queue, batch in _by_queue(children):
            jobs = await self._store.find(queue, [child.job.id for child in batch], bodies=False)
            present |= {child.number: job for child, job in zip(batch, jobs, strict=True) if job}
        return present

    async def _ended(self, children: Sequence[Child]) -> dict[tuple[str, int], str]:
        for queue in {child.queue for child in children}:
            await self.deliver(queue)
        topics = list({child.topic for child in children})
        return {
            (topic, int(entry.id)): messages.unpack(entry.data)[0]["job"]
            async for topic, entries in self._journal.entries(topics)
            for entry in entries
        }

    async def _delete_forgotten(self, children: Sequence[Child]) -> None:
        """A child with a chosen id that a rewind forgot must give up that id, to run afresh."""
        run, forgotten = self._journal.run_id, self._journal.history.forgotten_children
        if not forgotten:
            return
        chosen = [each for each in children if each.job.id != messages.child_id(run, each.number)]
        for queue, batch in _by_queue(chosen):
            ids = [
                job.id
                for job in (await self._find(batch)).values()
                if any(self._number_of(job) in numbers for numbers in forgotten)
            ]
            if await access.change(self._host.app.client, queue, Change("delete", ids)):
                await self.deliver(queue)

    async def _retry(
        self, queue: str, known: Sequence[tuple[StoredJob, Child]], unfinished: Unfinished
    ) -> list[Child]:
        """Retry those that ended badly. Returns any that were pruned first, to be added anew."""
        own = [(job, child) for job, child in known if self._owns(job) and job.state != "completed"]
        client, ids = self._host.app.client, [job.id for job, _ in own]
        # A child workflow may still be cleaning up after its cancel.
        cleaning_up = await access.having(client, queue, ids, messages.CANCEL)
        own = [(job, child) for job, child in own if job.state in FINISHED or job.id in cleaning_up]
        if await actions.retry(client, queue, [job for job, _ in own]) == len(own):
            return []
        doubtful = [child for _, child in own]
        present = await self._find(doubtful)
        await self.deliver(queue)  # one that is gone may have been retried, and have completed
        wanted = set(await unfinished())
        return [c for c in doubtful if c.number not in present and c.index in wanted]

    def _owns(self, job: StoredJob) -> bool:
        return self._number_of(job) is not None

    def _number_of(self, job: StoredJob) -> int | None:
        return messages.child_number(self._journal.run_id, job.id, meta.load(job.meta))

    def _cancel_callbacks(self, batch: Sequence[Child]) -> list[bytes]:
        run, queue = self._journal.run_id, batch[0].queue
        blocks, chosen = set(), []
        for child in batch:
            if child.job.id == messages.child_id(run, child.number):
                blocks.add(messages.block_of(child.number))
            else:
                chosen.append(child.job.id)
        callbacks = [Cancel(do="cancel", run=run, queue=queue, block=block) for block in blocks]
        if chosen:
            callbacks.append(Cancel(do="cancel", run=run, queue=queue, ids=chosen))
        return [to_json({**callback, "owned": True}) for callback in callbacks]

    async def _follow_self(self, callbacks: Sequence[bytes]) -> None:
        await self.follow(self._host.queue, [(self._host.claimed.id, each) for each in callbacks])

    async def _follow_batch(self, queue: str, follows: Sequence[tuple[str, bytes]]) -> None:
        await persist(lambda: self._store.add_callbacks(queue, follows))


def id_of(run: str, spec: JobSpec, number: int) -> str:
    return spec.options.id or messages.child_id(run, number)


async def cancel_children(journal: Journal) -> None:
    """Cancel the children that the history names, before the workflow's clean-up starts. Its own
    callbacks see to any others when it ends."""
    host, run, client = journal.host, journal.run_id, journal.host.app.client
    ids: dict[tuple[str, bool], list[str]] = defaultdict(list)
    for record in takewhile(lambda each: each.id != CANCEL, journal.history.records.values()):
        if (children := record.children) and not record.result.startswith(b"["):
            listed, first = children["listed"], children["first"]
            for index, queue in enumerate(queues_of(children)):
                id = listed[index][1] if index < len(listed) else f"{run}-{first + index}"
                ids[queue or listed[-1][0], not record.legacy].append(id)

    async def holds_lock() -> bool:
        return not host.lock_lost

    for (queue, owned), jobs in ids.items():
        parent = Parent(run, force=False, owned=owned, spare_from=None, is_cancelled=holds_lock)
        await persist(partial(cancelling.cancel_children, client, parent, queue, jobs))
        # Even if none was left: the attempt that cancelled them may have died before this.
        await persist(partial(outbox.deliver, client, queue))


def _by_queue(children: Sequence[Child]) -> Iterator[tuple[str, list[Child]]]:
    queues: dict[str, list[Child]] = defaultdict(list)
    for child in children:
        queues[child.queue].append(child)
    for queue, members in queues.items():
        for batch in batches(members, lambda child: len(child.job.payload)):
            yield queue, batch
