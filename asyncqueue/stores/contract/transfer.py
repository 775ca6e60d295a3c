"""A job with everything that a store keeps about it, on its way to another queue or store."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from asyncqueue.stores.contract.records import Key, StoredJob, Suspension


@dataclass(frozen=True, kw_only=True, slots=True)
class JobCopy:
    job: StoredJob
    """With its bodies and all its errors."""
    note: str = ""
    keep_until: int | None = None
    """The end of a finished job's retention. For one that blocks its sequence, it is counted as if
    the retention had begun at the failure."""
    key: Key | None = None
    """An unfinished job's key. A job's sequence and owner are in `job`."""
    owns_key: bool = False
    """It counts as running for its key, having started an attempt."""
    suspension: Suspension | None = None
    callbacks: Sequence[bytes] = ()
    journal: Mapping[str, int] = field(default_factory=dict)
    """The length of each topic. The entries themselves are copied by `read_journal` and
    `append`."""
