"""Test an app's jobs on a fresh store in memory, with a clock that never makes you wait."""

from asyncqueue.testing.clock import Enqueued
from asyncqueue.testing.direct import as_job
from asyncqueue.testing.harness import Harness

__all__ = ["Enqueued", "Harness", "as_job"]
