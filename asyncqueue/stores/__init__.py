"""Stores, loaded by URL and only when asked for."""

from __future__ import annotations

from importlib import import_module

from asyncqueue.errors import ConfigurationError
from asyncqueue.stores.contract.store import Backend, StoreOptions

__all__: list[str] = []

_PACKAGES = {
    **dict.fromkeys(["redis", "rediss", "valkey", "valkeys", "unix"], "redis"),
    **dict.fromkeys(
        ["sqlite", "memory", "postgres", "postgresql", "mysql", "mariadb", "mssql"], "sql"
    ),
}


def package_for(target: object) -> str:
    """The package that serves a URL or a redis-py client."""
    if not isinstance(target, str):
        return "redis"
    scheme, separator, _ = target.partition("://")
    package = _PACKAGES.get(scheme.lower().partition("+")[0]) if separator else None
    if package is None:
        # The rest of the text may hold a password, so only a plausible scheme is repeated.
        known = separator and scheme.replace("+", "").isalnum()
        problem = (
            f"unknown store URL scheme '{scheme}://'" if known else "the store URL has no scheme"
        )
        raise ConfigurationError(
            f"{problem}; use one such as redis://localhost:6379/0, sqlite:///jobs.db, "
            "postgresql://user@host/db, mysql://user@host/db or memory://"
        )
    return package


def load_backend(target: object, options: StoreOptions) -> Backend:
    """The backend for a URL or a redis-py client. Each package has a `load` of this shape."""
    backend: Backend = import_module(f"{__name__}.{package_for(target)}").load(target, options)
    return backend
