"""One program under Celery and under asyncqueue: a client must observe the same of both."""

import json
import re
from contextlib import ExitStack

import pytest

from tests.celery.porting import PROGRAMS, SIDES, Installed
from tests.support import RedisServer

pytestmark = [pytest.mark.slow, pytest.mark.timeout(280)]

SCENARIOS = re.findall(r"@scenario\ndef (\w+)", (PROGRAMS / "shop/scenarios.py").read_text())


def observe(folders, program, client, *flags, beat=False):
    """Start each side's worker once, run the two clients side by side, and return their reports."""
    with ExitStack() as stack:
        runs, enter = [], stack.enter_context
        for side in SIDES:
            copy = Installed(program, side, folders.mktemp(side), BROKER=enter(RedisServer()).url)
            if beat and side == "celery":
                enter(copy.command("beat"))
            runs.append((copy, enter(copy.worker(*flags)), enter(copy.python("-m", client))))
        for _, worker, process in runs:
            assert process.wait_sync(250) == 0, process.output + worker.output[-3000:]
        return [json.loads((copy.folder / "observed.json").read_text()) for copy, *_ in runs]


@pytest.fixture(scope="module")
def observed(tmp_path_factory):
    flags = "-c", 2, "-Q", "celery,other"
    return observe(tmp_path_factory, "shop", "shop.scenarios", *flags, beat=True)


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_a_client_observes_the_same(scenario, observed):
    celerys, ours = (side[scenario] for side in observed)
    assert "observed" in celerys, celerys
    assert ours == celerys


def test_a_django_project_has_the_same_settings_connections_and_commits(tmp_path_factory):
    celerys, ours = observe(tmp_path_factory, "website", "website.client", "-c", 1)
    assert ours == celerys
    assert ours[:4] == ["[False, 'site', 40]", "DoesNotExist()", ours[0], [True, False]]
    assert ours[-1] == "found"
