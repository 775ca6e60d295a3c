import contextlib
import sqlite3

from asyncqueue.stores import StoreOptions, load_backend
from asyncqueue.stores.contract.records import Notification
from tests.support import Python, eventually
from tests.support.programs import ROOT

SERVERS = ("postgres", "mariadb")
DATABASES = ("sqlite", *SERVERS)


@contextlib.asynccontextmanager
async def opened(url, **options):
    store = load_backend(url, StoreOptions(**options)).open()
    try:
        yield store
    finally:
        await store.close()


async def hearing(store, queue="q", worker="listener"):
    """Subscribe, and return the list in which the signals after the first RESET gather."""
    heard = []
    store.listen(queue, lambda signal, _: heard.append(signal), worker=worker)
    await eventually(lambda: Notification.RESET in heard)
    heard.clear()
    return heard


def program(name, *arguments):
    """One of the functions in `programs`, in a process of its own."""
    return Python("-m", "tests.stores.sql.programs", name, *arguments, cwd=ROOT)


async def succeed(processes):
    for process in processes:
        assert await process.wait(90) == 0, process.output


class Admin:
    """Plain SQL on a test's database, past the store."""

    def __init__(self, kind, url, server):
        self.kind, self.url, self.server = kind, url, server

    def connect(self):
        """A blocking connection whose statements wait for a commit."""
        if self.kind == "sqlite":
            return sqlite3.connect(self.url.removeprefix("sqlite:///"), timeout=30)
        connection = self.server.connect()
        if self.kind == "postgres":
            connection.autocommit = False
        else:
            connection.autocommit(False)
        return connection

    def sql(self, statement):
        with contextlib.closing(self.connect()) as connection:
            cursor = connection.cursor()
            cursor.execute(statement)
            rows = list(cursor.fetchall()) if cursor.description else []
            connection.commit()
            return rows

    def alchemy_url(self, *, blocking):
        schemes = {
            "sqlite": ("sqlite+aiosqlite", "sqlite"),
            "postgres": ("postgresql+asyncpg", "postgresql+psycopg"),
            "mariadb": ("mysql+asyncmy", "mysql+pymysql"),
        }
        address = self.url.partition("://")[2].removesuffix("?procedures=off")
        return f"{schemes[self.kind][blocking]}://{address}"


def with_procedures(url, setting):
    return f"{url.partition('?')[0]}?procedures={setting}"
