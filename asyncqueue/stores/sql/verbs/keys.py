"""Keys: which job is pending and which is running for each, and what follows from that."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import fields
from hashlib import blake2b
from typing import Any

from asyncqueue.stores.contract.records import Key
from asyncqueue.stores.contract.store import SUPERSEDED
from asyncqueue.stores.sql.schema.encoding import blob
from asyncqueue.stores.sql.schema.rows import JobRow, KeyRow, columns
from asyncqueue.stores.sql.schema.tables import KEYS
from asyncqueue.stores.sql.verbs import finding, receipts
from asyncqueue.stores.sql.verbs.locked_queue import LockedQueue
from asyncqueue.values.model import FINISHED

NAMED = "{keys} WHERE name IN :names AND queue_key = :key"
_FIELDS = [field.name for field in fields(KeyRow)]


def key_of_job(job: JobRow) -> Key | None:
    return job.extras.key if job.extras else None


def digest(meta: bytes) -> str:
    return blake2b(meta, digest_size=12).hexdigest()


def debounced(key: Key, now: int, first: int) -> int:
    """When a job is due at the earliest, if it was triggered just now and `first` at that time."""
    due = now + (key.debounce or 0)
    return due if key.max_wait is None else min(due, first + key.max_wait)


def _as_columns(row: KeyRow) -> dict[str, Any]:
    return {name: getattr(row, name) for name in _FIELDS}


class Keys:
    """The keys of some jobs, and the jobs that have those keys now."""

    def __init__(self, locked: LockedQueue) -> None:
        self._locked = locked
        self._rows: dict[tuple[str, str], KeyRow] = {}
        self._stored: dict[tuple[str, str], dict[str, Any]] = {}
        self._jobs: dict[str, JobRow] = {}

    @classmethod
    async def load(
        cls, locked: LockedQueue, names: Iterable[tuple[str, str]], at_hand: Iterable[JobRow] = ()
    ) -> Keys:
        """Read the keys with these (task, name). Jobs `at_hand` are used rather than read again."""
        keys = cls(locked)
        if wanted := set(names):
            await keys._read(wanted)
            await keys._read_jobs(at_hand)
        return keys

    @classmethod
    async def of(cls, locked: LockedQueue, jobs: Sequence[JobRow]) -> Keys:
        names = [(job.task, key.name) for job in jobs if (key := key_of_job(job))]
        return await cls.load(locked, names, jobs)

    async def _read(self, wanted: set[tuple[str, str]]) -> None:
        locked, sql = self._locked, f"SELECT {columns(KeyRow)} FROM {NAMED}"
        while wanted:
            for found in await locked.fetch(sql, names=[name for _, name in wanted]):
                row = KeyRow(*found)
                if (row.task, row.name) in wanted:
                    self._rows[row.task, row.name] = row
            wanted -= self._rows.keys()
            # Producers insert keys without the queue's lock, so a missing one has to be won.
            fresh = [(locked.key, *each) for each in sorted(wanted)]
            names = ["queue_key", "task", "name"]
            if await locked.db.insert_new(KEYS, names, fresh) == len(fresh):
                self._rows |= {(task, name): KeyRow(name, task) for task, name in wanted}
                break
        self._stored = {place: _as_columns(row) for place, row in self._rows.items()}

    async def _read_jobs(self, at_hand: Iterable[JobRow]) -> None:
        self._jobs = {job.id: job for job in at_hand}
        ids = {name for row in self._rows.values() for name in (row.pending, row.running) if name}
        self._jobs |= await self._locked.jobs(list(ids - self._jobs.keys()))
        # A key is free once its job has finished or gone, in whatever way.
        for row in self._rows.values():
            if row.keep_until is not None and row.keep_until <= self._locked.now:
                row.started_at = None
            if not self._holds(row, row.pending):
                row.pending = None
            if not self._holds(row, row.running):
                row.running = None

    def _holds(self, row: KeyRow, name: str | None) -> bool:
        job = self._jobs.get(name or "")
        if job is None or job.state in FINISHED or not job.extras or job.extras.unresolved:
            return False
        key = job.extras.key
        return key is not None and key.name == row.name and job.task == row.task

    def row(self, job: JobRow) -> KeyRow:
        key = key_of_job(job)
        assert key is not None
        return self.named(job.task, key.name)

    def named(self, task: str, name: str) -> KeyRow:
        return self._rows[task, name]

    def pending(self, row: KeyRow) -> JobRow | None:
        return self._jobs[row.pending] if row.pending else None

    def running(self, row: KeyRow) -> JobRow | None:
        return self._jobs[row.running] if row.running else None

    async def load_lanes(self) -> None:
        await self._locked.lanes.load(job.grp for job in self._jobs.values())

    def make_pending(self, job: JobRow, due: int) -> None:
        """Give a job its key's vacant place, and let it wait for its time or its turn."""
        locked, row = self._locked, self.row(job)
        row.pending, self._jobs[job.id] = job.id, job
        if row.running:
            locked.put_behind_key(job, due)
        else:
            locked.set_due(job, due)

    def enrol(self, job: JobRow, started_at: int | None) -> None:
        """Give a job from another store the place in its key that it had there."""
        row = self.row(job)
        self._jobs[job.id] = job
        if job.with_extras().owns_key:
            row.running, row.started_at = job.id, started_at
        else:
            row.pending = job.id
        if row.running and (pending := self.pending(row)):
            self._locked.put_behind_key(pending, pending.ready_at)

    def save(self) -> None:
        kept, dropped = [], defaultdict(list)
        for place, row in self._rows.items():
            if row.pending or row.running:
                row.keep_until = None
            elif (row.keep_until or 0) <= self._locked.now:
                dropped[row.task].append(row.name)
                continue
            if (values := _as_columns(row)) != self._stored[place]:
                kept.append(values)
        self._locked.writes.put(KEYS, kept)
        for task, names in dropped.items():
            self._locked.writes.execute(
                f"DELETE FROM {NAMED} AND task = :task", names=names, task=task
            )


