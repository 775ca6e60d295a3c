"""The verb `append`, which locks the queue only if a write could start or wake a job."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from asyncqueue.stores.contract.journal import Append, Appended, JournalWrite
from asyncqueue.stores.contract.records import IdTaken, NewJob
from asyncqueue.stores.sql.dialects.base import Connection
from asyncqueue.stores.sql.schema.rows import BY_ID, BY_SEQ, JOB, VERSION, JobRow, Watch
from asyncqueue.stores.sql.schema.tables import key_of
from asyncqueue.stores.sql.schema.version import refuse_newer
from asyncqueue.stores.sql.verbs import adding, change_log, journal, transaction
from asyncqueue.stores.sql.verbs.locked_queue import LockedQueue


def start_of(write: JournalWrite) -> NewJob | None:
    return write.start if isinstance(write, Append) else None


async def append(db: Connection, queue: str, writes: Sequence[JournalWrite]) -> list[Appended]:
    verb = partial(_start_and_write, writes=writes)
    if any(map(start_of, writes)):
        return await transaction.locking(queue, verb)(db)
    if all(each.token is not None for each in writes):
        answers = await _write_as_holder(db, key_of(queue), writes)
        if answers is not None:
            return answers
    missing: list[Appended] = ["missing"] * len(writes)
    return await transaction.locking_existing(queue, verb, missing)(db)


async def _start_and_write(locked: LockedQueue, writes: Sequence[JournalWrite]) -> list[Appended]:
    starts = {at: job for at, each in enumerate(writes) if (job := start_of(each))}
    conflicts = set()
    if starts:
        async with locked.db.impatient(locked.key, [job.id for job in starts.values()]):
            added = await adding.add_locked(locked, list(starts.values()))
        conflicts = {
            at for at, each in zip(starts, added, strict=True) if isinstance(each, IdTaken)
        }
    allowed = [each for at, each in enumerate(writes) if at not in conflicts]
    answers = iter(await journal.write(locked, allowed))
    return ["conflict" if at in conflicts else next(answers) for at in range(len(writes))]


async def _write_as_holder(
    db: Connection, key: int, writes: Sequence[JournalWrite]
) -> list[Appended] | None:
    """Write to the journals of active jobs. None if staged entries may have to go in first."""
    ids = list({each.job for each in writes})
    found = await db.fetch(
        f"SELECT {{now}}, {VERSION}, seq, id, locked_by, tx_lock FROM {BY_ID}", ids=ids, key=key
    )
    if any(tx_lock is not None for *_, tx_lock in found):
        return None
    now = max((row[0] for row in found), default=0)
    locks, seqs = {(each.job, each.token) for each in writes}, []
    jobs: dict[str, JobRow] = {}
    for _, version, seq, name, token, _ in found:
        refuse_newer(version)
        # This stands for a job whose lock is lost. Its row is left alone, or a claim would skip it.
        jobs[name] = JobRow(seq, name, "", "", 0, "", 0, 0, 0, 0)
        if (name, token) in locks:
            seqs.append(seq)
    sql = f"SELECT {JOB} FROM {BY_SEQ} FOR UPDATE"
    for row in await db.fetch(sql, seqs=sorted(seqs)) if seqs else ():
        job = JobRow(*row)
        jobs[job.id] = job
    journals = journal.Journals(db, key, now, jobs)
    await journals.load(writes)
    answers = [journals.write(each) for each in writes]
    await journals.save()
    if watched := [job.id for job in journals.changed if job.watched == Watch.EVERY_CHANGE]:
        await db.run_all(change_log.note(db, key, watched))
    return answers
