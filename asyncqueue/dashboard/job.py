"""A job's page."""

from __future__ import annotations

from contextlib import suppress

from starlette.requests import Request
from starlette.responses import RedirectResponse, Response

from asyncqueue.api.app import App
from asyncqueue.dashboard import forms, workflows
from asyncqueue.dashboard.rendering import Page
from asyncqueue.errors import JobNotFound
from asyncqueue.operations.lookup import entered, find_job, store_time
from asyncqueue.operations.streams import read_ends
from asyncqueue.operations.workflows import divergence, read_workflow
from asyncqueue.values.model import JobInfo

_STREAMS = 5
"""How many streams are shown at once. The others are a link away."""


async def job(app: App, request: Request) -> Page | Response:
    query = request.query_params
    id, name = query.get("id", ""), query.get("queue")
    found = await _find(app, name, id)
    if len(found) > 1:
        return Page("found", {"jobs": found, "now": await store_time(app)})
    (info,) = found
    if (info.queue, info.id) != (name, id):
        was = name if name and name != info.queue else None
        return RedirectResponse(forms.link("job", queue=info.queue, id=info.id, was=was), 303)
    workflow = await read_workflow(app, info)
    if "confirm" in query:
        return workflows.question(info, workflow, query)
    now, queue = await store_time(app), app.queue(info.queue)
    names = await queue.job(info.id).streams()
    shown = [name for name in names if name == query.get("stream")] or names[-_STREAMS:]
    values = {
        "job": info,
        "now": now,
        "entered": entered(info),
        "elsewhere": "was" in query,
        "sequence": info.blocks_sequence and info.sequence and await queue.sequence(info.sequence),
        "streams": await read_ends(queue.job(info.id), shown),
        "other_streams": [name for name in names if name not in shown],
        "workflow": workflow,
        "divergence": divergence(info),
        "steps": workflow and await workflows.steps_shown(app, info, workflow, query, now),
    }
    return Page("job", values)


async def _find(app: App, queue: str | None, id: str) -> list[JobInfo]:
    """A link names the queue that its job was in, and the job may have been moved since."""
    if queue:
        with suppress(JobNotFound):
            return await find_job([app.queue(queue)], id)
    return await find_job(await app.queues() or [app.queue(queue or "default")], id)
