"""A claim on each SQL store, among a million finished and 650,000 waiting rows."""

import asyncio
import sqlite3
import tempfile
import time
from contextlib import closing, contextmanager
from statistics import median

from asyncqueue.stores.sql.schema.tables import JOBS
from scripts.benchmarks.report import Target, grid
from scripts.benchmarks.servers import mariadb, postgres
from scripts.benchmarks.verbs import hand_on

BATCH, CLAIMS = 10, 50
COLUMNS = {"shallow": "ms with 10,000 waiting", "deep": "With 650,000, and a million finished"}

# Each of these yields a shallow and a deep database's URLs, a way to run SQL on the deep one, and
# its SQL for joining text.


@contextmanager
def _sqlite(run):
    def sql(statement):
        with closing(sqlite3.connect(f"{folder}/deep.db", timeout=60)) as db, db:
            db.execute(statement)

    run.note_server("SQLite", sqlite3.sqlite_version)
    with tempfile.TemporaryDirectory() as folder:
        yield f"sqlite:///{folder}/shallow.db", f"sqlite:///{folder}/deep.db", sql, "{} || {}"


@contextmanager
def _postgres(run):
    with postgres(run) as server:
        yield server.create_database(), server.url, server.sql, "{} || {}"


@contextmanager
def _mariadb(run):
    with mariadb(run) as server:
        yield server.create_database(), server.url, server.sql, "CONCAT({}, {})"


STORES = {"SQLite": _sqlite, "PostgreSQL": _postgres, "MariaDB": _mariadb}


def measure(run):
    for title, databases in STORES.items():
        if run.chooses(databases.__name__.lstrip("_")):
            with run.attempt(title), databases(run) as handles:
                asyncio.run(_compare(run, title, *handles))


async def _compare(run, title, shallow_url, deep_url, sql, join):
    async with hand_on(shallow_url) as shallow, hand_on(deep_url) as deep:
        copies, waiting = run.scaled(2_000, 2), run.scaled(650_000, 1_000)
        await deep.add(500)
        await deep.exchange(0, await deep.exchange(500))
        _copy_finished(sql, join, 500, copies)
        await deep.add(waiting)
        await deep.expect(waiting=waiting, completed=500 * copies)
        await shallow.add(run.scaled(10_000, 1_000))

        hands = {"shallow": shallow, "deep": deep}
        for _ in range(run.rounds):
            held, times = dict.fromkeys(hands, ()), {side: [] for side in hands}
            for side in [*hands] * CLAIMS:
                began = time.perf_counter()
                held[side] = await hands[side].exchange(BATCH, held[side])
                times[side].append((time.perf_counter() - began) * 1000)
            for side, hand in hands.items():
                run.record(title, **{side: median(times[side])})
                await hand.exchange(0, held[side])
                await hand.add(BATCH * CLAIMS)


def _copy_finished(sql, join, rows, copies):
    """Multiply the completed rows in SQL: running a million jobs would take minutes."""
    same = ", ".join(name for name in JOBS.columns if name not in ("seq", "id", "pos"))
    sql("CREATE TABLE copies (n INTEGER)")
    sql(f"INSERT INTO copies VALUES {', '.join(f'({n})' for n in range(1, copies))}")
    sql(
        f"INSERT INTO asyncqueue_jobs (id, pos, {same}) "
        f"SELECT {join.format('(n + 100000)', 'id')}, pos - n * {rows}, {same} "
        "FROM copies CROSS JOIN asyncqueue_jobs"
    )
    sql(f"UPDATE asyncqueue_queuestate SET completed = {rows * copies}")


def tables(run):
    return [grid(run, COLUMNS, corner=f"Settling and claiming {BATCH} jobs")]


def targets(run):
    growth = {row: run.ratio(row, "deep", row, "shallow") for row in STORES}
    return [Target(f"{row}, deep / shallow", growth[row], "at most", 2) for row in STORES]
