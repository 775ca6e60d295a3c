"""What requests were answered, so that a repeat gets the same answer and changes nothing."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Literal

from asyncqueue.stores.contract.store import REPEAT_TIME
from asyncqueue.stores.sql.dialects.base import Connection
from asyncqueue.stores.sql.schema.tables import RECEIPTS
from asyncqueue.stores.sql.verbs.locked_queue import LockedQueue

Kind = Literal["merged", "alias", "request"]
"""
merged   leads from the id of a job that was merged to that of the pending job
alias    the same for a job from a caller's transaction, which never learned the other id; so this
         lasts for as long as the other job does
request  leads from the request of a `change` or a `move` to its answer
"""

_BY_ID = "{receipts} WHERE id IN :ids AND queue_key = :key"
# COALESCE keeps a planner from reading through the index of times.
_FRESH = "COALESCE(keep_until, 0) > {now}"
_MERGED = f"{_BY_ID} AND kind <> 'request' AND (kind = 'alias' OR {_FRESH})"


async def merged_into(db: Connection, key: int, ids: Sequence[str]) -> dict[str, str]:
    sql = f"SELECT id, answer FROM {_MERGED}"
    return dict(await db.fetch(sql, key=key, ids=ids)) if ids else {}


async def answer_to(locked: LockedQueue, request: str) -> str | None:
    sql = f"SELECT answer FROM {_BY_ID} AND kind = 'request' AND {_FRESH}"
    for (answer,) in await locked.fetch(sql, ids=[request]) if request else ():
        return str(answer)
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
