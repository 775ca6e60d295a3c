"""The changes that the dashboard can make. Each is a POST that leads back to a page."""

from __future__ import annotations

import re
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from urllib.parse import parse_qs

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response

from asyncqueue import STATES, App, ConfigurationError, JobNotFound, Queue, State
from asyncqueue.logs import log
from asyncqueue.operations.formats import link, plural

_MAX_FORM = 1 << 20
_OWN_PAGE = re.compile(r"\./[a-z]*(\?[!-~]*)?")


@dataclass(frozen=True, slots=True)
class Form:
    queue: Queue
    ids: list[str]
    state: State | None
    """The state in which the page showed the jobs."""
    task: str | None


async def act(name: str, app: App, request: Request) -> Response:
    fields = await _fields(request)
    one = {key: values[0] for key, values in fields.items()}
    form = Form(
        app.queue(one.get("queue", "")),
        fields.get("id", []),
        known_state(one["state"]) if "state" in one else None,
        one.get("task"),
    )
    count = await ACTIONS[name][0](form)
    log.info("dashboard action", action=name, queue=form.queue.name, changed=count)
    back = one.get("back", "")
    back = back if _OWN_PAGE.fullmatch(back) else link("")
    return RedirectResponse(f"{back}{'&' if '?' in back else '?'}did={name}&n={count}", 303)


def report(request: Request) -> str | None:
    """What the action that led to this page did. The words are ours, whatever the link says."""
    name, count = request.query_params.get("did", ""), request.query_params.get("n", "")
    if name not in ACTIONS or not re.fullmatch(r"[0-9]{1,12}", count):
        return None
    if int(count) == 0:
        return "Nothing changed: there was no such job left."
    return ACTIONS[name][1].format(plural(int(count), "job"))


def known_state(text: str) -> State:
    for state in STATES:
        if state == text:
            return state
    raise ConfigurationError(f"unknown state; there are {', '.join(STATES)}")


async def _fields(request: Request) -> dict[str, list[str]]:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > _MAX_FORM:
            raise HTTPException(413)
    return parse_qs(body.decode(errors="replace"))


async def _each(form: Form, change: Callable[[str], Awaitable[bool]]) -> int:
    changed = 0
    for id in form.ids:
        with suppress(JobNotFound):
            changed += await change(id)
    return changed


async def _retry(form: Form) -> int:
    return await _each(form, lambda id: form.queue.job(id).retry())


async def _cancel(form: Form) -> int:
    return await _each(form, lambda id: form.queue.job(id).cancel())


async def _delete(form: Form) -> int:
    async def delete(id: str) -> bool:
        # The page may be old: a dead letter that someone has since replayed is live work again.
        job = form.queue.job(id)
        return (await job.info()).state == form.state and await job.delete()

    return await _each(form, delete)


async def _retry_failed(form: Form) -> int:
    return await form.queue.retry_failed(task=form.task)


async def _purge(form: Form) -> int:
    return await form.queue.purge(known_state(form.state or ""), task=form.task)


async def _pause(form: Form) -> int:
    await form.queue.pause()
    return 1


async def _resume(form: Form) -> int:
    await form.queue.resume()
    return 1


ACTIONS: dict[str, tuple[Callable[[Form], Awaitable[int]], str]] = {
    "retry": (_retry, "{} will run again."),
    "cancel": (_cancel, "Cancelled {}."),
    "delete": (_delete, "Deleted {}."),
    "retry-failed": (_retry_failed, "{} will run again."),
    "purge": (_purge, "Deleted {}."),
    "pause": (_pause, "Paused. Running jobs will finish."),
    "resume": (_resume, "Resumed."),
}
