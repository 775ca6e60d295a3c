"""What in a Redis server's set-up puts jobs or wake-ups at risk."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import Any, Literal

from asyncqueue.errors import ConfigurationError, StoreError, StoreUnavailable
from asyncqueue.stores.redis.connection.pipeline import Command
from asyncqueue.values.model import Finding

Ask = Callable[[Command], Awaitable[Any]]


async def examine(ask: Ask, channel: bytes, *, waits_for_replicas: bool = False) -> list[Finding]:
    """Most of this comes from INFO, since hosted servers deny CONFIG."""
    info = await _info(ask)
    if info is None:
        unknown = "INFO is denied, so eviction and persistence can't be checked; either loses jobs"
        findings = [_finding("server", "warning", unknown)]
    else:
        findings = [_version(info), _eviction(info), await _persistence(ask, info)]
        if info.get("connected_slaves", "0") != "0" and not waits_for_replicas:
            risk = "enqueues don't wait for a replica, so a failover loses the latest jobs"
            findings.append(_finding("replication", "warning", f"{risk}; pass replicas=1 to App"))
    if await _permitted(ask, ("PUBLISH", channel, "")) is None:
        slow = "this Redis user has no channel rights, so workers poll and jobs start later"
        return [*findings, _finding("channels", "warning", slow)]
    return [*findings, _finding("channels", "ok", "this user may publish wake-ups")]


async def refuse_eviction(ask: Ask, description: str) -> None:
    info = await _info(ask, "memory") or {}
    policy = info.get("maxmemory_policy", "")
    if policy.startswith("allkeys") and info.get("maxmemory") != "0":
        raise ConfigurationError(
            f"{description} has the eviction policy {policy}, and deletes jobs when it is full; "
            "set maxmemory-policy to noeviction, or add ?eviction=allow to the URL"
        )


def damaged_moves(queue: str, key: str) -> Finding:
    return _finding(
        "moves",
        "warning",
        f"some moves from queue {queue!r} were damaged, and are set aside in the hash {key} under "
        "their jobs' ids; see which queue has each job, retry or enqueue it, and delete that key",
    )


def _version(info: dict[str, str]) -> Finding:
    if version := info.get("valkey_version"):
        return _finding("version", "ok", f"Valkey {version}")
    version = info.get("redis_version")
    if version is None:
        return _finding("version", "warning", "this server doesn't report its version")
    if int(version.partition(".")[0]) < 7:
        return _finding("version", "error", f"Redis {version} is too old; 7.0 or later is needed")
    return _finding("version", "ok", f"Redis {version}")


def _eviction(info: dict[str, str]) -> Finding:
    policy = info.get("maxmemory_policy")
    if policy is None:
        return _finding(
            "eviction",
            "warning",
            "this server doesn't report its eviction policy, so it can't be checked; "
            "see that maxmemory-policy is noeviction",
        )
    if policy == "noeviction":
        return _finding("eviction", "ok", "maxmemory-policy is noeviction")
    if policy.startswith("volatile"):
        return _finding("eviction", "ok", f"maxmemory-policy {policy} spares keys without expiry")
    return _finding(
        "eviction",
        "warning",
        f"with the eviction policy {policy}, a full Redis deletes whole queues; "
        "set maxmemory-policy to noeviction",
    )


async def _persistence(ask: Ask, info: dict[str, str]) -> Finding:
    if info.get("aof_enabled") == "1":
        return await _syncing(ask)
    if "aof_enabled" not in info:
        unknown = "this server doesn't report its persistence; see that it survives a restart"
        return _finding("persistence", "warning", unknown)
    setting = await _permitted(ask, ("CONFIG", "GET", "save"))
    if not setting:
        risk = "no append-only persistence, and CONFIG is denied: a restart may lose every job"
    elif setting[1]:
        risk = "only snapshots for persistence: a crash loses the jobs since the last one"
    else:
        risk = "no persistence: a restart loses every job"
    return _finding("persistence", "warning", f"Redis has {risk}; set appendonly yes")


async def _syncing(ask: Ask) -> Finding:
    _, mode = await _permitted(ask, ("CONFIG", "GET", "appendfsync")) or (b"", b"")
    if mode == b"no":
        risk = "Redis never syncs its append-only file, so a power failure loses many jobs"
        return _finding("persistence", "warning", f"{risk}; set appendfsync to everysec or always")
    promise = {
        b"always": "synced before each reply",
        b"everysec": "a power failure loses the last second or two",
    }.get(mode, "CONFIG is denied, so how often it is synced can't be checked")
    return _finding("persistence", "ok", f"the append-only file is on ({promise})")


async def _info(ask: Ask, *sections: str) -> dict[str, str] | None:
    text = await _permitted(ask, ("INFO", *sections))
    if text is None:
        return None
    return dict(line.split(":", 1) for line in text.decode().splitlines() if ":" in line)


async def _permitted(ask: Ask, command: Command) -> Any:
    try:
        return await ask(command)
    except StoreUnavailable:
        raise
    except StoreError:
        return None


def _finding(check: str, level: Literal["ok", "warning", "error"], message: str) -> Finding:
    return Finding(check=check, level=level, message=message)
