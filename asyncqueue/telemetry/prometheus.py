"""Prometheus metrics: attempts as this process sees them end, and queues as the store has them."""

from __future__ import annotations

import asyncio
import os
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
    from prometheus_client.multiprocess import MultiProcessCollector
    from prometheus_client.registry import Collector
except ImportError:
    raise missing_extra("exporting metrics", "prometheus") from None

_SCRAPE_TIME = 3.0
"""Seconds that a scrape waits for the store; Prometheus itself gives up after ten."""
_BUCKETS = (0.005, 0.025, 0.1, 0.25, 1, 2.5, 10, 30, 60, 300, 900, 3600)
_OUTCOMES = (
    "completed",
    "retried",
    "failed",
    "cancelled",
    "snoozed",
    "suspended",
    "released",
    "lost",
)


def enable(app: App, registry: CollectorRegistry | None) -> None:
    """An app's attempts are counted once, however many registries report them."""
    registry = prometheus_client.REGISTRY if registry is None else registry
    for collector in _collectors(registry):
        if isinstance(collector, _Metrics):
            if collector.app is app:
                return
            raise ConfigurationError(
                "this registry already has another app's metrics; give each app its own registry="
            )
    observers = state_of(app).observers
    attempts = next((each for each in observers if isinstance(each, _Attempts)), None)
    if attempts is None:
        folder = os.environ.get("PROMETHEUS_MULTIPROC_DIR")
        if folder is not None and not os.path.isdir(folder):
            raise ConfigurationError(
                f"PROMETHEUS_MULTIPROC_DIR is {folder!r}, which is not a folder; create it, or "
                "unset the variable"
            )
        observers.append(attempts := _Attempts(app))
    attempts.start_at_zero()
    registry.register(_Metrics(app, attempts, registry))


def _collectors(registry: CollectorRegistry) -> list[Collector]:
    """prometheus_client has no public way to ask what a registry holds."""
    return list(getattr(registry, "_collector_to_names", ()))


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


class _Attempts:
    """Counts the attempts that end in this process."""

    def __init__(self, app: App) -> None:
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
        self.metrics = (self._attempts, self._lost, self._wait, self._run)

    def __call__(self, job: JobContext, outcome: str, waited: float, ran: float) -> None:
        # Anyone can enqueue under any name, and each label value is a series for ever.
        labels = (job.queue, job.task if job.task in state_of(self._app).tasks else "unknown")
        self._attempts.labels(*labels, outcome).inc()
        self._wait.labels(*labels).observe(waited)
        self._run.labels(*labels).observe(ran)
        if outcome == "lost":
            self._lost.labels(*labels).inc()

    def start_at_zero(self) -> None:
        """A counter that first appears at 1 shows no increase, which would hide a first failure."""
        for task in list(self._app.tasks.values()):
            self._lost.labels(task.queue, task.name)
            for outcome in _OUTCOMES:
                self._attempts.labels(task.queue, task.name, outcome)


class _Metrics(Collector):
    """What one registry reports of an app."""

    def __init__(self, app: App, attempts: _Attempts, registry: CollectorRegistry) -> None:
        self.app = app
        self._attempts = attempts
        self._registry = registry

    def describe(self) -> Iterator[Metric]:
        """Without this, registering would scrape, and so open the store at import."""
        yield from _gauges(None)

    def collect(self) -> Iterator[Metric]:
        self._attempts.start_at_zero()
        # With PROMETHEUS_MULTIPROC_DIR, that collector reports every process's counts from files.
        if not any(isinstance(each, MultiProcessCollector) for each in _collectors(self._registry)):
            for metric in self._attempts.metrics:
                yield from metric.collect()
        yield from _gauges(blocking.run(self._read_queues()))

    async def _read_queues(self) -> Sequence[QueueInfo] | None:
        try:
            async with asyncio.timeout(_SCRAPE_TIME):
                return await asyncio.gather(*(queue.info() for queue in await self.app.queues()))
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
    behind = gauge("behind_sequence", "Scheduled jobs that wait for their turn.", "queue")
    blocked = gauge("blocked_sequences", "Sequences that a failed job holds up.", "queue")
    workers = gauge("workers", "Live workers that serve the queue.", "queue")
    paused = gauge("paused", "Whether the queue is paused.", "queue")
    up.add_metric([], queues is not None)
    for queue in queues or ():
        for state, count in queue.counts.items():
            jobs.add_metric([queue.name, state], count)
        age.add_metric([queue.name], queue.oldest_age or 0)
        claimable.add_metric([queue.name], queue.claimable_age or 0)
        suspended.add_metric([queue.name], queue.suspended)
        behind.add_metric([queue.name], queue.behind_sequence)
        blocked.add_metric([queue.name], queue.blocked_sequences)
        workers.add_metric([queue.name], len(queue.workers))
        paused.add_metric([queue.name], queue.paused)
    return [up, jobs, age, claimable, suspended, behind, blocked, workers, paused]
