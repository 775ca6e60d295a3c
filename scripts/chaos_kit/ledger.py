"""A payments ledger, as in examples/ledger.py: each account's entries are posted in order, and on a
SQL store exactly once, to a table in the queue's own database."""

import os
import random
import sqlite3
import time
from collections import defaultdict
from contextlib import closing
from itertools import pairwise
from urllib.parse import urlsplit

import psycopg
import pymysql

from asyncqueue import Limit, Retry, current_job
from scripts.chaos_kit import records
from scripts.chaos_kit.workload import KEEP, app, claimed_at, token

QUEUE = "ledger"
NOT_ONCE = "entries that were not posted exactly once"
OUT_OF_ORDER = "entries that were out of order"
OVERLAP = "times that two entries of an account ran at once"
PROBLEMS = (NOT_ONCE, OUT_OF_ORDER, OVERLAP)

_FAILURE_RATE = 0.02
_PATIENCE = 5
"""Seconds for which a handler waits on its database, and the database on a silent handler."""
_POSITIONS = {
    "sqlite": "INTEGER PRIMARY KEY",
    "postgresql": "SERIAL PRIMARY KEY",
    "mysql": "INTEGER AUTO_INCREMENT PRIMARY KEY",
}

# SQLite has one writer at a time, so more handlers would only fight the workers for its lock.
if os.environ.get("ASYNCQUEUE_URL", "").startswith("sqlite"):
    app.queue(QUEUE, limit=Limit(concurrency=2))


def has_table(url):
    return urlsplit(url).scheme in _POSITIONS


def connect(url):
    at = urlsplit(url)
    if at.scheme == "sqlite":
        return sqlite3.connect(at.path[1:], timeout=_PATIENCE)
    if at.scheme == "postgresql":
        options = f"-c idle_in_transaction_session_timeout={_PATIENCE}s"
        return psycopg.connect(
            url, connect_timeout=_PATIENCE, gssencmode="disable", options=options
        )
    return pymysql.connect(
        host=at.hostname,
        port=at.port,
        user=at.username,
        database=at.path[1:],
        read_timeout=_PATIENCE,
        init_command=f"SET SESSION wait_timeout = {_PATIENCE}",
    )


def create_table(url):
    """It has no constraint that could hide a second posting."""
    with closing(connect(url)) as database:
        position = _POSITIONS[urlsplit(url).scheme]
        database.cursor().execute(f"CREATE TABLE postings (place {position}, entry INTEGER)")
        database.commit()


def read_table(url):
    with closing(connect(url)) as database:
        (cursor := database.cursor()).execute("SELECT entry FROM postings ORDER BY place")
        return [entry for (entry,) in cursor.fetchall()]


# A connection that has gone silent may hold its thread for good, so the task has a timeout.
@app.task(
    name="post",
    queue=QUEUE,
    keep=KEEP,
    timeout=3 * _PATIENCE,
    retry=Retry(attempts=1000, base=0.05, cap=0.5),
)
def post(entry: int) -> None:
    job, began, url = current_job(), time.time(), os.environ["ASYNCQUEUE_URL"]
    records.write(records.Posting(entry, claimed_at()))
    fails = job.attempt == 1 and random.Random(entry).random() < _FAILURE_RATE
    if not has_table(url):
        if fails:
            raise ConnectionError("a planned failure")
        records.write(records.Posted(entry, job.id, token(), began, time.time()))
        return
    with closing(connect(url)) as database:
        database.cursor().execute(f"INSERT INTO postings (entry) VALUES ({entry:d})")
        job.complete_sync(None, tx=database)
        if not fails:
            database.commit()
        if fails or entry % 50 == 0:  # a failure after the commit must change nothing
            raise ConnectionError("a planned failure")


def call(entry, accounts):
    return post.options(id=id_of(entry), sequence=f"account {entry % accounts}").call(entry)


def id_of(entry):
    return f"entry {entry}"


def check(audit, found, settings, ends, table):
    """`table` has the entries in the order of their postings, or is None if there is no table."""
    for entry in range(settings.entries):
        end = ends[id_of(entry)]
        if end is None or end.state != "completed":
            yield NOT_ONCE, f"entry {entry}: {end}"
    claims = sorted(found[records.Posting], key=lambda each: (each.claimed, each.entry))
    for entries in _by_account([each.entry for each in claims], settings.accounts):
        yield from (
            (OUT_OF_ORDER, f"{b} was claimed after {a}") for a, b in pairwise(entries) if b < a
        )
    if table is not None:
        if sorted(table) != [*range(settings.entries)]:
            yield NOT_ONCE, f"{len(table):,} rows hold {len({*table}):,} entries"
        for entries in _by_account(table, settings.accounts):
            yield from (
                (OUT_OF_ORDER, f"{b} was posted after {a}") for a, b in pairwise(entries) if b < a
            )
    spans = {
        each.entry: each for each in found[records.Posted] if audit.outcome(each) == "completed"
    }
    for entries in _by_account(sorted(spans), settings.accounts):
        yield from (
            (OVERLAP, f"{a} and {b}")
            for a, b in pairwise(entries)
            if spans[b].began < spans[a].ended
        )


def _by_account(entries, accounts):
    grouped = defaultdict(list)
    for entry in entries:
        grouped[entry % accounts].append(entry)
    return grouped.values()
