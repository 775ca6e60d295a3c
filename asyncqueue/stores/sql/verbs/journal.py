"""Writing to journals, in a few round trips however many jobs there are.

The writers of a job's journal take turns by locking the job's row.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from asyncqueue.errors import PayloadTooLarge
from asyncqueue.stores.contract.journal import Append, Appended, JournalWrite, Trim
from asyncqueue.stores.sql.dialects.base import Connection, Statement
from asyncqueue.stores.sql.schema.encoding import unpack_wants
from asyncqueue.stores.sql.schema.rows import BY_ID, BY_SEQ, JOB, JobRow, TopicRow, values_of
from asyncqueue.stores.sql.schema.tables import ENTRIES, JOBS, TOPICS
from asyncqueue.stores.sql.verbs.journal_reading import read_topics
from asyncqueue.stores.sql.verbs.locked_queue import LockedQueue
from asyncqueue.stores.sql.verbs.reclaiming import AT_ONCE, ENTRIES_OF, ONE_TOPIC
from asyncqueue.values.model import FINISHED

_COLUMNS = ("job_seq", "topic", "number", "added_at", "ordinal", "id", "data")
_WITH_IDS = (
    "SELECT job_seq, topic, id, number, seq FROM {entries@id} "
    "WHERE id IN :ids AND job_seq = :seq AND topic = :topic"
)


class Journals:
    """The topics that some writes concern, and what those writes change in them."""

    def __init__(self, db: Connection, key: int, now: int, jobs: Mapping[str, JobRow]) -> None:
        self.changed: dict[JobRow, dict[str, TopicRow]] = defaultdict(dict)
        self._db = db
        self._key = key
        self._now = now
        self._jobs = jobs
        self._topics: dict[tuple[int, str], TopicRow] = {}
        self._kept: dict[TopicRow, range] = {}
        """The numbers of the entries that each topic had stored."""
        self._numbers: dict[tuple[int, str, str], int] = {}
        """The numbers of entries by their ids, for all ids that the writes could repeat."""
        self._seqs: dict[tuple[int, str, str], int] = {}
        self._dead_twins: list[int] = []
        """Trimmed entries that still have the ids of new ones."""
        self._new: list[tuple[TopicRow, int, tuple[Any, ...]]] = []

    async def load(self, writes: Sequence[JournalWrite]) -> None:
        topics, ids = defaultdict(set), defaultdict(list)
        for each in writes:
            if job := self._jobs.get(each.job):
                topics[job.seq].add(each.topic)
                if isinstance(each, Append):
                    topics[job.seq].add(each.unless or each.topic)
                    ids[job.seq, each.topic].append(each.id)
        self._topics = await read_topics(self._db, {seq: [*names] for seq, names in topics.items()})
        self._kept = {row: range(row.trimmed, row.last_number) for row in self._topics.values()}
        asked = [
            {"seq": seq, "topic": topic, "ids": each}
            for (seq, topic), each in ids.items()
            if (seq, topic) in self._topics
        ]
        for job_seq, topic, name, number, seq in await self._db.fetch_each(_WITH_IDS, asked):
            self._numbers[job_seq, topic, name], self._seqs[job_seq, topic, name] = number, seq

    def _topic(self, job: JobRow, name: str) -> TopicRow:
        return self._topics.setdefault((job.seq, name), TopicRow(job.seq, name))

    def write(self, write: JournalWrite) -> Appended:
        """Make a write in memory, if it is allowed."""
        job = self._jobs.get(write.job)
        if job is None:
            return "missing"
        if write.token is not None and write.token != job.locked_by:
            return "unlocked"
        topic = self._topic(job, write.topic)
        if isinstance(write, Trim):
            _trim(topic, write.before)
        elif refusal := self._refusal(write, job, topic):
            return refusal
        else:
            self._append(write, job, topic)
        job.last_order = job.last_order or 0
        self.changed[job][topic.topic] = topic
        return "added"

    def _refusal(self, append: Append, job: JobRow, topic: TopicRow) -> Appended | None:
        if self._numbers.get((job.seq, topic.topic, append.id), 0) > topic.trimmed:
            return "repeated"
        if job.state in FINISHED and not append.finished_too:
            return "finished"
        if append.unless is not None and self._topic(job, append.unless).total:
            return "finished"
        if append.limit is not None and topic.total - topic.first >= append.limit:
            return "full"
        return None

    def _append(self, append: Append, job: JobRow, topic: TopicRow) -> None:
        if reason := self._db.dialect.refusal(append.data):
            raise PayloadTooLarge(f"{job.task}(): an entry in the job's journal {reason}")
        place = job.seq, topic.topic, append.id
        if place in self._seqs:
            self._dead_twins.append(self._seqs.pop(place))
        order = (job.last_order or 0) + 1 if append.order is None else append.order
        job.last_order = max(job.last_order or 0, order)
        self._numbers[place] = topic.last_number = number = topic.last_number + 1
        topic.added_at = max(topic.added_at, self._now if append.at is None else append.at)
        row = (job.seq, topic.topic, number, topic.added_at, order, append.id, append.data)
        self._new.append((topic, number, row))

    async def save(self) -> None:
        db, dialect = self._db, self._db.dialect
        if self._dead_twins:
            await db.run_all([*dialect.delete(ENTRIES, self._dead_twins)])
        topics = [topic for each in self.changed.values() for topic in each.values()]
        statements = self._delete_trimmed(topics)
        kept = []
        for topic in topics:
            if topic.total or topic.reclaim_in is not None:
                kept.append(values_of(topic))
            else:
                place = {"seq": topic.job_seq, "topic": topic.topic}
                statements.append(dialect.bind(f"DELETE FROM {{topics}} {ONE_TOPIC}", place))
        if kept:
            values = [[*each.values()] for each in kept]
            statements += dialect.insert(TOPICS, [*kept[0]], values, replace=True)
        if rows := [row for topic, number, row in self._new if number > topic.trimmed]:
            statements += dialect.insert(ENTRIES, _COLUMNS, rows, replace=False)
        if orders := [(job.last_order, job.seq) for job in self.changed]:
            statements += dialect.update(JOBS, ["last_order"], orders)
            await db.run_all(statements)

    def _delete_trimmed(self, topics: Sequence[TopicRow]) -> list[Statement]:
        """What deletes the entries that were just trimmed. Pruning is left those that are many."""
        statements, room = [], AT_ONCE
        for topic in topics:
            kept = self._kept.get(topic, range(0))
            last = min(topic.trimmed, kept.stop)
            if last - kept.start > room:
                topic.reclaim_in = self._key
            elif last > kept.start:
                room -= last - kept.start
                sql = f"DELETE FROM {ENTRIES_OF} AND number > :start AND number <= :last"
                span = {"seq": topic.job_seq, "topic": topic.topic, "start": kept.start}
                statements.append(self._db.dialect.bind(sql, {**span, "last": last}))
        return statements


def _trim(topic: TopicRow, before: int | None) -> None:
    if before is None:
        topic.base = topic.trimmed = topic.last_number
        topic.added_at = 0
    else:
        topic.trimmed = max(topic.trimmed, topic.base + before)
        topic.last_number = max(topic.last_number, topic.trimmed)


async def read_jobs(db: Connection, key: int, ids: Sequence[str]) -> dict[str, JobRow]:
    rows = await db.fetch(f"SELECT {JOB} FROM {BY_ID}", key=key, ids=ids) if ids else ()
    return {job.id: job for job in (JobRow(*row) for row in rows)}


async def preview(db: Connection, key: int, now: int, writes: Sequence[JournalWrite]) -> Journals:
    """Journals that were read with no lock, to learn what writes would be answered. Don't save."""
    journals = Journals(db, key, now, await read_jobs(db, key, [each.job for each in writes]))
    await journals.load(writes)
    return journals


async def write(locked: LockedQueue, writes: Sequence[JournalWrite]) -> list[Appended]:
    """Write to journals, and wake the suspended jobs that then have what they want."""
    await locked.flush()
    jobs = await locked.jobs(list({each.job for each in writes}))
    # The holders of these jobs' locks write to their journals without locking the queue.
    if active := {job.seq: job for job in jobs.values() if job.state == "active"}:
        sql = f"SELECT seq, last_order FROM {BY_SEQ} FOR UPDATE"
        for seq, last_order in await locked.fetch(sql, seqs=sorted(active)):
            active[seq].last_order = last_order
    journals = Journals(locked.db, locked.key, locked.now, jobs)
    await journals.load(writes)
    answers = [journals.write(each) for each in writes]
    await journals.save()
    satisfied = []
    for job, topics in journals.changed.items():
        locked.report_change(job)
        wants = unpack_wants(job.wants).items()
        if any(name in topics and topics[name].total >= length for name, length in wants):
            satisfied.append(job)
    await locked.lanes.load(job.grp for job in satisfied)
    for job in satisfied:
        locked.to_back(job, ready_at=locked.now)
    return answers
