"""No SQL Server is at hand. So the verbs run on SQLite, and each statement that they make is also
built in T-SQL and parsed. That checks syntax, and nothing of how a server behaves."""

import ast
import re
from pathlib import Path

import pytest
import sqlglot
import structlog
from sqlglot import exp

from asyncqueue import Limit
from asyncqueue.stores import StoreOptions, load_backend
from asyncqueue.stores import sql as package
from asyncqueue.stores.contract.records import Failure, ScheduleWrite, StoredSchedule
from asyncqueue.stores.sql.dialects import mssql
from asyncqueue.stores.sql.dialects.base import Statement
from asyncqueue.stores.sql.schema import migrations
from asyncqueue.stores.sql.schema.tables import JOBS, key_of
from asyncqueue.stores.sql.signals import polling
from asyncqueue.stores.sql.signals.subscribers import Topic
from asyncqueue.stores.sql.verbs import writing
from asyncqueue.values.limits import Limits
from tests.conformance.contract.driver import HOUR, LIVE, Claimer, add, job, listed

DIALECT = mssql.SqlServer("asyncqueue")


def parse(statement):
    [tree] = sqlglot.parse(statement.text, dialect="tsql", error_level=sqlglot.ErrorLevel.RAISE)
    # The parser falls back on Command for what it doesn't know, and forgives other dialects.
    assert not tree.find(exp.Command), statement.text
    assert not re.search(r"\b(LIMIT|FOR UPDATE|SKIP LOCKED|ON CONFLICT)\b|\{|:\w", statement.text)
    assert statement.text.count("?") == len(statement.args) <= 2098
    return tree


async def use_every_verb(backend):
    store = backend.open()
    limit = Limit(concurrency=400, rate="1000/s")
    await store.set_limits("q", "declared", Limits(limit=limit, group_limit=limit))
    await store.add("q", [job(str(n), group="g ") for n in range(500)])
    await store.add("q", [job("0"), job("later", delay=10), job("rated", group="h", priority=1)])
    await store.add("q", [job("large", payload=b"1" * 100_000, priority=1)])
    await store.run(lambda db: writing.add_in(db, "q", [job("guest")]))
    topics = {Topic(key_of("q"), False)}
    await store.run(lambda db: polling._take_pulse(db, topics, True))
    claimer, peer = Claimer(store), Claimer(store, "peer")
    await peer.exchange(presence=LIVE)
    taken = await claimer.take(300, presence=LIVE)
    await claimer.replay()
    locks = [(id, claimer.tokens[id]) for id in taken]
    await store.extend("q", locks, HOUR)
    await store.extend("q", locks, 1000)
    await store.progress("q", *locks[0], b"1")
    await claimer.settle(taken[:20], "requeue", offset=1, error=Failure("E", "e"))
    await claimer.settle(taken[20:40], keep=0)
    await claimer.take(30)
    backend.advance(120_000)
    await claimer.settle(taken[40:41], "fail")
    await store.run(lambda db: db.execute("DELETE FROM {jobs} WHERE id = '499'"))
    await store.set_limits("q", "override", Limits())
    await peer.take(500, leaving=True)
    await add(store, "x", "y")
    for state in ("waiting", "active"):
        await listed(store, state, limit=1 if state == "waiting" else 400)
        await listed(store, state, limit=400, reverse=True)
    await store.change("q", "delete", ["x"])
    await store.find("q", taken, bodies=True)
    await store.find("q", taken, bodies=False)
    await store.write_schedules("q", [ScheduleWrite("s", None, StoredSchedule("s", "r", 1, b""))])
    for options in ({}, {"due": True}, {"ids": ["s"]}):
        await store.schedules("q", **options)
    await store.write_schedules("q", [ScheduleWrite("s", "r", None)])
    for verb in (store.prune, store.inspect):
        await verb("q")
    await store.history("q", 60)
    await store.queues()


@pytest.fixture
async def recorded(monkeypatch):
    """The portable SQL that the verbs used, and each statement in T-SQL."""
    backend = load_backend("memory://", StoreOptions())
    portable, statements = set(), {}
    own = backend.dialect

    def bind(sql, params, original=own.bind):
        portable.add(sql)
        built = DIALECT.bind(DIALECT.has_table if sql == own.has_table else sql, params)
        statements[built.text] = built
        return original(sql, params)

    def mirror(name, original):
        def build(*args, **options):
            statements.update({s.text: s for s in getattr(DIALECT, name)(*args, **options)})
            return original(*args, **options)

        return build

    monkeypatch.setattr(own, "bind", bind)
    for name in ("insert", "update", "delete"):
        monkeypatch.setattr(own, name, mirror(name, getattr(own, name)))
    await use_every_verb(backend)
    return portable, list(statements.values())


@pytest.mark.slow
async def test_every_statement_of_the_verbs_parses_as_t_sql(recorded):
    portable, statements = recorded
    for statement in statements:
        parse(statement)
    assert any("WITH (UPDLOCK, READPAST, ROWLOCK)" in each.text for each in statements)

    # No piece of SQL in the verbs' source may have escaped the scenario.
    used = "\n".join(portable)
    verbs = ("rows", "ledger", "claim", "gates", "exchange", "writing", "reading", "polling")
    for module in verbs:
        source = ast.parse(Path(package.__file__).with_name(f"{module}.py").read_text())
        for node in ast.walk(source):
            text = node.value if isinstance(node, ast.Constant) else None
            if isinstance(text, str) and re.search(r"\b(SELECT|WHERE|UPDATE|DELETE)\b", text):
                assert text in used, f"{module}: {text}"


async def test_the_schema_and_the_sessions_own_statements_parse_as_t_sql():
    sent = [Statement(text) for text in migrations.statements(DIALECT)]

    class Recorder(mssql.SqlServerLink):
        async def _send(self, statement):
            sent.append(statement)
            return [[1]], 1

    link = Recorder(DIALECT, None)
    await link.set_up()
    await link.begin("nowait")
    await link.set_nowait(False)
    await DIALECT.lock_schema(link)
    await DIALECT.diagnose(link)
    await link.fetch(DIALECT.whereabouts)
    await link.commit()
    await link.close()
    assert len(sent) > 25
    for statement in sent:
        parse(statement)


def test_an_insert_holds_its_key_and_keeps_trailing_spaces_apart():
    rows = [(1, "a"), (1, "a ")]
    [statement] = DIALECT.insert(JOBS, ["queue_key", "id"], rows, replace=False)
    assert "HOLDLOCK" in statement.text
    assert len({value.rstrip(" ") for value in statement.args[1::2]}) == 2
    assert DIALECT.read(statement.args) == [1, "a", 1, "a "]


async def test_opening_warns_that_it_is_experimental():
    backend = load_backend("mssql://me@127.0.0.1/shop", StoreOptions())
    with structlog.testing.capture_logs() as logs:
        await backend.open().close()
        await backend.open().close()
    structlog.reset_defaults()
    [line] = logs
    assert line["log_level"] == "warning"
    assert "experimental and has not been run against a server" in line["event"]