def start(locked: LockedQueue, jobs: Sequence[JobRow]) -> None:
    """Make these pending jobs, which have just been claimed, the running ones of their keys."""
    rows = [
        KeyRow(key.name, job.task, running=job.id, started_at=locked.now)
        for job in jobs
        if (key := key_of_job(job))
    ]
    locked.writes.put(KEYS, [_as_columns(row) for row in rows])


async def release(locked: LockedQueue, ended: Sequence[JobRow]) -> None:
    """Free the keys of jobs that have finished or gone, and let the jobs behind them go."""
    named = [(job.task, key) for job in ended if (key := key_of_job(job))]
    keys = await Keys.load(locked, [(task, key.name) for task, key in named])
    await keys.load_lanes()
    for task, key in named:
        row = keys.named(task, key.name)
        if key.throttle and row.started_at is not None:
            row.keep_until = max(row.keep_until or 0, row.started_at + key.throttle)
        pending = keys.pending(row)
        if pending and not row.running and pending.with_extras().behind_key:
            locked.set_due(pending, max(pending.ready_at, locked.now))
    keys.save()


class Resolver:
    """Decides, as they are admitted, whether keyed jobs become pending or are absorbed."""

    def __init__(self, locked: LockedQueue) -> None:
        self.follows: list[tuple[str, bytes]] = []
        """The followers of absorbed jobs, with the ids of the jobs that they now follow."""
        self._locked = locked
        self._keys = Keys(locked)
        self._earlier: dict[str, str] = {}
        self._absorbed: list[JobRow] = []
        self._replacements: dict[JobRow, JobRow] = {}

    async def load(self, arrivals: Sequence[JobRow]) -> None:
        locked = self._locked
        jobs = [job for job in arrivals if job.extras and job.extras.unresolved]
        if not jobs:
            return
        names = [(job.task, key.name) for job in jobs if (key := key_of_job(job))]
        self._keys = await Keys.load(locked, names, arrivals)
        self._earlier = await receipts.absorbing_jobs(
            locked.db, locked.key, [job.id for job in jobs]
        )
        await self._keys.load_lanes()

    def resolve(self, job: JobRow, key: Key) -> None:
        row = self._keys.row(job)
        pending = self._keys.pending(row)
        if job.id in self._earlier:
            self._absorb(job, self._earlier[job.id])
        elif pending and pending.with_extras().has_expired(self._locked.now):
            self._locked.expire(pending)
            self._make_pending(job, key)
        elif pending:
            self._absorb(job, pending.id)
            # A pending job that is still further back in the inbox has the later arguments.
            if (key.debounce is not None or key.throttle is not None) and pending.state != "new":
                self._replace(pending, job, key)
        else:
            self._make_pending(job, key)

    def _absorb(self, job: JobRow, into: str) -> None:
        self._absorbed.append(job)
        self._locked.absorbed[job.id] = into
        self.follows += [(into, callback) for callback in job.with_extras().callbacks]

    def _due(self, job: JobRow, key: Key, first: int) -> int:
        due = max(job.ready_at, debounced(key, job.enqueued_at, first))
        return max(due, self._throttled(job, key))

    def _throttled(self, job: JobRow, key: Key) -> int:
        started_at = self._keys.row(job).started_at
        return 0 if started_at is None or not key.throttle else started_at + key.throttle

    def _make_pending(self, job: JobRow, key: Key) -> None:
        locked, row = self._locked, self._keys.row(job)
        running = self._keys.running(row)
        if running and (extras := running.with_extras()).retrying and not extras.has_journal:
            supersede(locked, running, extras.keep_if_superseded)
            row.running = None
        extras = job.with_extras()
        extras.unresolved = extras.from_caller = False
        locked.save_extras(job)
        locked.set_deadline(job, extras.expires_at)
        self._keys.make_pending(job, self._due(job, key, job.enqueued_at))

    def _replace(self, pending: JobRow, job: JobRow, key: Key) -> None:
        locked, extras = self._locked, pending.with_extras()
        self._replacements[pending] = job
        extras.key, extras.expires_at = key, job.with_extras().expires_at
        locked.set_deadline(pending, extras.expires_at)
        locked.report_change(pending)
        if key.debounce is None:
            due = max(pending.ready_at, self._throttled(job, key))
        else:
            due = self._due(job, key, pending.enqueued_at)
        # A job that is waiting, and is still due, keeps its place in the lane.
        if due != pending.ready_at and (pending.state != "waiting" or due > locked.now):
            self._keys.make_pending(pending, due)

    async def save(self) -> None:
        locked = self._locked
        self._keys.save()
        if not self._absorbed:
            return
        await self._copy_arguments()
        locked.delete(self._absorbed, silently=True)
        answers: defaultdict[receipts.Kind, dict[str, str]] = defaultdict(dict)
        for job in self._absorbed:
            if job.id not in self._earlier:
                kind: receipts.Kind = "joined" if job.with_extras().from_caller else "absorbed"
                answers[kind][job.id] = locked.absorbed[job.id]
        for kind, each in answers.items():
            receipts.write(locked, kind, each)

    async def _copy_arguments(self) -> None:
        locked, pairs = self._locked, self._replacements
        ids = [job.id for pair in pairs.items() for job in pair]
        rows = await finding.read(locked.db, locked.key, ids, finding.PAYLOAD)
        for pending, job in pairs.items():
            extras, latest = pending.with_extras(), rows[job.id]
            extras.first_meta = extras.first_meta or digest(blob(rows[pending.id].meta))
            locked.save_extras(pending)
            arguments = {"meta": blob(latest.meta), "payload": blob(latest.payload)}
            locked.writes.update(pending.seq, arguments)


def supersede(locked: LockedQueue, job: JobRow, keep: int | None, **columns: Any) -> None:
    locked.add_error(job, SUPERSEDED)
    locked.finish(job, "cancelled", keep, requeued_by=None, passed_at=None, **columns)
