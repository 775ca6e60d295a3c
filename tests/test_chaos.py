"""A short run of `scripts/chaos` on each store, and proof that its audit can fail."""

import re
import sys
from collections import defaultdict
from dataclasses import replace

import pytest

from scripts.chaos_kit import audit, ledger, promises, talk
from scripts.chaos_kit.audit import End
from scripts.chaos_kit.plan import KINDS, STORES, Settings, faults_of
from scripts.chaos_kit.records import (
    Acquired,
    ChildRan,
    Ended,
    Heard,
    Hindered,
    Occupied,
    Poisoned,
    Posting,
    Settled,
    Spawned,
    Started,
    StepRan,
    StepReturned,
    Triggered,
)
from scripts.chaos_kit.trial import PROBLEMS
from tests.support import Process
from tests.support.programs import ROOT


def chaos(tmp_path, flags, *more):
    """The exit code, and each row of the report with its count on each store."""
    command = [sys.executable, "-m", "scripts.chaos_kit", *flags.split(), *more]
    with Process(command, cwd=ROOT, env={"TMPDIR": tmp_path}) as run:
        code = run.wait_sync(timeout=280)
    print(run.output)
    rows = re.findall(r"^((?: +[\d,]+)+) +[\d,]+ ([a-z].*)", run.output, re.MULTILINE)
    return code, {label: [*map(int, counts.replace(",", "").split())] for counts, label in rows}


@pytest.mark.slow
@pytest.mark.timeout(300)
@pytest.mark.stores(*STORES)
def test_a_short_storm_breaks_no_promise(tmp_path, store_kind):
    """Several storms at once would starve their workers of the CPU for longer than this lease."""
    flags = "--jobs 500 --faults 20 --interval 0.6 --lease 4 --poison 2 --entries 200 --accounts 20"

    code, rows = chaos(tmp_path, flags, f"--store={store_kind}")

    assert code == 0
    assert (rows["jobs acknowledged"], rows["poison jobs"]) == ([500], [2])
    assert all(rows["workflows"] + rows["triggers of keys"] + rows["shares of the limiter"])
    assert {count for problem in PROBLEMS for count in rows[problem]} == {0}


@pytest.mark.slow
@pytest.mark.timeout(300)
def test_a_broken_token_check_is_caught(tmp_path):
    flags = "--jobs 600 --faults 3 --interval 1.5 --lease 1.5 --poison 0 --break-token-check"

    code, rows = chaos(tmp_path, flags, "--entries=0", "--only", "freeze worker")

    assert code == 1
    assert rows[audit.TWICE] != [0]


FULL = Settings(store="cluster", seed=1, jobs=1, faults=250, interval=1.2, lease=15, poison=0)


def test_a_seed_decides_the_faults():
    faults = faults_of(FULL)
    assert faults == faults_of(FULL) != faults_of(replace(FULL, seed=2))
    assert {fault.kind for fault in faults} == set(KINDS)


def by_type(records):
    found = defaultdict(list)
    for record in [*(Spawned(f"worker {pid}", pid) for pid in range(9)), *records]:
        found[type(record)].append(record)
    return found


def runs(*times):
    """Runs of job 0, each in a process of its own and with that process's id as its token."""
    return [Started("0", str(pid), pid, at, began=at) for pid, at in enumerate(times)]


DONE = End("work", "completed", "1")
UNREACHED = End("metered", "completed", "1", "StoreUnavailable", 2)
RETRIED = [*runs(0, 14), Settled("0", "0", "retried")]
FIVE_RUNS = runs(0, 20, 40, 60, 80)


@pytest.mark.parametrize(
    ("end", "records", "problems"),
    [
        (None, runs(0), [audit.LOST]),
        (End("work", "active"), runs(0), [audit.STUCK]),
        (DONE, runs(0), [audit.WRONG]),
        (End("flow", "completed", [0, 0, 0, 1]), runs(0), [audit.WRONG]),
        (DONE, [*runs(0, 20), Settled("0", "0", "completed")], [audit.TWICE]),
        (DONE, runs(0, 20), [audit.UNEXPLAINED]),
        (DONE, [*runs(0, 20), Hindered("worker 0", 0, 1)], [audit.UNEXPLAINED]),
        (DONE, [*runs(0, 10), Hindered("worker 0", 0, 10)], [audit.UNEXPLAINED]),
        (DONE, [*runs(0, 20), Hindered("worker 0", 0, 16)], []),
        (DONE, [*runs(0, 20), Poisoned("7", 0, 1)], []),
        (UNREACHED, [*RETRIED, Hindered("worker 0", 0, 11)], []),
        (UNREACHED, [*RETRIED, Hindered("worker 1", 0, 11)], [audit.UNEXPLAINED]),
        (DONE, [*RETRIED, Hindered("worker 0", 0, 11)], [audit.UNEXPLAINED]),
        (
            End("work", "failed", None, "WorkerCrashed", 5),
            [*FIVE_RUNS, *(Ended(pid, 20 * pid + 1) for pid in range(5))],
            [],
        ),
        (
            End("work", "failed", None, "LockExpired", 5),
            [*FIVE_RUNS, *(Poisoned(str(pid + 1), pid, 20 * pid + 1) for pid in range(5))],
            [audit.BYSTANDER],
        ),
        (
            End("work", "completed", "2", "LockExpired", 3),
            [
                *runs(0, 20, 40),
                Poisoned("7", 0, 1),
                Poisoned("7", 1, 21),
                Settled("0", "2", "completed"),
            ],
            [audit.OVERCHARGED],
        ),
        (End("poison", "failed", None, "LockExpired"), runs(0), [audit.UNBLAMED]),
    ],
)
def test_the_audit_accepts_only_what_a_fault_explains(end, records, problems):
    verdict = audit.Audit(by_type(records), lease=15).judge({"0": end})
    assert list(verdict.problems) == problems


