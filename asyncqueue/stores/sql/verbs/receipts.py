"""What requests were answered, so that a repeat gets the same answer and changes nothing."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Literal

from asyncqueue.stores.contract.store import REPEAT_TIME
from asyncqueue.stores.sql.dialects.base import Connection
from asyncqueue.stores.sql.schema.tables import RECEIPTS
from asyncqueue.stores.sql.verbs.locked_queue import LockedQueue

Kind = Literal["absorbed", "joined", "change"]
"""
absorbed  leads from the id of a job that was absorbed to that of the absorbing job
joined    the same for a job from a caller's transaction, which never learned the other id; so this
          lasts for as long as the absorbing job does
change    leads from a request to the count that it got
"""

_BY_ID = "{receipts} WHERE id IN :ids AND queue_key = :key"
# COALESCE keeps a planner from reading through the index of times.
_FRESH = "COALESCE(keep_until, 0) > {now}"
ABSORBED = f"{_BY_ID} AND kind <> 'change' AND (kind = 'joined' OR {_FRESH})"


async def absorbing_jobs(db: Connection, key: int, ids: Sequence[str]) -> dict[str, str]:
    sql = f"SELECT id, answer FROM {ABSORBED}"
    return dict(await db.fetch(sql, key=key, ids=ids)) if ids else {}


async def count_of(locked: LockedQueue, request: str) -> int | None:
    sql = f"SELECT answer FROM {_BY_ID} AND kind = 'change' AND {_FRESH}"
    for (count,) in await locked.fetch(sql, ids=[request]):
        return int(count)
    return None


def write(locked: LockedQueue, kind: Kind, answers: Mapping[str, str]) -> None:
    until = locked.now + REPEAT_TIME
    locked.writes.put(
        RECEIPTS,
        [
            {"id": name, "kind": kind, "answer": answer, "keep_until": until}
            for name, answer in answers.items()
        ],
    )
