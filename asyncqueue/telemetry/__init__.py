"""Prometheus metrics and OpenTelemetry traces. An app that enables neither pays for neither."""

from __future__ import annotations

from typing import TYPE_CHECKING

from asyncqueue import App

if TYPE_CHECKING:
    from opentelemetry.trace import TracerProvider
    from prometheus_client import CollectorRegistry

__all__ = ["enable_metrics", "enable_tracing"]


def enable_metrics(app: App, *, registry: CollectorRegistry | None = None) -> None:
    """Report the app's queues, and the jobs that this process runs, to a Prometheus registry.

    By default that is prometheus_client's own. It needs the `prometheus` extra.
    """
    from asyncqueue.telemetry import prometheus

    prometheus.enable(app, registry)


def enable_tracing(app: App, *, tracer_provider: TracerProvider | None = None) -> None:
    """Make a span for each enqueue and each attempt, and carry the trace from one to the other.

    By default they go to OpenTelemetry's global provider. It needs the `otel` extra.
    """
    from asyncqueue.telemetry import otel

    otel.enable(app, tracer_provider)
