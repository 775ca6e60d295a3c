"""What the processes write down in one shared file, outside the store. Times are Unix seconds."""

import os
from collections import defaultdict
from functools import cache
from typing import NamedTuple

from pydantic_core import from_json, to_json

FILE = "records.jsonl"
"""In the run's folder, which is every process's working directory."""


class Spawned(NamedTuple):
    target: str
    pid: int


class Ended(NamedTuple):
    """The process was killed, told to stop, or frozen or cut off for good."""

    pid: int
    at: float


class Hindered(NamedTuple):
    """A fault kept this target from the store or, if the target is the store, everyone."""

    target: str
    began: float
    ended: float


class Poisoned(NamedTuple):
    """A job is about to crash or hang this worker."""

    job: str
    pid: int
    at: float


class Acknowledged(NamedTuple):
    numbers: list[int]


class Started(NamedTuple):
    job: str
    token: str
    pid: int
    claimed: float
    retries: bool = False
    """The handler is going to fail on purpose, or may suspend."""
    began: float = 0
    """When the handler was called."""


class Settled(NamedTuple):
    """The store accepted this outcome or, if it is "lost", never will."""

    job: str
    token: str
    outcome: str


class Occupied(NamedTuple):
    """A handler ran for this span, under something that limits how many may at once."""

    scope: str
    job: str
    token: str
    began: float
    ended: float


class Triggered(NamedTuple):
    key: str
    job: str
    sent: float


class Acquired(NamedTuple):
    """A handler got a share of the limiter between `asked` and `got`, and held it until `ended`."""

    pid: int
    asked: float
    got: float
    ended: float


class StepRan(NamedTuple):
    workflow: str
    step: str
    claimed: float


class StepReturned(NamedTuple):
    """A later step was given this value of a step or a race, so that was recorded by then."""

    workflow: str
    step: str
    value: str
    at: float


class ChildRan(NamedTuple):
    workflow: str
    part: int
    job: str


class Posting(NamedTuple):
    entry: int
    claimed: float


class Posted(NamedTuple):
    """On a store with no table, an entry's handler ran for this span."""

    entry: int
    job: str
    token: str
    began: float
    ended: float


class Heard(NamedTuple):
    """What a reader had when the job's stream ended."""

    job: str
    text: list[str]


def write(record, path=FILE):
    # One unbuffered write in append mode: lines don't interleave, and `kill -9` loses none.
    os.write(_descriptor(path), to_json([type(record).__name__, *record]) + b"\n")


@cache
def _descriptor(path):
    return os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o644)


def read(path):
    """The records of each type, in the order written."""
    found = defaultdict(list)
    with open(path, "rb") as file:
        for line in file:
            name, *values = from_json(line)
            kind = globals()[name]
            found[kind].append(kind(*values))
    return found
