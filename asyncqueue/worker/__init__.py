"""The worker: it claims jobs, runs them, and settles their outcomes."""

from asyncqueue.worker.worker import Worker

__all__ = ["Worker"]
