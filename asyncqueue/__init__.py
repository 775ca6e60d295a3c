"""A job queue for asyncio. Everything public is named here; the modules behind are private."""

from asyncqueue.api.app import App
from asyncqueue.api.call import Call
from asyncqueue.api.context import JobContext, Middleware, current_job
from asyncqueue.api.dependencies import Depends
from asyncqueue.api.job import Job
from asyncqueue.api.limiter import Limiter
from asyncqueue.api.queue import Queue, QueueInfo
from asyncqueue.api.registry import TaskSet
from asyncqueue.api.schedules import ScheduleInfo
from asyncqueue.api.stream import Stream
from asyncqueue.api.task import BatchTask, Enqueuer, SyncTask, Task
from asyncqueue.api.transfer import Transferred
from asyncqueue.client.blocking import run as run_sync
from asyncqueue.errors import (
    AsyncQueueError,
    ConfigurationError,
    Fail,
    IdConflict,
    IncompatibleStore,
    InvalidArguments,
    InvalidCursor,
    InvalidResult,
    JobCancelled,
    JobFailed,
    JobNotFound,
    LockLost,
    MemoryLimitExceeded,
    NoCurrentJob,
    PayloadTooLarge,
    ProcessDied,
    ResultTimeout,
    Snooze,
    StoreAccessDenied,
    StoreError,
    StoreFull,
    StoreUnavailable,
    StreamFull,
    StreamTrimmed,
)
from asyncqueue.values.cron import Cron
from asyncqueue.values.limits import Limit
from asyncqueue.values.model import (
    STATES,
    AttemptError,
    Finding,
    GroupInfo,
    JobInfo,
    JobPage,
    JobRef,
    LimiterInfo,
    Progress,
    Sample,
    SequenceInfo,
    State,
    StepInfo,
    TaskSample,
    WaitingFor,
    WorkerInfo,
)
from asyncqueue.values.retry import Requeue, Retry
from asyncqueue.worker import Worker

__all__ = [
    "STATES",
    "App",
    "AsyncQueueError",
    "AttemptError",
    "BatchTask",
    "Call",
    "ConfigurationError",
    "Cron",
    "Depends",
    "Enqueuer",
    "Fail",
    "Finding",
    "GroupInfo",
    "IdConflict",
    "IncompatibleStore",
    "InvalidArguments",
    "InvalidCursor",
    "InvalidResult",
    "Job",
    "JobCancelled",
    "JobContext",
    "JobFailed",
    "JobInfo",
    "JobNotFound",
    "JobPage",
    "JobRef",
    "Limit",
    "Limiter",
    "LimiterInfo",
    "LockLost",
    "MemoryLimitExceeded",
    "Middleware",
    "NoCurrentJob",
    "PayloadTooLarge",
    "ProcessDied",
    "Progress",
    "Queue",
    "QueueInfo",
    "Requeue",
    "ResultTimeout",
    "Retry",
    "Sample",
    "ScheduleInfo",
    "SequenceInfo",
    "Snooze",
    "State",
    "StepInfo",
    "StoreAccessDenied",
    "StoreError",
    "StoreFull",
    "StoreUnavailable",
    "Stream",
    "StreamFull",
    "StreamTrimmed",
    "SyncTask",
    "Task",
    "TaskSample",
    "TaskSet",
    "Transferred",
    "WaitingFor",
    "Worker",
    "WorkerInfo",
    "current_job",
    "run_sync",
]
