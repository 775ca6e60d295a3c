"""Builds each verb's script from the files in lua/.

Redis runs a script's whole text on every call, so each function that it defines and each key that
it is passed costs time, used or not. A script is therefore linked from only what it needs:

- `Lanes.push` is the function of that name in lua/lib/lanes.lua. A script gets the functions that
  it reaches. A library file's own `local` names are private to it.
- A name in capitals is a constant, and is replaced by its value. `Contract.X` and `Build.X` come
  from Python.
- `K.name` is one of the queue's keys, and a script is passed exactly those that it names.
- `if USES.name ...` guards the code for a feature of the queue, and `if WITH.name ...` the code for
  a part of the request. A build without it drops the statement, and whatever only that reaches.
"""

from __future__ import annotations

import hashlib
import re
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from typing import NamedTuple

from asyncqueue.stores.contract import store as contract
from asyncqueue.stores.contract.records import Failure
from asyncqueue.stores.redis.encoding import pack_failure

_COMMENT = re.compile(r"^ *--.*\n", re.MULTILINE)
_DEFINITION = re.compile(
    r"^(?:local )?function (?P<function>[\w.]+)(?P<body>\((?s:.*?)^end)$"
    r"|^(?:local )?(?P<name>[\w.]+) = (?P<value>.*)$",
    re.MULTILINE,
)
_GUARDED = re.compile(
    r"^( *)if (?P<name>(?:USES|WITH)\.\w+)(?: and .*)? then(?: .* end|(?:\n(?:\1 .*)?)*\n\1end)$",
    re.MULTILINE,
)
_SWITCH = re.compile(r"\b(?:USES|WITH)\.\w+")
_NAME = re.compile(r"(?<![\w.'])(?:[A-Z][a-z]+\.)?[A-Za-z_]\w*")
_KEY = re.compile(r"\bK\.(\w+)")
_STORE_WIDE = ("store/", "migrations/survey", "migrations/begin", "migrations/finish")
_DAMAGED_MOVE = Failure(
    "DamagedMove", "the record of this job's move was damaged; the other queue may have it too"
)


class Build(NamedTuple):
    """What a script is tailored to. It refuses to run on a queue that has other `features`."""

    features: str | None
    """As the queue has them stored; see lua/lib/features.lua. None for all, and for any queue."""
    parts: frozenset[str] = frozenset()
    """What `WITH` may name."""


GENERAL = Build(None)


@dataclass(frozen=True, slots=True)
class Script:
    source: bytes
    sha: bytes
    keys: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class _Definition:
    module: str
    code: str


@cache
def script(verb: str, build: Build | None = None) -> Script:
    shebang, _, body = _read(f"{verb}.lua").partition("\n")
    prelude = _read("prelude/clock.lua")
    if not verb.startswith(_STORE_WIDE):
        is_migration = verb.startswith("migrations/")
        prelude += _read("migrations/prelude.lua" if is_migration else "prelude/queue.lua")

    linker = _Linker(build or GENERAL)
    prelude, body = linker.link(prelude), linker.link(body)
    code = prelude + linker.definitions() + body
    keys = _queue_keys() if "unpack(KEYS)" in code else tuple(dict.fromkeys(_KEY.findall(code)))
    code = _KEY.sub(lambda key: f"KEYS[{keys.index(key[1]) + 1}]", code)
    source = f"{shebang}\n{code}".encode()
    return Script(source, hashlib.sha1(source, usedforsecurity=False).hexdigest().encode(), keys)


def needs_room(verb: str) -> bool:
    """Whether a server that is over its `maxmemory` refuses the verb."""
    return _read(f"{verb}.lua").startswith("#!lua\n")


@cache
def key_commands() -> list[str]:
    """Every hash and sorted-set command that the scripts use."""
    code = "".join(_sources("", "lib", "move", "store"))
    return sorted(set(re.findall(r"'([HZ][A-Z]{3,}|EXISTS)'", code)))


class _Linker:
    def __init__(self, build: Build) -> None:
        self._build = build
        self._constants: dict[str, str | Failure] = {
            "FEATURES": build.features or "",
            "FORMAT": str(contract.FORMAT),
            "DAMAGED_MOVE": _DAMAGED_MOVE,
        }
        self._linked: dict[str, str] = {}

    def link(self, code: str, module: str = "") -> str:
        """Resolve the names in some code, and gather the definitions that it needs."""
        code = _SWITCH.sub(lambda each: str(self._has(each[0])).lower(), self._drop_unused(code))
        return _NAME.sub(lambda name: self._resolve(name[0], module), code)

    def definitions(self) -> str:
        if not self._linked:
            return ""
        assignments = (f"{name} = {code}\n" for name, code in self._linked.items())
        return f"local {', '.join(self._linked)}\n{''.join(assignments)}"

    def _has(self, switch: str) -> bool:
        (kind, name), features = switch.split("."), self._build.features
        if kind == "USES":
            return features is None or name in features.split()
        return features is not None if name == "tailored" else name in self._build.parts

    def _drop_unused(self, code: str) -> str:
        def keep_or_drop(statement: re.Match[str]) -> str:
            first_line, newline, rest = statement[0].partition("\n")
            kept = self._has(statement["name"])
            return first_line + newline + self._drop_unused(rest) if kept else ""

        return _GUARDED.sub(keep_or_drop, code)

    def _resolve(self, name: str, module: str) -> str:
        owner, dot, member = name.rpartition(".")
        if owner == "Contract":
            return _literal(getattr(contract, member))
        if owner == "Build":
            return _literal(self._constants[member])
        definition = _library(owner.lower())[name] if dot else _library(module).get(name)
        if definition is None:
            return name
        if member.isupper():
            return f"({self.link(definition.code, definition.module)})"
        local = f"{definition.module}__{member}"
        if local not in self._linked:
            self._linked[local] = ""  # it may call itself, by way of others
            self._linked[local] = self.link(definition.code, definition.module)
        return local


def _literal(value: int | str | Failure) -> str:
    if isinstance(value, int):
        return str(value)
    return f"[==[{pack_failure(value) if isinstance(value, Failure) else value}]==]"


@cache
def _library(module: str) -> dict[str, _Definition]:
    found = _DEFINITION.finditer(_read(f"lib/{module}.lua")) if module else ()
    return {
        each["function"] or each["name"]: _Definition(
            module, each["value"] or f"function{each['body']}"
        )
        for each in found
    }


def _queue_keys() -> tuple[str, ...]:
    names = set(_KEY.findall("".join(_sources("", "lib", "move", "prelude"))))
    return tuple(sorted(names - set(_KEY.findall(_read("lib/format.lua")))))


def _sources(*folders: str) -> list[str]:
    return [
        _read(f"{folder}/{each.name}".lstrip("/"))
        for folder in folders
        for each in files(__package__).joinpath("lua", folder).iterdir()
        if each.is_file()
    ]


@cache
def _read(name: str) -> str:
    """A file of lua/ without its comments. Migrations have their own folder."""
    _, found, rest = name.partition("migrations/")
    path = f"migrations/lua/{rest}" if found else f"lua/{name}"
    return _COMMENT.sub("", files(__package__).joinpath(path).read_text(encoding="utf-8"))