def occupying(scope, count, outcome="completed"):
    for job in map(str, range(count)):
        yield from [Occupied(scope, job, "t", 0, 1), Settled(job, "t", outcome)]


@pytest.mark.parametrize(
    ("records", "problem"),
    [
        ([*occupying("queue", 4)], None),
        ([*occupying("queue", 5)], promises.OVER_LIMIT),
        ([*occupying("queue", 5, "lost")], None),
        ([*occupying("group x", 3)], promises.OVER_LIMIT),
        ([Started("limited", str(n), 0, n / 50) for n in range(41)], promises.OVER_LIMIT),
        ([Started("limited", str(n), 0, n / 40) for n in range(99)], None),
        ([*occupying("key 1", 2)], promises.KEY_OVERLAP),
        ([Triggered("1", "0", 5), *runs(4)], promises.KEY_DROPPED),
        ([Triggered("1", "0", 5), *runs(6)], None),
        ([Acquired(pid, 0, 0, 1) for pid in range(4)], promises.OVER_LIMITER),
        ([*(Acquired(pid, 0, 0, 1) for pid in range(4)), Hindered("worker 0", -9, 0)], None),
        ([Acquired(0, n / 30, n / 30, n / 30) for n in range(21)], promises.OVER_LIMITER),
        ([StepReturned("0", "a", "x", 1), StepRan("0", "a", 2)], promises.STEP_AGAIN),
        ([StepReturned("0", "a", "x", 1), StepReturned("0", "a", "y", 2)], promises.STEP_AGAIN),
        ([StepRan("0", "reserve", 1)], promises.UNRELEASED),
        ([StepRan("0", "reserve", 1), StepRan("0", "release", 2)], None),
        ([ChildRan("0", 1, "one"), ChildRan("0", 1, "another")], promises.CHILD_TWICE),
        ([*runs(0), Started("1", "t", 0, 60)], promises.STANDSTILL),
        ([*runs(0), Started("1", "t", 0, 60), Hindered("store", 0, 40)], None),
    ],
)
def test_a_broken_promise_is_found(records, problem):
    found, queues = by_type(records), {"a": ["0", "1"], "b": [], "limited": ["limited"]}
    broken = promises.check(audit.Audit(found, lease=15), found, queues, {"0": DONE, "1": DONE})
    assert {name for name, _ in broken} == {problem} - {None}


@pytest.mark.parametrize(
    ("claims", "table", "problem"),
    [
        ([0, 1, 1, 3, 2], [1, 0, 2, 3], None),
        ([0, 1, 2, 3], [0, 1, 2, 2, 3], ledger.NOT_ONCE),
        ([0, 1, 2, 3], [0, 1, 2], ledger.NOT_ONCE),
        ([0, 1, 2, 3], [2, 1, 0, 3], ledger.OUT_OF_ORDER),
        ([0, 1, 2, 0, 3], None, ledger.OUT_OF_ORDER),
    ],
)
def test_a_wrong_ledger_is_found(claims, table, problem):
    settings = replace(FULL, entries=4, accounts=2)
    found = by_type(Posting(entry, at) for at, entry in enumerate(claims))
    ends = {ledger.id_of(entry): DONE for entry in range(4)}
    broken = ledger.check(audit.Audit(found, lease=15), found, settings, ends, table)
    assert {name for name, _ in broken} == {problem} - {None}


def test_a_garbled_stream_is_found():
    whole = talk.words_of(DONE.result)
    texts = [whole, whole[1:], whole[:3] + whole, whole[::-1]]
    found = [[*talk.check(by_type([Heard("0", text)]), {"0": DONE})] for text in texts]
    assert [*map(len, found)] == [0, 1, 1, 1]
