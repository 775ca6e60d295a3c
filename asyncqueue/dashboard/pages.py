"""What each page shows, but for a queue's. None reads more of a queue than a few pages of it."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import chain

from starlette.requests import Request
from starlette.responses import RedirectResponse, Response

from asyncqueue.api.app import App
from asyncqueue.api.queue import Queue
from asyncqueue.dashboard import charts, forms
from asyncqueue.dashboard.rendering import ROWS, Page
from asyncqueue.operations.diagnosis import Diagnosis, Problem, diagnose_queue
from asyncqueue.operations.lookup import UnknownName, choose_queues, read_each, store_time
from asyncqueue.operations.notices import store_notices
from asyncqueue.operations.tasks import all_task_figures, task_figures
from asyncqueue.values.model import STATES, Sample

_ALERTS = 10


@dataclass(frozen=True, slots=True)
class Row:
    """A queue on the overview."""

    diagnosis: Diagnosis
    samples: list[Sample]
    sparkline: dict[str, str]


@dataclass(frozen=True, slots=True)
class Alert:
    diagnosis: Diagnosis
    problem: Problem


async def overview(app: App, request: Request) -> Page:
    span = _span(request)

    async def read(queue: Queue) -> Row:
        diagnosis = await diagnose_queue(app, queue, thorough=False)
        samples = await queue.history(minutes=span.minutes)
        columns = charts.columns(samples, span, diagnosis.info.at)
        return Row(diagnosis, samples, charts.sparkline(columns))

    rows = await read_each(await app.queues(), read)
    queues = [row.diagnosis.info for row in rows]
    now = max((queue.at for queue in queues), default=datetime.now(UTC))
    chosen = await _chosen_queue(app, request)
    charted = (row.samples for row in rows if chosen in (None, row.diagnosis.info.name))
    alerts = _alerts(row.diagnosis for row in rows)
    # Only the alerts that are shown name an error, and only those are worth the longer read.
    blaming = {alert.diagnosis.info.name for alert in alerts[:_ALERTS] if alert.problem.causes}
    thorough = {name: await diagnose_queue(app, app.queue(name)) for name in blaming}
    alerts = _alerts(thorough.get(row.diagnosis.info.name, row.diagnosis) for row in rows)
    values = {
        "rows": rows,
        "alerts": alerts[:_ALERTS],
        "more_alerts": len(alerts) > _ALERTS,
        "notices": await store_notices(app, now),
        "now": now,
        "totals": {state: sum(queue.counts[state] for queue in queues) for state in STATES},
        "suspended": sum(queue.suspended for queue in queues),
        "workers": len({worker.id for queue in queues for worker in queue.workers}),
        "span": span,
        "chosen": chosen,
        "charts": charts.charts(charts.columns(chain.from_iterable(charted), span, now), span),
    }
    return Page("overview", values)


async def tasks(app: App, request: Request) -> Page:
    span, now, chosen = _span(request), await store_time(app), await _chosen_queue(app, request)
    queues = [app.queue(chosen)] if chosen else await app.queues()
    figures = await all_task_figures(queues, span.minutes, now)
    rows = [(each, charts.run_times(charts.columns(each.samples, span, now))) for each in figures]
    return Page("tasks", {"rows": rows, "span": span, "chosen": chosen, "now": now})


async def task(app: App, request: Request) -> Page | Response:
    name, chosen = request.query_params.get("name", ""), await _chosen_queue(app, request)
    span, now = _span(request), await store_time(app)
    if chosen is None:
        queues = await app.queues()
        names = await read_each(queues, Queue.tasks)
        homes = [queue.name for queue, each in zip(queues, names, strict=True) if name in each]
        homes += [app.tasks[name].queue] if name in app.tasks else []
        if not homes:
            raise UnknownName("task", name, list({*app.tasks, *chain.from_iterable(names)}))
        return RedirectResponse(forms.link("task", queue=homes[0], name=name, range=span.name), 303)
    figures = await task_figures(app.queue(chosen), name, span.minutes, now)
    shown = charts.task_charts(charts.columns(figures.samples, span, now), span)
    return Page("task", {"figures": figures, "charts": shown, "span": span, "now": now})


async def workers(app: App, request: Request) -> Page:
    return Page("workers", {"workers": await app.workers(), "now": await store_time(app)})


async def schedules(app: App, request: Request) -> Page:
    text, after = request.query_params.get("match", ""), request.query_params.get("after", "")
    matching = [
        schedule
        for schedule in await app.schedules()
        if any(text.lower() in name.lower() for name in (schedule.id, schedule.task))
    ]
    rest = [schedule for schedule in matching if schedule.id > after]
    values = {
        "schedules": rest[:ROWS],
        "total": len(matching),
        "failing": sum(schedule.error is not None for schedule in matching),
        "match": text,
        "after": after,
        "more": len(rest) > ROWS,
        "now": await store_time(app),
    }
    return Page("schedules", values)


def _alerts(diagnoses: Iterable[Diagnosis]) -> list[Alert]:
    alerts = (
        Alert(diagnosis, problem)
        for diagnosis in diagnoses
        for problem in diagnosis.problems
        if problem.level != "note"
    )
    return sorted(alerts, key=_urgency)


def _urgency(alert: Alert) -> tuple[bool, bool, int]:
    """What stops a queue comes before its dead letters, and a large number before a small one."""
    problem = alert.problem
    count = alert.diagnosis.info.counts[problem.state]
    return problem.state == "failed", problem.level != "error", -count


def _span(request: Request) -> charts.Span:
    return charts.SPANS.get(request.query_params.get("range", ""), charts.SPANS["hour"])


async def _chosen_queue(app: App, request: Request) -> str | None:
    name = request.query_params.get("queue")
    return (await choose_queues(app, [name]))[0].name if name else None
