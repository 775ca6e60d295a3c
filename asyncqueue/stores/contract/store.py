"""The contract that every store meets. Stores make atomic transitions; callers decide policy.

A queue's waiting jobs sit in lanes, one for each (priority, group), each first in, first out.

Every verb is atomic, does work bounded by its batch and never by the backlog, and is safe to send
again after a lost reply. A verb makes one try: it raises `StoreUnavailable` rather than hang or
wait for a server to return, and the caller decides how long to persist. Whatever else goes wrong
is a `StoreError` too, or a `ConfigurationError`, with a one-line message that holds no password.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from asyncqueue.errors import ConfigurationError
from asyncqueue.stores.contract.records import (
    Exchange,
    ExchangeResult,
    Failure,
    NewJob,
    QueueState,
    ScheduleWrite,
    Signal,
    StoredJob,
    StoredSchedule,
)
from asyncqueue.values.limits import Limits
from asyncqueue.values.model import Finding, Sample, State

BATCH = 500
"""The most items that a caller passes to a verb, or asks of it."""
BATCH_BYTES = 4 << 20
"""Callers close a batch once its payloads or results pass this size."""
MAX_ERRORS = 20
"""A job keeps its latest errors, up to this many."""
PASS_OVER_TIME = 5_000
"""How long a worker goes on passing over a job that it requeued, from the first time it does."""
PASS_OVER_COUNT = 32
"""A claim stops once it has passed over this many jobs."""
HISTORY_MINUTES = 24 * 60
LOCK_EXPIRED = Failure("LockExpired", "the lock expired: the worker died, froze or was cut off")

Listener = Callable[[Signal, Sequence[str]], None]
"""Called on the store's event loop with a signal and, for CHANGED, job ids. It never raises."""
Action = Literal["cancel", "retry", "delete"]


@dataclass(frozen=True, kw_only=True, slots=True)
class StoreOptions:
    prefix: str = "asyncqueue"
    """Keeps apps apart on one server: 1 to 40 ASCII letters, digits and `_ - . :`."""
    replicas: int = 0
    """How many replicas must hold a job before `add` returns."""
    migrate: bool = True
    """Whether first use may create or upgrade the schema."""


class Backend(ABC):
    """Where jobs are kept. It is shared by threads, survives a fork, and connects to nothing."""

    description: str
    """The URL without its secrets, for logs and errors."""

    @abstractmethod
    def open(self) -> Store:
        """A store for the running event loop. It connects on first use."""

    def migration_sql(self) -> str:
        """The statements that bring an empty database to the current schema."""
        raise ConfigurationError(f"{self.description} has no SQL schema")


