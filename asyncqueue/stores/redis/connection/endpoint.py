"""What to connect to, read from a URL or from a redis-py client."""

from __future__ import annotations

import os
import re
import ssl
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal
from urllib.parse import parse_qsl, unquote

from redis.asyncio import Connection, Redis, RedisCluster, SSLConnection, UnixDomainSocketConnection
from redis.asyncio.connection import AbstractConnection
from redis.asyncio.sentinel import SentinelConnectionPool

from asyncqueue.errors import ConfigurationError

Address = tuple[str, int]
"""A host and a port, or a unix socket's path and 0."""
Mode = Literal["single", "sentinel", "cluster"]

_TIMEOUT = 4.0
_HOST = re.compile(r"(?:\[(?P<v6>[0-9a-fA-F:.]+)\]|(?P<name>[\w.-]*))(?::(?P<port>[0-9]{1,5}))?")
_SETTINGS = {"db", "username", "password", "client_name", "credential_provider"}
_TLS_SETTINGS = {
    *("ssl_ca_certs", "ssl_ca_data", "ssl_ca_path", "ssl_cert_reqs", "ssl_check_hostname"),
    *("ssl_certfile", "ssl_keyfile", "ssl_password"),
}
_AUTHORITIES = ("ssl_ca_certs", "ssl_ca_data", "ssl_ca_path")
_TLS_FILES = {"ssl_ca_certs", "ssl_ca_path", "ssl_certfile", "ssl_keyfile"}
_NO = ("0", "f", "false", "n", "no", "off")
_NOT_NEEDED = {
    *("decode_responses", "encoding", "health_check_interval", "max_connections", "protocol"),
    *("retry_on_timeout", "socket_connect_timeout", "socket_keepalive"),
}
"""redis-py's options that a URL shared with other code may carry."""


@dataclass(frozen=True, kw_only=True, slots=True)
class Dialer:
    """Makes redis-py connections with its own retries and timeouts off: it resends silently."""

    tls: bool
    settings: Mapping[str, Any] = field(repr=False)

    def connection(self, address: Address) -> AbstractConnection:
        settings: dict[str, Any] = {**self.settings, "socket_timeout": None, "protocol": 2}
        host, port = address
        if not port:
            return UnixDomainSocketConnection(path=host, **settings)
        if self.tls and any(settings.get(name) for name in _AUTHORITIES):
            # From Python 3.13, strict checks refuse the authority that `openssl req -x509` makes.
            # The chain and the host's name are still verified.
            excluded = settings.get("ssl_exclude_verify_flags") or ()
            settings["ssl_exclude_verify_flags"] = [*excluded, ssl.VERIFY_X509_STRICT]
        kind = SSLConnection if self.tls else Connection
        return kind(host=host, port=port, socket_keepalive=True, **settings)


@dataclass(frozen=True, kw_only=True, slots=True)
class Endpoint:
    mode: Mode
    addresses: tuple[Address, ...]
    """The server, the sentinels, or some of the cluster's nodes."""
    dialer: Dialer
    sentinel_dialer: Dialer | None = None
    service: str = ""
    timeout: float = _TIMEOUT
    """Seconds for a connection or a reply."""
    remap: Callable[[Address], Address] | None = None
    allows_eviction: bool = False
    """Whether to use a server that deletes keys when it is full."""

    @property
    def description(self) -> str:
        db = self.dialer.settings.get("db", 0)
        if not self.addresses[0][1]:
            return f"unix://{self.addresses[0][0]}?db={db}"
        scheme = "rediss" if self.dialer.tls else "redis"
        hosts = ",".join(map(show, self.addresses))
        return {
            "single": f"{scheme}://{hosts}/{db}",
            "sentinel": f"{scheme}+sentinel://{hosts}/{self.service}/{db}",
            "cluster": f"{scheme}+cluster://{hosts}",
        }[self.mode]


def show(address: Address) -> str:
    host, port = address
    return host if not port else f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def from_url(url: str) -> Endpoint:
    scheme, _, rest = url.strip().partition("://")
    # By the standard, the credentials end before the first slash or question mark. People paste
    # passwords with those in them unquoted, so the last @ of all is tried next.
    authority = re.split(r"[/?]", rest, maxsplit=1)[0]
    problem = None
    for at in dict.fromkeys((authority.rfind("@"), rest.rfind("@"))):
        try:
            return _parse(scheme.lower(), rest[: max(at, 0)], rest[at + 1 :])
        except ValueError as error:  # its text names no part of the URL that may be secret
            problem = error
    raise ConfigurationError(f"cannot use the Redis URL: {problem}")


