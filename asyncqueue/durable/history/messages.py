"""The topics of a workflow's journal, and the data that a store carries for it unread."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, Literal, NotRequired, TypedDict

from pydantic_core import from_json, to_json

from asyncqueue.durable.history.identity import digest
from asyncqueue.stores.contract.journal import Append
from asyncqueue.values.meta import Meta

HISTORY = "history"
REQUESTS = "requests"
"""What others ask of the history. Only the lock's holder writes that, so it applies these."""
DESCENDANTS = "descendants"
"""A copy of the workflow's `Cancel` followers, for an ancestor that is cancelled after its end."""
FAILURES = "failures"
"""Has one entry once any child has ended badly."""
MAILBOX_SIZE = 10_000
COURIER = "asyncqueue.signal"
"""The task of a job that never runs, and only takes a signal through a transaction."""

_FIRST_BLOCK = 64
_RESULT = b',\n"result":'


class Tell(TypedDict):
    """A follower of a child: its ending becomes entry `index` of a topic of its parent's."""

    do: Literal["tell"]
    queue: str
    job: str
    topic: str
    index: int


class Cancel(TypedDict):
    """A workflow's follower of itself. It names the children, as a deleted job has no journal."""

    do: Literal["cancel"]
    run: str
    queue: str
    block: NotRequired[int]
    """The children with generated ids, by `block_of` their numbers; not all need exist."""
    ids: NotRequired[list[str]]
    """Ids that the workflow chose."""


class Deliver(TypedDict):
    """A courier's follower."""

    do: Literal["deliver"]
    job: str
    name: str
    id: str
    payload: str
    sent: int
    """Nanoseconds on the sender's clock, to order the signals of one transaction."""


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

    kind: Literal["sleep", "signal", "children", "retry"]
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


def is_child_of(run: str, id: str, facts: Meta) -> bool:
    """Whether the run made this job. The nonce of a child with a chosen id is its `child_id`."""
    return facts.get("nonce", id).startswith(f"{run}-")


def block_of(number: int) -> int:
    """Blocks double in size, so a workflow has few followers however many children it has."""
    return (number // _FIRST_BLOCK).bit_length()


def ids_to_cancel(callback: Cancel) -> Iterator[str]:
    yield from callback.get("ids", ())
    if (block := callback.get("block")) is not None:
        end = _FIRST_BLOCK << block
        yield from (child_id(callback["run"], n) for n in range(end // 2 if block else 0, end))


def mailbox(name: str) -> str:
    return f"signal {digest(name)}"  # a signal's name may be as long as a topic's


def signal(job: str, name: str, id: str, payload: bytes) -> Append:
    return Append(job, mailbox(name), id, payload, limit=MAILBOX_SIZE)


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


def pack(header: Mapping[str, Any], result: bytes = b"") -> bytes:
    """One JSON object, from which the result can be cut again without being parsed."""
    data = to_json(header)
    return b"".join((data[:-1], _RESULT, result, b"}")) if result else data


def unpack(data: bytes) -> tuple[Any, bytes]:
    header, found, rest = data.partition(_RESULT)  # compact JSON has no line break of its own
    return (from_json(header + b"}"), rest[:-1]) if found else (from_json(data), b"")
