"""What a page says about the action that led to it.

The address carries only the action's name and its counts, so a link can't put words on a page.
"""

from __future__ import annotations

from dataclasses import dataclass
from urllib.parse import urlencode

from starlette.datastructures import QueryParams
from starlette.responses import RedirectResponse

from asyncqueue.dashboard import forms
from asyncqueue.errors import ConfigurationError
from asyncqueue.operations.bulk import Outcome, Verb
from asyncqueue.operations.formats import plural

FIELDS = ("did", "n", "refused", "stale")
NOT_SENT = "not-sent"

_OUT_OF_DATE = "Nothing changed: the page was out of date. This is how things are now."
_FOR_JOBS: dict[Verb, str] = {
    "retry": "{} will run again.",
    "cancel": "Cancelled {}.",
    "delete": "Deleted {}.",
    "skip": "Skipped {}.",
    "move": "Moved {}.",
}
_FOR_ONE = {
    "resume-workflow": "The workflow will resume.",
    "clean-up": "The workflow will run its clean-up, and then end.",
    "signal": "Sent the signal.",
    "pause": "Paused. Running jobs will finish.",
    "resume": "Resumed.",
    "remove": "Removed the queue.",
}


@dataclass(frozen=True, slots=True)
class Report:
    text: str
    complete: bool
    """Whether all that was asked for was done. If not, the report stays on the page."""


def redirect(page: str, did: str, outcome: Outcome) -> RedirectResponse:
    counts = {"refused": outcome.refused, "stale": outcome.stale}
    query = {"did": did, "n": outcome.changed} | {name: n for name, n in counts.items() if n}
    return RedirectResponse(f"{page}{'&' if '?' in page else '?'}{urlencode(query)}", 303)


def read(query: QueryParams) -> Report | None:
    did = query.get("did", "")
    try:
        changed, refused, stale = (forms.whole_number(query, name) or 0 for name in FIELDS[1:])
    except ConfigurationError:
        return None
    outcome = Outcome(changed, refused, stale)
    if did == NOT_SENT:
        return Report("Nothing changed: the request was interrupted, as by a login.", False)
    if did in _FOR_ONE:
        return Report(_FOR_ONE[did], True) if outcome.changed else Report(_OUT_OF_DATE, False)
    for verb, words in _FOR_JOBS.items():
        if verb == did:
            rest = " ".join(outcome.exceptions(verb))
            if not outcome.changed:
                return Report(f"Nothing changed: {rest or 'there was no such job left.'}", False)
            return Report(
                f"{words.format(plural(outcome.changed, 'job'))} {rest}".strip(), not rest
            )
    return None
