"""The shop's settings, on the database that LAB_DATABASE describes, with a second one beside it."""

import json
import os

import django
from config.settings import *  # noqa: F403
from config.settings import DATABASES, INSTALLED_APPS

from asyncqueue import Retry

INSTALLED_APPS += ["lab"]
DATABASES["other"] = {**DATABASES["default"], "NAME": "other.db"}
DATABASES["default"] = json.loads(os.environ.get("LAB_DATABASE", "null")) or DATABASES["default"]
if "mysql" in DATABASES["default"]["ENGINE"]:
    import pymysql

    pymysql.install_as_MySQLdb()

framework = "django.tasks" if django.VERSION >= (6,) else "django_tasks"
TASKS = {
    "default": {
        "BACKEND": "asyncqueue.django.Backend",
        "QUEUES": ["default", "mail"],
        "OPTIONS": {
            "retry": Retry(attempts=2, base=0),
            "max_payload": 10_000,
            "lifespan": "lab.tasks.lifespan",
            "middleware": ["lab.tasks.middleware"],
        },
    },
    "dummy": {"BACKEND": f"{framework}.backends.dummy.DummyBackend"},
}
USE_TZ = os.environ.get("LAB_NAIVE") is None
