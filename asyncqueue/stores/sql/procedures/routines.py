"""A release's routines for one app's tables: their text, their names, and installing them."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from hashlib import blake2b
from typing import Self

from asyncqueue.stores.contract import store as contract
from asyncqueue.stores.contract.records import Outcome
from asyncqueue.stores.sql.dialects.base import Connection, Dialect
from asyncqueue.stores.sql.schema.tables import NEVER
from asyncqueue.stores.sql.verbs.exchange import RECEIPT_TIME
from asyncqueue.stores.sql.verbs.locked_queue import STRIDE
from asyncqueue.stores.sql.verbs.taking import CLAIM_BYTES

TERMS = {
    "CLAIM_BYTES": CLAIM_BYTES,
    "FAR_FUTURE": contract.FAR_FUTURE,
    "FORMAT": contract.FORMAT,
    "HISTORY_MINUTES": contract.HISTORY_MINUTES,
    "MOST_BLOCKED": 2 * contract.BATCH,
    "NEVER": NEVER,
    "RECEIPT_TIME": RECEIPT_TIME,
    "STRIDE": STRIDE,
}
_TERM = re.compile(r"\{([A-Z_]+)\}")
_TABLE = re.compile(r"\{([a-z]+)(?:@(\w+))?\}")


def spell(source: str, dialect: Dialect, terms: Mapping[str, object]) -> str:
    """Fill in `{CAPITALS}` from `terms`, and `{jobs}` and `{now}` as in portable SQL."""
    text = _TERM.sub(lambda term: str(terms[term[1]]), source).replace("{now}", dialect.now)
    return _TABLE.sub(lambda table: dialect.table(table[1], table[2]), text)


def digest(text: str) -> str:
    """A part of every routine's name. So each release calls the routines that it was written for,
    and leaves other releases' alone."""
    return blake2b(text.encode(), digest_size=4).hexdigest()


def earlier_names(dialect: Dialect) -> str:
    """A regular expression for the names of the procedures of format 2."""
    return f"^{dialect.prefix}_(add|exch|watc)_[0-9a-f]{{7}}$"


def only_completes(outcome: Outcome) -> bool:
    extras = outcome.error or outcome.refund or outcome.note or outcome.followups
    return outcome.verdict == "complete" and not (extras or outcome.still_running)


class Routines(ABC):
    @classmethod
    @abstractmethod
    async def of(cls, db: Connection) -> Self | None:
        """The routines for a connection's tables, installed or not; None if they can't work."""

    @abstractmethod
    async def are_usable(self, db: Connection) -> bool:
        """Whether all are installed, and this user may call them."""

    @abstractmethod
    async def install(self, db: Connection) -> None: ...

    @abstractmethod
    async def drop_earlier(self, db: Connection) -> None:
        """Drop what format 2 installed."""
