"""A queue's page: one state's jobs, a filter, and the question that precedes a bulk action."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from starlette.datastructures import QueryParams
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response

from asyncqueue.api.app import App
from asyncqueue.api.queue import Queue, QueueInfo
from asyncqueue.api.selector import Selector
from asyncqueue.dashboard import forms
from asyncqueue.dashboard.rendering import ROWS, Page
from asyncqueue.errors import ConfigurationError
from asyncqueue.operations import bulk, parsing, search
from asyncqueue.operations.diagnosis import Diagnosis, diagnose_queue
from asyncqueue.operations.lookup import UnknownName, entered, read_each
from asyncqueue.operations.notices import store_notices
from asyncqueue.values.model import FINISHED, State

BULK_ROUTES: dict[bulk.Verb, str] = {
    "retry": "retry-failed",
    "cancel": "cancel-all",
    "delete": "purge",
    "move": "move",
}
_SAMPLE = 200
_MOST_TELLING: tuple[State, ...] = ("failed", "waiting", "active", "scheduled", "completed")


@dataclass(frozen=True, slots=True)
class Suggestions:
    tasks: list[str]
    groups: list[str]


async def jobs(app: App, request: Request) -> Page | Response:
    query = request.query_params
    queues = await read_each(await app.queues(), Queue.info)
    if not query.get("queue") or not query.get("state"):
        return _choose_list(app, queues, query)
    state, names = forms.known_state(query["state"]), [info.name for info in queues]
    queue = app.queue(_as_known(query["queue"], names))
    diagnosis = await diagnose_queue(app, queue)
    suggestions = await _suggestions(app, queue, state, diagnosis)
    texts = await _resolve(forms.filter_texts(query), suggestions, queue, state)
    filters, cursor = forms.read_filters(texts), query.get("cursor") or None
    page = await search.find_page(queue, state, filters, cursor, ROWS)
    # An empty store still has a page for the queue that its first job will go to.
    if queue.name not in (names or [app.queue().name]):
        raise UnknownName("queue", queue.name, names)
    if "confirm" in query:
        return await _confirmation(app, queue, query, texts)
    selector = Selector(states=(state,), **filters)
    count, complete = len(page.jobs), not (cursor or page.cursor)
    if not complete:
        count, complete = await search.count_matches(app, queue, selector)
    matches = bulk.describe(selector, count)
    # What slows the whole store matters here only while this queue has jobs running.
    info = diagnosis.info
    notices = await store_notices(app, info.at) if info.counts["active"] else []
    values = {
        "notices": notices,
        "queues": queues,
        "queue": info,
        "diagnosis": diagnosis,
        "now": info.at,
        "state": state,
        "filter": texts,
        "matches": matches if complete else f"{matches} so far, in a search that stopped early",
        "shown_at": max([info.at, *(entered(job) for job in page.jobs)]),
        "suggestions": suggestions,
        "cursor": cursor,
        "page": page,
    }
    return Page("jobs", values)


async def _confirmation(app: App, queue: Queue, query: QueryParams, texts: dict[str, str]) -> Page:
    verb = next((verb for verb, route in BULK_ROUTES.items() if route == query["confirm"]), None)
    if verb is None:
        raise ConfigurationError(f"unknown action; there are {', '.join(BULK_ROUTES.values())}")
    selector = Selector(states=forms.read_states(query), **forms.read_filters(texts))
    action = await bulk.BulkAction(verb=verb, queue=queue.name, selector=selector).counted(app)
    listing = forms.link("jobs", queue=queue.name, state=query["state"], **texts)
    back = forms.link("") if query.get("from") == "overview" else listing
    return await question(app, action, texts, back)


async def question(
    app: App, action: bulk.BulkAction, texts: dict[str, str], back: str, warning: str | None = None
) -> Page:
    """The form that agrees to a counted action. `warning` is about the queue that a move names."""
    values = {
        "route": BULK_ROUTES[action.verb],
        "action": action,
        "filter": texts,
        "others": [queue.name for queue in await app.queues() if queue.name != action.queue],
        "back": back,
        "warning": warning,
    }
    return Page("confirm", values, live=False)


def _choose_list(app: App, queues: Sequence[QueueInfo], query: QueryParams) -> Response:
    """Fill in what a link leaves out with the list that most likely brought someone here."""
    name, state = query.get("queue"), query.get("state")
    candidates = [info for info in queues if not name or info.name == name]
    states = (forms.known_state(state),) if state else _MOST_TELLING
    best = next((each for each in states if any(q.counts[each] for q in candidates)), None)
    best = best or (states[0] if state else "waiting")
    if candidates:
        name = max(candidates, key=lambda info: info.counts[best]).name
    texts = forms.filter_texts(query)
    address = forms.link("jobs", queue=name or app.queue().name, state=best, **texts)
    return RedirectResponse(address, 303)


async def _suggestions(app: App, queue: Queue, state: State, diagnosis: Diagnosis) -> Suggestions:
    """They come from the store too, since a dashboard may have none of the tasks' code."""
    sample = (await queue.page(state, limit=_SAMPLE, reverse=state in FINISHED)).jobs
    tasks = {*app.tasks, *await queue.tasks(), *(job.task for job in sample)}
    groups = {*(group.name for group in diagnosis.groups), *(job.group or "" for job in sample)}
    return Suggestions(sorted(tasks - {""}), sorted(groups - {""}))


async def _resolve(
    typed: dict[str, str], known: Suggestions, queue: Queue, state: State
) -> dict[str, str]:
    """The filter with whole names, so that the list and an action on it mean the same jobs."""
    texts = {name: parsing.trim(text) for name, text in typed.items()}
    if "group" in typed:
        texts["group"] = _as_known(typed["group"], known.groups)
    if texts.get("task"):
        task = _as_known(typed["task"], known.tasks)
        texts["task"] = await search.whole_task_name(task, known.tasks, [queue], [state])
    return {name: text for name, text in texts.items() if text}


def _as_known(text: str, names: Iterable[str]) -> str:
    """A name may end in a space, but a pasted one more often does so by accident."""
    return text if text in names else parsing.trim(text)
