import asyncio
import subprocess
import sys

import httpx
import pytest
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.parser import text_string_to_metric_families

from asyncqueue import App, ConfigurationError, Limit, Retry, Snooze, Worker, current_job
from asyncqueue.telemetry import enable_metrics
from asyncqueue.testing import Harness
from tests.support import Port, Process, Proxy, eventually
from tests.support.programs import ROOT


def parse(text):
    """`{("name", label values by label name...): value}`"""
    return {
        (sample.name.removeprefix("asyncqueue_"), *(v for _, v in sorted(sample.labels.items()))): (
            sample.value
        )
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }


def metered(app):
    registry = CollectorRegistry()
    for _ in range(2):  # the second changes nothing
        enable_metrics(app, registry=registry)

    async def scrape():
        return parse((await asyncio.to_thread(generate_latest, registry)).decode())

    return scrape


async def test_depth_and_age_come_from_the_store(app):
    scrape = metered(app)
    name = 'a "b"\\{c}'
    await app.enqueue("t", queue=name)
    await app.enqueue("t", queue=name, delay=3600)
    await app.queue(name).pause()
    await asyncio.sleep(0.05)
    seen = await scrape()
    assert seen["store_up",] == seen["paused", name] == 1
    assert seen["jobs", name, "waiting"] == seen["jobs", name, "scheduled"] == 1
    assert seen["jobs", name, "failed"] == seen["workers", name] == 0
    assert 0.04 < seen["oldest_age_seconds", name] < 60


async def test_a_throttled_group_ages_the_queue_but_asks_for_no_workers(app):
    app.queue(group_limit=Limit(rate="1/h"))
    app.task(lambda: None, name="t")
    scrape = metered(app)

    async def ages():
        seen = await scrape()
        return seen["oldest_age_seconds", "default"] > 0, seen[
            "claimable_age_seconds", "default"
        ] > 0

    first, *_ = await app.enqueue_many([app.call("t", group="busy")] * 3)
    async with Worker(app):
        await first.result(timeout=30)
        await eventually(ages, (True, False))
    await app.enqueue("t", group="other")
    await eventually(ages, (True, True))


async def test_each_attempt_is_counted_by_outcome_with_its_times():
    app = App("memory://")
    scrape = metered(app)
    snoozes = [Snooze(1)]

    @app.task(name="t", retry=Retry(attempts=2))
    async def task(fail: bool) -> None:
        if fail:
            raise snoozes.pop() if snoozes else OSError()
        await asyncio.sleep(0.03)

    with Harness(app) as harness:
        assert (await scrape())["attempts_total", "failed", "default", "t"] == 0
        await app.queue().pause()
        await app.enqueue_many([task.call(True), task.call(False)])
        await harness.advance(100)
        await app.queue().resume()
        await harness.drain()
        seen = await scrape()
    for outcome in ("completed", "retried", "failed", "snoozed"):
        assert seen["attempts_total", outcome, "default", "t"] == 1
    assert seen["wait_seconds_count", "default", "t"] == 4
    assert seen["wait_seconds_sum", "default", "t"] == 200
    assert 0.03 <= seen["run_seconds_sum", "default", "t"] < 60


async def test_a_lost_lock_is_counted():
    app = App("memory://")
    scrape = metered(app)

    @app.task(name="t")
    async def doomed() -> None:
        await doomed.job(current_job().id).cancel()
        await asyncio.Event().wait()

    async def lost():
        seen = await scrape()
        return seen["locks_lost_total", "default", "t"], seen["workers", "default"]

    async with Worker(app):
        await doomed.enqueue()
        await eventually(lost, (1, 1))


async def test_names_of_unknown_tasks_make_no_series():
    app = App("memory://")
    scrape = metered(app)
    with Harness(app) as harness:
        await app.enqueue_many(app.call(f"stray-{n}") for n in range(3))
        await harness.advance(0)
        seen = await scrape()
    assert seen["run_seconds_count", "default", "unknown"] == 3
    assert "stray" not in str(seen)


@pytest.mark.slow
async def test_a_silent_store_neither_hangs_nor_breaks_a_scrape(redis_server, prefix):
    with Proxy(redis_server) as proxy:
        app = App(proxy.url, prefix=prefix, store_timeout=3600)
        app.task(lambda: None, name="t")
        scrape = metered(app)
        assert (await scrape())["store_up",] == 1
        proxy.silence()
        seen = await asyncio.wait_for(scrape(), 30)
        assert seen["store_up",] == 0
        assert ("jobs", "default", "waiting") not in seen
        assert ("attempts_total", "failed", "default", "t") in seen
        proxy.restore()

        async def up():
            return (await scrape())["store_up",]

        await eventually(up)


