"""Reading journals, which takes no lock."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import Any

from asyncqueue.stores.contract.journal import Entry, JournalPage, JournalRead
from asyncqueue.stores.contract.store import BATCH, BATCH_BYTES
from asyncqueue.stores.sql.dialects.base import Connection
from asyncqueue.stores.sql.schema.encoding import blob
from asyncqueue.stores.sql.schema.rows import FIRST_STAGED, TOPIC_ROW, TopicRow, public_state
from asyncqueue.stores.sql.verbs.reading import Reading
from asyncqueue.stores.sql.verbs.reclaiming import ENTRIES_OF
from asyncqueue.values.model import FINISHED, State

TRIES = 3
"""How often a read begins again because its entries were trimmed under it."""

# One statement for a job, so that its state and its topics are one snapshot.
_OF_JOB = (
    f"SELECT {{now}}, ({FIRST_STAGED}), id, state, enqueued_at, ready_at, watched, {TOPIC_ROW} "
    "FROM {jobs@id} LEFT JOIN {topics} ON job_seq = seq AND topic IN :topics "
    "WHERE id = :id AND queue_key = :key"
)
_SIZES = (
    f"SELECT job_seq, topic, number, seq, LENGTH(data) FROM {ENTRIES_OF} "
    "AND number > :start AND number <= :end"
)


async def read_topics(
    db: Connection, wanted: Mapping[int, Sequence[str]]
) -> dict[tuple[int, str], TopicRow]:
    """Those of these jobs' topics that have a row. A job is given as its `seq`."""
    rows = await db.fetch_each(
        f"SELECT {TOPIC_ROW} FROM {{topics}} WHERE job_seq = :seq AND topic IN :topics",
        [{"seq": seq, "topics": topics} for seq, topics in wanted.items() if topics],
    )
    return {(row[0], row[1]): TopicRow(*row) for row in rows}


async def lengths(db: Connection, wanted: Mapping[int, Sequence[str]]) -> dict[int, dict[str, int]]:
    """How many entries each of these jobs' topics has had."""
    found = {seq: dict.fromkeys(topics, 0) for seq, topics in wanted.items()}
    for (seq, topic), row in (await read_topics(db, wanted)).items():
        found[seq][topic] = row.total
    return found


async def topics_of(db: Connection, seqs: Sequence[int]) -> dict[int, dict[str, int]]:
    """The length of every topic of these jobs."""
    found: defaultdict[int, dict[str, int]] = defaultdict(dict)
    sql = f"SELECT {TOPIC_ROW} FROM {{topics}} WHERE job_seq IN :jobs AND last_number > base"
    for row in await db.fetch(sql, jobs=seqs) if seqs else ():
        topic = TopicRow(*row)
        found[topic.job_seq][topic.topic] = topic.total
    return found


async def read_journal(
    db: Connection, key: int, reads: Sequence[JournalRead], watch: int
) -> Reading[tuple[int, list[JournalPage]]]:
    wanted = defaultdict(list)
    for read in reads:
        wanted[read.job].append(read.topic)
    asked = [{"key": key, "id": job, "topics": topics} for job, topics in wanted.items()]
    for _ in range(TRIES):
        rows = await db.fetch_each(_OF_JOB, asked)
        states: dict[str, State] = {}
        topics: dict[tuple[str, str], TopicRow] = {}
        unwatched: dict[str, None] = {}
        for _, _, job, state, enqueued_at, ready_at, watched, *topic in rows:
            states[job] = public_state(state, enqueued_at, ready_at)
            if state not in FINISHED and (watched or 0) < watch:
                unwatched[job] = None
            if topic[0] is not None:
                topics[job, topic[1]] = TopicRow(*topic)
        found = [topics.get((read.job, read.topic)) or TopicRow(0, "") for read in reads]
        pages = [
            JournalPage([], topic.total, topic.first, states.get(read.job))
            for read, topic in zip(reads, found, strict=True)
        ]
        if await _fill(db, list(zip(reads, found, pages, strict=True))):
            break
    now = min(row[0] for row in rows) if rows else await db.now()
    return Reading((now, pages), any(row[1] is not None for row in rows), list(unwatched))


async def _fill(db: Connection, reads: Sequence[tuple[JournalRead, TopicRow, JournalPage]]) -> bool:
    """Put entries in the pages. False if some had gone; a page then ends where they began."""
    spans: list[tuple[JournalPage, dict[str, Any]]] = []
    for read, topic, page in reads:
        start = max(topic.base + read.start, topic.trimmed)
        if (end := min(topic.last_number, start + BATCH)) > start:
            place = {"seq": topic.job_seq, "topic": topic.topic}
            spans.append((page, {**place, "start": start, "end": end}))
    sizes = {
        (job, topic, number): (seq, size)
        for job, topic, number, seq, size in await db.fetch_each(_SIZES, [s for _, s in spans])
    }

    chosen: list[tuple[JournalPage, list[int | None]]] = []
    room = BATCH_BYTES
    for page, span in spans:
        seqs: list[int | None] = []
        for number in range(span["start"] + 1, span["end"] + 1):
            if room <= 0:
                break
            seq, size = sizes.get((span["seq"], span["topic"], number), (None, 0))
            seqs.append(seq)
            room -= size
        chosen.append((page, seqs))
    entries = await _entries(db, [seq for _, seqs in chosen for seq in seqs if seq is not None])
    for page, seqs in chosen:
        page.entries += [entries[seq] for seq in takewhile(entries.__contains__, seqs)]
    return all(len(page.entries) == len(seqs) for page, seqs in chosen)


async def _entries(db: Connection, seqs: Sequence[int]) -> dict[int | None, Entry]:
    sql = "SELECT seq, id, data, added_at, ordinal FROM {entries@seq} WHERE seq IN :seqs"
    step = 4 * BATCH
    return {
        seq: Entry(name, blob(data), at, order)
        for start in range(0, len(seqs), step)
        for seq, name, data, at, order in await db.fetch(sql, seqs=seqs[start : start + step])
    }
