"""A bulk action in two steps: count what it would touch, and then touch only that."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Literal

from asyncqueue.api import transfer
from asyncqueue.api.app import App, state_of
from asyncqueue.api.selection import (
    BULK_BATCH,
    UNFINISHED,
    OnProgress,
    Selection,
    change_listed,
)
from asyncqueue.api.selector import Selector
from asyncqueue.errors import ConfigurationError
from asyncqueue.operations.formats import plural
from asyncqueue.operations.lookup import entered, look_up
from asyncqueue.stores.contract.changes import Action
from asyncqueue.values import checks
from asyncqueue.values.model import CRASHED, STATES, State

Verb = Literal["retry", "cancel", "delete", "skip", "move"]

_INACTIVE = tuple(state for state in STATES if state != "active")
FITTING_STATES: dict[Verb, tuple[State, ...]] = {
    "retry": ("failed", "cancelled", "scheduled"),
    "cancel": UNFINISHED,
    "delete": _INACTIVE,
    "skip": ("failed",),
    "move": STATES,
}
PAST_TENSE: dict[Verb, str] = {
    "retry": "retried",
    "cancel": "cancelled",
    "delete": "deleted",
    "skip": "skipped",
    "move": "moved",
}
_WHY_REFUSED: dict[Verb, str] = {
    "retry": "a workflow may need a step to go back to, and a job of a key or a sequence its turn",
    "skip": "only a failed job that holds up a sequence can be skipped",
    "move": "a job that is active, has a key or a sequence, or is part of a workflow can't move, "
    "nor can one whose id the other queue has",
}
_OUT_OF_SEQUENCE = "a job that has left its sequence would run out of order; retry it by its id"


@dataclass(frozen=True, slots=True)
class Outcome:
    """What became of the jobs that an action was asked for."""

    changed: int
    refused: int = 0
    """They are still as they were shown, but the action doesn't apply to them."""
    stale: int = 0
    """They had left the state in which they were shown."""
    reasons: Mapping[str, int] = field(default_factory=dict)
    """The refused ones by reason, where the store gave reasons."""

    def exceptions(self, verb: Verb) -> list[str]:
        """A sentence for each kind of job that was left alone."""
        why = _WHY_REFUSED.get(verb, "the store refused")
        reasons = self.reasons or ({why: self.refused} if self.refused else {})
        said = [f"{plural(count, 'job')} stayed: {reason}." for reason, count in reasons.items()]
        if self.stale:
            said.append(f"{plural(self.stale, 'job')} had changed in the meantime.")
        return said


