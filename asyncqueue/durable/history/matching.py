"""Matches the calls that a workflow's code makes with its history.

Outcomes are handed over in the recorded order, so concurrent branches interleave as they did.
"""

from __future__ import annotations

from collections import deque

from asyncqueue.durable.history.history import History, Record
from asyncqueue.durable.history.identity import CANCEL, CallId, Digests, Kind


class Matcher:
    """One replay's progress through a history."""

    def __init__(self, history: History) -> None:
        self.unclaimed = {id: each for id, each in history.records.items() if id != CANCEL}
        """The recorded calls that the code hasn't made yet, patches apart."""
        self.unasked = {id for id in self.unclaimed if id.kind == "patch"}
        """The recorded patches that the code hasn't asked about yet."""
        for id in self.unasked:
            del self.unclaimed[id]
        self.legacy = any(each.legacy for each in self.unclaimed.values())
        """Some calls are of format 2. It recorded a step only at its end, so a call that isn't
        recorded may come before some that are."""
        self._by_given = {(id.kind, id.name, r.given): id for id, r in self.unclaimed.items()}
        self._occurrences: dict[tuple[Kind, str, str, bool], int] = {}
        self._used: set[CallId] = set()
        self._ahead = deque(each for id, each in history.outcomes.items() if id.kind != "patch")
        self._passed: dict[CallId, Record] = {}

    @property
    def caught_up(self) -> bool:
        """No recorded outcome is left to hand over."""
        return not self._ahead

    @property
    def next_is_legacy(self) -> bool:
        """The next outcome is of format 2, and its call has been made."""
        return bool(self._ahead) and self._ahead[0].legacy and self._ahead[0].id in self._used

    def identify(
        self, kind: Kind, name: str, digests: Digests, old_name: str | None = None
    ) -> tuple[CallId, str]:
        """The id of the recorded call that this one is, or else a new id; and its `given` tag.

        `old_name` is the name that format 2 had for it.
        """
        given = self._tag(kind, name, digests.given, given=True)
        id = CallId(kind, name, self._tag(kind, name, digests.effective, given=False))
        if self.unclaimed:
            candidates = [self._by_given.get((kind, name, given)), id]
            if old_name is not None and self.legacy:
                old = CallId(kind, old_name, self._tag(kind, old_name, digests.effective, False))
                candidates += [old] if old in self.unclaimed and self.unclaimed[old].legacy else []
            for candidate in candidates:
                if candidate in self.unclaimed:
                    return candidate, given
        while id in self._used:  # by a call that was matched by its `given` tag
            id = CallId(kind, name, self._tag(kind, name, digests.effective, given=False))
        return id, given

    def claim(self, id: CallId) -> None:
        """The workflow's code has made this call."""
        self._used.add(id)
        self.unclaimed.pop(id, None)
        if record := self._passed.pop(id, None):
            self._ahead.appendleft(record)

    def next_turn(self) -> list[Record]:
        """The outcomes to hand over now; none once the replay has caught up.

        No branch can advance without one. So an outcome whose call hasn't been made is passed over
        until it is: a deploy may have changed the order of two calls.
        """
        turn: list[Record] = []
        while self._ahead:
            record = self._ahead[0]
            is_made = record.id in self._used or record.id == CANCEL
            if turn and not (record.together and is_made):
                break
            self._ahead.popleft()
            if is_made:
                turn.append(record)
            else:
                self._passed[record.id] = record
        return turn

    def excuse_removed(self) -> None:
        """Format 2 let a deploy remove steps. The code has gone past these with no call in their
        place, so it no longer has them."""
        for id, record in self._passed.items():
            if record.legacy:
                self.unclaimed.pop(id, None)

    def likeliest(self, id: CallId | None) -> Record:
        """The unclaimed call that a new one has most likely taken the place of."""
        records = list(self.unclaimed.values())
        return next((each for each in records if id and each.id[:2] == id[:2]), records[0])

    def _tag(self, kind: Kind, name: str, digest: str, given: bool) -> str:
        key = kind, name, digest, given
        occurrence = self._occurrences[key] = self._occurrences.get(key, 0) + 1
        return f"{digest}#{occurrence}"
