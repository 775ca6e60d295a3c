"""What a history and a journal say of the children of one call."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from asyncqueue.durable.history import messages
from asyncqueue.durable.history.events import MAX_LISTED, Children
from asyncqueue.durable.history.history import Record
from asyncqueue.durable.history.messages import Ended
from asyncqueue.stores.contract.journal import Entry


def children_event(first: int, jobs: Sequence[tuple[str, str]]) -> Children:
    """For the children with these queues and ids, which are numbered from `first`."""
    children: Children = {"first": first, "count": len(jobs), "listed": list(jobs[:MAX_LISTED])}
    if len(jobs) > MAX_LISTED:
        children["queues"] = {
            str(index): queue
            for index, (queue, _) in enumerate(jobs)
            if not index or queue != jobs[index - 1][0]
        }
    return children


def queues_of(children: Children) -> Iterator[str | None]:
    """The queue of each child. Format 2 doesn't have it past the listed ones."""
    changes, queue = children.get("queues", {}), None
    for index in range(children["count"]):
        queue = changes.get(str(index), queue)
        yield children["listed"][index][0] if index < MAX_LISTED else queue


def join_topics(run: str, first: int, record: Record) -> list[str]:
    """Where the endings of children are, for each round. The last topic is the present round's."""
    rounds = [messages.join_topic(run, first, round) for round in record.rounds]
    return [*map(messages.recovered, rounds), *rounds]


def add_ending(endings: dict[int, str | Ended], entry: Entry, *, latest_round: bool) -> None:
    """A result of any round stands. Any other ending counts only in its own round."""
    ended, result = messages.unpack(entry.data)
    if ended["state"] == "completed":
        endings[int(entry.id)] = result.decode()
    elif latest_round:
        if "error" in ended and not ended["error"]["at"]:
            ended["error"]["at"] = entry.at
        endings.setdefault(int(entry.id), ended)
