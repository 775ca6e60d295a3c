"""Records what a format stores, on each kind of store that has no recording of it yet.

python -m tests.stores.formats.record FORMAT COMMIT
"""

import json
import os
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

from redis import Redis

from tests.support import MariaDB, Postgres, RedisServer, releases

FOLDER = Path(__file__).parent
SEPARATOR = ";\n\n"


def record_redis(run):
    """Text, with bytes as Latin-1, so that any server version can load it."""
    with RedisServer() as server, Redis.from_url(server.url) as client:
        run.populate(server.url)
        commands = []
        for key in sorted(client.keys()):
            kind = client.type(key)
            if kind == b"hash":
                commands += [[b"HSET", key, *pair] for pair in sorted(client.hgetall(key).items())]
            elif kind == b"zset":
                entries = client.zrange(key, 0, -1, withscores=True)
                commands += [[b"ZADD", key, b"%.17g" % score, name] for name, score in entries]
            elif kind == b"list":
                commands.append([b"RPUSH", key, *client.lrange(key, 0, -1)])
            elif kind == b"string":
                commands.append([b"SET", key, client.get(key)])
            else:
                commands.append([b"SADD", key, *client.smembers(key)])
    return "".join(json.dumps([part.decode("latin-1") for part in c]) + "\n" for c in commands)


def record_sqlite(run):
    with tempfile.TemporaryDirectory() as folder:
        run.populate(f"sqlite:///{folder}/jobs.db")
        with closing(sqlite3.connect(f"{folder}/jobs.db")) as database:
            return "\n".join(database.iterdump()) + "\n"


def record_postgres(run):
    with Postgres() as server:
        text = dump(run, server, "public", "'\\x{}'", " OVERRIDING SYSTEM VALUE")
        # Only the tables' own sequences: any other comes with the routines, on first use.
        sequences = "SELECT sequencename, last_value FROM pg_sequences WHERE sequencename ~ '_seq$'"
        for name, value in server.sql(sequences):
            text += f"SELECT setval('{name}', {value or 1}){SEPARATOR}"
        return text


def record_mysql(run):
    with MariaDB() as server:
        return dump(run, server, server.database, "X'{}'", "")


def dump(run, server, schema, blob, overriding):
    """The release's own schema, which suits every version of the server, and then the rows."""

    def literal(value):
        if isinstance(value, bytes):
            return blob.format(value.hex())
        return "NULL" if value is None else f"'{value}'" if isinstance(value, str) else str(value)

    run.populate(server.url)
    text = run("asyncqueue", "migrate", "--sql", f"--url={server.url}") + "\n"
    tables = "SELECT table_name FROM information_schema.tables WHERE table_schema = %s ORDER BY 1"
    for (table,) in server.sql(tables, [schema]):
        text += f"DELETE FROM {table}{SEPARATOR}"
        for row in server.sql(f"SELECT * FROM {table}"):
            values = ", ".join(map(literal, row))
            text += f"INSERT INTO {table}{overriding} VALUES ({values}){SEPARATOR}"
    return text


class Release:
    def __init__(self, commit, folder):
        self._env = os.environ | releases.unpack(commit, folder)

    def __call__(self, *words):
        return subprocess.check_output([sys.executable, "-m", *words], env=self._env, text=True)

    def populate(self, url):
        self("tests.stores.formats.sample", "populate", url)


RECORDERS = {
    "redis-{}.jsonl": record_redis,
    "sqlite-{}.sql": record_sqlite,
    "postgres-{}.sql": record_postgres,
    "mysql-{}.sql": record_mysql,
}

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as home:
        release = Release(sys.argv[2], home)
        for pattern, recorder in RECORDERS.items():
            if not (path := FOLDER / pattern.format(int(sys.argv[1]))).exists():
                path.write_text(recorder(release).rstrip() + "\n")
