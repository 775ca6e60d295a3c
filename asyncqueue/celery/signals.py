"""Celery's task and worker signals."""

from __future__ import annotations

import logging
from collections.abc import Callable, Hashable
from typing import Any

from asyncqueue.celery.exceptions import unsupported

Receiver = Callable[..., Any]
_log = logging.getLogger("celery.signals")


class Signal:
    """Calls its receivers in the order in which they connected. Their errors are only logged."""

    def __init__(self, name: str, *, instead: str | None = None) -> None:
        self.name = name
        self.receivers: dict[tuple[Hashable, object], Receiver] = {}
        self._instead = instead

    def connect(
        self,
        receiver: Receiver | None = None,
        sender: object = None,
        weak: bool = True,
        dispatch_uid: Hashable = None,
    ) -> Any:
        """Also a decorator. A receiver stays connected until `disconnect`, whatever `weak` is."""
        if self._instead:
            raise unsupported(f"the signal {self.name}", self._instead)
        if receiver is None:
            return lambda receiver: self.connect(receiver, sender, weak, dispatch_uid)
        self.receivers.setdefault((dispatch_uid or receiver, _key(sender)), receiver)
        return receiver

    def disconnect(
        self, receiver: Receiver | None = None, sender: object = None, dispatch_uid: Hashable = None
    ) -> bool:
        return self.receivers.pop((dispatch_uid or receiver, _key(sender)), None) is not None

    def send(self, sender: object, **details: Any) -> None:
        for (_, wanted), receiver in list(self.receivers.items()):
            if wanted is None or wanted == _key(sender):
                try:
                    receiver(signal=self, sender=sender, **details)
                except Exception:
                    _log.exception("a receiver of %s failed", self.name)


def _key(sender: object) -> object:
    """A task is known by its name, since a shared task's proxy isn't the task itself."""
    return getattr(sender, "name", sender)


before_task_publish = Signal("before_task_publish")
after_task_publish = Signal("after_task_publish")
task_prerun = Signal("task_prerun")
task_postrun = Signal("task_postrun")
task_success = Signal("task_success")
task_retry = Signal("task_retry")
task_failure = Signal("task_failure")
task_revoked = Signal("task_revoked")

celeryd_init = Signal("celeryd_init")
worker_init = Signal("worker_init")
celeryd_after_setup = Signal("celeryd_after_setup")
worker_ready = Signal("worker_ready")
worker_shutdown = Signal("worker_shutdown")
worker_process_init = Signal("worker_process_init")
worker_process_shutdown = Signal("worker_process_shutdown")

_LOGGING = "configure `logging` when your module is imported, or use --log-format"
_FAILURES = "use task_failure, or @app.asyncqueue.on_failure"
task_received = Signal("task_received", instead="use task_prerun")
task_rejected = Signal("task_rejected", instead=_FAILURES)
task_unknown = Signal("task_unknown", instead=_FAILURES)
task_internal_error = Signal("task_internal_error", instead=_FAILURES)
worker_shutting_down = Signal("worker_shutting_down", instead="use worker_shutdown")
heartbeat_sent = Signal("heartbeat_sent", instead="probe the worker's --metrics port")
beat_init = Signal("beat_init", instead="workers fire the schedules, so use worker_ready")
setup_logging = Signal("setup_logging", instead=_LOGGING)
after_setup_logger = Signal("after_setup_logger", instead=_LOGGING)
after_setup_task_logger = Signal("after_setup_task_logger", instead=_LOGGING)
