"""The changes that the dashboard can make. Each is a POST that leads back to a page.

A page may be old, so its forms say what it showed: the jobs' state, when it read them, and for a
bulk action how many there were. An action touches nothing beyond that.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial

from starlette.datastructures import QueryParams
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from asyncqueue.api.app import App
from asyncqueue.api.queue import Queue
from asyncqueue.api.selector import Selector
from asyncqueue.dashboard import forms, listing, reports, workflows
from asyncqueue.dashboard.rendering import Page
from asyncqueue.durable.control.reading import WorkflowInfo
from asyncqueue.errors import ConfigurationError, InvalidArguments
from asyncqueue.logs import log
from asyncqueue.operations import parsing, signals
from asyncqueue.operations.bulk import BulkAction, Outcome, Verb, change_shown
from asyncqueue.operations.lookup import why_unserved
from asyncqueue.operations.refusals import why_not_removed
from asyncqueue.operations.workflows import is_cleaning_up, read_workflow, retry_from
from asyncqueue.stores.contract.changes import Action
from asyncqueue.values.model import JobInfo

_MAX_FORM = 1 << 20


@dataclass(frozen=True, slots=True)
class Form:
    app: App
    queue: Queue
    fields: QueryParams
    back: str


Answer = tuple[str, Outcome] | Page
"""The name of a report and its counts; or the form again, with something to mend or confirm."""


async def act(name: str, app: App, request: Request) -> Page | Response:
    back = forms.back(request.query_params)
    if request.method != "POST":  # as after a login page, which sends people on with a GET
        return reports.redirect(back, reports.NOT_SENT, Outcome(0))
    fields = await _fields(request)
    form = Form(app, app.queue(fields.get("queue", "")), fields, back)
    answer = await ACTIONS[name](form)
    if isinstance(answer, Page):
        return answer
    did, outcome = answer
    log.info("dashboard action", action=name, queue=form.queue.name, changed=outcome.changed)
    return reports.redirect(back, did, outcome)


async def _fields(request: Request) -> QueryParams:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > _MAX_FORM:
            raise HTTPException(413)
    return QueryParams(body.decode(errors="replace"))


async def _change_ticked(action: Action, form: Form) -> tuple[str, Outcome]:
    ids = [form.queue.job(id).id for id in dict.fromkeys(form.fields.getlist("id")) if id]
    state, at = forms.known_state(form.fields.get("state", "")), forms.shown_at(form.fields)
    return action, await change_shown(form.app, form.queue.name, action, ids, state=state, at=at)


async def _change_matching(verb: Verb, form: Form) -> Answer:
    fields, texts = form.fields, forms.filter_texts(form.fields)
    selector = Selector(
        states=forms.read_states(fields), before=forms.shown_at(fields), **forms.read_filters(texts)
    )
    to = form.app.queue(parsing.trim(fields.get("to", ""))).name if verb == "move" else None
    count = forms.whole_number(fields, "count") or 0
    action = BulkAction(verb=verb, queue=form.queue.name, selector=selector, to=to, count=count)
    if to and fields.get("unserved") != to and (warning := await why_unserved(form.app, to)):
        return await listing.question(form.app, action, texts, form.back, warning)
    return verb, await action.run(form.app)


async def _pause(form: Form) -> Answer:
    duration = form.fields.get("duration")
    await form.queue.pause(duration=parsing.seconds("the pause", duration) if duration else None)
    return "pause", Outcome(1)


async def _resume(form: Form) -> Answer:
    await form.queue.resume()
    return "resume", Outcome(1)


async def _remove(form: Form) -> Answer:
    if not await form.queue.remove():
        raise ConfigurationError(await why_not_removed(form.app, form.queue))
    return "remove", Outcome(1)


async def _retry_workflow(form: Form) -> Answer:
    job, workflow = await _workflow(form)
    number, done = forms.whole_number(form.fields, "step"), Outcome(0)
    shown = form.fields.get("state"), forms.whole_number(form.fields, "version")
    if workflow and (job.state, workflow.version) == shown:
        if number:
            done = Outcome(int(await retry_from(form.app, job, number, workflow.version)))
        else:
            _, done = await _change_ticked("retry", form)
    return "resume-workflow", done


async def _cancel_workflow(form: Form) -> Answer:
    """A workflow goes from state to state all the time, so any unfinished one will do."""
    handle, force = form.queue.job(form.fields.get("id", "")), "force" in form.fields
    same = (await handle.info()).enqueued_at <= forms.shown_at(form.fields)
    if not (same and await handle.cancel(force=force)):
        return "cancel", Outcome(0, stale=1)
    return "clean-up" if await is_cleaning_up(handle) else "cancel", Outcome(1)


async def _signal(form: Form) -> Answer:
    job, workflow = await _workflow(form)
    fields, name = form.fields, form.fields.get("signal", "")
    awaited = signals.find_awaited(workflow, name)
    if not (workflow and awaited and signals.awaited_since(workflow, name, forms.shown_at(fields))):
        return "signal", Outcome(0)
    try:
        value, once = fields.get("value", ""), fields.get("once")
        sent = await signals.send_typed(form.app, job, name, value, awaited, once)
    except InvalidArguments as error:
        return workflows.signal_form(job, workflow, fields, str(error))
    return "signal", Outcome(int(sent))


async def _workflow(form: Form) -> tuple[JobInfo, WorkflowInfo | None]:
    job = await form.queue.job(form.fields.get("id", "")).info()
    return job, await read_workflow(form.app, job)


ACTIONS: dict[str, Callable[[Form], Awaitable[Answer]]] = {
    "retry": partial(_change_ticked, "retry"),
    "cancel": partial(_change_ticked, "cancel"),
    "skip": partial(_change_ticked, "skip"),
    "delete": partial(_change_ticked, "delete"),
    **{route: partial(_change_matching, verb) for verb, route in listing.BULK_ROUTES.items()},
    "retry-workflow": _retry_workflow,
    "cancel-workflow": _cancel_workflow,
    "signal": _signal,
    "pause": _pause,
    "resume": _resume,
    "remove": _remove,
}
