"""Builds each verb's script from the files in lua/.

`--#include name` pulls in lua/lib/name.lua, once. A script names its keys as `K.name`, and is
passed exactly the ones that it names.
"""

from __future__ import annotations

import hashlib
import re
from dataclasses import dataclass
from functools import cache, lru_cache
from importlib.resources import files

_INCLUDE = re.compile(r"^--#include (\w+)$", re.MULTILINE)
_COMMENT = re.compile(r"^[ \t]*--.*$", re.MULTILINE)
_KEY = re.compile(r"\bK\.(\w+)")


@dataclass(frozen=True, slots=True)
class Script:
    source: bytes
    sha: bytes
    keys: tuple[str, ...]


@cache
def script(verb: str) -> Script:
    shebang, _, body = _read(f"{verb}.lua").partition("\n")
    code = _COMMENT.sub("", _expand(f"--#include queue\n{body}", set()))
    keys = tuple(dict.fromkeys(_KEY.findall(code)))
    code = _KEY.sub(lambda key: f"KEYS[{keys.index(key[1]) + 1}]", code)
    source = f"{shebang}\n{code}".encode()
    return Script(source, hashlib.sha1(source, usedforsecurity=False).hexdigest().encode(), keys)


@lru_cache(maxsize=4096)
def invocation(verb: str, stem: bytes) -> tuple[bytes | int, ...]:
    """The command that runs a verb on a queue, up to its arguments."""
    built = script(verb)
    names = (_key(stem, name) for name in built.keys)
    return (b"EVALSHA", built.sha, len(built.keys), *names)


def _key(stem: bytes, name: str) -> bytes:
    # The registry's name is the hash tag of the store's own stem.
    return stem.partition(b"{")[2][:-2] if name == "queues" else stem + name.encode()


@cache
def key_commands() -> list[str]:
    """Every hash and sorted-set command that the scripts use."""
    verbs = [f.name[:-4] for f in (files(__package__) / "lua").iterdir() if f.name.endswith(".lua")]
    code = b"".join(script(verb).source for verb in verbs).decode()
    return sorted(set(re.findall(r"'([HZ][A-Z]{3,}|EXISTS)'", code)))


def _expand(code: str, included: set[str]) -> str:
    def include(match: re.Match[str]) -> str:
        if match[1] in included:
            return ""
        included.add(match[1])
        return _expand(_read(f"lib/{match[1]}.lua"), included)

    return _INCLUDE.sub(include, code)


def _read(name: str) -> str:
    return (files(__package__) / "lua" / name).read_text(encoding="utf-8")
