"""The ends of a job's streams, for a page that has none of the job's code."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from asyncqueue.api.job import Job
from asyncqueue.api.stream import Stream
from asyncqueue.operations import formats
from asyncqueue.operations.lookup import read_each

_ITEMS = 500
_CHARACTERS = 20_000
_ITEM_CHARACTERS = 2000


@dataclass(frozen=True, slots=True)
class StreamEnd:
    name: str
    text: str
    whole: bool
    """False if it may have earlier items."""


async def read_ends(job: Job[Any], names: Sequence[str]) -> list[StreamEnd]:
    async def read(name: str) -> StreamEnd:
        items = await Stream[Any](name).tail(job, _ITEMS)
        text = as_text(items)
        return StreamEnd(name, text[-_CHARACTERS:], len(items) < _ITEMS and not text[_CHARACTERS:])

    return await read_each(names, read)


def as_text(items: Sequence[Any]) -> str:
    """Pieces of text that bring their own spaces, as a model's tokens do, run on. Any other items
    get a line each."""
    if all(isinstance(item, str) for item in items):
        runs_on = any(item != item.strip() for item in items)
        return ("" if runs_on else "\n").join(items)
    return "\n".join(formats.data(item, _ITEM_CHARACTERS, None) for item in items)
