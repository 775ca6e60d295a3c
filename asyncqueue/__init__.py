"""A job queue for asyncio. Everything public is named here; the modules behind are private."""

from asyncqueue.app import App
from asyncqueue.call import Call
from asyncqueue.context import JobContext, Middleware, current_job
from asyncqueue.cron import Cron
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
from asyncqueue.job import Job
from asyncqueue.limits import Limit
from asyncqueue.model import (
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
from asyncqueue.queue import Queue, QueueInfo
from asyncqueue.registry import TaskSet
from asyncqueue.retry import Requeue, Retry
from asyncqueue.schedules import ScheduleInfo
from asyncqueue.task import Enqueuer, SyncTask, Task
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
