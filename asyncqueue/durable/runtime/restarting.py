"""`restart()`: the job begins again with an empty history.

The restart is one entry of the history, and has happened once that is stored. Dropping what came
before it only reclaims room, and the next attempt does that if this one couldn't.
"""

from __future__ import annotations

from collections import defaultdict
from itertools import chain

from pydantic_core import from_json

from asyncqueue.client.batching import batches
from asyncqueue.client.outages import persist
from asyncqueue.durable.control import access
from asyncqueue.durable.history import messages
from asyncqueue.durable.history.children import join_topics
from asyncqueue.durable.history.events import Restart
from asyncqueue.durable.history.history import History
from asyncqueue.durable.runtime.joins import side_topics
from asyncqueue.durable.runtime.journal import Journal
from asyncqueue.stores.contract.journal import Trim
from asyncqueue.stores.contract.records import Amendment
from asyncqueue.values.model import FINISHED

REMEMBERED_SIGNALS = 1000
"""How many of the signals that a mailbox has given out it keeps, to know a repeat of their ids."""


async def restart(journal: Journal, payload: bytes) -> None:
    history = journal.history
    spent, awaited = _topics_of_children(journal.run_id, history)
    earlier = history.restart
    event: Restart = {
        "count": earlier["count"] + 1 if earlier else 1,
        "generation": history.generation + 1,
        "next_child": history.next_child,
        "taken": {name: each.count for name, each in history.taken.items()},
        "returned": {name: each.returned for name, each in history.taken.items() if each.returned},
        "spent": [*(earlier["awaited"] if earlier else ()), *spent],
        "awaited": awaited,
    }
    await journal.flush()
    journal.history = History(first=journal.total)
    journal.add({"restart": event}, payload)
    await journal.flush()
    await reclaim(journal)


async def reclaim(journal: Journal) -> None:
    """Drop what came before the latest restart. The history goes last, so that it shows whether
    this has been done."""
    host, history = journal.host, journal.history
    if history.restart is None or journal.first >= history.first:
        return
    job, token = host.claimed.id, host.token
    spent = await persist(lambda: _spent_callbacks(journal)) if history.next_child else []
    # Its attempts count afresh too, or rare errors would add up in a job that never ends.
    amendments = [Amendment(job, token, attempts=1, payload=history.input, spent_callbacks=spent)]
    await persist(lambda: journal.store.amend(host.queue, amendments))
    trims = [Trim(job, topic, None, token) for topic in history.restart["spent"]]
    trims.append(Trim(job, messages.COMMITS, None, token))
    for name, taken in history.taken.items():
        if taken.next > REMEMBERED_SIGNALS:
            trims.append(Trim(job, messages.mailbox(name), taken.next - REMEMBERED_SIGNALS, token))
    await journal.send([*trims, Trim(job, messages.HISTORY, history.first, token)])
    journal.first = history.first


async def _spent_callbacks(journal: Journal) -> list[bytes]:
    """Those that would cancel children with chosen ids, all of which have finished."""
    host = journal.host
    [own] = await journal.store.export(host.queue, [host.claimed.id])
    by_queue: dict[str, dict[bytes, list[str]]] = defaultdict(dict)
    for callback in own.callbacks if own else ():
        cancel: messages.Cancel = from_json(callback)
        if "ids" in cancel:
            by_queue[cancel["queue"]][callback] = cancel["ids"]
    spent = []
    for queue, callbacks in by_queue.items():
        unfinished = set()
        for ids in batches(chain.from_iterable(callbacks.values()), lambda id: 0):
            jobs = await access.find(host.app.client, queue, ids)
            unfinished |= {job.id for job in jobs if job.state not in FINISHED}
        spent += [callback for callback, ids in callbacks.items() if unfinished.isdisjoint(ids)]
    return spent


def _topics_of_children(run: str, history: History) -> tuple[list[str], list[str]]:
    """All of them, and those in which a child's ending may be yet to come."""
    topics: dict[str, bool] = {}
    for record in history.records.values():
        if (children := record.children) is None:
            continue
        first = children["first"]
        if record.id.kind == "gather":
            joins = join_topics(run, first, record)
            found = [*joins, *(side for join in joins for side in side_topics(join))]
        elif children["count"] == 1:
            found = join_topics(run, first, record)
        else:
            found = [messages.join_topic(run, first + n, 0) for n in range(children["count"])]
        for topic in found:
            topics[topic] = topics.get(topic, False) or record.result.startswith(b"[")
    return list(topics), [topic for topic, has_ended in topics.items() if not has_ended]
