"""A bulk action in two steps: count what it would touch, and then touch only that."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from asyncqueue.api import transfer
from asyncqueue.api.app import App, state_of
from asyncqueue.api.selection import BULK_BATCH, UNFINISHED, OnProgress, Selection, Selector
from asyncqueue.api.transfer import Transferred
from asyncqueue.durable.control import outbox
from asyncqueue.errors import ConfigurationError
from asyncqueue.operations.formats import plural
from asyncqueue.values import checks
from asyncqueue.values.model import CRASHED, STATES, State

Verb = Literal["retry", "cancel", "delete", "move"]

_INACTIVE = tuple(state for state in STATES if state != "active")
FITTING_STATES: dict[Verb, tuple[State, ...]] = {
    "retry": ("failed", "cancelled", "scheduled"),
    "cancel": UNFINISHED,
    "delete": _INACTIVE,
    "move": STATES,
}
PAST_TENSE: dict[Verb, str] = {
    "retry": "retried",
    "cancel": "cancelled",
    "delete": "deleted",
    "move": "moved",
}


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
        """This action, confined to the jobs that match now."""
        info = await app.queue(self.queue).info()
        selector = replace(self.selector, before=info.at)
        if self.selector == Selector(states=selector.states) and not self.spares_crashes:
            count = sum(info.counts[state] for state in selector.states)
            return replace(self, selector=selector, count=count)
        count = crashes = 0
        selection = Selection(state_of(app).client, self.queue, selector)
        async for page in selection.pages(size=BULK_BATCH):
            count += len(page)
            if self.spares_crashes:
                crashes += sum(job.errors[-1].type == CRASHED for job in page if job.errors)
        return replace(self, selector=selector, count=count - crashes, crashes=crashes)

    async def run(self, app: App, progress: OnProgress | None = None) -> Transferred:
        client = state_of(app).client
        selector = replace(self.selector, skip_crashes=self.spares_crashes)
        # A job that changes state during a count over several states may be missed by it.
        most = self.count if len(selector.states) == 1 else None
        if self.verb == "move":
            to = checks.name("the queue to move to", self.to)
            return await transfer.move(
                client, self.queue, to, selector, most=most, progress=progress
            )
        selection = Selection(client, self.queue, selector)
        return Transferred(await selection.apply(self.verb, most=most, progress=progress))

    async def finish_earlier_moves(self, app: App) -> None:
        """A move that was killed in its last batch left jobs in transit, and none to count."""
        await outbox.deliver(state_of(app).client, self.queue)

    def __str__(self) -> str:
        """Such as `Cancel 3 waiting jobs of group 'eu' in mail`."""
        place = f"{'from' if self.verb in ('delete', 'move') else 'in'} {self.queue}"
        to = f" to {self.to}" if self.to else ""
        return f"{self.verb.capitalize()} {describe(self.selector, self.count or 0)} {place}{to}"


def states_in_words(states: Sequence[State]) -> str:
    if set(states) >= set(_INACTIVE):
        return ""
    return "unfinished" if set(states) == set(UNFINISHED) else " or ".join(states)


def describe(selector: Selector, count: int) -> str:
    """Such as `3 failed jobs of tasks.send with order=7`."""
    owners = [selector.task, selector.group and f"group {selector.group!r}"]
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