class Store(ABC):
    """One event loop's connections to a backend. Verbs may be called concurrently."""

    @abstractmethod
    async def add(self, queue: str, jobs: Sequence[NewJob]) -> list[bool]:
        """Add the jobs whose ids are new, in order, and signal a worker.

        Answers for each job whether it is the caller's: newly added, or already there with the
        same `meta`. Callers put a nonce in the `meta` of a job whose id was chosen, so a replay
        isn't taken for a duplicate. An id may occur twice in a batch; the first one wins.
        """

    @abstractmethod
    async def exchange(self, queue: str, request: Exchange) -> ExchangeResult:
        """Settle, tidy and claim, in that order, even with a `count` of 0.

        Settle: apply each outcome whose token holds the job's lock, expired or not. Count it in
        the queue's history as completed, failed, or retried (an unrefunded retry or requeue).

        Tidy, a batch at a time and on a paused queue too: jobs with expired locks go to the front
        of their lanes, in the order they had, with a `LOCK_EXPIRED` error; due jobs go to the back
        of theirs, by due time and then in the order they were scheduled.

        Claim: take the front job of the next lane of the highest priority, send that lane to the
        back of the rotation, and repeat. A lane that gets its first job joins at the back. Taking
        a job counts an attempt and locks it. Nothing is taken from a paused queue, or past its
        limits, and a group at its limit is skipped at no cost to later claims. A start counts
        against a rate for its period plus a margin of 2%, at most 50 ms; a store may treat starts
        within a fiftieth of a period as all made at the last of them.

        While another worker is live, a job that this worker requeued is passed over: set aside
        during the claim, then put back by the rule of `requeue`, in the order met, at no cost in
        attempts. See `PASS_OVER_TIME` and `PASS_OVER_COUNT`.

        The replay of an exchange that took effect settles, counts and claims nothing more. It
        returns the same `rejected`, and those of the same jobs that the token still holds, their
        leases renewed.
        """

    @abstractmethod
    async def extend(
        self, queue: str, locks: Sequence[tuple[str, str]], lease: int
    ) -> list[tuple[str, str]]:
        """Renew each (id, token) lock, and return the lost ones. Other verbs never starve it."""

    @abstractmethod
    async def progress(self, queue: str, job: str, token: str, data: bytes) -> bool:
        """Record a job's progress if the token holds its lock."""

    @abstractmethod
    def listen(self, queue: str, listener: Listener, *, worker: str = "") -> Callable[[], None]:
        """Subscribe as `worker`, or as a watcher of jobs; call the result to unsubscribe.

        `RESET` follows once the subscription is live, and again after each reconnection. All
        listeners share one connection. A store that can't be notified polls, and signals anyway.
        """

    @abstractmethod
    async def find(self, queue: str, ids: Sequence[str], *, bodies: bool) -> list[StoredJob | None]:
        """Read jobs by id."""

    @abstractmethod
    async def scan(
        self,
        queue: str,
        state: State,
        *,
        task: str | None = None,
        cursor: str | None = None,
        limit: int = BATCH,
        reverse: bool = False,
    ) -> tuple[list[StoredJob], str | None]:
        """Read a page of jobs, without bodies, and the cursor of the next page if there may be one.

        Waiting jobs come by falling priority, each lane in its order; scheduled ones by due time;
        active ones by start time; finished ones by finish time. A cursor is printable ASCII, and
        stays good when jobs come and go; a malformed one is a `ConfigurationError`. With `task`, a
        page may be short, even empty, and still have a cursor.
        """

    @abstractmethod
    async def change(
        self,
        queue: str,
        action: Action,
        ids: Sequence[str],
        *,
        only: State | None = None,
        keep: int | None = None,
    ) -> int:
        """Act on those jobs that the action fits and that are in state `only`; return how many.

        cancel  an unfinished job becomes `cancelled`, kept for `keep`
        retry   a failed or cancelled job goes to the back of its lane with its errors, but no
                attempts, progress, note or expiry; a scheduled one goes there as it is
        delete  any job disappears

        An active job loses its lock at once, and its worker gets `REVOKED`. A repeat acts on the
        jobs as they are by then, so it doesn't count those that the first try changed.
        """

    @abstractmethod
    async def prune(self, queue: str, limit: int = BATCH) -> int:
        """Delete up to `limit` jobs that outlived their retention, and return how many.

        Stale bookkeeping, such as spent rate windows, goes too.
        """

    @abstractmethod
    async def inspect(self, queue: str) -> QueueState:
        """Read a queue's counts, settings and workers. An unknown queue is empty, and stays so."""

    @abstractmethod
    async def history(self, queue: str, minutes: int) -> list[Sample]:
        """The minutes in which attempts ended, among the last `minutes`, oldest first."""

    @abstractmethod
    async def set_paused(self, queue: str, paused: bool) -> None:
        """Pause or resume a queue, and signal its workers."""

    @abstractmethod
    async def set_limits(
        self, queue: str, layer: Literal["declared", "override"], limits: Limits | None
    ) -> None:
        """Set or clear one layer of limits, and signal the workers. An override wins whole."""

    @abstractmethod
    async def schedules(
        self,
        queue: str,
        *,
        ids: Sequence[str] | None = None,
        due: bool = False,
        after: str = "",
    ) -> tuple[int, list[StoredSchedule]]:
        """The store's time, and up to `BATCH` schedules.

        They are those of `ids` that exist; or those that are due, earliest first; or else those
        whose ids follow `after`, in the store's order of ids.
        """

    @abstractmethod
    async def write_schedules(self, queue: str, writes: Sequence[ScheduleWrite]) -> list[bool]:
        """Apply each write whose expectation holds, and signal a worker.

        Answers for each whether the schedule is now as it asked, by this call or an earlier try.
        """

    @abstractmethod
    async def queues(self) -> list[str]:
        """The names of the queues that have had a job, a worker, a setting or a schedule."""

    @abstractmethod
    async def diagnose(self) -> list[Finding]:
        """Check the server's version and set-up for whatever puts jobs or wake-ups at risk."""

    @abstractmethod
    async def migrate(self) -> int:
        """Bring the store to the current format, whatever the options say; return its number."""

    @abstractmethod
    async def close(self) -> None:
        """Release every connection, task and thread, promptly even if the server is silent."""

    async def add_in(self, tx: object, queue: str, jobs: Sequence[NewJob]) -> list[bool]:
        """`add`, inside the caller's open transaction, which it never commits."""
        raise _no_transactions()

    async def prepare_sync(self, tx: object) -> Callable[[str, Sequence[NewJob]], list[bool]]:
        """A blocking `add_in` for a synchronous `tx`, to be called on the caller's own thread."""
        raise _no_transactions()


def _no_transactions() -> ConfigurationError:
    return ConfigurationError(
        "tx= needs a SQL store: Redis can't take part in a database transaction. Enqueue after "
        "the commit, or point the app at the database itself"
    )
