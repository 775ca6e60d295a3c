import json
import os
import pty
import subprocess
import sys

import pytest

SOURCE = """
import logging, structlog
from asyncqueue import App, Retry
{setup}

async def lifespan(app):
    await chatty.options(id="one").enqueue("hunter2")
    await app.enqueue_many(quiet.call() for _ in range(200))
    yield

app = App("memory://", lifespan=lifespan)

@app.task(name="quiet")
async def quiet() -> None: ...

@app.task(name="chatty", retry=Retry(attempts=1))
def chatty(password: str) -> None:
    structlog.get_logger().info("from structlog", odd=[b"\\xff", object(), float("nan")])
    logging.getLogger("shop").info("from %s", "logging", extra={{"order": 7}})
    try:
        raise ValueError("\\x1b[2J \\ud800")
    except ValueError:
        structlog.get_logger().exception("caught in structlog")
        logging.getLogger("shop").exception("caught in logging")
        raise
"""
CONTEXT = {"job_id": "one", "task": "chatty", "queue": "default", "attempt": 1}


@pytest.fixture
def work(run, write):
    def work(*flags, setup=""):
        write("tasks.py", SOURCE.format(setup=setup))
        return run("worker", "--burst", *flags)

    return work


@pytest.mark.parametrize("setup", ["", "logging.basicConfig(level=logging.INFO)"])
def test_json_lines_carry_the_job_and_no_local_variables(work, setup):
    outcome = work(setup=setup)
    lines = {line["event"]: line for line in outcome.logs}
    for event in ("from structlog", "from logging", "caught in structlog", "caught in logging"):
        assert lines[event].items() >= CONTEXT.items()
    assert lines["from logging"].items() >= {"logger": "shop", "order": 7, "level": "info"}.items()
    for event in ("caught in structlog", "caught in logging", "job failed"):
        assert lines[event]["level"] == "error"
        assert "Traceback" in lines[event]["exception"]
    assert all(line["timestamp"].endswith("Z") for line in outcome.logs)
    assert "hunter2" not in outcome.err
    assert outcome.out == ""


def test_each_completed_job_is_logged_once_unless_that_is_turned_off(work):
    def events(*flags):
        return [line["event"] for line in work(*flags).logs]

    every = events()
    assert every.count("job completed") == 200
    assert every[-1] == "worker stopped"
    assert {"job completed", "job failed"} & {*events("--no-log-jobs")} == {"job failed"}
    assert {*events("--log-level", "ERROR")} == {
        "job failed",
        "caught in structlog",
        "caught in logging",
    }


@pytest.mark.slow
def test_a_terminal_gets_text_in_which_a_job_cannot_put_escapes(write, tmp_path):
    write("tasks.py", SOURCE.format(setup=""))
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "asyncqueue", "worker", "--burst", "--no-log-jobs"]
    env = {**os.environ, "NO_COLOR": "1"}
    with (
        subprocess.Popen(command, stderr=theirs, cwd=tmp_path, env=env),
        open(ours, "rb", 0) as screen,
    ):
        os.close(theirs)
        shown = b""
        while b"worker stopped" not in shown:
            shown += screen.read(65536) or pytest.fail(shown.decode())
    assert b"info    from logging " in shown and b"job_id=one" in shown
    assert rb"ValueError: \x1b[2J" in shown
    assert b"\x1b" not in shown and b"hunter2" not in shown


def test_a_structlog_setup_of_the_users_own_is_left_alone(work):
    renderer = "lambda _, __, event: 'mine ' + event['event']"
    outcome = work(setup=f"structlog.configure(processors=[{renderer}])")
    assert outcome.out.count("mine job completed") == 200
    assert "mine from structlog" in outcome.out
    assert json.loads(outcome.err.splitlines()[0])["event"] == "from logging"


def test_a_logging_format_of_the_users_own_can_name_the_job(work):
    outcome = work(setup="logging.basicConfig(level='INFO', format='%(job_id)s: %(message)s')")
    assert "\none: from logging\n" in outcome.err
