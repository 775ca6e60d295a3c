"""Arguments reach no log, metric, span or Sentry event, however their job fails."""

import json
import secrets

import pytest

SETTINGS = """
INSTALLED_APPS = ["asyncqueue.django"]
ROOT_URLCONF = "program"  # where a child process finds the tasks
TASKS = {"default": {
    "BACKEND": "asyncqueue.django.Backend",
    "OPTIONS": {"url": "sqlite:///jobs.db", "max_payload": 20_000},
}}
"""
# The marker comes from the environment, since tracebacks and Sentry both quote source lines.
PROGRAM = '''
import asyncio, json, logging, os, signal, threading, time, traceback

from importlib import import_module

import django, sentry_sdk, structlog
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import ConsoleSpanExporter, SimpleSpanProcessor
from prometheus_client import generate_latest
from pydantic import BaseModel, field_validator

from asyncqueue import App, Depends, Fail, JobInfo, Retry, Worker, current_job
from asyncqueue.api.app import state_of
from asyncqueue.logs import log
from asyncqueue.stores.contract.records import Exchange
from asyncqueue.telemetry import enable_metrics, enable_tracing
from asyncqueue.workflows import Signal, sleep, step

class Sentry(sentry_sdk.transport.Transport):
    def capture_envelope(self, envelope):
        for item in envelope.items:
            print("SENTRY", item.get_bytes().decode(), flush=True)

class Nosy(logging.Handler):
    """Prints all that any handler could find in a record, its frames' variables included."""
    def emit(self, record):
        print("LOG", record.getMessage(), {**vars(record), "exc_info": None}, flush=True)
        if record.exc_info and record.exc_info[0]:
            trace = traceback.TracebackException(*record.exc_info, capture_locals=True)
            print(*trace.format(), flush=True)

logging.basicConfig(level=logging.INFO, handlers=[Nosy()])
logging.getLogger("asyncqueue").setLevel(logging.DEBUG)
if os.environ["LOGS"] == "structlog":
    structlog.configure()
sentry_sdk.init("http://key@127.0.0.1/1", transport=Sentry, attach_stacktrace=True)
django.setup()

from asyncqueue.django import app
from asyncqueue.django.framework import Task

provider = TracerProvider()
provider.add_span_processor(SimpleSpanProcessor(ConsoleSpanExporter()))
enable_tracing(app, tracer_provider=provider)
enable_metrics(app)
TWICE = Retry(attempts=2, base=0)
cases = {}

def case(declare=app.task, **options):
    def register(function):
        if not options.get("isolate"):
            name = function.__name__
            cases[name] = declare(name=name, retry=TWICE, **options)(function)
        elif os.environ["LOGS"] == "logging":  # each child process takes seconds to start
            name = function.__name__ + "_isolated"
            cases[name] = declare(name=name, retry=Retry(attempts=1), **options)(function)
        return function
    return register

class Card(BaseModel):
    number: str

    @field_validator("number")
    @classmethod
    def digits(cls, number):
        return str(int(number))

@app.task(name="wants_int")
async def wants_int(n: int = 0, card: Card | None = None, counts: dict[str, int] = {}): ...

@case()
async def on_the_loop(secret: str):
    try:
        raise KeyError("card")
    except KeyError as error:
        raise ExceptionGroup("both", [error, ValueError("no")]) from error

@case()
@case(isolate=True)
def plain(secret: str):
    raise ValueError("no")

@case()
async def gives_up(secret: str):
    raise Fail("no")

@case()
@case(isolate=True)
def exits(secret: str):
    raise SystemExit(3)

@case(isolate=True)
def killed(secret: str):
    os.kill(os.getpid(), signal.SIGKILL)

@case(timeout=0.05)
async def late_on_the_loop(secret: str):
    await asyncio.sleep(60)

@case(timeout=0.05)
@case(timeout=0.5, isolate=True)
def late(secret: str):
    while not current_job().interrupted:
        time.sleep(0.01)
    raise ValueError("after the timeout")

@case()
@case(isolate=True)
def wrong_result(secret: str) -> dict[str, int]:
    return {secret: secret}

@case()
async def changed_result(secret: str):
    return (secret,)

@case()
async def large_result(secret: str) -> str:
    return secret * 2000

def fails_to_close():
    yield
    raise ValueError("no")

@case()
async def dependency(secret: str, _=Depends(fails_to_close)): ...

@case()
async def enqueues_badly(secret: str):
    await wants_int.enqueue(secret)

@case()
@case(isolate=True)
def enqueues_badly_by_name(secret: str):
    app.enqueue_sync("wants_int", {"card": {"number": secret}})

@case()
async def enqueues_a_bad_key(secret: str):
    await wants_int.enqueue(counts={secret: "x"})

@case()
async def enqueues_no_mapping(secret: str):
    await app.enqueue("wants_int", [secret])

@case(app.batch, size=2)
async def whole_batch(secrets: list[str]):
    raise ValueError("no")

@case(app.batch, size=2)
@case(app.batch, size=2, isolate=True)
def batch_item(secrets: list[str]) -> list[Exception]:
    try:
        raise ValueError("no")
    except ValueError as error:
        return [error] * len(secrets)

@step(retry=TWICE)
async def raising_step(secret: str):
    raise ValueError("no")

@step(retry=TWICE)
def raising_plain_step(secret: str):
    raise ValueError("no")

@step
async def int_step(n: int): ...

@step
async def echo_step(secret: str) -> str:
    return secret

@step(retry=TWICE)
async def wrong_step(secret: str) -> int:
    return secret

@case(app.workflow)
async def in_a_step(secret: str):
    await raising_step(secret)

@case(app.workflow)
async def in_a_plain_step(secret: str):
    await raising_plain_step(secret)

@case(app.workflow)
async def step_arguments(secret: str):
    await int_step(secret)

@case(app.workflow)
async def step_result(secret: str):
    await wrong_step(secret)

@case(app.workflow)
async def in_a_child(secret: str):
    await (await cases["plain"].enqueue(secret)).result()

@case(app.workflow)
async def in_a_childs_step(secret: str):
    await (await cases["in_a_step"].enqueue(secret)).result()

@case()
async def awaits_a_workflow(secret: str):
    await (await cases["in_a_step"].enqueue(secret)).result()

@case()
async def awaits_a_divergence(secret: str):
    await (await cases["diverges"].enqueue(secret)).result()

@case()
async def sees_an_error_line(secret: str):
    log.error("the store refused a request")
    raise Fail("no")

@case(app.workflow)
async def diverges(secret: str):
    await echo_step(secret + str(current_job().attempt))
    raise ValueError("no")

@case(app.workflow, max_history=2000)
async def long_history(secret: str):
    for n in range(100):
        await echo_step(secret + str(n))

@case(app.workflow)
async def bad_signal(secret: str):
    await Signal[int]("n").send(app.queue().job("nobody"), secret)

@cases["plain"].on_failure
def failing_hook(job: JobInfo):
    raise Fail("the hook failed too")

def django_plain(secret):
    raise ValueError("no")

async def django_async(secret):
    raise ValueError("no")

def django_result(secret):
    return secret.encode() + bytes([255])

def django_late(secret):
    late(secret)

django_task = import_module(Task.__module__).task
django_cases = list(map(django_task, [django_plain, django_async, django_result, django_late]))
for each in django_cases:
    app.tasks[each.module_path].retry = TWICE
app.tasks[django_cases[-1].module_path].timeout = 0.05

async def fill():
    secret = os.environ["SECRET"]
    crashed = app.task(lambda secret: None, name="crashed", retry=Retry(attempts=1))
    jobs = {"crashed": await crashed.enqueue(secret)}
    async with state_of(app).client.session() as session:  # as a worker that then dies
        await session.store.exchange("default", Exchange("dead", 1, count=1, lease=1))
    for name, task in cases.items():
        jobs[name] = await task.enqueue(secret)
    for task in django_cases:
        jobs[task.name] = app.queue().job((await task.aenqueue(secret)).id)
    # As from a producer that has another version of the code.
    stranger = App("sqlite:///jobs.db")
    jobs["stale_arguments"] = await stranger.enqueue("wants_int", {"n": secret})
    jobs["stale_model"] = await stranger.enqueue("wants_int", {"card": {"number": secret}})
    jobs["stale_item"] = await stranger.enqueue("whole_batch", {"item": [secret]})
    await stranger.enqueue("unknown", {"n": secret})
    return jobs

async def main():
    jobs, errors = await fill(), {}
    async with Worker(app), asyncio.timeout(80):
        for name, job in jobs.items():
            while (info := await job.info()).state != "failed":
                await asyncio.sleep(0.05)
            errors[name] = info.error.type
        while (counts := await app.queue().counts())["waiting"] or counts["active"]:  # the hooks
            await asyncio.sleep(0.05)
    print((await asyncio.to_thread(generate_latest)).decode())
    json.dump(errors, open("errors.json", "w"))

def run():
    asyncio.run(main())
    sentry_sdk.flush()
'''


