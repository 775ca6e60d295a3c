"""A queue's page: one state's jobs, a filter, and the question that precedes a bulk action."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from starlette.datastructures import QueryParams
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response

from asyncqueue.api.app import App, state_of
from asyncqueue.api.queue import Filters, Queue, QueueInfo
from asyncqueue.api.selection import Selection, Selector
from asyncqueue.dashboard import forms
from asyncqueue.dashboard.actions import BULK_VERBS
from asyncqueue.dashboard.rendering import ROWS, Page
from asyncqueue.errors import ConfigurationError
from asyncqueue.operations import bulk, parsing
from asyncqueue.operations.diagnosis import Diagnosis, diagnose_queue
from asyncqueue.operations.lookup import UnknownName, read_each
from asyncqueue.operations.notices import store_notices
from asyncqueue.stores.contract.store import BATCH
from asyncqueue.values.model import FINISHED, JobInfo, JobPage, State

_SAMPLE = 200
_SEARCH_STEPS = 20
"""How many reads a filtered page makes before it offers to go on."""
_COUNTED_PAGES = 10
"""A page that refreshes itself counts the matches among this many batches, and no more."""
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
    diagnosis = await diagnose_queue(queue, sample=_SAMPLE)
    suggestions = await _suggestions(app, queue, state, diagnosis)
    texts = _resolve(forms.filter_texts(query), suggestions)
    filters, cursor = forms.read_filters(texts), query.get("cursor") or None
    page = await _page(queue, state, filters, cursor)
    # An empty store still has a page for the queue that its first job will go to.
    if queue.name not in (names or [app.queue().name]):
        raise UnknownName("queue", queue.name, names)
    if "confirm" in query:
        return await _confirmation(app, queue, query, texts, names)
    selector = Selector(states=(state,), **filters)
    selection = Selection(state_of(app).client, queue.name, selector)
    count = await selection.count(most_pages=_COUNTED_PAGES)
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
        "matches": ("" if count.complete else "at least ") + bulk.describe(selector, count.jobs),
        "suggestions": suggestions,
        "cursor": cursor,
        "page": page,
    }
    return Page("jobs", values)


async def _confirmation(
    app: App, queue: Queue, query: QueryParams, texts: dict[str, str], queues: Sequence[str]
) -> Page:
    route = query["confirm"]
    if route not in BULK_VERBS:
        raise ConfigurationError(f"unknown action; there are {', '.join(BULK_VERBS)}")
    selector = Selector(states=forms.read_states(query), **forms.read_filters(texts))
    action = bulk.BulkAction(verb=BULK_VERBS[route], queue=queue.name, selector=selector)
    listing = forms.link("jobs", queue=queue.name, state=query["state"], **texts)
    values = {
        "route": route,
        "action": await action.counted(app),
        "filter": texts,
        "others": [name for name in queues if name != queue.name],
        "back": forms.link("") if query.get("from") == "overview" else listing,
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


def _resolve(typed: dict[str, str], known: Suggestions) -> dict[str, str]:
    """The filter with whole names, so that the list and an action on it mean the same jobs."""
    texts = {name: parsing.trim(text) for name, text in typed.items()}
    if "group" in typed:
        texts["group"] = _as_known(typed["group"], known.groups)
    if "task" in typed:
        task = _as_known(typed["task"], known.tasks)
        names = parsing.full_names(task, known.tasks) or [task]
        if len(names) > 1:
            raise ConfigurationError(f"{task!r} may be {' or '.join(names)}; give the whole name")
        texts["task"] = names[0]
    return {name: text for name, text in texts.items() if text}


def _as_known(text: str, names: Iterable[str]) -> str:
    """A name may end in a space, but a pasted one more often does so by accident."""
    return text if text in names else parsing.trim(text)


async def _page(queue: Queue, state: State, filters: Filters, cursor: str | None) -> JobPage:
    found: list[JobInfo] = []
    limit = ROWS
    for _ in range(_SEARCH_STEPS):
        page = await queue.page(
            state, cursor=cursor, limit=limit, reverse=state in FINISHED, **filters
        )
        found += page.jobs
        if (cursor := page.cursor) is None or len(found) >= ROWS:
            break
        # A store applies the limit before these two filters, so a rare match needs long reads.
        sparse = not page.jobs and (filters.get("where") or filters.get("error"))
        limit = BATCH if sparse else ROWS - len(found)
    return JobPage(jobs=tuple(found), cursor=cursor)
