"""Where things live. A queue's keys share one hash tag, and so one Cluster slot."""

from __future__ import annotations

from functools import lru_cache
from urllib.parse import quote

from redis.crc import key_slot

SLOTS = 16384


@lru_cache(maxsize=4096)
def stem(prefix: str, queue: str) -> bytes:
    """What every key and channel of a queue starts with. Quoting keeps braces out of the tag."""
    return f"{prefix}:{{{quote(queue, safe='')}}}:".encode()


def registry(prefix: str) -> bytes:
    """The set of queue names. It is older than `store_stem`, and has no hash tag."""
    return f"{prefix}:queues".encode()


def store_stem(prefix: str) -> bytes:
    """What the other keys that belong to no queue start with. They share the registry's slot."""
    return b"%b:{%b}:" % (prefix.encode(), registry(prefix))


def key(prefix: str, stem: bytes, name: str) -> bytes:
    """The key that the Lua calls `K.name`."""
    return registry(prefix) if name == "queues" else stem + name.encode()


@lru_cache(maxsize=4096)
def slot(key: bytes) -> int:
    return key_slot(key)