def _parse(scheme: str, credentials: str, location: str) -> Endpoint:
    base, _, kind = scheme.replace("valkey", "redis").partition("+")
    if kind not in ("", "sentinel", "cluster") or (kind and base == "unix"):
        raise ValueError(
            "its scheme should be redis, rediss, unix, redis+sentinel or redis+cluster"
        )
    location, _, query = location.partition("?")
    hosts, _, path = location.partition("/")
    options = dict(parse_qsl(query, keep_blank_values=True))
    username, _, password = map(unquote, credentials.partition(":"))
    given = {"username": username, "password": password}
    options = {**options, **{key: value for key, value in given.items() if value}}

    service = ""
    if base == "unix":
        if hosts or not path:
            raise ValueError("a socket's path must be absolute, as in unix:///run/redis.sock")
        addresses: tuple[Address, ...] = ((f"/{unquote(path)}", 0),)
        path = ""
    else:
        port = 26379 if kind == "sentinel" else 6379
        addresses = tuple(_address(host, port) for host in hosts.split(","))
    if kind == "sentinel":
        service, _, path = path.partition("/")
        if not service:
            raise ValueError("name the service, as in redis+sentinel://host:26379/mymaster")
    elif not kind and len(addresses) > 1:
        raise ValueError("several hosts need redis+cluster:// or redis+sentinel://")
    db = options.pop("db", None) or path.rstrip("/") or "0"
    if not (db.isascii() and db.isdigit()) or (kind == "cluster" and int(db)):
        raise ValueError("the database must be a number (on a cluster, 0), as in redis://host/0")

    timeout = options.pop("socket_timeout", str(_TIMEOUT))
    if not re.fullmatch(r"[0-9]*\.?[0-9]+", timeout) or not float(timeout):
        raise ValueError("socket_timeout must be a positive number of seconds")
    eviction = options.pop("eviction", "refuse")
    if eviction not in ("allow", "refuse"):
        raise ValueError("eviction must be allow or refuse")
    sentinels = {key: options.pop(f"sentinel_{key}", None) for key in ("username", "password")}
    tls = base == "rediss"
    known = (_SETTINGS - {"credential_provider"}) | (_TLS_SETTINGS if tls else set())
    for key in options.keys() - known - _NOT_NEEDED:
        if key in _TLS_SETTINGS:
            raise ValueError(f"{key} needs the scheme rediss://")
        name = f" {key!r}" if re.fullmatch(r"[a-z_]+", key) else ""
        raise ValueError(f"it has an unknown option{name}")
    settings: dict[str, Any] = {key: options[key] for key in options.keys() & known}
    if "ssl_check_hostname" in settings:
        settings["ssl_check_hostname"] = options["ssl_check_hostname"].lower() not in _NO
    if "ssl_cert_reqs" in settings:
        settings["ssl_cert_reqs"] = options["ssl_cert_reqs"].lower().removeprefix("cert_")
    for key in settings.keys() & _TLS_FILES:
        if not os.path.exists(settings[key]):
            raise ValueError(f"{key} names a file that doesn't exist")
    secure = {key: settings[key] for key in settings.keys() & _TLS_SETTINGS}
    return Endpoint(
        mode="sentinel" if kind == "sentinel" else "cluster" if kind else "single",
        addresses=addresses,
        dialer=Dialer(tls=tls, settings={**settings, "db": int(db)}),
        sentinel_dialer=Dialer(tls=tls, settings={**secure, **sentinels}),
        service=unquote(service),
        timeout=float(timeout),
        allows_eviction=eviction == "allow",
    )


def _address(text: str, default_port: int) -> Address:
    match = _HOST.fullmatch(text)
    port = int(match["port"] or default_port) if match else 0
    if not match or not 0 < port < 65536:
        raise ValueError("its host or port is malformed; write it as in redis://localhost:6379/0")
    return match["v6"] or match["name"] or "localhost", port


def from_client(client: object) -> Endpoint:
    """The client's server and credentials. Its pool belongs to one event loop, and isn't used."""
    if isinstance(client, RedisCluster):
        nodes = client.nodes_manager
        settings = client.connection_kwargs
        return Endpoint(
            mode="cluster",
            addresses=tuple((node.host, int(node.port)) for node in nodes.startup_nodes.values()),
            dialer=_dialer(settings.get("connection_class", Connection), settings),
            remap=nodes.address_remap,
        )
    if not isinstance(client, Redis):
        kind = type(client)
        raise ConfigurationError(
            "App() takes a URL, or a redis.asyncio client, "
            f"not a {kind.__module__}.{kind.__qualname__}"
        )
    pool = client.connection_pool
    settings = pool.connection_kwargs
    dialer = _dialer(pool.connection_class, settings)
    if isinstance(pool, SentinelConnectionPool):
        sentinels = [from_client(sentinel) for sentinel in pool.sentinel_manager.sentinels]
        return Endpoint(
            mode="sentinel",
            addresses=tuple(sentinel.addresses[0] for sentinel in sentinels),
            dialer=dialer,
            sentinel_dialer=sentinels[0].dialer,
            service=pool.service_name,
        )
    tcp = (settings.get("host", "localhost"), int(settings.get("port", 6379)))
    address = (settings["path"], 0) if settings.get("path") else tcp
    return Endpoint(mode="single", addresses=(address,), dialer=dialer)


def _dialer(kind: type, settings: Mapping[str, Any]) -> Dialer:
    tls = issubclass(kind, SSLConnection)
    kept = {
        key: value
        for key, value in settings.items()
        if key in _SETTINGS or (tls and key.startswith("ssl_"))
    }
    return Dialer(tls=tls, settings=kept)
