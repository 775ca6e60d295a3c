"""A short run of `scripts/chaos`, and proof that its audit can fail."""

import re
import sys

import pytest

from scripts.chaos_kit import audit
from scripts.chaos_kit.plan import KINDS, Settings, faults_of
from tests.support import Process
from tests.support.programs import ROOT

FULL = Settings(seed=1, jobs=100_000, faults=250, interval=1.2, lease=15)


def chaos(tmp_path, *flags):
    command = [sys.executable, "-m", "scripts.chaos_kit", "--lease", "3", *flags]
    with Process(command, cwd=ROOT, env={"TMPDIR": tmp_path}) as run:
        code = run.wait_sync(timeout=280)
    print(run.output)
    lines = re.findall(r"^ *([\d,]+) (.*)", run.output, re.MULTILINE)
    return code, {label: int(count.replace(",", "")) for count, label in lines}


@pytest.mark.slow
@pytest.mark.timeout(300)
def test_a_short_storm_loses_nothing(tmp_path):
    code, tally = chaos(tmp_path, "--jobs", "1500", "--faults", "24", "--interval", "0.6")

    assert code == 0
    assert tally["jobs acknowledged"] == 1500
    assert [tally[problem] for problem in audit.PROBLEMS] == [0] * 5


@pytest.mark.slow
@pytest.mark.timeout(300)
def test_a_broken_token_check_is_caught(tmp_path):
    flags = ["--jobs", "500", "--faults", "3", "--interval", "4.5", "--only", "freeze worker"]

    code, tally = chaos(tmp_path, *flags, "--break-token-check")

    assert code == 1
    assert tally[audit.TWICE] > 0


def test_a_seed_decides_the_faults():
    faults = faults_of(FULL)
    assert faults == faults_of(FULL) != faults_of(Settings(**{**vars(FULL), "seed": 2}))
    assert {fault.kind for fault in faults} == set(KINDS)


class Info:
    def __init__(self, state, result=None):
        self.state, self.result = state, result


@pytest.mark.parametrize(
    ("info", "second_run_at", "hindrance", "problem"),
    [
        (None, None, 0, audit.LOST),
        (Info("active"), None, 0, audit.STUCK),
        (Info("completed", "another's"), None, 0, audit.WRONG),
        (Info("completed", "b"), 20, 0, audit.UNEXPLAINED),
        (Info("completed", "b"), 20, 1, audit.UNEXPLAINED),
        (Info("completed", "b"), 10, 10, audit.UNEXPLAINED),
        (Info("completed", "b"), 20, 16, None),
    ],
)
def test_the_audit_accepts_only_what_a_fault_explains(
    ledger, info, second_run_at, hindrance, problem
):
    ledger.append("acknowledged", numbers=[0])
    ledger.append("spawned", target="worker 0", process=1)
    ledger.append("hindered", target="worker 0", began=0, ended=hindrance)
    ledger.append("start", id="0", token="a", pid=1, claimed=0, retries=False)
    if second_run_at:
        ledger.append("start", id="0", token="b", pid=2, claimed=second_run_at, retries=False)

    problems = audit.Audit(ledger, lease=15).verdict([info]).problems

    assert [name for name, cases in problems.items() if cases] == [problem] * bool(problem)
