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


def store_stem(prefix: str) -> bytes:
    """What the keys that belong to no queue start with. They share the slot of `prefix:queues`."""
    return f"{prefix}:{{{prefix}:queues}}:".encode()


def key(prefix: str, stem: bytes, name: str) -> bytes:
    """The key that the Lua calls `K.name`. One has no hash tag; see migrations/lua/begin.lua."""
    return f"{prefix}:queues".encode() if name == "old_queues" else stem + name.encode()


@lru_cache(maxsize=4096)
def slot(key: bytes) -> int:
    return key_slot(key)
