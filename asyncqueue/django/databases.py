"""From an entry of DATABASES to the URL of a store in that database."""

from __future__ import annotations

import os
from typing import Any
from urllib.parse import quote, unquote, urlencode, urlsplit

from django.core.exceptions import ImproperlyConfigured

# What Django or psycopg reads for itself, and the server would refuse as a setting.
_NOT_FOR_POSTGRES = {
    *("pool", "isolation_level", "server_side_binding", "prepare_threshold", "cursor_factory"),
    *("assume_role", "client_encoding", "context"),
}


def url_of(database: Any) -> str:
    """`database` is one of `django.db.connections`. Nothing is asked of the server."""
    if database.vendor == "sqlite":
        return _sqlite(database)
    if database.vendor == "postgresql":
        return _postgres(database.settings_dict)
    if database.vendor == "mysql":
        if {"read_default_file", "read_default_group"} & database.settings_dict["OPTIONS"].keys():
            raise _refusal(database, "takes its login from an option file")
        return _mysql(database.settings_dict)
    raise _refusal(database, f"is {database.display_name}, whose settings asyncqueue can't read")


def _refusal(database: Any, reason: str) -> ImproperlyConfigured:
    return ImproperlyConfigured(
        f"DATABASES[{database.alias!r}] {reason}; say where jobs go with "
        "'OPTIONS': {'url': ...} in TASKS, or with ASYNCQUEUE_URL"
    )


def _sqlite(database: Any) -> str:
    if database.is_in_memory_db():
        raise _refusal(database, "is in memory, where no worker can reach it")
    name = os.fspath(database.settings_dict["NAME"])
    if name.startswith("file:"):
        name = unquote(urlsplit(name).path)
    return f"sqlite:///{quote(os.path.abspath(name), safe='/:')}"


def _postgres(entry: dict[str, Any]) -> str:
    query = {key: value for key, value in entry["OPTIONS"].items() if key not in _NOT_FOR_POSTGRES}
    if role := entry["OPTIONS"].get("assume_role"):
        query["role"] = role
    return _server("postgresql", entry, "host", query)


def _mysql(entry: dict[str, Any]) -> str:
    options = entry["OPTIONS"]
    query = {
        key: value
        for key, value in options.items()
        if key.startswith("ssl") or key in ("unix_socket", "user", "password")
    }
    if isinstance(files := query.get("ssl"), dict):
        del query["ssl"]
        query |= {f"ssl_{name}": value for name, value in files.items()}
        if "ssl_mode" not in query:  # given files, MySQL's client checks the CA but not the name
            query["ssl_mode"] = "VERIFY_CA" if files.keys() & {"ca", "capath"} else "REQUIRED"
    return _server("mysql", entry, "unix_socket", query)


def _server(scheme: str, entry: dict[str, Any], socket_option: str, query: dict[str, Any]) -> str:
    login = quote(entry["USER"] or "", safe="")
    if entry["PASSWORD"]:
        login += f":{quote(entry['PASSWORD'], safe='')}"
    host, port = entry["HOST"] or "", str(entry["PORT"] or "")
    if host.startswith("/") or not host:
        query = query | ({socket_option: host} if host else {}) | ({"port": port} if port else {})
        address = ""
    else:
        hosts, ports = host.split(","), port.split(",")
        address = ",".join(map(_address, hosts, ports * len(hosts)))
    text = urlencode({key: value for key, value in query.items() if value is not None})
    database = quote(entry["NAME"] or "", safe="")
    return (
        f"{scheme}://{login}{'@' if login else ''}{address}/{database}{'?' if text else ''}{text}"
    )


def _address(host: str, port: str) -> str:
    return (f"[{host}]" if ":" in host else host) + (f":{port}" if port else "")
