"""The exchange script as it would be if limits had never been built, cut from today's source."""

import re
from contextlib import contextmanager
from functools import cache
from unittest.mock import patch

from asyncqueue.stores.redis import scripts


def _function(name):
    return rf"^local function {name}\((?s:.*?)^end$"


def _line(text):
    return rf"^.*{re.escape(text)}.*\n"


# For each file, patterns to delete, or (pattern, replacement).
CUTS = {
    "exchange.lua": [
        (r"math\.min\(earliest\(K\.expiry\), earliest\(K\.window_ends\)\)", "earliest(K.expiry)"),
        _line("reopen_groups()"),
        _line("K.throttled"),
        _line("rescan"),
    ],
    "lib/queue.lua": [r"declared, override, rescan, ", r"'declared', 'override', 'rescan', "],
    "lib/tidy.lua": [_function("reopen_groups"), _line("free_slot(")],
    "lib/locks.lua": [*map(_function, ["park", "unpark", "free_slot"]), _line("free_slot(")],
    "lib/claim.lua": [
        _line("--#include limits"),
        r"^    if group_limit (?s:.*?)^    end\n",
        (r"^    if most <= 0 then(?s:.*?)local starts = (.*)(?s:.*?)^    end$", r"    \1"),
        r" and parked < MAX_PARKED",
        (r"taken, parked = \{\}, 0", "taken = {}"),
        (r"most, group, window = (.*), string\.sub\(lane, 2\), nil", r"most = \1"),
        _line("queue_limit"),
        r"group_limit, ",
        (r"room, window, pass = math\.huge, nil, ", "pass = "),
        (r"math\.min\(count, room\)", "count"),
        _line("window:spend("),
        r" and room > #jobs",
        r"^  if open and window (?s:.*?)^  end\n",
    ],
}
_LEFT_OVER = re.compile(
    r"\b(\w*_limits?|windows?|window_ends|room|(un)?park(ed)?|throttled|running|rescan|override)\b"
)


class StaleCut(Exception):
    def __init__(self, problem):
        super().__init__(f"{problem}; bring CUTS in scripts/benchmarks/unlimited.py up to date")


def cut(name, code):
    for edit in CUTS.get(name, []):
        pattern, replacement = (edit, "") if isinstance(edit, str) else edit
        code, found = re.subn(pattern, replacement, code, flags=re.MULTILINE)
        if not found:
            raise StaleCut(f"nothing in {name} matches {pattern!r}")
    return code


@cache
def _cut_exchange():
    read = scripts._read
    with patch.object(scripts, "_read", lambda name: cut(name, read(name))):
        built = scripts.script.__wrapped__("exchange")
    if left := _LEFT_OVER.search(" ".join([built.source.decode(), *built.keys])):
        raise StaleCut(f"the cut script still mentions {left[0]!r}")
    return built


@contextmanager
def exchange_script(*, limits):
    """Meanwhile, this process's Redis stores send the shipped script, or the cut one.

    Both take the same time to switch to, since a Redis that has sat idle is slower.
    """
    shipped = scripts.script
    chosen = shipped("exchange") if limits else _cut_exchange()
    scripts.invocation.cache_clear()
    try:
        with patch.object(scripts, "script", lambda v: chosen if v == "exchange" else shipped(v)):
            yield
    finally:
        scripts.invocation.cache_clear()
