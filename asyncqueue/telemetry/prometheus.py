"""Prometheus metrics: attempts as this process sees them end, and queues as the store has them."""

from __future__ import annotations

import asyncio
from collections.abc import Iterator, Sequence

from asyncqueue import App, AsyncQueueError, ConfigurationError, JobContext, QueueInfo
from asyncqueue.api.app import state_of
from asyncqueue.client import blocking
from asyncqueue.errors import missing_extra
from asyncqueue.logs import log
from asyncqueue.values import checks

try:
    import prometheus_client
    from prometheus_client import CollectorRegistry, Counter, Histogram
    from prometheus_client.core import GaugeMetricFamily, Metric
    from prometheus_client.registry import Collector
except ImportError:
    raise missing_extra("exporting metrics", "prometheus") from None

_SCRAPE_TIME = 3.0
"""Seconds that a scrape waits for the store; Prometheus itself gives up after ten."""
_BUCKETS = (0.005, 0.025, 0.1, 0.25, 1, 2.5, 10, 30, 60, 300, 900, 3600)
_OUTCOMES = ("completed", "retried", "failed", "snoozed", "suspended", "released", "lost")


def enable(app: App, registry: CollectorRegistry | None) -> None:
    registry = prometheus_client.REGISTRY if registry is None else registry
    if any(
        isinstance(each, _Metrics) and each.registry is registry for each in state_of(app).observers
    ):
        return
    metrics = _Metrics(app, registry)
    try:
        registry.register(metrics)
    except ValueError:
        raise ConfigurationError(
            "this registry already has another app's metrics; give each app its own registry="
        ) from None
    state_of(app).observers.append(metrics)


def serve(app: App, *, host: str = "127.0.0.1", port: int) -> None:
    """Answer scrapes from a daemon thread, with whatever else is in the default registry."""
    enable(app, None)
    try:
        server, _ = prometheus_client.start_http_server(
            checks.integer("the metrics port", port, 0, 65535), host
        )
    except OSError as error:
        raise ConfigurationError(
            f"cannot serve metrics on {host}:{port} ({str(error.strerror or error).lower()}); "
            "choose another address for --metrics"
        ) from None
    log.info("serving metrics", host=host, port=server.server_port)


class _Metrics(Collector):
    def __init__(self, app: App, registry: CollectorRegistry) -> None:
        self.registry = registry
        self._app = app
        labels = ("queue", "task")
        self._attempts = Counter(
            "asyncqueue_attempts",
            "Attempts, by how they ended.",
            (*labels, "outcome"),
            registry=None,
        )
        self._lost = Counter(
            "asyncqueue_locks_lost",
            "Attempts whose job was taken over, cancelled or deleted while they ran.",
            labels,
            registry=None,
        )
        self._wait, self._run = (
            Histogram(name, text, labels, buckets=_BUCKETS, registry=None)
            for name, text in (
                ("asyncqueue_wait_seconds", "Time from a job falling due to an attempt's start."),
                ("asyncqueue_run_seconds", "Time that attempts ran for."),
            )
        )
        self._own = (self._attempts, self._lost, self._wait, self._run)

    def __call__(self, job: JobContext, outcome: str, waited: float, ran: float) -> None:
        # Anyone can enqueue under any name, and each label value is a series for ever.
        labels = (job.queue, job.task if job.task in state_of(self._app).tasks else "unknown")
        self._attempts.labels(*labels, outcome).inc()
        self._wait.labels(*labels).observe(waited)
        self._run.labels(*labels).observe(ran)
        if outcome == "lost":
            self._lost.labels(*labels).inc()

    def describe(self) -> Iterator[Metric]:
        """Without this, registering would scrape, and so open the store at import."""
        for metric in self._own:
            yield from metric.describe()
        yield from _gauges(None)

    def collect(self) -> Iterator[Metric]:
        # A counter that first appears at 1 shows no increase, which would hide a first failure.
        for task in list(self._app.tasks.values()):
            self._lost.labels(task.queue, task.name)
            for outcome in _OUTCOMES:
                self._attempts.labels(task.queue, task.name, outcome)
        for metric in self._own:
            yield from metric.collect()
        yield from _gauges(blocking.run(self._read_queues()))

    async def _read_queues(self) -> Sequence[QueueInfo] | None:
        try:
            async with asyncio.timeout(_SCRAPE_TIME):
                return await asyncio.gather(*(queue.info() for queue in await self._app.queues()))
        except (AsyncQueueError, TimeoutError) as error:
            problem = str(error) or f"the store did not answer in {_SCRAPE_TIME:g} s"
            log.warning("metrics lack the queues' figures", error=problem)
            return None


def _gauges(queues: Sequence[QueueInfo] | None) -> list[Metric]:
    """Without the store there are no figures: a stale or zero depth would silence an alert."""

    def gauge(name: str, text: str, *labels: str) -> GaugeMetricFamily:
        return GaugeMetricFamily(f"asyncqueue_{name}", text, labels=labels)

    up = gauge("store_up", "Whether the store answered this scrape.")
    jobs = gauge("jobs", "Jobs in the store.", "queue", "state")
    age = gauge("oldest_age_seconds", "How long the oldest waiting job has been due.", "queue")
    claimable = gauge(
        "claimable_age_seconds", "The same, among jobs that only lack a free worker.", "queue"
    )
    suspended = gauge("suspended", "Scheduled jobs that are waiting workflows.", "queue")
    workers = gauge("workers", "Live workers that serve the queue.", "queue")
    paused = gauge("paused", "Whether the queue is paused.", "queue")
    up.add_metric([], queues is not None)
    for queue in queues or ():
        for state, count in queue.counts.items():
            jobs.add_metric([queue.name, state], count)
        age.add_metric([queue.name], queue.oldest_age or 0)
        claimable.add_metric([queue.name], queue.claimable_age or 0)
        suspended.add_metric([queue.name], queue.suspended)
        workers.add_metric([queue.name], len(queue.workers))
        paused.add_metric([queue.name], queue.paused)
    return [up, jobs, age, claimable, suspended, workers, paused]
