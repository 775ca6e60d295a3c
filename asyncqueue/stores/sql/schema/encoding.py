"""Small values that are kept as JSON in a single column."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from asyncqueue.stores.contract.records import Failure
from asyncqueue.stores.contract.store import MAX_ERRORS
from asyncqueue.values import checks
from asyncqueue.values.limits import Limit, Limits
from asyncqueue.values.model import AttemptError, Sample

_encode = json.JSONEncoder(separators=(",", ":")).encode


def pack(value: Any) -> bytes:
    return _encode(value).encode()


def blob(value: object) -> bytes:
    """A column's bytes. SQLite returns whatever was put there, which needn't be bytes."""
    if type(value) is bytes:
        return value
    return b"" if value is None else str(value).encode()


def pack_limits(limits: Limits | None) -> bytes | None:
    if limits is None:
        return None
    return pack([[each.concurrency, each.rate] for each in (limits.limit, limits.group_limit)])


@lru_cache(maxsize=256)
def unpack_limits(data: bytes | None) -> Limits | None:
    if data is None:
        return None
    own, group = (Limit(concurrency=most, rate=rate) for most, rate in json.loads(data))
    return Limits(limit=own, group_limit=group)


def pack_callbacks(callbacks: Sequence[bytes]) -> bytes | None:
    return pack([each.decode() for each in callbacks]) if callbacks else None


def unpack_callbacks(data: bytes | None) -> list[bytes]:
    return [each.encode() for each in json.loads(data)] if data else []


def unpack_wants(data: bytes | None) -> Mapping[str, int]:
    wants: Mapping[str, int] = json.loads(data) if data else {}
    return wants


def append_error(errors: object, failure: Failure, attempt: int, now: int) -> bytes:
    """Errors are kept one to a line, so a garbled one takes no other with it."""
    line = pack([attempt, now, failure.type, failure.message, failure.traceback])
    return b"\n".join([*blob(errors).splitlines(), line][-MAX_ERRORS:])


def pack_errors(errors: Sequence[AttemptError]) -> bytes:
    return b"\n".join(
        pack(
            [
                each.attempt,
                round(each.at.timestamp() * 1000),
                each.type,
                each.message,
                each.traceback,
            ]
        )
        for each in errors[-MAX_ERRORS:]
    )


def unpack_errors(errors: object, *, last_only: bool) -> tuple[AttemptError, ...]:
    lines = blob(errors).splitlines()
    found = []
    for line in lines[-1:] if last_only else lines:
        try:
            attempt, at, kind, message, traceback = json.loads(line)
            when = checks.to_datetime(at)
        except (ValueError, TypeError, OverflowError):
            continue
        found.append(
            AttemptError(attempt=attempt, at=when, type=kind, message=message, traceback=traceback)
        )
    return tuple(found)


@dataclass(slots=True)
class Minute:
    """The attempts that ended in one minute."""

    minute: int = 0
    completed: int = 0
    failed: int = 0
    retried: int = 0
    waited: int = 0

    @classmethod
    def unpack(cls, data: bytes | None) -> Minute:
        return cls(*json.loads(data)) if data else cls()

    def pack(self) -> bytes:
        return pack([self.minute, self.completed, self.failed, self.retried, self.waited])

    def sample(self) -> Sample:
        return Sample(
            at=checks.to_datetime(self.minute * 60_000),
            completed=self.completed,
            failed=self.failed,
            retried=self.retried,
            waited=self.waited / 1000,
        )
