"""The addresses and fields by which pages and actions name jobs."""

from __future__ import annotations

import re
from datetime import datetime
from urllib.parse import urlencode

from starlette.datastructures import QueryParams

from asyncqueue.api.queue import Filters
from asyncqueue.errors import ConfigurationError
from asyncqueue.operations import parsing
from asyncqueue.values.model import STATES, State

FILTERS = ("task", "group", "sequence", "where", "error")
_OWN_PAGE = re.compile(r"\./[a-z]*(\?[!-~]*)?")


def link(page: str, **query: object) -> str:
    given = {key: value for key, value in query.items() if value is not None}
    return f"./{page}?{urlencode(given)}" if given else f"./{page}"


def back(query: QueryParams) -> str:
    """The page that an action's address says it came from, if that is one of the dashboard's."""
    page = query.get("back", "")
    return page if _OWN_PAGE.fullmatch(page) else link("")


def shown_at(fields: QueryParams) -> datetime:
    """When the page that had this form read its jobs."""
    return parsing.moment("before", fields.get("before", ""))


def known_state(text: str) -> State:
    for state in STATES:
        if state == text:
            return state
    raise ConfigurationError(f"unknown state; there are {', '.join(STATES)}")


def read_states(fields: QueryParams) -> tuple[State, ...]:
    return tuple(dict.fromkeys(map(known_state, fields.getlist("state") or [""])))


def filter_texts(fields: QueryParams) -> dict[str, str]:
    """The filter's fields that are filled in."""
    return {name: fields[name] for name in FILTERS if fields.get(name)}


def read_filters(texts: dict[str, str]) -> Filters:
    where = texts.get("where")
    return Filters(
        task=texts.get("task"),
        group=texts.get("group"),
        sequence=texts.get("sequence"),
        where=parsing.arguments([where]) if where else None,
        error=texts.get("error"),
    )


def whole_number(fields: QueryParams, name: str) -> int | None:
    text = fields.get(name)
    if not text:
        return None
    if not (text.isascii() and text.isdecimal() and len(text) <= 12):
        raise ConfigurationError(f"{name} must be a whole number")
    return int(text)