@dataclass(frozen=True, kw_only=True, slots=True)
class BulkAction:
    verb: Verb
    queue: str
    selector: Selector
    to: str | None = None
    """The queue that a move leads to."""
    count: int | None = None
    """How many jobs were counted, at the selector's `before`."""
    crashes: int = 0
    """How many jobs a retry leaves out, because they crashed their workers."""
    force: bool = False
    """Whether a cancel ends workflows at once, without their clean-up."""

    def __post_init__(self) -> None:
        fitting = FITTING_STATES[self.verb]
        for state in self.selector.states:
            if state not in fitting:
                raise ConfigurationError(
                    f"{state} jobs can't be {PAST_TENSE[self.verb]} in bulk; "
                    f"that is for jobs that are {', '.join(fitting[:-1])} or {fitting[-1]}"
                )

    @property
    def spares_crashes(self) -> bool:
        """A job that crashed its workers would do so again, so it must be asked for by name."""
        named = CRASHED.casefold() in (self.selector.error or "").casefold()
        return self.verb == "retry" and not named

    async def counted(self, app: App) -> BulkAction:
        """This action, confined to the jobs that match now, while they keep their state."""
        selection = Selection(state_of(app), self.queue, self.selector)
        if not self.spares_crashes:
            found = await selection.count()
            return replace(self, selector=replace(self.selector, before=found.at), count=found.jobs)
        selector = replace(self.selector, before=(await app.queue(self.queue).info()).at)
        count = crashes = 0
        async for page in Selection(state_of(app), self.queue, selector).pages(size=BULK_BATCH):
            count += len(page)
            crashes += sum(job.errors[-1].type == CRASHED for job in page if job.errors)
        return replace(self, selector=selector, count=count - crashes, crashes=crashes)

    def unconfirmed(self) -> BulkAction:
        """Nobody saw the count, so a cancel may follow its jobs from one state to the next."""
        if self.verb != "cancel":
            return self
        return replace(self, selector=replace(self.selector, before=None), count=None)

    async def run(self, app: App, progress: OnProgress | None = None) -> Outcome:
        state, most = state_of(app), self.count
        selector = replace(self.selector, skip_crashes=self.spares_crashes)
        if self.verb == "move":
            to = checks.name("the queue to move to", self.to)
            moved = await transfer.move(
                state, self.queue, to, selector, most=most, progress=progress
            )
            reasons = {why: n for why, n in moved.skipped.items() if why != transfer.CHANGED}
            return _outcome(most, moved, sum(reasons.values()), reasons)
        selection = Selection(state, self.queue, selector)
        changed = await selection.apply(self.verb, most=most, progress=progress, force=self.force)
        refused = 0
        if self.verb in _WHY_REFUSED and changed < (most or 0):
            refused = (await selection.count()).jobs
        if left_out := selection.out_of_sequence:
            others = {_WHY_REFUSED["retry"]: refused - left_out} if refused > left_out else {}
            return _outcome(most, changed, refused, {_OUT_OF_SEQUENCE: left_out, **others})
        return _outcome(most, changed, refused)

    @property
    def jobs(self) -> str:
        return describe(self.selector, self.count or 0)

    def __str__(self) -> str:
        """Such as `Cancel 3 waiting jobs of group 'eu' in mail`."""
        place = f"{'from' if self.verb in ('delete', 'move') else 'in'} {self.queue}"
        to = f" to {self.to}" if self.to else ""
        return f"{self.verb.capitalize()} {self.jobs} {place}{to}"


async def change_shown(
    app: App,
    queue: str,
    action: Action,
    ids: Sequence[str],
    *,
    state: State,
    at: datetime,
    force: bool = False,
) -> Outcome:
    """Act on those of these jobs that have been in `state` ever since they were shown, `at`."""
    changed = await change_listed(
        state_of(app), queue, action, ids, only=state, before=at, force=force
    )
    refused = 0
    if action in _WHY_REFUSED and changed < len(ids):
        jobs = await look_up(app, queue, ids)
        refused = sum(job.state == state and entered(job) <= at for job in jobs.values())
    return _outcome(len(ids), changed, refused)


def _outcome(
    asked: int | None, changed: int, refused: int, reasons: Mapping[str, int] | None = None
) -> Outcome:
    left = refused if asked is None else max(asked - changed, 0)
    refused = min(refused, left)
    return Outcome(int(changed), refused, left - refused, reasons or {})


def states_in_words(states: Sequence[State]) -> str:
    if set(states) >= set(_INACTIVE):
        return ""
    return "unfinished" if set(states) == set(UNFINISHED) else " or ".join(states)


def describe(selector: Selector, count: int) -> str:
    """Such as `3 failed jobs of tasks.send with order=7`."""
    owners = [
        selector.task,
        selector.group and f"group {selector.group!r}",
        selector.sequence and f"sequence {selector.sequence!r}",
    ]
    traits = [
        *(
            f"{name}={json.dumps(value, ensure_ascii=False)}"
            for name, value in (selector.where or {}).items()
        ),
        selector.error and f"{selector.error!r} in the error",
    ]
    words = [plural(count, f"{states_in_words(selector.states)} job".lstrip())]
    for preposition, parts in (("of", owners), ("with", traits)):
        if given := " and ".join(filter(None, parts)):
            words += [preposition, given]
    return " ".join(words)
