"""The contract that every store meets. Stores make atomic transitions; callers decide policy.

A queue's waiting jobs sit in lanes, one for each (priority, group), each first in, first out.

Every verb is atomic, does work bounded by its batch and never by the backlog, and is safe to send
again after a lost reply. A verb makes one try: it raises `StoreUnavailable` rather than hang or
wait for a server to return, and the caller decides how long to persist. Whatever else goes wrong
is a `StoreError` too, or a `ConfigurationError`, with a one-line message that holds no password.

A store has one format. First use brings an earlier one up to date, as `migrate` does. But while a
worker of an earlier format is alive, it changes nothing and raises `IncompatibleStore`, which names
that worker and `asyncqueue migrate`.
"""

from __future__ import annotations

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from asyncqueue.errors import ConfigurationError
from asyncqueue.stores.contract.changes import Change
from asyncqueue.stores.contract.journal import (
    Append,
    Appended,
    Ending,
    JournalPage,
    JournalRead,
    JournalWrite,
)
from asyncqueue.stores.contract.records import (
    Added,
    Amendment,
    Exchange,
    ExchangeResult,
    Failure,
    GroupState,
    NewJob,
    Notification,
    Outcome,
    QueueState,
    ScheduleWrite,
    SequenceState,
    StoredJob,
    StoredSchedule,
    TaskStats,
)
from asyncqueue.stores.contract.registers import Register, RegisterWrite
from asyncqueue.stores.contract.transfer import JobCopy
from asyncqueue.values.limits import Limits
from asyncqueue.values.model import Finding, Sample, State

FORMAT = 3
"""The format that this release writes."""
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
FILL_LOOKAHEAD = 2 * BATCH
HISTORY_MINUTES = 24 * 60
REPEAT_TIME = 600_000
"""How long a store remembers a merged enqueue, a `change` or a `move`, to know a repeat of it."""
FAR_FUTURE = 253_370_764_800_000
"""The due time of a job that waits for something other than time: the year 9999."""
EXPIRED = Failure("Expired", "the job had not started by the time that it expired")
EXPIRED_KEEP = 86_400_000
SUPERSEDED = Failure("Superseded", "a newer job with the same key took the place of this retry")
LOCK_EXPIRED = Failure("LockExpired", "the lock expired: the worker died, froze or was cut off")

Listener = Callable[[Notification, Sequence[str]], None]
"""Called on the store's event loop with a signal and, for CHANGED, job ids. It never raises."""
Moved = Literal["moved", "taken", "changed", "tied"]
"""See `Store.move`."""
UNDELIVERED_TASK = "asyncqueue.signal"
"""The task of the failed job that stands for an entry which was refused after its commit."""


@dataclass(frozen=True, slots=True)
class BlockingWrites:
    """`add_in`, `append_in` and `complete_in` for one synchronous `tx`, to be called on the
    caller's own thread. Each takes the queue first."""

    add: Callable[[str, Sequence[NewJob]], Sequence[Added]]
    append: Callable[[str, Sequence[Append]], list[Appended]]
    complete: Callable[[str, Sequence[Outcome]], list[bool]]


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

    def call_later(self, seconds: float, callback: Callable[[], object]) -> Callable[[], None]:
        """Call back on the running loop once the store's clock has moved on by this much; call the
        result to cancel. A store whose clock is virtual overrides this."""
        return asyncio.get_running_loop().call_later(seconds, callback).cancel

    def migration_sql(self, since: int = 0) -> str:
        """The statements that bring a database at format `since`, or an empty one, to the current
        format."""
        raise ConfigurationError(f"{self.description} has no SQL schema")


