"""Matches a run's calls with the history, and says in which order their outcomes are handed over.

Handing them over in the recorded order makes concurrent branches interleave as they did before.
"""

from __future__ import annotations

from collections import Counter, deque

from asyncqueue.durable.history.history import History, Record
from asyncqueue.durable.history.identity import CallId, Kind


class Replay:
    def __init__(self, history: History) -> None:
        self._occurrences: Counter[tuple[Kind, str, str]] = Counter()
        self._unclaimed: dict[tuple[Kind, str], dict[CallId, Record]] = {}
        for id, record in history.records.items():
            self._unclaimed.setdefault((id.kind, id.name), {})[id] = record
        self._ahead = deque(history.outcomes.values())
        self._passed: set[Record] = set()
        self._ready: set[Record] = set()  # claimed, ended, and not yet handed over

    @property
    def caught_up(self) -> bool:
        """No outcome is left to hand over, so a new call may start."""
        return not self._ahead

    @property
    def ready(self) -> set[Record]:
        return self._ready

    def identify(self, kind: Kind, name: str, digest: str) -> CallId:
        """The id of the next call with these arguments."""
        key = kind, name, digest
        occurrence = self._occurrences[key] = self._occurrences.get(key, 0) + 1
        return CallId(kind, name, f"{digest}#{occurrence}")

    def claim(self, id: CallId) -> None:
        """The workflow's code has made this call."""
        namesakes = self._unclaimed.get((id.kind, id.name))
        record = namesakes.pop(id, None) if namesakes else None
        if record is None or record.state == "waiting":
            return
        self._ready.add(record)
        if record in self._passed:
            self._passed.remove(record)
            self._ahead.appendleft(record)

    def add(self, record: Record) -> None:
        """A call of this run has ended, and the store has its outcome."""
        self._ready.add(record)
        self._ahead.append(record)

    def take_alone(self, record: Record) -> bool:
        """Hand over this outcome at once, if it is next and nothing ran beside its call."""
        return (
            record.alone and bool(self._ahead) and self._ahead[0] is record and bool(self._take())
        )

    def next_turn(self) -> list[Record]:
        """The outcomes to hand over now; none if the next one's call hasn't been made."""
        turn: list[Record] = []
        while self._ahead and self._ahead[0] in self._ready:
            if turn and not self._ahead[0].together:
                break
            turn.append(self._take())
        return turn

    def pass_over(self) -> None:
        """No branch can advance, so the code makes the next calls later, or no longer does."""
        while self._ahead and self._ahead[0] not in self._ready:
            self._passed.add(self._ahead.popleft())

    def unclaimed_namesake(self, id: CallId) -> Record | None:
        """A recorded call that this new one may be a changed form of."""
        namesakes = self._unclaimed.get((id.kind, id.name))
        return next(iter(namesakes.values())) if namesakes else None

    def _take(self) -> Record:
        record = self._ahead.popleft()
        self._ready.remove(record)
        return record
