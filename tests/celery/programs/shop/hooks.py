import os

from celery import signals

from shop.events import events, record

STATE = {}
EXHAUSTIBLE = (".flaky", ".automatic", ".backing", ".hooked")
"""The tasks that may fail in a retry. Celery never overwrites a success."""


@signals.task_prerun.connect
def wait_for_earlier_runs(task_id, task, **_):
    """Celery sends a retry before it stores RETRY, which may then overwrite the retry's ending."""
    if task.name.endswith(EXHAUSTIBLE) and task.request.retries and not task.request.is_eager:
        events(f"{task_id}-ended", task.request.retries)


@signals.task_postrun.connect
def note_end(task_id, task, **_):
    if task.name.endswith(EXHAUSTIBLE):
        record(f"{task_id}-ended")


def listen(name):
    def hear(sender=None, **details):
        if sender.name.endswith(".hooked"):
            id = details.get("task_id") or (details.get("request") or sender.request).id
            shown = ("args", "kwargs", "state", "result", "exception", "expired", "terminated")
            record(id, name, {key: details[key] for key in shown if key in details})

    getattr(signals, name).connect(hear, weak=False)


for name in ("prerun", "postrun", "success", "retry", "failure", "revoked"):
    listen(f"task_{name}")

for name in (
    "celeryd_init",
    "worker_init",
    "celeryd_after_setup",
    "worker_ready",
    "worker_shutdown",
):
    getattr(signals, name).connect(lambda name=name, **_: record("worker", name), weak=False)


@signals.task_revoked.connect
def note_revocation(sender, **_):
    if sender.name == "shop.tasks.retry_after_gate":
        record("no-retry-revoked", "revoked")


@signals.worker_process_init.connect
def open_resources(**_):
    STATE["opened_in"] = os.getpid()


@signals.worker_process_shutdown.connect
def close_resources(**_):
    record("worker", "worker_process_shutdown")


@signals.before_task_publish.connect(sender="shop.tasks.stamped")
def stamp(headers, body, routing_key, **_):
    headers["stamp"] = [headers["task"], list(body[0]), routing_key]
    body[1]["tenant"] = 7


@signals.after_task_publish.connect(sender="shop.tasks.stamped")
def published(headers, **_):
    record(headers["id"], "published")
