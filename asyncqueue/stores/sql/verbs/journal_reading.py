"""Reading journals, which takes no lock."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from asyncqueue.stores.contract.journal import Entry, JournalPage, JournalRead
from asyncqueue.stores.contract.store import BATCH, BATCH_BYTES
from asyncqueue.stores.sql.dialects.base import Connection
from asyncqueue.stores.sql.schema.encoding import blob

TOPIC = "{entries@journal} WHERE job_seq = :seq AND topic = :topic"
LAST = f"{TOPIC} AND number > 0 ORDER BY number DESC LIMIT 1"

_TOTAL = (
    "SELECT {now}, owner, (SELECT number FROM {entries@journal} WHERE job_seq = job.owner "
    "AND topic = :topic AND number > 0 ORDER BY number DESC LIMIT 1) "
    "FROM (SELECT (SELECT seq FROM {jobs@id} WHERE id = :id AND queue_key = :key) AS owner) AS job"
)
_SIZES = (
    f"SELECT job_seq, topic, number, seq, LENGTH(data) FROM {TOPIC} "
    "AND number > :start AND number <= :end"
)


async def lengths(db: Connection, topics: Sequence[tuple[int, str]]) -> dict[tuple[int, str], int]:
    """How many entries each topic has, given as its job's `seq` and its name."""
    found = dict.fromkeys(topics, 0)
    sql = f"SELECT job_seq, topic, number FROM {LAST}"
    rows = await db.fetch_each(sql, [{"seq": seq, "topic": topic} for seq, topic in found])
    return found | {(seq, topic): number for seq, topic, number in rows}


async def topics_of(db: Connection, seqs: Sequence[int]) -> dict[int, dict[str, int]]:
    """The length of every topic of these jobs."""
    found: defaultdict[int, dict[str, int]] = defaultdict(dict)
    sql = (
        "SELECT job_seq, topic, MAX(number) FROM {entries@journal} "
        "WHERE job_seq IN :seqs AND number IS NOT NULL GROUP BY job_seq, topic"
    )
    for seq, topic, length in await db.fetch(sql, seqs=seqs) if seqs else ():
        found[seq][topic] = length
    return found


async def read_journal(
    db: Connection, key: int, reads: Sequence[JournalRead]
) -> tuple[int, list[JournalPage]]:
    if not reads:
        return await db.now(), []
    totals = await db.fetch_each(
        _TOTAL, [{"key": key, "id": read.job, "topic": read.topic} for read in reads]
    )
    times, owners, counts = zip(*totals, strict=True)
    pages = [JournalPage([], count or 0) for count in counts]
    spans = [
        (page, {"seq": owner, "topic": read.topic, "start": read.start, "end": end})
        for read, owner, page in zip(reads, owners, pages, strict=True)
        if (end := min(page.total, read.start + BATCH)) > read.start
    ]
    sizes = {
        (owner, topic, number): (seq, size)
        for owner, topic, number, seq, size in await db.fetch_each(_SIZES, [s for _, s in spans])
    }

    chosen: list[tuple[JournalPage, int]] = []
    room = BATCH_BYTES
    for page, span in spans:
        for number in range(span["start"] + 1, span["end"] + 1):
            found = sizes.get((span["seq"], span["topic"], number))
            if room <= 0 or found is None:
                break
            seq, size = found
            chosen.append((page, seq))
            room -= size
    entries = await _entries(db, [seq for _, seq in chosen])
    for page, seq in chosen:
        # An entry is missing only if its job was deleted meanwhile.
        if seq in entries:
            page.entries.append(entries[seq])
    return max(times), pages


async def _entries(db: Connection, seqs: Sequence[int]) -> dict[int, Entry]:
    sql = "SELECT seq, id, data, added_at FROM {entries@seq} WHERE seq IN :seqs"
    step = 4 * BATCH
    return {
        seq: Entry(name, blob(data), at)
        for start in range(0, len(seqs), step)
        for seq, name, data, at in await db.fetch(sql, seqs=seqs[start : start + step])
    }
