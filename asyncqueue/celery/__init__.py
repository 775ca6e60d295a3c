"""Celery's API on asyncqueue, for programs that change only their imports.

What isn't supported is refused by name, with `exceptions.Unsupported`. See docs/migrating.md.
"""

from asyncqueue.celery import exceptions, schedules, signals, states
from asyncqueue.celery.app import Celery, current_app, shared_task
from asyncqueue.celery.canvas import Signature, chain, chord, group, signature
from asyncqueue.celery.request import current_task
from asyncqueue.celery.result import AsyncResult, GroupResult
from asyncqueue.celery.schedules import crontab
from asyncqueue.celery.sending import uuid
from asyncqueue.celery.task import Task
from asyncqueue.celery.utils.log import get_task_logger

__all__ = [
    "AsyncResult",
    "Celery",
    "GroupResult",
    "Signature",
    "Task",
    "chain",
    "chord",
    "crontab",
    "current_app",
    "current_task",
    "exceptions",
    "get_task_logger",
    "group",
    "schedules",
    "shared_task",
    "signals",
    "signature",
    "states",
    "uuid",
]
