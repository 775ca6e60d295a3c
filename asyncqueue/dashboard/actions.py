"""The changes that the dashboard can make. Each is a POST that leads back to a page.

A page may be old, so its forms say what it showed: the jobs' state, and for a bulk action how many
there were and when. An action touches nothing beyond that.
"""

from __future__ import annotations

import re
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from urllib.parse import urlencode

from starlette.datastructures import QueryParams
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response

from asyncqueue.api.app import App, state_of
from asyncqueue.api.queue import Queue
from asyncqueue.api.selection import Selector, change_listed
from asyncqueue.dashboard import forms
from asyncqueue.errors import ConfigurationError, JobNotFound
from asyncqueue.logs import log
from asyncqueue.operations import parsing
from asyncqueue.operations.bulk import BulkAction, Verb
from asyncqueue.operations.formats import plural
from asyncqueue.operations.refusals import why_not_removed, why_not_retried
from asyncqueue.stores.contract.store import Action

REPORT_FIELDS = ("did", "n", "left")
BULK_VERBS: dict[str, Verb] = {
    "retry-failed": "retry",
    "cancel-all": "cancel",
    "purge": "delete",
    "move": "move",
}

_MAX_FORM = 1 << 20
_OWN_PAGE = re.compile(r"\./[a-z]*(\?[!-~]*)?")


@dataclass(frozen=True, slots=True)
class Done:
    changed: int = 1
    left: int = 0
    """Jobs that were asked for and stayed as they were."""


@dataclass(frozen=True, slots=True)
class Handler:
    run: Callable[[App, Queue, QueryParams], Awaitable[Done]]
    report: str
    why_left: str = "had changed in the meantime"


async def act(name: str, app: App, request: Request) -> Response:
    fields = await _fields(request)
    queue = app.queue(fields.get("queue", ""))
    done = await ACTIONS[name].run(app, queue, fields)
    log.info("dashboard action", action=name, queue=queue.name, changed=done.changed)
    back = fields.get("back", "")
    back = back if _OWN_PAGE.fullmatch(back) else forms.link("")
    outcome = {"did": name, "n": done.changed} | ({"left": done.left} if done.left else {})
    return RedirectResponse(f"{back}{'&' if '?' in back else '?'}{urlencode(outcome)}", 303)


def report(request: Request) -> str | None:
    """What the action that led to this page did. The words are ours, whatever the link says."""
    query = request.query_params
    try:
        changed, left = forms.whole_number(query, "n"), forms.whole_number(query, "left")
    except ConfigurationError:
        return None
    handler = ACTIONS.get(query.get("did", ""))
    if handler is None or changed is None:
        return None
    rest = f"{plural(left, 'job')} {handler.why_left}." if left else ""
    if not changed:
        return f"Nothing changed: {rest or 'there was no such job left.'}"
    return f"{handler.report.format(plural(changed, 'job'))} {rest}".strip()


async def _fields(request: Request) -> QueryParams:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > _MAX_FORM:
            raise HTTPException(413)
    return QueryParams(body.decode(errors="replace"))


async def _change_ticked(action: Action, app: App, queue: Queue, fields: QueryParams) -> Done:
    ids = [queue.job(id).id for id in dict.fromkeys(fields.getlist("id")) if id]
    if "state" in fields or action == "delete":
        state, client = forms.known_state(fields.get("state", "")), state_of(app).client
        changed = await change_listed(client, queue.name, action, ids, only=state)
        return Done(changed, len(ids) - changed)
    changed = 0
    for job in map(queue.job, ids):  # the previous release's pages send no state
        with suppress(JobNotFound):
            changed += await (job.retry() if action == "retry" else job.cancel())
    return Done(changed)


async def _retry_workflow(app: App, queue: Queue, fields: QueryParams) -> Done:
    job = queue.job(fields.get("id", ""))
    info = await job.info()
    if info.state != fields.get("state"):
        return Done(0, 1)
    if not await job.retry(from_step=forms.whole_number(fields, "step")):
        why = await why_not_retried(job, info)
        raise ConfigurationError(f"job {job.id!r} was not retried: {why or 'it has changed'}")
    return Done()


async def _change_matching(verb: Verb, app: App, queue: Queue, fields: QueryParams) -> Done:
    before = fields.get("before")
    selector = Selector(
        states=forms.read_states(fields) if "state" in fields or verb != "retry" else ("failed",),
        before=parsing.moment("before", before) if before else None,
        **forms.read_filters(forms.filter_texts(fields)),
    )
    to = parsing.trim(fields.get("to", "")) if verb == "move" else None
    count = forms.whole_number(fields, "count")
    action = BulkAction(verb=verb, queue=queue.name, selector=selector, to=to, count=count)
    changed = await action.run(app)
    return Done(changed, max((count or 0) - changed, sum(changed.skipped.values())))


async def _pause(app: App, queue: Queue, fields: QueryParams) -> Done:
    duration = fields.get("duration")
    await queue.pause(duration=parsing.seconds("the pause", duration) if duration else None)
    return Done()


async def _resume(app: App, queue: Queue, fields: QueryParams) -> Done:
    await queue.resume()
    return Done()


async def _remove(app: App, queue: Queue, fields: QueryParams) -> Done:
    if not await queue.remove():
        raise ConfigurationError(await why_not_removed(app, queue))
    return Done()


ACTIONS = {
    "retry": Handler(partial(_change_ticked, "retry"), "{} will run again."),
    "cancel": Handler(partial(_change_ticked, "cancel"), "Cancelled {}."),
    "delete": Handler(partial(_change_ticked, "delete"), "Deleted {}."),
    "retry-workflow": Handler(_retry_workflow, "The workflow will resume."),
    "retry-failed": Handler(partial(_change_matching, "retry"), "{} will run again."),
    "cancel-all": Handler(partial(_change_matching, "cancel"), "Cancelled {}."),
    "purge": Handler(partial(_change_matching, "delete"), "Deleted {}."),
    "move": Handler(
        partial(_change_matching, "move"),
        "Moved {}.",
        "stayed, for being active, keyed or part of a workflow, or for an id that is taken there",
    ),
    "pause": Handler(_pause, "Paused. Running jobs will finish."),
    "resume": Handler(_resume, "Resumed."),
    "remove": Handler(_remove, "Removed the queue."),
}
