"""What an attempt starts with, so that nothing passes from one job to the next."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from contextlib import suppress
from contextvars import Context, copy_context
from typing import Any

from structlog.contextvars import bind_contextvars

from asyncqueue.api.definition import TaskDefinition
from asyncqueue.values.meta import Meta
from asyncqueue.worker.attempt import Attempt, LockedJob

# structlog's own context variables. Setting them directly takes a fifth of bind_contextvars' time.
_ID, _ATTEMPT = (t.var for t in Context().run(bind_contextvars, job_id=0, attempt=0).values())


class StartingContexts:
    """For each task of one queue, the worker's context variables and the task's log fields.

    Copying a context is cheaper than setting a variable, so these hold what most attempts share.
    """

    def __init__(self, queue: str) -> None:
        self._queue = queue
        self._worker = copy_context()
        self._by_task: dict[TaskDefinition | None, Context] = {}

    def copy_for(self, task: TaskDefinition | None) -> Context:
        context = self._by_task.get(task)
        if context is None:
            context = self._by_task[task] = self._worker.copy()
            name = task.name if task else ""
            context.run(bind_contextvars, task=name, queue=self._queue, attempt=1)
        if "sentry_sdk" in sys.modules:
            return separate(context.copy(), keep_breadcrumbs=False)
        return context.copy()


def separate(context: Context, *, keep_breadcrumbs: bool = True) -> Context:
    """Give a copied context its own Sentry scopes. They are mutable, so a copy would share them."""
    if sentry := sys.modules.get("sentry_sdk"):
        with suppress(Exception):  # no version of Sentry may stop a job
            context.run(_fork_scopes, sentry.Scope, keep_breadcrumbs)
    return context


def _fork_scopes(scopes: Any, keep_breadcrumbs: bool) -> None:
    scopes.set_current_scope(scopes.get_current_scope().fork())
    scopes.set_isolation_scope(isolation := scopes.get_isolation_scope().fork())
    if not keep_breadcrumbs:  # the worker's own lines name other jobs
        isolation.clear_breadcrumbs()


def name_job(attempt: Attempt) -> None:
    """Name the job in every line that is logged in the current context."""
    job = attempt.jobs[0].claimed
    _ID.set(job.id)
    if job.attempt != 1 and attempt.step is None:
        _ATTEMPT.set(job.attempt)
    if attempt.context.settings.log_headers:
        bind_contextvars(**attempt.context.settings.logged_headers(attempt.meta))


def shared_meta(items: Sequence[LockedJob]) -> Meta:
    """A batch's facts: the headers that all its items have, and the longest of their timeouts."""
    first, task = items[0], items[0].task
    assert task is not None
    if len(items) == 1:
        return first.meta
    facts, headers = first.meta.copy(), first.meta.get("headers", {}).items()
    facts.pop("headers", None)
    facts.pop("timeout", None)
    if shared := {
        name: value
        for name, value in headers
        if all(item.meta.get("headers", {}).get(name) == value for item in items)
    }:
        facts["headers"] = shared
    timeouts = [item.meta.get("timeout") or task.timeout or 0 for item in items]
    if all(timeouts):
        facts["timeout"] = max(timeouts)
    # So that `step_key` is the same only for a batch of the very same items.
    facts["nonce"] = " ".join(item.claimed.id + item.meta.get("nonce", "") for item in items)
    return facts
