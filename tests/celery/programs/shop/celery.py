import os
import re

from celery import Celery

app = Celery(
    "shop", broker=os.environ["BROKER"], backend=os.environ["BROKER"], include=["shop.hooks"]
)
app.autodiscover_tasks(["shop"])


def by_argument(name, args, kwargs, options, task=None, **more):
    return {"queue": "other"} if name == "shop.tasks.where" and args and args[0] == "away" else None


app.conf.update(worker_prefetch_multiplier=1, worker_lost_wait=0.5, timezone="Europe/Paris")
app.conf.task_routes = [
    by_argument,
    {"routed.*": {"queue": "other"}, re.compile(r"matched\.\d+"): "other"},
]
app.conf.beat_schedule = {
    "pulse": {
        "task": "shop.tasks.pulse",
        "schedule": 1.0,
        "args": (1, (2, 3)),
        "kwargs": {"name": "x"},
        "options": {"queue": "other"},
    }
}
