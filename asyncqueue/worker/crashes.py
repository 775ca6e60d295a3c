"""Policy: which job is to blame when a worker dies. Nothing here does I/O.

A job whose lock has expired is a suspect. Its first crash uses an attempt, since one crash is
usually nobody's fault. Later ones are refunded, unless the job was the only suspect in its process.
So that each suspect gets to be the only one, they run in sets that shrink with every crash.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from dataclasses import astuple, dataclass, replace
from typing import Self

from asyncqueue.stores.contract.records import ClaimedJob, Failure
from asyncqueue.stores.contract.store import LOCK_EXPIRED
from asyncqueue.values.model import CRASHED, AttemptError

_PREFIX = "after"
_SET_SIZES = {1: sys.maxsize, 2: 16, 3: 4}
"""How many suspects may run together, by their crashes so far. After more, one runs alone."""
_LONGEST_PROBATION = 3_600_000


@dataclass(frozen=True, slots=True)
class CrashRecord:
    """What a job's note says of its past. The store keeps a note even when the worker dies."""

    attempts: int
    """How many attempts had ended when this was written. Any beyond those ended in a crash."""
    crashes: int = 0
    charged: int = 0
    """How many of the crashes used an attempt."""
    alone: bool = False
    """The job was started as the only suspect in its process."""
    started_at: int = 0
    probation: int = 0
    """Milliseconds after which a running suspect has outlived its last crash, and no longer makes
    other suspects wait."""
    regrouped: bool = False
    """It has had its one run in a set that was larger than its crashes allow."""

    @classmethod
    def parse(cls, note: str) -> Self | None:
        prefix, *words = note.split(" ")
        if prefix != _PREFIX or not all(word.isdecimal() for word in words):
            return None
        match [*map(int, words)]:
            case [attempts]:
                return cls(attempts)
            case [attempts, crashes, charged, alone, started_at, probation, *rest]:
                return cls(
                    attempts, crashes, charged, bool(alone), started_at, probation, any(rest)
                )
        return None

    @classmethod
    def infer(cls, job: ClaimedJob, errors: Sequence[AttemptError]) -> Self:
        """The record of a job that has none: this is its first crash, or older code ran it."""
        attempts = job.attempt - 1
        for error in reversed(errors):
            if error.type != LOCK_EXPIRED.type or error.attempt != attempts:
                break
            attempts -= 1
        return cls(attempts)

    @property
    def note(self) -> str:
        if not self.crashes:
            return f"{_PREFIX} {self.attempts}" if self.attempts else ""
        return " ".join([_PREFIX, *(str(int(number)) for number in astuple(self))])

    @property
    def set_size(self) -> int:
        return _SET_SIZES.get(self.crashes, 1)

    def set_size_beside(self, cleared: int, uptime: float) -> int:
        """The size in a process that has lived for `uptime` seconds, and has survived `cleared`
        different jobs that were due to run alone.

        A single culprit shared its last set with three others at most. Four or more such jobs
        suggest kills from outside, which seem to be over once the process has outlived this job's.
        """
        is_calm = cleared >= min(_SET_SIZES.values()) and uptime * 1000 > self.probation
        return cleared if is_calm and self.set_size == 1 and not self.regrouped else self.set_size

    def at_claim(self, attempt: int, now: int, lease: int) -> Self:
        """The record once the crashes since it was written have been charged or refunded."""
        crashes = attempt - 1 - self.attempts
        if crashes <= 0:
            return replace(self, attempts=attempt - 1)
        charge = int(self.alone or not self.crashes)
        # The crash came at some time between the job's start and now.
        probation = 2 * (now - self.started_at) if self.started_at else self.probation
        return replace(
            self,
            attempts=self.attempts + charge,
            crashes=self.crashes + crashes,
            charged=self.charged + charge,
            probation=min(max(probation, lease), _LONGEST_PROBATION),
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
    return job.note != CrashRecord(job.attempt - 1).note
