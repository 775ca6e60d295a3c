"""The worker's rules that need no store: exchanges, and the sizes of batches."""

from itertools import pairwise
from types import SimpleNamespace

from hypothesis import given, settings
from hypothesis import strategies as st

from asyncqueue.stores.contract.records import ExchangeResult, Fill, Outcome
from asyncqueue.stores.contract.store import BATCH, BATCH_BYTES
from asyncqueue.worker.collector import batch_size
from asyncqueue.worker.protocol import ExchangeProtocol

seeded = settings(derandomize=True, deadline=None, max_examples=50)


def joined():
    protocol = ExchangeProtocol("w", 1000)
    protocol.joined = True
    return protocol


def ended(id, token="w:1", size=0):
    return SimpleNamespace(outcome=Outcome(id, token, "complete", bytes(size)))


@seeded
@given(st.lists(st.tuples(st.integers(0, 700), st.sampled_from([0, 20_000])), max_size=4))
def test_every_outcome_is_sent_once_and_in_order_in_requests_of_bounded_size(bursts):
    protocol, given, sent, settled = joined(), [], [], []
    while bursts or protocol.urgent:
        count, size = bursts.pop() if bursts else (0, 0)
        for _ in range(count):
            given.append(ended(str(len(given)), size=size))
            protocol.settle(given[-1])
        outcomes = protocol.compose(1).outcomes
        assert len(outcomes) <= BATCH
        assert sum(len(outcome.result) for outcome in outcomes[:-1]) < BATCH_BYTES
        sent += outcomes
        settled += protocol.accept(ExchangeResult(0))
    assert (sent, settled) == ([each.outcome for each in given], given)
    assert not protocol.has_outcomes


def test_a_replay_keeps_its_token_and_outcomes_but_asks_for_no_slots():
    protocol = joined()
    protocol.settle(ended("a"))
    first = protocol.compose(5)
    protocol.settle(ended("b"))

    replay = protocol.replay()

    assert (replay.token, replay.outcomes, replay.count) == (first.token, first.outcomes, 0)
    assert protocol.claiming is replay
    protocol.accept(ExchangeResult(0))
    assert protocol.ready
    assert [outcome.id for outcome in protocol.compose(5).outcomes] == ["b"]


def test_a_notification_that_comes_during_a_round_trip_is_not_lost():
    protocol = joined()
    protocol.compose(1)
    protocol.prompt()
    protocol.accept(ExchangeResult(0, more=False))
    assert not protocol.idle
    protocol.compose(1)
    protocol.accept(ExchangeResult(0, more=False))
    assert protocol.idle


def test_nothing_is_claimed_before_the_worker_has_joined():
    protocol = ExchangeProtocol("w", 1000)
    protocol.compose(5, fills=[Fill("t", 0, "", 0, 1)], wanted=["a"])
    assert protocol.claiming is None


def test_two_outcomes_for_one_job_go_in_order_in_two_requests():
    protocol, sent = joined(), []
    for token in ["w:9", "w:10"]:
        protocol.settle(ended("a", token))
    while protocol.urgent:
        sent.append([outcome.token for outcome in protocol.compose(0).outcomes])
        protocol.accept(ExchangeResult(0))
    assert sent == [["w:9"], ["w:10"]]


@seeded
@given(st.integers(1, BATCH), st.integers(2, 40))
def test_each_retry_goes_in_a_smaller_batch_and_the_last_goes_alone(size, attempts):
    task = SimpleNamespace(
        batch=SimpleNamespace(size=size), retry=SimpleNamespace(attempts=attempts)
    )
    sizes = [batch_size(task, attempt) for attempt in range(1, attempts + 1)]
    assert (sizes[0], sizes[-1]) == (size, 1)
    assert all(later < each or later == 1 for each, later in pairwise(sizes))
