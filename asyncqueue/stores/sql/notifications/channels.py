"""Notifications on PostgreSQL: the channels, and the SQL that notifies them.

Each queue has a channel for all its workers and one for those who watch its jobs. Each worker also
has a channel of its own, so that a new job can wake just one. While a worker listens there it holds
an advisory lock, by which others tell it from one that has died or can only poll.
"""

from __future__ import annotations

from base64 import b64encode

from asyncqueue.stores.contract.records import Notification
from asyncqueue.stores.sql.notifications.subscribers import Notice, Topic
from asyncqueue.stores.sql.schema.tables import key_of

MAX_NAMES = 5_900
"""Bytes that still fit a notification once they are in base64."""

BUSY, FULL = 0, 1
"""Values of `idle_since`, other than a time. A BUSY worker will claim again without being told. A
FULL one waits for a notification, but had no slot to spare."""

_WAKE = """\
WITH chosen AS (
    SELECT id, row_number() OVER (ORDER BY idle_since DESC) AS place FROM {workers}
    WHERE queue_key = {key} AND live_until > {now} AND id <> {but} AND idle_since >= {least}
        AND NOT pg_try_advisory_xact_lock_shared({lock})
    ORDER BY place LIMIT 2
), message (channel, payload) AS (
    SELECT '{personal}' || id, (ARRAY['added ', 'standby '])[place] || {key} FROM chosen
    UNION ALL
    SELECT '{shared}' || to_hex({key}), 'added ' || encode(convert_to({but}, 'UTF8'), 'base64')
    WHERE {everyone}
)
SELECT count(pg_notify(channel, payload)) FROM message"""


def shared_stem(prefix: str, *, watching: bool) -> str:
    """What a queue's key follows in its channel's name. Hashes keep the name within 63 bytes."""
    return f"asyncqueue_{'jobs' if watching else 'work'}_{key_of(prefix):x}_"


def channel(prefix: str, topic: Topic) -> str:
    return f"{shared_stem(prefix, watching=topic.watching)}{topic.queue_key:x}"


def personal_channel(prefix: str, worker: str) -> str:
    return f"asyncqueue_{key_of(prefix):x}_{worker}"


def listening_lock(prefix: str, worker: str) -> str:
    """SQL for the key of the advisory lock of the worker that the expression `worker` names."""
    return f'hashtextextended({worker} COLLATE "C", {key_of(prefix)})'


def literal(text: str) -> str:
    return "E'" + text.replace("\\", "\\\\").replace("'", "''") + "'"


def notify(prefix: str, notice: Notice) -> list[str]:
    """Statements that give a notice to everyone who listens on its queue."""
    name = channel(prefix, Topic(notice.queue_key, notice.kind is Notification.CHANGED))
    names = "\n".join(notice.names).encode()
    statements = []
    while True:
        cut = names.rfind(b"\n", 0, MAX_NAMES) if len(names) > MAX_NAMES else len(names)
        # In base64, nothing that a user wrote needs quoting.
        statements.append(f"NOTIFY {name}, '{notice.kind.value} {b64encode(names[:cut]).decode()}'")
        if not (names := names[cut + 1 :]):
            return statements


def wake(prefix: str, key: str, but: str = "''") -> str:
    """A query that tells a worker of new work, and a second to stand by. It takes expressions.

    It prefers the worker that went idle last. A busy one will do, because it may be going idle at
    this moment without having seen the work; it answers, and passes on what it can't take. Everyone
    is told if nobody can be told alone.
    """
    return _wake(prefix, key, but, least=BUSY, everyone="NOT EXISTS (TABLE chosen)")


def pass_on(prefix: str, key: str, but: str) -> str:
    """A query that tells an idle worker, if there is one, of the work that `but` leaves behind."""
    return _wake(prefix, key, but, least=FULL, everyone="false")


def offer(prefix: str, key: str, but: str) -> str:
    """Like `pass_on`, for work that `but` has just made claimable, which no one has been told of.

    Everyone is told if nobody is idle and no busy worker will come for it either.
    """
    is_busy = f"queue_key = {key} AND live_until > {{now}} AND id <> {but} AND idle_since = {BUSY}"
    nobody = f"NOT EXISTS (TABLE chosen) AND NOT EXISTS (SELECT FROM {{workers}} WHERE {is_busy})"
    return _wake(prefix, key, but, least=FULL, everyone=nobody)


def _wake(prefix: str, key: str, but: str, **rules: object) -> str:
    return _WAKE.format(
        workers="{workers}",
        now="{now}",
        key=key,
        but=but,
        lock=listening_lock(prefix, "id"),
        personal=personal_channel(prefix, ""),
        shared=shared_stem(prefix, watching=False),
        **rules,
    )