class Store(ABC):
    """One event loop's connections to a backend. Verbs may be called concurrently."""

    @abstractmethod
    async def add(self, queue: str, jobs: Sequence[NewJob]) -> list[Added]:
        """Add the jobs whose ids are new, in order, and signal a worker.

        Answers for each job whether it is the caller's: newly added, or already there with the
        same task and `meta`. Callers put a nonce in the `meta` of a job whose id was chosen, so a
        replay isn't taken for a duplicate. An id that a job of another task has gets `IdTaken`. An
        id may occur twice in a batch; the first one wins. A job that has outlived its retention
        counts as absent, pruned or not, unless it has the same `meta`, which marks a replay.

        Keys. A key belongs to a task and a group in a queue. It has at most one pending job, which
        has never started, and one running job, which has and is unfinished, in whatever state. A
        new job that meets a pending one is merged into it. The pending job takes the new payload
        and `meta`, the higher priority, the later expiry (none is the latest) and the earlier due
        time. With `debounce` it is instead due that long after the latest enqueue, but no later
        than `max_wait` after the first. With `throttle` it is due no sooner than that long after
        the key's last first start, even if that job is gone. A merged job's id leads to the pending
        job for `REPEAT_TIME`, so a replay gets the same answer and changes nothing. A pending job
        that has expired is cancelled, and nothing is merged into it.

        A pending job stays `scheduled` while its key has a running one, and is released in the
        step that ends that one, in whatever way. When a running job is settled with an unrefunded
        `retry` or `requeue` that doesn't `resume` while a job is pending, or is waiting out such a
        retry when one arrives, it is cancelled with `SUPERSEDED` and kept for the outcome's `keep`.
        Its callbacks pass to the pending job, and get no ending for this. The pending job then has
        no owner, unless both had the same one.

        Sequences. The jobs of a sequence, of any task, take turns in the order in which they were
        added. Only the job with the turn can be waiting or active; the others are `scheduled`, and
        cost a claim nothing. A job keeps the turn until it is completed, cancelled, deleted or
        skipped, and the next job gets it in that same step, and is then due at its own time or at
        once. A job that fails keeps the turn, and its retention begins only when it is skipped. A
        job that is cancelled, deleted or expires before its turn just leaves the sequence.
        """

    @abstractmethod
    async def exchange(self, queue: str, request: Exchange) -> ExchangeResult:
        """Settle, promote and claim, in that order, even with a `count` of 0.

        Settle: apply each outcome whose token holds the job's lock, expired or not. Count it in
        the queue's stats as completed, failed, or retried (an unrefunded retry or requeue). An
        outcome whose token holds a revoked lock is rejected, and ends that lock unless it is
        `still_running`. A job's expiry is set aside while it is active. It applies again after an
        outcome that is `unstarted`, and ends with any other, or when the lock expires.

        Promote, a batch at a time and on a paused queue too: jobs with expired locks go to the
        front of their lanes, in the order they had, with a `LOCK_EXPIRED` error; due jobs go to
        the back of theirs, by due time and then in the order they were scheduled. Jobs that expire
        unstarted are cancelled with `EXPIRED`, and kept for `EXPIRED_KEEP`; no claim takes one.

        Claim: take the front job of the next lane of the highest priority, send that lane to the
        back of the rotation, and repeat. A lane that gets its first job joins at the back. Taking
        a job counts an attempt and locks it. Nothing is taken from a paused queue, or past its
        limits, and a group at its limit is skipped at no cost to later claims. A start counts
        against a rate for its period plus a margin of 2%, at most 50 ms; a store may treat starts
        within a fiftieth of a period as all made at the last of them.

        Fills are served first and wanted jobs next, and neither is passed over.

        While another worker is live, a job that this worker requeued is passed over: set aside
        during the claim, then put back by the rule of `requeue`, in the order met, at no cost in
        attempts. See `PASS_OVER_TIME` and `PASS_OVER_COUNT`.

        The replay of an exchange that took effect settles, counts and claims nothing more. It
        returns the same `rejected`, and those of the same jobs that the token still holds, their
        leases renewed, items of batches and wanted ones included.
        """

    @abstractmethod
    async def extend(
        self, queue: str, locks: Sequence[tuple[str, str]], lease: int
    ) -> list[tuple[str, str]]:
        """Renew each (id, token) lock, and return the lost ones. Other verbs never starve it.

        A revoked lock is renewed too, and is among the lost ones.
        """

    @abstractmethod
    async def amend(self, queue: str, amendments: Sequence[Amendment]) -> list[bool]:
        """Apply each amendment whose token holds its job's lock, and say which did."""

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
    async def find(
        self,
        queue: str,
        ids: Sequence[str],
        *,
        bodies: bool,
        results: bool = False,
        watch: bool = False,
    ) -> list[StoredJob | None]:
        """Read jobs by id. `results` reads the result, without the other bodies.

        However large the bodies, no single reply from the server holds much more than
        `BATCH_BYTES` and one body. An id that was enqueued with a key in a caller's transaction
        finds the job that it was merged into.

        A store owes watchers `CHANGED` for a job from the moment that it is found with `watch`
        until it has finished or gone. It should spend nothing on signals for other jobs. With
        `results` too, only that end is awaited: a claim, a retry, progress or a write to the job's
        journal signals nothing.
        """

    @abstractmethod
    async def scan(
        self,
        queue: str,
        state: State,
        *,
        task: str | None = None,
        group: str | None = None,
        sequence: str | None = None,
        cursor: str | None = None,
        limit: int = BATCH,
        reverse: bool = False,
    ) -> tuple[list[StoredJob], str | None]:
        """Read a page of jobs, without bodies, and the cursor of the next page if there may be one.

        Waiting jobs come by falling priority, each lane in its order; scheduled ones by due time;
        active ones by start time; finished ones by finish time. A cursor is printable ASCII, and
        stays good when jobs come and go; a malformed one is a `ConfigurationError`. With `task` or
        `group`, a page may be short, even empty, and still have a cursor. Listing a group's waiting
        jobs costs what the group holds. With `sequence`, scheduled jobs come in their sequence's
        order, and listing unfinished jobs costs what the sequence holds.
        """

    @abstractmethod
    async def change(self, queue: str, change: Change) -> int:
        """Act on the jobs that the action fits and that meet the conditions; return how many.

        An active job's lock is revoked, and its worker gets `REVOKED`. The handler may still be
        running, so a revoked lock stands until its worker settles it or lets it expire. It admits
        no write. But it counts against concurrency limits, and no job with its id, key or sequence
        starts meanwhile: such a job is `scheduled` until the step that ends the lock.

        A keyed job that is retried becomes its key's pending job; `retry` doesn't fit it if the key
        has one. Nor does `retry` fit a job that waits for its key or for its turn. A failed job
        that has its sequence's turn keeps it; one that has left its sequence joins it at the back.
        """

    @abstractmethod
    async def move(
        self,
        queue: str,
        to: str,
        ids: Sequence[str],
        *,
        only: State,
        before: int | None = None,
        request: str = "",
    ) -> list[Moved]:
        """Move jobs whole to another queue, journals included, and signal its workers.

        moved    it is now in `to`, in the same state; waiting jobs join their lanes in this order
        taken    `to` has a job with that id
        changed  it is missing or active, is not in state `only`, or its `since` is after `before`
        tied     it belongs to this queue: it has a key, a place in a sequence, a callback, a
                 suspension or a revoked lock; or a journal that is too long for one step

        A job can be claimed in at most one queue at any time, and is never lost or doubled, however
        the caller fails and whatever else uses either queue. Where one step can't reach both
        queues, `queue` keeps the id until `to` has the job, and `prune` or the next move finishes
        an interrupted one, even with no `ids`. Watchers get `CHANGED`. `request` is as
        in a `Change`.
        """

    @abstractmethod
    async def sequences(
        self, queue: str, *, names: Sequence[str] | None = None, limit: int = BATCH
    ) -> list[SequenceState]:
        """Those of `names` that have jobs; or else the blocked ones, longest blocked first."""

    @abstractmethod
    async def prune(self, queue: str, limit: int = BATCH) -> int:
        """Delete up to `limit` jobs that outlived their retention, and return how many.

        Stale bookkeeping, such as spent rate windows, goes too, and a batch of the jobs that have
        expired is cancelled, as by an exchange.
        """

    @abstractmethod
    async def inspect(self, queue: str) -> QueueState:
        """Read a queue's counts, settings and workers. An unknown queue is empty, and stays so."""

    @abstractmethod
    async def queue_stats(self, queue: str, minutes: int) -> list[Sample]:
        """The minutes in which attempts ended, among the last `minutes`, oldest first."""

    @abstractmethod
    async def set_paused(self, queue: str, paused: bool, duration: int | None = None) -> None:
        """Pause a queue, perhaps only for `duration`, or resume it; and signal its workers.

        Either replaces an earlier pause. Resuming also ends a hold on the whole queue.
        """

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
        """Bring the store to the current format, and return its number.

        It goes ahead whatever the options say, and even while older workers are alive. Its first
        step makes the code of earlier formats stop without touching a job. It works a batch at a
        time and logs its progress. It is safe to interrupt, to repeat, and to run in several
        processes at once.
        """

    @abstractmethod
    async def groups(self, queue: str, limit: int) -> list[GroupState]:
        """The groups with waiting jobs or a hold, those with the most waiting first.

        Jobs in no group are left out. With over `BATCH` groups a store may look at only some.
        """

    @abstractmethod
    async def remove(self, queue: str) -> bool:
        """Forget a queue, unless it has a job, a schedule, a live worker or anything to deliver."""

    @abstractmethod
    async def add_task_stats(self, queue: str, minutes: Sequence[TaskStats]) -> None:
        """Add to the tasks' history, and drop what is over `HISTORY_MINUTES` old.

        This alone is not safe to send again.
        """

    @abstractmethod
    async def task_stats(self, queue: str, task: str, minutes: int) -> list[TaskStats]:
        """A task's minutes with attempts, among the last `minutes`, oldest first."""

    @abstractmethod
    async def tasks_with_stats(self, queue: str) -> list[str]:
        """The names of the tasks that have a history, sorted; at most `BATCH`."""

    @abstractmethod
    async def append(self, queue: str, appends: Sequence[JournalWrite]) -> list[Appended]:
        """Write to journals, in order. A suspended job that now has what it wants goes to the back
        of its lane, and a worker is signalled. A job's watchers get `CHANGED`."""

    @abstractmethod
    async def read_journal(
        self, queue: str, reads: Sequence[JournalRead], *, watch: bool = False
    ) -> tuple[int, list[JournalPage]]:
        """The store's time, and a page for each read. A missing job's topics are empty.

        The pages of one job are a snapshot: an entry that none of their totals counts has a higher
        `order` than all that they do. Its time may be a little earlier than the one returned, if it
        was being appended just then. `watch` is as for `find`.
        """

    @abstractmethod
    async def add_callbacks(self, queue: str, follows: Sequence[tuple[str, bytes]]) -> None:
        """Give each job a callback, unless it has that one. If the job is finished or missing, an
        `Ending` for that callback goes to the outbox at once, as often as this is asked."""

    @abstractmethod
    async def endings(self, queue: str) -> list[Ending]:
        """The oldest in the outbox: up to `BATCH`, or until they pass `BATCH_BYTES`.

        An ending that a verb other than an exchange puts there signals a worker.
        """

    @abstractmethod
    async def acknowledge(self, queue: str, receipts: Sequence[str]) -> None:
        """Remove endings from the outbox."""

    @abstractmethod
    async def queues_with_callbacks(self) -> list[str]:
        """The queues in which a job has a callback or the outbox has an ending; perhaps more."""

    @abstractmethod
    async def swap(self, name: str, group: str, write: RegisterWrite | None) -> Register:
        """Apply the write if its expectation holds, and return the register as it then is.

        It holds no lock while it waits for the client. The group may be empty.
        """

    @abstractmethod
    async def registers(self) -> list[Register]:
        """Up to `BATCH` registers that have not lapsed."""

    @abstractmethod
    async def export(self, queue: str, ids: Sequence[str]) -> list[JobCopy | None]:
        """Read jobs whole. Replies are capped as for `find`."""

    @abstractmethod
    async def restore(self, queue: str, copies: Sequence[JobCopy]) -> list[bool]:
        """Add the copies whose ids are new, as they were, and signal a worker.

        Waiting ones go to the back of their lanes in order, and so do active ones. Answers for
        each whether it is there now: newly, or as a job with the same task, `meta` and time of
        enqueue. One whose place under its key is taken is refused too. The jobs of a sequence are
        restored in the order of their turns, and each joins it at the back.
        """

    @abstractmethod
    async def close(self) -> None:
        """Release every connection, task and thread, promptly even if the server is silent."""

    async def add_in(self, tx: object, queue: str, jobs: Sequence[NewJob]) -> Sequence[Added]:
        """`add`, inside the caller's open transaction, which this never commits.

        A key is resolved after the commit, so a job that has one is always the caller's. Jobs join
        their sequences in the order of the commits; a database that can't tell that order makes one
        such transaction wait for another. Here and in the next two verbs, the open transaction
        holds up no other job.
        """
        raise _no_transactions()

    async def append_in(self, tx: object, queue: str, appends: Sequence[Append]) -> list[Appended]:
        """`append`, inside the caller's open transaction. It answers by what that can see.

        Without a token, the entry is added after the commit, with the time of this call. If it is
        refused only then, as missing or full, the queue gets a failed job of `UNDELIVERED_TASK`
        that holds its data and says why.

        With a token, the entry can be read once the commit returns, and the job is not claimed
        again while the transaction is open. Of the transactions that append one id to a topic, at
        most one can commit.
        """
        raise _no_transactions()

    async def complete_in(self, tx: object, queue: str, outcomes: Sequence[Outcome]) -> list[bool]:
        """Make `complete` outcomes part of the caller's open transaction. Answers for each whether
        its token holds the lock.

        At most one attempt's transaction can commit with a job's completion. Once it has, the job
        reads as completed with that result, and is never claimed, cancelled or failed: the store
        applies this outcome in place of whatever the worker settles, or when the lock expires.
        While the transaction is open, the lock doesn't expire, a settle of the job is rejected, and
        a change to it waits.
        """
        raise _no_transactions()

    async def prepare_sync(self, tx: object) -> BlockingWrites:
        """The last three verbs, for a synchronous `tx`."""
        raise _no_transactions()


def _no_transactions() -> ConfigurationError:
    return ConfigurationError(
        "tx= needs a SQL store: Redis can't take part in a database transaction. Point the app at "
        "the database itself; or enqueue after the commit, and make handlers safe to repeat"
    )
