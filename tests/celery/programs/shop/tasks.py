import os
import threading
import time

from celery import Task, current_task, shared_task, signature
from celery.exceptions import Ignore, Reject, SoftTimeLimitExceeded
from celery.utils.log import get_task_logger

from shop.celery import app
from shop.events import events, record
from shop.hooks import STATE

logger = get_task_logger(__name__)


class Declined(Exception):
    pass


class Hooked(Task):
    def before_start(self, task_id, args, kwargs):
        record(task_id, "before_start", args, kwargs)

    def on_success(self, retval, task_id, args, kwargs):
        record(task_id, "on_success", retval)

    def on_retry(self, exc, task_id, args, kwargs, einfo):
        record(task_id, "on_retry", exc)

    def on_failure(self, exc, task_id, args, kwargs, einfo):
        record(task_id, "on_failure", exc, type(exc).__name__ in einfo.traceback)

    def after_return(self, status, retval, task_id, args, kwargs, einfo):
        record(task_id, "after_return", status)


class Wrapping(Task):
    def __call__(self, *args, **kwargs):
        return ["wrapped", super().__call__(*args, **kwargs)]


@app.task
def add(x, y):
    logger.info("adding")
    return x + y


@shared_task
def echo(*args, **kwargs):
    return [args, kwargs] if kwargs else args


@shared_task(name="types")
def describe(value):
    return repr(value)


@app.task
def unstorable():
    return {1, 2}


@app.task
def fail(*args, log=None):
    if log:
        record(log, "fail")
    raise Declined("no funds", 7)


@app.task
def note(*args, log):
    record(log, "note", args)
    return args


@app.task
def errback(request, exc, traceback, log=None):
    record(log or request.id, "errback", request.task, type(exc).__name__)


@app.task
def errback_by_id(id):
    record(id, "errback_by_id")


@app.task(bind=True, base=Hooked, max_retries=1, default_retry_delay=0.05)
def hooked(self, way):
    if way == "retry":
        raise self.retry(exc=Declined("again"))
    if way == "fail":
        raise Declined("no")
    if way == "ignore":
        raise Ignore
    if way == "reject":
        raise Reject("no", requeue=False)
    return way


@app.task(acks_late=True)
def rejects_once():
    record("rejects", "ran")
    if len(events("rejects")) == 1:
        raise Reject("busy", requeue=True)
    return "accepted"


@app.task(bind=True, base=Wrapping)
def wrapped(self):
    return self.request.called_directly


@app.task(bind=True, max_retries=2)
def flaky(self, log, succeed_at=None, cause=True, **options):
    record(log, self.request.retries)
    if self.request.retries == succeed_at:
        return "done"
    raise self.retry(exc=Declined("later") if cause else None, **{"countdown": 0, **options})


@app.task(bind=True)
def shrinking(self, items, seen=0):
    if self.request.retries == 1:
        raise self.retry(countdown=0)
    if items:
        raise self.retry(args=[items[1:]], kwargs={"seen": seen + 1}, countdown=0)
    return seen, self.request.retries


@app.task(bind=True)
def consuming(self, items):
    items.pop()
    if items:
        raise self.retry(countdown=0)
    return self.request.retries


@app.task(bind=True, max_retries=2)
def each_again(self, items):
    record("each", items, self.request.retries)
    for item in items if self.request.retries < 2 else ():
        self.retry([[item]], countdown=0, throw=False)


@app.task(bind=True)
def swallowing(self, log):
    record(log, self.request.retries)
    if not self.request.retries:
        self.retry(countdown=0.05, throw=False)


@app.task(
    bind=True,
    autoretry_for=(LookupError,),
    dont_autoretry_for=(IndexError,),
    retry_kwargs={"max_retries": 2, "countdown": 0},
)
def automatic(self, log, error):
    record(log, self.request.retries)
    raise {"key": KeyError, "index": IndexError, "value": ValueError}[error](error)


class Backing(Task):
    autoretry_for = (Declined,)
    retry_backoff, retry_backoff_max, retry_jitter, max_retries = 3, 20, False, 5

    def retry(self, *args, **options):
        record("backoff", options["countdown"])
        return super().retry(*args, **{**options, "countdown": 0})


@app.task(base=Backing)
def backing():
    raise Declined


@app.task(bind=True)
def introspect(self, *args):
    request = self.request
    fields = ("id", "args", "kwargs", "retries", "root_id", "parent_id", "is_eager", "task")
    return {
        **{name: request.get(name) for name in fields},
        "direct": request.called_directly,
        "in_group": request.group is not None,
        "tenant": [(request.headers or {}).get("tenant"), request.get("tenant")],
        "current": current_task.name,
    }


@app.task
def spawn():
    return introspect.apply_async(task_id="spawned").id


@app.task
def wait_inside():
    return add.delay(1, 1).get()


@app.task
def call_back(callback):
    return signature(callback).delay(10).id


def _where(self, *args):
    return self.request.delivery_info["routing_key"]


where = app.task(bind=True, name="shop.tasks.where")(_where)
routed = app.task(bind=True, name="routed.one")(_where)
matched = app.task(bind=True, name="matched.12")(_where)
queued = app.task(bind=True, name="queued", queue="other")(_where)
overruling = app.task(bind=True, name="routed.own", queue="celery")(_where)


@app.task(bind=True)
def stamped(self, **added):
    return self.request.stamp, added


@app.task(acks_late=True, track_started=True)
def gate(name, *args):
    record(name, "entered")
    events(f"{name}-open", 1)
    return name


@app.task(bind=True)
def retry_after_gate(self, name):
    gate(name)
    raise self.retry(countdown=0)


@app.task(bind=True)
def progress(self, name, size=1):
    self.update_state(state="PROGRESS", meta={"done": 1, "of": (2, 3), "text": "x" * size})
    return gate(name)


@app.task(bind=True)
def ends_in(self, state, meta):
    self.update_state(state=state, meta=meta)
    raise Ignore


@app.task(ignore_result=True)
def quiet(log, error=False):
    record(log, "ran")
    if error:
        raise Declined
    return 5


@app.task
def clock():
    return time.time()


@app.task(rate_limit="4/s")
def limited():
    return time.time()


@app.task(soft_time_limit=0.3, time_limit=20)
def soft(catch):
    try:
        time.sleep(15)
    except SoftTimeLimitExceeded:
        if not catch:
            raise
        return "cleaned up"


@app.task(time_limit=0.5)
def hard(log):
    record(log, "began")
    time.sleep(15)


def _die(log):
    record(log, "began")
    if len(events(log)) == 1:
        os._exit(3)
    return "survived"


dies = app.task(name="dies")(_die)
dies_late = app.task(name="dies_late", acks_late=True)(_die)
requeued = app.task(name="requeued", acks_late=True, reject_on_worker_lost=True)(_die)


@app.task
def process():
    on_main_thread = threading.current_thread() is threading.main_thread()
    return on_main_thread, STATE["opened_in"] == os.getpid()


@app.task(bind=True)
def pulse(self, *args, **kwargs):
    record("pulse", time.time(), args, kwargs, self.request.delivery_info["routing_key"])
