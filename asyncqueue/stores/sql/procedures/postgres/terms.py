"""What the `{CAPITALS}` in the routines' text stand for."""

from __future__ import annotations

from dataclasses import astuple, fields

from asyncqueue.stores.contract import store as contract
from asyncqueue.stores.contract.records import Failure
from asyncqueue.stores.sql.dialects.postgres import INBOX_KEY, WRITE_TO_THE_LOG, Postgres
from asyncqueue.stores.sql.engines.connection import LOCK_WAIT, NOWAIT_MS
from asyncqueue.stores.sql.engines.postgres_connection import SETTINGS
from asyncqueue.stores.sql.notifications import channels
from asyncqueue.stores.sql.notifications.channels import literal
from asyncqueue.stores.sql.procedures.routines import TERMS
from asyncqueue.stores.sql.schema.encoding import pack
from asyncqueue.stores.sql.schema.rows import Arrival, QueueRow
from asyncqueue.stores.sql.schema.tables import QUEUES, key_of
from asyncqueue.stores.sql.store import RECLAIM_ROUNDS
from asyncqueue.stores.sql.verbs import promotion, pruning, reclaiming, registers, staged
from asyncqueue.stores.sql.verbs.adding import CROWD
from asyncqueue.stores.sql.verbs.admission import ADMIT
from asyncqueue.stores.sql.verbs.locked_queue import LOCKED_ROW_RETRY
from asyncqueue.values import checks
from asyncqueue.values.model import FINISHED

NEWER_FORMAT = "AQ001"
"""The code of the error whose message is the format of tables that are too new."""

_QUEUE_STATE = [each.name for each in fields(QueueRow)]
_QUEUE_COLUMNS = ["queue_key", "name", *_QUEUE_STATE]
_TYPES = {"int": "int8", "name": "text", "bytes": "bytea"}
# What `str.isprintable` refuses, apart from the code points that Unicode has yet to assign.
_UNPRINTABLE = (
    r"[\u0001-\u001f\u007f-\u00a0\u00ad\u0600-\u0605\u061c\u06dd\u070f\u0890\u0891\u08e2\u1680"
    r"\u180e\u2000-\u200f\u2028-\u202f\u205f-\u206f\u3000\ue000-\uf8ff\ufeff\ufff9-\ufffb"
    r"\U000110bd\U000110cd\U00013430-\U0001343f\U0001bca0-\U0001bca3\U0001d173-\U0001d17a"
    r"\U000e0001-\U000e007f\U000f0000-\U0010ffff]"
)


def _failure(failure: Failure) -> str:
    return literal(pack(astuple(failure)).decode())


def _constants() -> dict[str, object]:
    return {
        **TERMS,
        "ADMIT": ADMIT,
        "AT_ONCE": reclaiming.AT_ONCE,
        "BATCH": contract.BATCH,
        "BATCH_BYTES": contract.BATCH_BYTES,
        "BUSY": channels.BUSY,
        "CROWD": CROWD,
        "EXPIRED": _failure(contract.EXPIRED),
        "EXPIRED_KEEP": contract.EXPIRED_KEEP,
        "FEW": promotion.FEW,
        "FILL_LOOKAHEAD": contract.FILL_LOOKAHEAD,
        "FINISHED": ", ".join(map(literal, sorted(FINISHED))),
        "FROM_CALLER": int(Arrival.FROM_CALLER),
        "FULL": channels.FULL,
        "INBOX_KEY": INBOX_KEY,
        "LOCKED_ROW_RETRY": LOCKED_ROW_RETRY,
        "LOCK_EXPIRED": _failure(contract.LOCK_EXPIRED),
        "LOOKAHEAD": promotion.LOOKAHEAD,
        "MAX_ERRORS": contract.MAX_ERRORS,
        "MAX_NAME": checks.MAX_NAME,
        "MAX_NAMES": channels.MAX_NAMES,
        "MAX_PAYLOAD": 16 << 20,  # an app's default
        "MAX_PRIORITY": checks.MAX_PRIORITY,
        "MOST_LAPSED": pruning.ROUNDS * contract.BATCH,
        "NEWER_FORMAT": NEWER_FORMAT,
        "NEW_ID": (
            "left(translate(encode(sha256(convert_to(concat(random(), clock_timestamp(), "
            "pg_backend_pid()), 'UTF8')), 'base64'), '+/', 'xy'), 14)"
        ),
        "NOWAIT_MS": NOWAIT_MS,
        "PASS_OVER_COUNT": contract.PASS_OVER_COUNT,
        "PASS_OVER_TIME": contract.PASS_OVER_TIME,
        "QUEUE_COLUMNS": ", ".join(_QUEUE_COLUMNS),
        "QUEUE_DEFAULTS": ", ".join(["NULL" if v is None else str(v) for v in astuple(QueueRow())]),
        "QUEUE_FIELDS": ", ".join(f"{c} {_TYPES[QUEUES.columns[c]]}" for c in _QUEUE_COLUMNS),
        "QUEUE_STATE": ", ".join(_QUEUE_STATE),
        "QUEUE_STATE_OF_Q": ", ".join(f"q.{name}" for name in _QUEUE_STATE),
        "RECLAIMED_REGISTERS": registers.RECLAIM,
        "RECLAIM_ROUNDS": RECLAIM_ROUNDS,
        "RENEWAL": pruning.RENEWAL,
        "REPEAT_TIME": contract.REPEAT_TIME,
        "SETTINGS": ", ".join(f"set_config('{k}', '{v}', true)" for k, v in SETTINGS.items()),
        "SUPERSEDED": _failure(contract.SUPERSEDED),
        "UNDELIVERED_REASONS": literal(pack(staged.REASONS).decode()),
        "UNDELIVERED_TASK": literal(contract.UNDELIVERED_TASK),
        "UNPRINTABLE": literal(_UNPRINTABLE),
        # What every verb takes, and answers. `level` is the `synchronous_commit` to flush with.
        "VERB": (
            "level text, in_key int8, in_name text, in_floor int8, request jsonb, blobs bytea[], "
            "INOUT answer jsonb DEFAULT NULL, INOUT notices jsonb DEFAULT NULL"
        ),
        "WAIT_MS": LOCK_WAIT * 1000,
        "WITH_FEATURES": int(Arrival.WITH_FEATURES),
        "WRITE_TO_THE_LOG": WRITE_TO_THE_LOG,
    }


def terms(dialect: Postgres) -> dict[str, object]:
    prefix = dialect.prefix
    return {
        **_constants(),
        "OFFER": channels.offer(prefix, "in_key", "in_worker"),
        "PASS_ON": channels.pass_on(prefix, "in_key", "in_worker"),
        "QUEUE_LOCK": key_of(dialect.table("queuestate")) >> 32,
        "WAKE": channels.wake(prefix, "in_key", "in_worker"),
        "WATCHERS": channels.shared_stem(prefix, watching=True),
        "WORKERS": channels.shared_stem(prefix, watching=False),
    }
