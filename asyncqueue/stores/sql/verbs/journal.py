"""Appending to journals, in a few round trips however many jobs there are."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from asyncqueue.errors import PayloadTooLarge
from asyncqueue.stores.contract.journal import Append, Appended
from asyncqueue.stores.sql.schema.rows import JobRow
from asyncqueue.stores.sql.schema.tables import ENTRIES
from asyncqueue.stores.sql.verbs.journal_reading import LAST
from asyncqueue.stores.sql.verbs.locked_queue import LockedQueue
from asyncqueue.values.model import FINISHED

_COLUMNS = ("job_seq", "topic", "number", "added_at", "id", "data")
# A topic's last entry, and any that have the ids of new ones.
_KNOWN = (
    f"SELECT * FROM (SELECT job_seq, topic, number, added_at, id FROM {LAST}) AS latest UNION ALL "
    "SELECT job_seq, topic, number, added_at, id FROM {entries@id} "
    "WHERE id IN :ids AND job_seq = :seq AND topic = :topic"
)


@dataclass(slots=True)
class _Topic:
    length: int = 0
    last_at: int = 0
    ids: set[str] = field(default_factory=set)
    """Ids that are known to be taken, which includes all that the batch could repeat."""


async def append(locked: LockedQueue, appends: Sequence[Append]) -> list[Appended]:
    jobs = await locked.jobs(list({each.job for each in appends}))
    topics = await _read_topics(locked, jobs, appends)
    answers: list[Appended] = []
    rows = []
    satisfied: dict[JobRow, None] = {}
    for each in appends:
        job = jobs.get(each.job)
        if job is None:
            answers.append("missing")
            continue
        topic = topics[job.seq, each.topic]
        answers.append(_judge(each, job, topic))
        if answers[-1] != "added":
            continue
        if reason := locked.db.dialect.refusal(each.data):
            raise PayloadTooLarge(f"{job.task}(): an entry in the job's history {reason}")
        topic.length += 1
        topic.last_at = max(topic.last_at, locked.now if each.at is None else each.at)
        topic.ids.add(each.id)
        rows.append((job.seq, each.topic, topic.length, topic.last_at, each.id, each.data))
        extras = job.with_extras()
        if not extras.has_journal:
            extras.has_journal = True
            locked.save_extras(job)
        if suspension := extras.suspension:
            locked.report_change(job)
            if each.topic in suspension.wants and topic.length >= suspension.wants[each.topic]:
                satisfied[job] = None
    if rows:
        locked.writes.send(*locked.db.dialect.insert(ENTRIES, _COLUMNS, rows, replace=False))
    await locked.lanes.load(job.grp for job in satisfied)
    for job in satisfied:
        locked.to_back(job, ready_at=locked.now)
    return answers


def _judge(append: Append, job: JobRow, topic: _Topic) -> Appended:
    if append.token is not None and append.token != job.token:
        return "unlocked"
    if append.id in topic.ids:
        return "repeated"
    if job.state in FINISHED and not append.finished_too:
        return "finished"
    if append.limit is not None and topic.length >= append.limit:
        return "full"
    return "added"


async def _read_topics(
    locked: LockedQueue, jobs: dict[str, JobRow], appends: Sequence[Append]
) -> defaultdict[tuple[int, str], _Topic]:
    new_ids = defaultdict(list)
    for each in appends:
        job = jobs.get(each.job)
        if job and job.extras and job.extras.has_journal:
            new_ids[job.seq, each.topic].append(each.id)
    asked = [{"seq": seq, "topic": name, "ids": ids} for (seq, name), ids in new_ids.items()]
    topics: defaultdict[tuple[int, str], _Topic] = defaultdict(_Topic)
    for seq, name, number, added_at, entry_id in await locked.db.fetch_each(_KNOWN, asked):
        topic = topics[seq, name]
        topic.length, topic.last_at = max(topic.length, number), max(topic.last_at, added_at)
        topic.ids.add(entry_id)
    return topics
