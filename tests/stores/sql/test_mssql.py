"""No SQL Server is at hand. So the verbs run on SQLite, and each statement that they make is also
built in T-SQL and parsed. That checks syntax, and nothing of how a server behaves."""

import ast
import re
from pathlib import Path

import pytest
import sqlglot
import structlog
from sqlglot import exp

from asyncqueue.stores import StoreOptions, load_backend
from asyncqueue.stores.sql import verbs
from asyncqueue.stores.sql.dialects import mssql
from asyncqueue.stores.sql.dialects.base import Connection, Statement
from asyncqueue.stores.sql.dialects.sqlite import SqliteConnection
from asyncqueue.stores.sql.schema import migrations
from asyncqueue.stores.sql.schema.tables import JOBS
from tests.stores.sql.scenario import use_every_verb

DIALECT = mssql.SqlServer("asyncqueue")


def parse(statement):
    [tree] = sqlglot.parse(statement.text, dialect="tsql", error_level=sqlglot.ErrorLevel.RAISE)
    # The parser falls back on Command for what it doesn't know, and forgives other dialects.
    assert not tree.find(exp.Command), statement.text
    assert not re.search(r"\b(LIMIT|FOR UPDATE|SKIP LOCKED|ON CONFLICT)\b|\{|:\w", statement.text)
    assert not re.search(r"\) [<>] \(\?", statement.text), "rows can't be compared"
    assert statement.text.count("?") == len(statement.args) <= 2098
    return tree


@pytest.fixture
async def recorded(monkeypatch):
    """The portable SQL that the verbs used, and each statement in T-SQL."""
    backend = load_backend("memory://", StoreOptions())
    portable, statements = set(), {}
    own = backend.dialect

    def bind(sql, params, original=own.bind):
        portable.add(sql)
        respelled = {own.has_table: DIALECT.has_table, own.has_column: DIALECT.has_column}
        built = DIALECT.bind(respelled.get(sql, sql), params)
        statements[built.text] = built
        return original(sql, params)

    def mirror(name, original):
        def build(*args, **options):
            statements.update({s.text: s for s in getattr(DIALECT, name)(*args, **options)})
            return original(*args, **options)

        return build

    monkeypatch.setattr(own, "bind", bind)
    # SQL Server can't compare rows, and SQLite takes its way of paging too.
    monkeypatch.setattr(own, "past", DIALECT.past)
    monkeypatch.setattr(type(own), "shared", True)
    monkeypatch.setattr(SqliteConnection, "fetch", Connection.fetch)
    for name in ("insert", "update", "delete"):
        monkeypatch.setattr(own, name, mirror(name, getattr(own, name)))
    await use_every_verb(backend.open(), backend.advance)
    return portable, list(statements.values())


@pytest.mark.slow
async def test_every_statement_of_the_verbs_parses_as_t_sql(recorded):
    portable, statements = recorded
    for statement in statements:
        parse(statement)
    assert any("WITH (UPDLOCK, READPAST, ROWLOCK)" in each.text for each in statements)

    # No piece of SQL in the verbs' source may have escaped the scenario.
    used = "\n".join(portable)
    pieces = [
        node.value
        for path in Path(verbs.__file__).parent.glob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
    ]
    pieces = [text for text in pieces if re.search(r"\b(SELECT|WHERE|UPDATE|DELETE)\b", text)]
    assert len(pieces) > 100
    assert [text for text in pieces if text not in used] == []


async def test_the_schema_and_the_sessions_own_statements_parse_as_t_sql():
    sent = [Statement(text) for since in (0, 1) for text in migrations.statements(DIALECT, since)]
    # The parser doesn't know EXEC with arguments.
    sent = [each for each in sent if not each.text.startswith("EXEC sp_rename")]

    class Recorder(mssql.SqlServerConnection):
        async def _send(self, statement):
            sent.append(statement)
            return [[1]], 1

    link = Recorder(DIALECT, None)
    await link.set_up()
    await link.begin("nowait")
    await link.set_nowait(False)
    await DIALECT.lock_schema(link)
    await DIALECT.limit_lock_wait(link)
    await DIALECT.diagnose(link)
    await DIALECT.is_transaction_open(link, 1)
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