@pytest.mark.slow
@pytest.mark.parametrize("logs", ["logging", "structlog"])
def test_a_marker_in_the_arguments_is_in_nothing_that_the_library_reports(run, tmp_path, logs):
    marker = f"marker{secrets.token_hex(6)}"
    (tmp_path / "program.py").write_text(PROGRAM)
    (tmp_path / "settings.py").write_text(SETTINGS)
    env = {"SECRET": marker, "LOGS": logs, "DJANGO_SETTINGS_MODULE": "settings"}
    output = run("-c", "import program; program.run()", **env)

    errors = json.loads((tmp_path / "errors.json").read_text())
    assert set(errors.values()) >= {
        *("ValueError", "ExceptionGroup", "Fail", "SystemExit", "TimeoutError"),
        *("InvalidArguments", "InvalidResult", "LockExpired", "JobFailed"),
        *("StepFailed", "Diverged", "WorkflowTooLarge"),
    }
    assert errors.get("killed_isolated") == ("ProcessDied" if logs == "logging" else None)
    events = [line for line in output.splitlines() if "SENTRY {" in line and '"exception"' in line]
    for name in errors.keys() - {"stale_arguments", "stale_model", "stale_item"}:
        assert any(f'{name}"' in event for event in events), name
    assert not any('"logger":"django' in event for event in events)  # each failure is sent once
    for sign in ("the hook failed too", "state=FAILED", "exception.stacktrace", "_attempts_total{"):
        assert sign in output
    leaks = [line for line in output.splitlines() if marker in line]
    assert not [line[max(0, line.index(marker) - 200) :][:300] for line in leaks]
