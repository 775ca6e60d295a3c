"""What `logging` and Sentry hear, in programs that set up nothing else."""

import json
import sys

import pytest

from tests.support import Process
from tests.worker.executors.helpers import WAIT

pytestmark = pytest.mark.slow

SOURCE = """
import asyncio, atexit, json, logging, os, sentry_sdk
from asyncqueue import App, Retry, Worker
from asyncqueue.api.app import state_of
from asyncqueue.stores.contract.records import Exchange

class Memory(sentry_sdk.Transport):
    events = []

    def capture_envelope(self, envelope):
        self.events.extend(filter(None, [envelope.get_event()]))

@atexit.register
def save():
    with open("events.jsonl", "a") as file:
        file.writelines(json.dumps(event) + "\\n" for event in Memory.events)

integrations = []
{setup}
sentry_sdk.init("http://key@127.0.0.1/1", transport=Memory, integrations=integrations)

async def lifespan(app):
    if os.getpid() == int(os.environ.setdefault("WORKER", str(os.getpid()))):
        secret = os.environ["SECRET"]
        await slow.enqueue(secret)
        store = state_of(app).client.session().store
        await store.exchange("default", Exchange("dead", 1, count=1, lease=1))
        await asyncio.sleep(0.01)
        for task in TASKS:
            await task.options(headers={{"request": "r7"}}).enqueue(secret)
    yield

app = App("memory://", lifespan=lifespan)

def charge(password: str) -> None:
    try:
        int(password[:0])
    except ValueError as error:
        raise ExceptionGroup("both", [error, KeyError("card")]) from error

plain = app.task(charge, name="plain", retry=Retry(attempts=1))
apart = app.task(charge, name="apart", retry=Retry(attempts=1), isolate={isolate})

@app.task(name="slow", timeout=0.01, retry=Retry(attempts=1))
async def slow(password: str) -> None:
    await asyncio.sleep(60)

@app.task(name="flaky", retry=Retry(attempts=2, base=3600, cap=3600))
async def flaky(password: str) -> None:
    raise ConnectionError("not yet final")

TASKS = [plain, apart, slow, flaky]

if __name__ == "__main__":
    asyncio.run(Worker(app, log_headers=["request"]).run(burst=True))
"""
SCRIPT = ["tasks.py"]
COMMAND = ["-m", "asyncqueue", "worker", "tasks:app", "--burst", "--log-header", "request"]
TO_FILE = "logging.basicConfig(filename='app.log', format='%(name)s %(levelname)s %(message)s')"
# Sentry 2 makes an event of each error record by default, and Sentry 3 when it is asked to.
FROM_RECORDS = f"""{TO_FILE}
from sentry_sdk.integrations.logging import LoggingIntegration
integrations.append(LoggingIntegration(event_level=logging.ERROR))
"""


@pytest.mark.parametrize(
    ("words", "setup", "isolate"),
    [
        (SCRIPT, "", False),
        (SCRIPT, FROM_RECORDS, False),
        (COMMAND, "", True),
        (COMMAND, TO_FILE, False),
    ],
    ids=["script", "script with logging", "command", "command with logging"],
)
async def test_each_final_failure_is_reported_once_without_its_arguments(
    tmp_path, words, setup, isolate
):
    (tmp_path / "tasks.py").write_text(SOURCE.format(setup=setup, isolate=isolate))
    with Process([sys.executable, *words], cwd=tmp_path, env={"SECRET": "hunter2"}) as program:
        assert await program.wait(WAIT) == 0, program.output

    sent = (tmp_path / "events.jsonl").read_text()
    events = [json.loads(line) for line in sent.splitlines()]
    errors = [(event["extra"]["task"], event["exception"]["values"][-1]) for event in events]
    assert sorted((task, error["type"]) for task, error in errors) == [
        ("apart", "ExceptionGroup"),
        ("plain", "ExceptionGroup"),
        ("slow", "JobFailure"),
        ("slow", "TimeoutError"),
    ]
    for task in ("plain", "apart"):
        assert dict(errors)[task]["stacktrace"]["frames"][-1]["function"] == "charge"

    written = (tmp_path / "app.log").read_text() if setup else program.output
    assert written.count("job failed") == 4
    assert "in charge" in written and "r7" in written
    if setup:
        assert written.count("asyncqueue ERROR job failed") == 4
        assert "job failed" not in program.output
    assert "hunter2" not in sent + written
