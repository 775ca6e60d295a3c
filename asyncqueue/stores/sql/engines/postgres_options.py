"""The options of a PostgreSQL URL, and logging in with them."""

from __future__ import annotations

import os
import re
import ssl
from typing import Any
from urllib.parse import quote, urlencode

import asyncpg

from asyncqueue.errors import ConfigurationError
from asyncqueue.stores.sql.engines.urls import Url, is_false, is_true, verifying_context

# Options meant for other clients, or read here. asyncpg would pass them to the server, which would
# refuse them.
_NOT_FOR_ASYNCPG = re.compile(
    "connect_timeout|keepalives.*|tcp_user_timeout|gssencmode|channel_binding|pgbouncer|schema|"
    "connection_limit|pool_.*|prepared_statement_.*|statement_cache_size|async_fallback|supa|"
    "fallback_application_name|load_balance_hosts|sslsni|sslcompression|gssdelegation|"
    "ssl|requiressl|currentSchema|procedures"
)
_TLS_FILES = ("sslrootcert", "sslcert", "sslkey", "sslcrl")
_OPTIONAL_TLS = ("disable", "allow", "prefer")
_NO_CHANNEL_BINDING = (
    "the URL has channel_binding=require, which asyncpg can't do: the connection is encrypted, but "
    "the server's identity isn't checked; add sslmode=verify-full and sslrootcert=system"
)


class PostgresOptions:
    def __init__(self, url: Url) -> None:
        given = url.options
        self.schema = given.get("schema") or given.get("currentSchema")
        if self.schema and not (
            re.fullmatch(r"[\w -]+", self.schema) and len(self.schema.encode()) <= 63
        ):
            raise ConfigurationError(
                "the URL's schema= must be one name, of up to 63 letters, digits, spaces, _ and -"
            )
        if given.get("gssencmode", "").lower() == "require":
            raise ConfigurationError(
                "the URL has gssencmode=require, which asyncpg can't do; use sslmode= instead"
            )
        query = {k: v for k, v in given.items() if not _NOT_FOR_ASYNCPG.fullmatch(k)}
        if mode := _tls_mode(given):
            query["sslmode"] = mode
        self._tls = _system_trust(query) if query.get("sslrootcert") == "system" else None
        self.warnings: list[str] = []
        """What the URL asks for and doesn't get."""
        if _wants_channel_binding(given) and mode != "verify-full" and not self._tls:
            self.warnings.append(_NO_CHANNEL_BINDING)
        query.setdefault("application_name", "asyncqueue")
        login = quote(url.user, safe="")
        login += f":{quote(url.password, safe='')}" if url.password else ""
        # To asyncpg a bare slash names a database, which hides `dbname=` and PGDATABASE.
        path = f"/{quote(url.database, safe='')}" if url.database else ""
        self._dsn = (
            f"postgresql://{login}{'@' if login else ''}{url.hosts}{path}?{urlencode(query)}"
        )
        self._files = [query[name] for name in _TLS_FILES if name in query]

    async def log_in(self, cache: int) -> asyncpg.Connection[Any]:
        """Open a connection that keeps so many prepared statements."""
        try:
            return await asyncpg.connect(self._dsn, ssl=self._tls, statement_cache_size=cache)
        except (FileNotFoundError, PermissionError):  # which a socket may raise too
            for path in self._files:
                if not os.access(path, os.R_OK):
                    raise ConfigurationError(f"cannot read the URL's TLS file {path}") from None
            raise


def _wants_channel_binding(given: dict[str, str]) -> bool:
    return given.get("channel_binding", "").lower() == "require"


def _tls_mode(given: dict[str, str]) -> str | None:
    """The `sslmode`, raised to `require` if another option needs TLS."""
    switch = given.get("ssl", "").lower()
    mode = given.get("sslmode") or ("disable" if is_false(switch) else switch)
    mode = "" if mode == switch and is_true(switch) else mode.lower().replace("_", "-")
    needed = is_true(switch) or switch == "require" or is_true(given.get("requiressl"))
    if not (needed or _wants_channel_binding(given)):
        return mode
    if mode == "disable":
        raise ConfigurationError("the URL both asks for TLS and turns it off; remove one of them")
    if not mode and given.get("sslrootcert") == "system":
        return "verify-full"
    mode = mode or os.environ.get("PGSSLMODE", "prefer")
    return "require" if mode in _OPTIONAL_TLS else mode


def _system_trust(query: dict[str, str]) -> ssl.SSLContext:
    """What libpq makes of `sslrootcert=system`, which asyncpg would take for a file."""
    del query["sslrootcert"]
    if query.pop("sslmode", "verify-full") != "verify-full":
        raise ConfigurationError("the URL's sslrootcert=system needs sslmode=verify-full")
    context = verifying_context()
    try:
        if certificate := query.get("sslcert"):
            context.load_cert_chain(certificate, query.get("sslkey"), query.get("sslpassword", ""))
        if revoked := query.get("sslcrl"):
            context.load_verify_locations(revoked)
            context.verify_flags |= ssl.VERIFY_CRL_CHECK_CHAIN
    except OSError as error:
        raise ConfigurationError(f"cannot load the URL's TLS files: {error}") from None
    if query.get("ssl_min_protocol_version") == "TLSv1.3":
        context.minimum_version = ssl.TLSVersion.TLSv1_3
    return context
