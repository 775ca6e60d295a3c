"""From a page's data to its HTML."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import datetime
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response

from asyncqueue.dashboard import forms, reports
from asyncqueue.operations import formats, workflows
from asyncqueue.values.model import CRASHED

STATIC = Path(__file__).with_name("static")
ROWS = 50

_TONES = {"error": "bad", "warning": "warn", "note": "quiet", "ok": "good"}
_TOKEN = re.compile(
    r'(?P<key>"(?:[^"\\]|\\.)*+"(?=:))|(?P<text>"(?:[^"\\]|\\.)*+"?)|(?P<value>[\w.+-]+)|[^"\w.+-]+'
)


@dataclass(frozen=True, slots=True)
class Page:
    template: str
    values: dict[str, Any]
    status: int = 200
    live: bool = True
    """Whether the browser keeps it up to date."""


def tokens(text: str) -> Iterator[tuple[str | None, str]]:
    """JSON in pieces, each with the kind that it is coloured as."""
    return ((match.lastgroup, match[0]) for match in _TOKEN.finditer(text))


def clock(moment: datetime, now: datetime) -> str:
    """The exact time, without the date if that is today's."""
    return f"{moment:%H:%M:%S} UTC" if moment.date() == now.date() else formats.timestamp(moment)


def sentence(message: str) -> str:
    return f"{message[:1].upper()}{message[1:]}".removesuffix(".") + "."


_FILTERS: list[Callable[..., object]] = [
    *(formats.awaited, formats.clip, formats.compact, formats.cron, formats.data),
    *(formats.duration, formats.limit, formats.number, formats.percent, formats.plural),
    *(formats.first_line, formats.relative, formats.timestamp, clock, sentence, tokens),
    workflows.repetition,
]


@cache
def _templates(*, read_only: bool) -> Environment:
    templates = Environment(
        loader=FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        undefined=StrictUndefined,
        auto_reload=False,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters.update({each.__name__: each for each in _FILTERS})
    templates.globals["REWINDABLE"] = workflows.REWINDABLE
    templates.globals.update(link=forms.link, TONES=_TONES, CRASHED=CRASHED, writable=not read_only)
    return templates


class Renderer:
    def __init__(self, *, read_only: bool) -> None:
        self._templates = _templates(read_only=read_only)

    def render(self, request: Request, page: Page) -> Response:
        given = request.query_params.multi_items()
        query = [(name, value) for name, value in given if name not in reports.FIELDS]
        here = forms.link(request.scope["path"].rpartition("/")[2])
        html = self._templates.get_template(f"{page.template}.html").render(
            page.values,
            section=page.template,
            here=f"{here}?{urlencode(query)}" if query else here,
            live=page.live and request.method == "GET" and page.status in (200, 503),
            report=reports.read(request.query_params),
        )
        return HTMLResponse(html.encode(errors="replace"), page.status)
