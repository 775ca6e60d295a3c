import sys

import pytest

from tests.support import Process

USERS_TESTS = """
import os
import sys

def test_nothing_is_imported_until_the_fixture_is_used():
    assert "asyncqueue" not in sys.modules

def test_the_fixture_enters_a_harness(asyncqueue_harness):
    from tasks import app, double
    harness = asyncqueue_harness(app)
    double.options(delay=3600).enqueue_sync(2)
    assert [job.result for job in harness.drain_sync()] == [4]

def test_the_app_has_its_own_store_again():
    from tasks import double
    assert double.options(id="x").enqueue_sync(1).created
    assert os.path.exists("real.db")
"""
USERS_TASKS = """
from asyncqueue import App
app = App("sqlite:///real.db")

@app.task
async def double(n: int) -> int:
    return 2 * n
"""


@pytest.mark.slow
def test_pytest_finds_the_fixture_and_pays_nothing_for_it_otherwise(tmp_path):
    (tmp_path / "test_mine.py").write_text(USERS_TESTS)
    (tmp_path / "tasks.py").write_text(USERS_TASKS)
    command = [sys.executable, "-m", "pytest", "-W", "error", "-p", "no:asyncio"]
    with Process(command, cwd=tmp_path) as run:
        assert run.wait_sync(90) == 0, run.output
        assert "3 passed" in run.output
