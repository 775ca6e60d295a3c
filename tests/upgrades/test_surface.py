"""Every name, parameter, flag and route that a release offered is still there."""

import json
import os
import subprocess
import sys

import pytest

from tests.support.programs import ROOT

ANNOUNCED = {
    "asyncqueue.App takes prefix differently",
    "await asyncqueue.App.migrate has lost finish",
    *(f"asyncqueue migrate {flag} is gone" for flag in ("--finish", "--yes", "-y")),
}
"""The breaks whose upgrade steps are in CHANGELOG.md."""


def surface(env):
    command = [sys.executable, "-m", "tests.upgrades.surface"]
    done = subprocess.run(command, cwd=ROOT, env=os.environ | env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def breaks(old, new):
    for name, parameters in old.items():
        if name not in new:
            yield f"{name} is gone"
            continue
        for parameter, (position, keyword, default) in parameters.items():
            now = new[name].get(parameter)
            if now is None:
                yield f"{name} has lost {parameter}"
            elif (
                position not in (None, now[0]) or keyword > now[1] or default not in (None, now[2])
            ):
                yield f"{name} takes {parameter} differently"
        for parameter, (_, _, default) in new[name].items():
            if parameters and parameter not in parameters and default is None:
                yield f"{name} now needs {parameter}"


@pytest.mark.slow
def test_what_a_release_offered_is_still_offered(released):
    old, new = surface(released), surface({})

    assert not old["file"].startswith(str(ROOT))
    assert {"await asyncqueue.App.enqueue", "asyncqueue worker --burst", "GET /jobs"} <= {
        *old["surface"]
    }
    assert set(breaks(old["surface"], new["surface"])) - ANNOUNCED == set()


def test_the_comparison_notices_each_kind_of_break():
    old = {"f": {"a": [0, True, None], "b": [None, True, "1"]}, "g": {}}

    assert list(breaks(old, {**old, "f": {**old["f"], "c": [None, True, "0"]}, "h": {}})) == []
    assert list(breaks(old, {"f": {"a": [1, True, None], "c": [0, True, None]}})) == [
        "f takes a differently",
        "f has lost b",
        "f now needs c",
        "g is gone",
    ]
