"""Policy: which job is to blame when a worker dies. Nothing here does I/O.

A job whose lock has expired is a suspect. Its first crash uses an attempt. Later ones are refunded,
unless it was the only suspect in its process. With each crash it runs beside fewer suspects.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import astuple, dataclass, replace
from math import inf
from typing import Self

from asyncqueue.stores.contract.records import ClaimedJob, Failure
from asyncqueue.stores.contract.store import LOCK_EXPIRED, MAX_ERRORS
from asyncqueue.values.model import CRASHED, AttemptError

_PREFIX = "after"
STREAMS = " streams"
"""Ends the note of a job that may have written to a stream. See `old_streams.py`."""
_SET_SIZES = (inf, inf, 16, 4, 1)
"""How many suspects may run at once, by a job's crashes. Going straight to one would make all of a
culprit's neighbours run one after another."""
_LONGEST_PROBATION = 3600.0


@dataclass(frozen=True, slots=True)
class CrashRecord:
    """What a job's note says of its past. The store keeps a note even when the worker dies."""

    attempts: int
    """How many attempts had ended when this was written. Any beyond those ended in a crash."""
    crashes: int = 0
    charged: int = 0
    """How many of the crashes used an attempt."""
    alone: bool = False
    """The job is running as the only suspect in its process."""
    started_at: int = 0

    @classmethod
    def parse(cls, note: str) -> Self | None:
        prefix, *words = note.removesuffix(STREAMS).split(" ")
        if prefix != _PREFIX or not all(word.isdecimal() for word in words):
            return None
        match [*map(int, words)]:
            case [attempts]:
                return cls(attempts)
            case [attempts, crashes, charged, alone, started_at, *_]:
                return cls(attempts, crashes, charged, bool(alone), started_at)
        return None

    @classmethod
    def infer(cls, job: ClaimedJob, errors: Sequence[AttemptError]) -> Self:
        """The record of a job that has no note, from the expired locks among its errors."""
        attempts = job.attempt - 1
        for error in reversed(errors):
            if error.type != LOCK_EXPIRED.type or error.attempt != attempts:
                return cls(attempts)
            attempts -= 1
        # A store keeps only the latest errors. If all are crashes, so were those that it dropped,
        # or the job would have a note.
        return cls(0 if len(errors) == MAX_ERRORS else attempts)

    @property
    def note(self) -> str:
        if not self.crashes:
            return f"{_PREFIX} {self.attempts}" if self.attempts else ""
        return " ".join([_PREFIX, *(str(int(number)) for number in astuple(self))])

    @property
    def set_size(self) -> float:
        """The most suspects that may run in the job's process, itself included."""
        return _SET_SIZES[min(self.crashes, len(_SET_SIZES) - 1)]

    @property
    def may_join_survivors(self) -> bool:
        """Kills from outside leave many jobs that are due to run alone. So the first time that a
        job is, it may run among as many suspects as its process has already seen survive that."""
        return self.crashes == len(_SET_SIZES) - 1

    def probation(self, now: int, lease: float) -> float:
        """The seconds after which the job has outlived its last crash, and no longer makes other
        suspects wait. That crash came at some time between the job's last start and now."""
        outlived = 2 * (now - self.started_at) / 1000 if self.started_at else 0
        return min(max(outlived, lease), _LONGEST_PROBATION)

    def at_claim(self, attempt: int) -> Self:
        """The record once the crashes since it was written have been charged or refunded."""
        crashes = attempt - 1 - self.attempts
        if crashes <= 0:
            return replace(self, attempts=attempt - 1)
        # Each start after the second crash stores a note. So the job ran only once since its note,
        # or twice if it has none; in any further crash it was only waiting for its turn.
        crashes = min(crashes, 1 if self.crashes else 2)
        charge = int(self.alone or not self.crashes)
        return replace(
            self,
            attempts=self.attempts + charge,
            crashes=self.crashes + crashes,
            charged=self.charged + charge,
        )

    def at_rest(self, attempts: int) -> Self:
        """The record of a job that is not running, and has used this many attempts."""
        return replace(self, attempts=attempts, alone=False, started_at=0)

    def forgiven(self) -> CrashRecord:
        return CrashRecord(max(0, self.attempts - self.charged))

    def blame(self) -> Failure | None:
        """The last error of a job whose crashes have used up its attempts, if it caused them."""
        if not self.alone:
            return None
        return Failure(
            CRASHED,
            f"this job kills its worker: {self.crashes} died or froze while running it, the last "
            "with no other suspect job; fix it, or give its task isolate=True, before a retry",
        )


def needs_review(job: ClaimedJob) -> bool:
    """False if the job is known to have had no crash."""
    if job.attempt == 1:
        return job.note.startswith(_PREFIX)
    return job.note.removesuffix(STREAMS) != CrashRecord(job.attempt - 1).note


def may_need_to_run_alone(job: ClaimedJob) -> bool:
    """Such a job is kept out of batches."""
    if not needs_review(job):
        return False
    return (CrashRecord.parse(job.note) or CrashRecord(0)).at_claim(job.attempt).crashes > 2


def note_after(job: ClaimedJob, record: CrashRecord | None, *, refund: bool) -> str:
    """The note that tells the job's next claimant that this attempt did not end in a crash."""
    if record is None and needs_review(job):  # the attempt ended before its review did
        return job.note
    return (record or CrashRecord(0)).at_rest(job.attempt - refund).note