def test_enabling_opens_nothing(tmp_path):
    enable_metrics(
        App(f"sqlite:///{tmp_path}/x.db"), registry=CollectorRegistry(auto_describe=True)
    )
    assert list(tmp_path.iterdir()) == []


def test_two_apps_cannot_share_a_registry():
    registry = CollectorRegistry()
    enable_metrics(App("memory://"), registry=registry)
    with pytest.raises(ConfigurationError, match="its own registry="):
        enable_metrics(App("memory://"), registry=registry)


@pytest.mark.slow
@pytest.mark.stores("sqlite")
async def test_a_worker_serves_metrics_from_the_command_line(app, spawn_worker, tmp_path):
    (tmp_path / "metered.py").write_text(
        "from tests.support import app_from_env\n"
        "app = app_from_env()\n"
        "app.task(lambda: None, name='t')\n"
    )
    with Port() as port:
        worker = spawn_worker("metered:app", "--metrics", port.number)
        await (await app.enqueue("t")).result(timeout=60)

        async def completed():
            async with httpx.AsyncClient(trust_env=False) as http:
                seen = parse((await http.get(f"http://127.0.0.1:{port.number}/metrics")).text)
            return seen["attempts_total", "completed", "default", "t"]

        await eventually(completed, 1)
        assert await worker.stop() == 0


WITHOUT_EXTRAS = """
import sys
sys.modules.update(dict.fromkeys(["prometheus_client", "opentelemetry", "starlette"]))
from asyncqueue import App, ConfigurationError, telemetry

for use in (
    telemetry.enable_metrics, telemetry.enable_tracing, lambda _: __import__("asyncqueue.dashboard")
):
    try:
        use(App("memory://"))
    except ConfigurationError as error:
        print(error)
"""


@pytest.mark.slow
def test_a_missing_extra_is_named_only_when_it_is_needed():
    with Process([sys.executable, "-c", WITHOUT_EXTRAS]) as run:
        assert run.wait_sync() == 0, run.output
        extras = [line.split("'")[1] for line in run.output.splitlines()]
    assert extras == ["prometheus", "otel", "dashboard"]


MULTIPROCESS = """
import asyncio, sys
from prometheus_client import REGISTRY, CollectorRegistry, generate_latest
from prometheus_client.multiprocess import MultiProcessCollector
from asyncqueue import App, Worker
from asyncqueue.telemetry import enable_metrics

def registry_for_one_request():
    enable_metrics(app, registry=(registry := CollectorRegistry()))
    MultiProcessCollector(registry)
    return registry

app = App("memory://")
enable_metrics(app)
task = app.task(lambda: None, name="t")
registry_for_one_request()
task.enqueue_sync()
asyncio.run(Worker(app, log_jobs=False).run(burst=True))
open("shared", "wb").write(generate_latest(registry_for_one_request()))
open("own", "wb").write(generate_latest(REGISTRY))
"""


def test_with_a_multiprocess_folder_each_series_appears_once(tmp_path):
    env = {"PROMETHEUS_MULTIPROC_DIR": str(tmp_path), "PYTHONPATH": str(ROOT)}
    for _ in range(2):
        subprocess.run([sys.executable, "-c", MULTIPROCESS], cwd=tmp_path, env=env, check=True)
    for scrape, completed in (("shared", 2), ("own", 1)):
        text = (tmp_path / scrape).read_text()
        series = [line.rpartition(" ")[0] for line in text.splitlines() if line[0] != "#"]
        assert len(series) == len(set(series))
        seen = parse(text)
        assert seen["attempts_total", "completed", "default", "t"] == completed
        assert seen["attempts_total", "failed", "default", "t"] == 0
        assert seen["jobs", "default", "completed"] == 1


def test_a_multiprocess_folder_that_does_not_exist_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("PROMETHEUS_MULTIPROC_DIR", str(tmp_path / "missing"))
    with pytest.raises(ConfigurationError, match="PROMETHEUS_MULTIPROC_DIR"):
        enable_metrics(App("memory://"), registry=CollectorRegistry())


@pytest.mark.stores("memory", "redis")
async def test_a_sequence_that_a_failed_job_holds_up_is_reported(app):
    scrape = metered(app)
    task = app.task(lambda: 1 / 0, name="t", retry=Retry(attempts=1))
    await app.enqueue_many([task.options(sequence="s").call()] * 3)
    await Worker(app).run(burst=True)
    seen = await scrape()
    assert (seen["blocked_sequences", "default"], seen["behind_sequence", "default"]) == (1, 2)
