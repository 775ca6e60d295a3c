"""Reading and writing a queue's schedules."""

from __future__ import annotations

from collections.abc import Sequence

from asyncqueue.stores.contract.records import NewJob, ScheduleWrite, StoredSchedule
from asyncqueue.stores.contract.store import BATCH
from asyncqueue.stores.sql.dialects.base import Connection
from asyncqueue.stores.sql.schema.tables import SCHEDULES
from asyncqueue.stores.sql.verbs import adding
from asyncqueue.stores.sql.verbs.locked_queue import LockedQueue

_BY_ID = "{schedules} WHERE queue_key = :key AND id IN :ids"


async def read(
    db: Connection, key: int, ids: Sequence[str] | None, due: bool, after: str
) -> tuple[int, list[StoredSchedule]]:
    now = await db.now()
    if ids is not None:
        if not ids:
            return now, []
        source = _BY_ID
    elif due:
        source = (
            "{schedules@due} WHERE queue_key = :key AND due_at <= :now "
            f"ORDER BY due_at LIMIT {BATCH}"
        )
    else:
        source = f"{{schedules}} WHERE queue_key = :key AND id > :after ORDER BY id LIMIT {BATCH}"
    sql = f"SELECT id, revision, due_at, data FROM {source}"
    rows = await db.fetch(sql, key=key, ids=ids, now=now, after=after)
    found = {each.id: each for each in (StoredSchedule(*row) for row in rows)}
    return now, [found[name] for name in ids or found if name in found]


async def write(locked: LockedQueue, writes: Sequence[ScheduleWrite]) -> list[bool]:
    ids = [each.id for each in writes]
    revisions = dict(await locked.fetch(f"SELECT id, revision FROM {_BY_ID}", ids=ids))
    final: dict[str, StoredSchedule | None] = {}
    jobs: list[NewJob] = []
    answers = []
    for each in writes:
        wanted = each.schedule.revision if each.schedule else None
        if revisions.get(each.id) == each.expect:
            revisions[each.id], final[each.id] = wanted, each.schedule
            jobs += each.jobs
        answers.append(revisions.get(each.id) == wanted)
    locked.writes.put(
        SCHEDULES,
        [
            {"id": name, "revision": kept.revision, "due_at": kept.due_at, "data": kept.data}
            for name, kept in final.items()
            if kept
        ],
    )
    if removed := [name for name, kept in final.items() if kept is None]:
        locked.writes.execute(f"DELETE FROM {_BY_ID}", ids=removed)
    if jobs:
        async with locked.db.impatient(locked.key, [job.id for job in jobs]):
            await adding.add_locked(locked, jobs)
    locked.wake |= bool(final)
    return answers
