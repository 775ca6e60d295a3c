"""The topics of a workflow's journal, and the data that a store carries for it unread."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, Literal, NotRequired, TypedDict

from pydantic_core import from_json, to_json

from asyncqueue.durable.history.identity import digest
from asyncqueue.stores.contract.journal import Append
from asyncqueue.values import checks
from asyncqueue.values.meta import Meta
from asyncqueue.values.model import AttemptError

HISTORY = "history"
REQUESTS = "requests"
"""Format 2 only: changes that others asked the history's next writer to make."""
CANCEL = "cancel"
"""Has an entry once the workflow has been asked to clean up and end. A second one, written when its
code hears of that, holds the number of the first child that is part of the clean-up."""
COMMITS = "commits"
"""The results of steps that completed inside their own transactions, by step key."""
FAILURES = "failures"
"""Has one entry once any child has ended badly."""
SIGNAL_NAMES = "signal names"
"""The name of each mailbox that has had a signal."""
MAILBOX_SIZE = 10_000
CLEAN_UP = "clean-up"
"""The id of the second entry of `CANCEL`."""

_FIRST_BLOCK = 64
_RESULT = b',\n"result":'


class Tell(TypedDict):
    """A callback of a child: its ending becomes entry `index` of a topic of its parent's."""

    do: Literal["tell"]
    queue: str
    job: str
    topic: str
    index: int


class Cancel(TypedDict):
    """A workflow's own callback. It names the children, as a deleted job has no journal."""

    do: Literal["cancel"]
    run: str
    queue: str
    block: NotRequired[int]
    """The children with generated ids, by `block_of` their numbers; not all need exist."""
    ids: NotRequired[list[str]]
    """Ids that the workflow chose."""
    owned: NotRequired[bool]
    """The children have the run as their owner, unless they are shared. Not so in format 2."""


class Error(TypedDict):
    attempt: int
    at: int
    type: str
    message: str
    traceback: str


class Ended(TypedDict):
    """How a child ended. A completed child's result is packed with it."""

    state: str
    queue: NotRequired[str]
    job: str
    error: NotRequired[Error]


class Reason(TypedDict):
    """What a suspended workflow shows of its wait."""

    kind: Literal["sleep", "signal", "children", "retry", "limiter"]
    name: str
    until: int | None
    join: NotRequired[JoinProgress]


class JoinProgress(TypedDict):
    topic: str
    earlier: int
    """How many of the children completed before the workflow was retried."""
    total: int


def run_id(queue: str, job: str, facts: Meta, enqueued_at: int) -> str:
    """Names one workflow for life. A later job with the same id has another."""
    return digest([queue, job, facts.get("nonce"), enqueued_at])[:16]


def child_id(run: str, number: int) -> str:
    return f"{run}-{number}"


def child_number(run: str, id: str, facts: Meta) -> int | None:
    """None unless the run made this job. A child with a chosen id has its `child_id` as nonce."""
    for name in (facts.get("nonce", ""), id):
        prefix, _, number = name.rpartition("-")
        if prefix == run and number.isdecimal():
            return int(number)
    return None


def block_of(number: int) -> int:
    """Blocks double in size, so a workflow has few callbacks however many children it has."""
    return (number // _FIRST_BLOCK).bit_length()


def ids_to_cancel(callback: Cancel) -> Iterator[str]:
    yield from callback.get("ids", ())
    if (block := callback.get("block")) is not None:
        end = _FIRST_BLOCK << block
        yield from (child_id(callback["run"], n) for n in range(end // 2 if block else 0, end))


def mailbox(name: str) -> str:
    return f"signal {digest(name)}"  # a signal's name may be as long as a topic's


def signal(job: str, name: str, id: str, payload: bytes) -> Append:
    return Append(job, mailbox(name), id, payload, limit=MAILBOX_SIZE, unless=CANCEL)


def signal_name(job: str, name: str) -> Append:
    return Append(job, SIGNAL_NAMES, digest(name), to_json(name))


def join_topic(run: str, first: int, round: int) -> str:
    """Where the endings go of the children that are numbered from `first`."""
    return f"{child_id(run, first)}.{round}"


def recovered(join: str) -> str:
    """For the results of children that completed after the join had another ending of theirs."""
    return f"{join} recovered"


def error_of(error: Exception, at: int) -> Error:
    """For an error of the library's own, which has no traceback worth keeping."""
    kind = type(error).__name__
    return {"attempt": 1, "at": at, "type": kind, "message": str(error), "traceback": ""}


def attempt_error(error: Error) -> AttemptError:
    return AttemptError(
        attempt=error["attempt"],
        at=checks.to_datetime(error["at"]),
        type=error["type"],
        message=error["message"],
        traceback=error["traceback"],
    )


def pack(header: Mapping[str, Any], result: bytes = b"") -> bytes:
    """A JSON object, from which the encoded result can be cut again without being parsed."""
    data = to_json(header)
    return b"".join((data[:-1], _RESULT, result, b"}")) if result else data


def unpack(data: bytes) -> tuple[Any, bytes]:
    header, found, rest = data.partition(_RESULT)  # compact JSON has no line break of its own
    return (from_json(header + b"}"), rest[:-1]) if found else (from_json(data), b"")
