"""A job queue for asyncio. Everything public is named here; the modules behind are private."""

from asyncqueue.api.app import App
from asyncqueue.api.call import Call
from asyncqueue.api.context import JobContext, Middleware, current_job
from asyncqueue.api.job import Job
from asyncqueue.api.queue import Queue, QueueInfo
from asyncqueue.api.registry import TaskSet
from asyncqueue.api.schedules import ScheduleInfo
from asyncqueue.api.task import Enqueuer, SyncTask, Task
from asyncqueue.errors import (
    AsyncQueueError,
    ConfigurationError,
    Fail,
    IncompatibleStore,
    InvalidArguments,
    InvalidResult,
    JobCancelled,
    JobFailed,
    JobNotFound,
    NoCurrentJob,
    PayloadTooLarge,
    ResultTimeout,
    Snooze,
    StoreAccessDenied,
    StoreError,
    StoreFull,
    StoreUnavailable,
)
from asyncqueue.values.cron import Cron
from asyncqueue.values.limits import Limit
from asyncqueue.values.model import (
    STATES,
    AttemptError,
    Finding,
    JobInfo,
    JobPage,
    Progress,
    Sample,
    State,
    WorkerInfo,
)
from asyncqueue.values.retry import Requeue, Retry
from asyncqueue.worker import Worker

__all__ = [
    "STATES",
    "App",
    "AsyncQueueError",
    "AttemptError",
    "Call",
    "ConfigurationError",
    "Cron",
    "Enqueuer",
    "Fail",
    "Finding",
    "IncompatibleStore",
    "InvalidArguments",
    "InvalidResult",
    "Job",
    "JobCancelled",
    "JobContext",
    "JobFailed",
    "JobInfo",
    "JobNotFound",
    "JobPage",
    "Limit",
    "Middleware",
    "NoCurrentJob",
    "PayloadTooLarge",
    "Progress",
    "Queue",
    "QueueInfo",
    "Requeue",
    "ResultTimeout",
    "Retry",
    "Sample",
    "ScheduleInfo",
    "Snooze",
    "State",
    "StoreAccessDenied",
    "StoreError",
    "StoreFull",
    "StoreUnavailable",
    "SyncTask",
    "Task",
    "TaskSet",
    "Worker",
    "WorkerInfo",
    "current_job",
]
