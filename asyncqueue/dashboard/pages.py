"""What each page shows. None reads more of a queue than a few pages of it."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import chain
from typing import TypeVar

from starlette.requests import Request
from starlette.responses import RedirectResponse, Response

from asyncqueue import (
    STATES,
    App,
    JobInfo,
    JobNotFound,
    JobPage,
    Queue,
    QueueInfo,
    Sample,
    State,
)
from asyncqueue.dashboard import charts, triage
from asyncqueue.dashboard.actions import known_state
from asyncqueue.dashboard.rendering import Page
from asyncqueue.operations.formats import link
from asyncqueue.values.model import FINISHED

T = TypeVar("T")

_ROWS = 50
_READS_AT_ONCE = 8
_SEARCH_STEPS = 20
"""How many reads a page filtered by task makes before it offers to go on."""
_CAUSE_SAMPLE = 200
_MOST_TELLING: tuple[State, ...] = ("failed", "waiting", "active", "scheduled", "completed")


@dataclass(frozen=True, slots=True)
class Row:
    """A queue on the overview."""

    info: QueueInfo
    samples: list[Sample]
    sparkline: dict[str, str]
    holdup: triage.Holdup | None
    cause: triage.Cause | None


async def overview(app: App, request: Request) -> Page:
    period = request.query_params.get("range", "")
    period = period if period in charts.SPANS else "hour"
    span = charts.SPANS[period]

    async def read(queue: Queue) -> Row:
        info, samples = await queue.info(), await queue.history(minutes=span.minutes)
        causes = await _causes(queue, 20) if info.counts["failed"] else []
        sparkline = charts.sparkline(charts.columns(samples, span, info.at))
        return Row(info, samples, sparkline, triage.holdup(info), next(iter(causes), None))

    rows = await _from_each(await app.queues(), read)
    now = max((row.info.at for row in rows), default=datetime.now(UTC))
    chosen = request.query_params.get("queue") or None
    samples = chain.from_iterable(row.samples for row in rows if chosen in (None, row.info.name))
    values = {
        "rows": rows,
        "now": now,
        "totals": {state: sum(row.info.counts[state] for row in rows) for state in STATES},
        "workers": len({worker.id for row in rows for worker in row.info.workers}),
        "period": period,
        "span": span,
        "chosen": chosen,
        "charts": charts.charts(charts.columns(samples, span, now), span),
    }
    return Page("overview", values)


async def jobs(app: App, request: Request) -> Page | Response:
    query = request.query_params
    queues = await _from_each(await app.queues(), Queue.info)
    if not query.get("queue") or not query.get("state"):
        return await _choose_list(app, queues, query.get("queue"), query.get("state"))
    queue, state = app.queue(query["queue"]), known_state(query["state"])
    task, cursor = query.get("task") or None, query.get("cursor") or None
    info = next((info for info in queues if info.name == queue.name), None) or await queue.info()
    sampled = state == "failed" and not task and not cursor
    values = {
        "queues": queues,
        "queue": info,
        "now": info.at,
        "holdup": triage.holdup(info),
        "state": state,
        "task": task,
        "tasks": sorted(app.tasks),
        "cursor": cursor,
        "page": await _page(queue, state, task, cursor),
        "causes": await _causes(queue, _CAUSE_SAMPLE) if sampled else [],
    }
    return Page("jobs", values)


async def job(app: App, request: Request) -> Page | Response:
    id = request.query_params.get("id", "")
    if name := request.query_params.get("queue"):
        queue = app.queue(name)
        return Page("job", {"job": await queue.job(id).info(), "now": (await queue.info()).at})
    # An id may end in a space, but a pasted one more often does so by accident.
    found = await _find(app, id)
    if not found and id.strip() not in ("", id):
        found = await _find(app, id.strip())
    if not found:
        raise JobNotFound(f"no queue has a job {id!r}; it may have been deleted or pruned")
    if len(found) == 1:
        return RedirectResponse(link("job", queue=found[0].queue, id=found[0].id), 303)
    return Page("found", {"jobs": found, "now": await _now(app)})


async def workers(app: App, request: Request) -> Page:
    return Page("workers", {"workers": await app.workers(), "now": await _now(app)})


async def schedules(app: App, request: Request) -> Page:
    text, after = request.query_params.get("match", ""), request.query_params.get("after", "")
    matching = [
        schedule
        for schedule in await app.schedules()
        if any(text.lower() in name.lower() for name in (schedule.id, schedule.task))
    ]
    rest = [schedule for schedule in matching if schedule.id > after]
    values = {
        "schedules": rest[:_ROWS],
        "total": len(matching),
        "match": text,
        "after": after,
        "more": len(rest) > _ROWS,
        "now": await _now(app),
    }
    return Page("schedules", values)


async def _choose_list(
    app: App, queues: Sequence[QueueInfo], name: str | None, state: str | None
) -> Response:
    """Fill in what a link leaves out with the list that most likely brought someone here."""
    candidates = [info for info in queues if not name or info.name == name]
    states = (known_state(state),) if state else _MOST_TELLING
    best = next((each for each in states if any(q.counts[each] for q in candidates)), None)
    best = best or (states[0] if state else "waiting")
    if candidates:
        name = max(candidates, key=lambda info: info.counts[best]).name
    return RedirectResponse(link("jobs", queue=name or app.queue().name, state=best), 303)


async def _page(queue: Queue, state: State, task: str | None, cursor: str | None) -> JobPage:
    found: list[JobInfo] = []
    for _ in range(_SEARCH_STEPS):
        page = await queue.page(
            state,
            task=task,
            cursor=cursor,
            limit=_ROWS - len(found),
            reverse=state in FINISHED,
        )
        found += page.jobs
        if (cursor := page.cursor) is None or len(found) >= _ROWS:
            break
    return JobPage(jobs=tuple(found), cursor=cursor)


async def _causes(queue: Queue, sample: int) -> list[triage.Cause]:
    return triage.causes((await queue.page("failed", limit=sample, reverse=True)).jobs)


async def _find(app: App, id: str) -> list[JobInfo]:
    async def look(queue: Queue) -> JobInfo | None:
        try:
            return await queue.job(id).info()
        except JobNotFound:
            return None

    return [job for job in await _from_each(await app.queues(), look) if job]


async def _now(app: App) -> datetime:
    """The store's time, so that this machine's clock can't make a job look late."""
    return (await app.queue().info()).at


async def _from_each(queues: Sequence[Queue], read: Callable[[Queue], Awaitable[T]]) -> list[T]:
    results: list[T] = []
    for start in range(0, len(queues), _READS_AT_ONCE):
        results += await asyncio.gather(*map(read, queues[start : start + _READS_AT_ONCE]))
    return results
