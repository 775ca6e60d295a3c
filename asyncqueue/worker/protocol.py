"""The rules of one queue's exchanges: what to send next, and what each answer means. No I/O."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from typing import Generic, Protocol, TypeVar

from asyncqueue.errors import StoreError
from asyncqueue.stores.contract.records import Exchange, ExchangeResult, Fill, Outcome, Presence
from asyncqueue.stores.contract.store import BATCH, BATCH_BYTES

_REQUEUE_WEIGHT = 2048


class Ended(Protocol):
    @property
    def outcome(self) -> Outcome | None: ...


E = TypeVar("E", bound=Ended)


class ExchangeProtocol(Generic[E]):
    """One exchange is unanswered at a time, and it is sent again until an answer comes.

    The slot allocator reads `ready`, `prompted` and `urgent` to decide when the next one goes.
    """

    def __init__(self, worker: str, lease: int) -> None:
        self.ready = True
        """A claim might get a job."""
        self.prompted = True
        """A notification or a timer asked for a look after the last request was composed."""
        self.urgent = False
        """There is something to send, with or without free slots."""
        self.backlog = False
        """Jobs were waiting at the last answer, if only behind a limit."""
        self.joined = False
        self.problem: StoreError | None = None
        """Why the last try at an exchange failed, if it did."""
        self.request: Exchange | None = None
        """Sent, and not yet answered."""
        self._worker = worker
        self._lease = lease
        self._number = 0
        self._unsent: list[E] = []
        self._sent: list[E] = []

    @property
    def claiming(self) -> Exchange | None:
        """The unanswered request, if it may have taken locks."""
        request = self.request
        if request and (request.count or request.replay or request.fills or request.wanted):
            return request
        return None

    @property
    def in_flight(self) -> bool:
        return self.request is not None and self.problem is None

    @property
    def has_outcomes(self) -> bool:
        return bool(self._unsent or self._sent)

    @property
    def has_unsettled_claims(self) -> bool:
        """The store is there, and may hold locks for this worker whose jobs never started."""
        return self.problem is None and (self.has_outcomes or self.claiming is not None)

    @property
    def idle(self) -> bool:
        """There is nothing to send, and nothing that may be claimed now."""
        return not (self.ready or self.urgent or self.request)

    def prompt(self) -> None:
        self.ready = self.prompted = True

    def settle(self, ended: E) -> None:
        """Send this outcome with the next request."""
        self._unsent.append(ended)
        self.urgent = True

    def compose(
        self,
        count: int,
        presence: Presence | None = None,
        fills: Sequence[Fill] = (),
        wanted: Sequence[str] = (),
    ) -> Exchange:
        """The next request: as many outcomes as fit, and a claim for up to `count` jobs."""
        unsent, size = self._unsent, 0
        outcomes: dict[str, Outcome] = {}
        for ended in islice(unsent, BATCH):
            outcome = ended.outcome
            assert outcome is not None
            if size >= BATCH_BYTES or outcome.id in outcomes:  # a request has one for each job
                break
            outcomes[outcome.id] = outcome
            size += len(outcome.result) if outcome.verdict == "complete" else _weight(outcome)
        self._sent = unsent[: len(outcomes)]
        del unsent[: len(outcomes)]
        self.prompted, self.urgent = False, bool(unsent)
        self._number += 1
        if not self.joined:  # limits are declared on joining, and must precede any claim
            count, fills, wanted = 0, (), ()
        request = self.request = Exchange(
            self._worker, self._number, [*outcomes.values()], count, self._lease, presence
        )
        request.fills, request.wanted = fills, wanted
        return request

    def replay(self) -> Exchange:
        """The unanswered request again. It asks for no jobs, so that other queues can use the
        slots while this one's store is away."""
        assert self.request is not None
        self.request = replace(self.request, count=0, replay=True)
        return self.request

    def accept(self, result: ExchangeResult) -> list[E]:
        """Take the answer to the request, and return what it settled."""
        assert self.request is not None
        self.ready = result.more or self.prompted or self.request.replay
        self.backlog = result.backlog
        self.request = None
        settled, self._sent = self._sent, []
        return settled

    def farewell(self) -> Exchange:
        return Exchange(self._worker, self._number + 1, leaving=True)


def _weight(outcome: Outcome) -> int:
    """An outcome's cost to the store, as bytes. A requeue walks past `offset` other jobs."""
    error = len(outcome.error.traceback) if outcome.error else 0
    followups = sum(len(job.payload) for job in outcome.followups)
    return error + followups + max(outcome.offset, 0) * _REQUEUE_WEIGHT
