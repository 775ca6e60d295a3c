"""From a page's data to its HTML."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response

from asyncqueue import STATES
from asyncqueue.dashboard import actions
from asyncqueue.operations import formats

STATIC = Path(__file__).with_name("static")


@dataclass(frozen=True, slots=True)
class Page:
    template: str
    values: dict[str, Any]
    status: int = 200


class Renderer:
    def __init__(self, *, read_only: bool) -> None:
        self._templates = Environment(
            loader=FileSystemLoader(Path(__file__).with_name("templates")),
            autoescape=True,
            undefined=StrictUndefined,
            auto_reload=False,
            trim_blocks=True,
            lstrip_blocks=True,
        )
        self._templates.filters.update(formats.FILTERS)
        self._templates.globals.update(link=formats.link, STATES=STATES, writable=not read_only)

    def render(self, request: Request, page: Page) -> Response:
        query = [item for item in request.query_params.multi_items() if item[0] not in ("did", "n")]
        here = formats.link(request.scope["path"].rpartition("/")[2])
        html = self._templates.get_template(f"{page.template}.html").render(
            page.values,
            section=page.template,
            here=f"{here}?{urlencode(query)}" if query else here,
            live=request.method == "GET" and page.status in (200, 503),
            report=actions.report(request),
        )
        return HTMLResponse(html.encode(errors="replace"), page.status)
