"""The options of a PostgreSQL connection, and logging in with them.

As with libpq, an option comes from the URL, or else from the service file, or else from the
environment. Wherever it comes from, one that bears on safety is honoured or refused.
"""

from __future__ import annotations

import configparser
import os
import re
import ssl
from typing import Any
from urllib.parse import quote, urlencode

import asyncpg

from asyncqueue.errors import ConfigurationError
from asyncqueue.stores.sql.engines.urls import Url, is_false, is_true, verifying_context

# Options that tune other clients, or are read here. asyncpg would pass them to the server, which
# would refuse them.
_NOT_FOR_ASYNCPG = re.compile(
    "connect_timeout|keepalives.*|tcp_user_timeout|pgbouncer|schema|synchronous_commit|service|"
    "connection_limit|pool_.*|prepared_statement_.*|statement_cache_size|async_fallback|supa|"
    "fallback_application_name|load_balance_hosts|sslcompression|gssdelegation|"
    "ssl|requiressl|currentSchema|procedures"
)
_VERIFY = "verify the server with sslmode=verify-full and sslrootcert=system, or your own file"
_UNSUPPORTED = {
    # The option: the values that ask for nothing, and what to do instead of any other.
    "channel_binding": (("disable", "prefer"), _VERIFY),
    "require_auth": ((), _VERIFY),
    "gssencmode": (("disable", "prefer"), "use sslmode= instead"),
    "requirepeer": ((), "protect the folder of the server's socket"),
    "hostaddr": ((), "give the address as the host"),
    "sslcertmode": (("allow",), "name a certificate in sslcert=, or none"),
    "sslcrldir": ((), "name one file in sslcrl="),
    "sslsni": (("1",), "give an address as the host if its name is secret"),
}
_TLS_FILES = ("sslrootcert", "sslcert", "sslkey", "sslcrl")
_FROM_ENVIRONMENT = (
    *("options", "service", "sslmode", "requiressl", *_TLS_FILES, *_UNSUPPORTED),
    *("ssl_min_protocol_version", "ssl_max_protocol_version"),
)
"""asyncpg itself reads the variables that say where to connect, and as whom."""
_OPTIONAL_TLS = ("", "allow", "prefer")
_COMMIT_LEVELS = ("off", "local", "remote_write", "on", "remote_apply")


class PostgresOptions:
    def __init__(self, url: Url) -> None:
        _refuse_contradictions(url)
        self.schema = _schema(url)
        given = _gather(url)
        self.synchronous_commit = _commit_level(given)
        """None unless it was asked for."""
        query = {
            name: value
            for name, value in given.items()
            if name not in _UNSUPPORTED and not _NOT_FOR_ASYNCPG.fullmatch(name)
        }
        if mode := _tls_mode(given, url):
            query["sslmode"] = mode
        self._tls = _system_trust(query) if query.get("sslrootcert") == "system" else None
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
                    raise ConfigurationError(f"cannot read the TLS file {path}") from None
            raise


def _refuse_contradictions(url: Url) -> None:
    """Clients disagree on which part of such a URL wins."""
    hosts, ports = zip(*map(Url.split_host, url.hosts.split(",")), strict=True)
    parts = {
        "host": ",".join(hosts),
        "port": ",".join([port or "5432" for port in ports]) if url.hosts else "",
        "dbname": url.database,
        "database": url.database,
        "user": url.user,
    }
    for name, part in parts.items():
        if part and url.options.get(name, part) != part:
            raise ConfigurationError(
                f"the option {name}= contradicts the rest of {url.description}; give it in one "
                "place"
            )


def _schema(url: Url) -> str | None:
    schema = url.options.get("schema") or url.options.get("currentSchema")
    if schema and not (re.fullmatch(r"[\w -]+", schema) and len(schema.encode()) <= 63):
        raise ConfigurationError(
            "the URL's schema= must be one name, of up to 63 letters, digits, spaces, _ and -"
        )
    return schema


