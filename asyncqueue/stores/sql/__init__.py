"""The SQL store: one set of verbs, with a thin dialect for each database."""

from __future__ import annotations

from importlib import import_module
from urllib.parse import unquote

from asyncqueue.errors import ConfigurationError, missing_extra
from asyncqueue.stores.contract.store import Backend, StoreOptions

__all__: list[str] = []

_SERVERS = {
    "postgres": ("postgres", "PostgreSQL"),
    "postgresql": ("postgres", "PostgreSQL"),
    "mysql": ("mysql", "MySQL"),
    "mariadb": ("mysql", "MariaDB"),
    "mssql": ("mssql", "SQL Server"),
}


def load(target: str, options: StoreOptions) -> Backend:
    if options.replicas:
        raise ConfigurationError(
            "replicas= works only on Redis; on a SQL server, turn on synchronous replication there"
        )
    scheme, _, rest = target.partition("://")
    # The driver in a SQLAlchemy URL is the application's business: we bring our own.
    scheme = scheme.lower().partition("+")[0]
    path, _, query = rest.partition("?")
    if scheme == "memory" or (scheme == "sqlite" and path == "/:memory:"):
        from asyncqueue.stores.sql.engines.memory import MemoryBackend

        if scheme == "memory" and rest:
            raise ConfigurationError("memory:// takes no name or options; each is a new store")
        return MemoryBackend(options)
    if scheme == "sqlite":
        from asyncqueue.stores.sql.engines.file import FileBackend

        path = unquote(path[1:])
        if not rest.startswith("/") or not path or "\0" in path:
            raise ConfigurationError(
                "a SQLite URL needs a path after three slashes, as in sqlite:///jobs.db, "
                "or sqlite:////var/lib/jobs.db for an absolute one"
            )
        return FileBackend(path, query, options)
    extra, title = _SERVERS[scheme]
    try:
        package = "dialects" if extra == "mssql" else "engines"
        module = import_module(f"{__name__}.{package}.{extra}")
    except ModuleNotFoundError as error:
        if (error.name or "").startswith("asyncqueue"):
            raise
        raise missing_extra(title, extra) from None
    backend: Backend = module.load(scheme, rest, options)
    return backend
