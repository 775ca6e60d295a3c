"""What an operator asks a store to do to jobs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Literal

from asyncqueue.stores.contract.journal import JournalWrite
from asyncqueue.values.model import State

Action = Literal["cancel", "retry", "skip", "delete"]


@dataclass(frozen=True, slots=True)
class Change:
    """An action, for those of the jobs that it fits and that meet every condition given.

    cancel  an unfinished job becomes `cancelled`, kept for `keep`
    retry   a failed or cancelled job goes to the back of its lane with its errors, but no attempts,
            progress, note or expiry; a scheduled one goes there as it is; and if `only` is
            `completed`, so does a completed one, without its result
    skip    a failed job gives up its sequence's turn, and stays failed
    delete  any job disappears
    """

    action: Action
    ids: Sequence[str]
    _: KW_ONLY
    keep: int | None = None
    journal: Sequence[JournalWrite] = ()
    """Each write is made if and only if its job is changed, and just before that."""
    request: str = ""
    """Letters and digits. A repeat within `REPEAT_TIME` changes nothing and gets the same count."""

    # The conditions.
    only: State | None = None
    before: int | None = None
    """The latest `since` that a job may have."""
    owner: str | None = None
    task: str | None = None