def _variable(option: str) -> str:
    return "PG" + option.replace("_", "").upper()


def _gather(url: Url) -> dict[str, str]:
    variables = {name: os.environ.get(_variable(name), "") for name in _FROM_ENVIRONMENT}
    service = url.options.get("service") or variables["service"]
    stated = {**(_service(service) if service else {}), **url.options}
    given = {name: value for name, value in (variables | stated).items() if value}
    for name, (harmless, cure) in _UNSUPPORTED.items():
        if name in given and given[name].lower() not in harmless:
            source = name if name in stated else _variable(name)
            raise ConfigurationError(
                f"{source}={given[name]} asks for what asyncpg can't do; remove it, and {cure}"
            )
    has_path = "search_path" in given.get("options", "")
    if has_path and "options" not in url.options and not _schema(url):
        raise ConfigurationError(
            "a search_path in PGOPTIONS or a service file would let processes with one URL use "
            "different queues; say where the queue's tables are, as with ?schema=public"
        )
    return given


def _service(name: str) -> dict[str, str]:
    path = os.environ.get("PGSERVICEFILE") or os.path.expanduser("~/.pg_service.conf")
    services = configparser.ConfigParser(interpolation=None, strict=False)
    try:
        services.read(path, "utf-8-sig")
        return dict(services[name])
    except (KeyError, UnicodeError, configparser.Error):
        raise ConfigurationError(f"cannot read the PostgreSQL service {name} in {path}") from None


def _commit_level(given: dict[str, str]) -> str | None:
    in_options = re.findall(r"synchronous[_-]commit=(\w+)", given.get("options", ""))
    value = given.get("synchronous_commit", in_options[-1] if in_options else "").lower()
    level = "on" if is_true(value) else "off" if is_false(value) else value
    if level and level not in _COMMIT_LEVELS:
        raise ConfigurationError(f"synchronous_commit must be one of {', '.join(_COMMIT_LEVELS)}")
    return level or None


def _tls_mode(given: dict[str, str], url: Url) -> str:
    """The `sslmode`, raised if another option needs TLS. Empty if nothing is asked."""
    switch = url.options.get("ssl", "").lower()
    stated = url.options.get("sslmode") or ("disable" if is_false(switch) else switch)
    stated = "" if is_true(stated) else stated
    mode = (stated or given.get("sslmode", "")).lower().replace("_", "-")
    if not mode and given.get("sslrootcert") == "system":
        return "verify-full"
    needed = is_true(switch) or switch == "require" or is_true(given.get("requiressl"))
    if needed and stated and mode == "disable":
        raise ConfigurationError("TLS is both asked for and turned off; remove one of the options")
    # Below `require`, asyncpg would check nothing against the authority that the URL names.
    needed |= not stated and "sslrootcert" in url.options
    return "require" if needed and mode in ("disable", *_OPTIONAL_TLS) else mode


def _system_trust(query: dict[str, str]) -> ssl.SSLContext:
    """What libpq makes of `sslrootcert=system`, which asyncpg would take for a file."""
    del query["sslrootcert"]
    if query.pop("sslmode") != "verify-full":
        raise ConfigurationError("sslrootcert=system needs sslmode=verify-full")
    context = verifying_context()
    try:
        if certificate := query.get("sslcert"):
            context.load_cert_chain(certificate, query.get("sslkey"), query.get("sslpassword", ""))
        if revoked := query.get("sslcrl"):
            context.load_verify_locations(revoked)
            context.verify_flags |= ssl.VERIFY_CRL_CHECK_CHAIN
    except OSError as error:
        raise ConfigurationError(f"cannot load the TLS files: {error}") from None
    if query.get("ssl_min_protocol_version") == "TLSv1.3":
        context.minimum_version = ssl.TLSVersion.TLSv1_3
    if query.get("ssl_max_protocol_version") == "TLSv1.2":
        context.maximum_version = ssl.TLSVersion.TLSv1_2
    return context
