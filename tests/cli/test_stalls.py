"""A process whose event loop has stopped turning is ended."""

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.stores("sqlite")]


@pytest.mark.parametrize("again", [False, True], ids=["forks once", "keeps forking"])
async def test_a_handler_that_forks_and_then_hangs_ends_its_worker(app, spawn_worker, again):
    await app.enqueue("fork_and_hang", {"again": again})
    worker = spawn_worker("tests.cli.tasks:app", "--max-stall", "1", "--lease", "1")
    assert await worker.wait(30) == 1
    assert "in fork_and_hang" in worker.output
