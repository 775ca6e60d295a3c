import pytest

from asyncqueue.celery import Celery
from asyncqueue.celery import app as module
from asyncqueue.celery.current import Current


@pytest.fixture(autouse=True)
def no_app_is_left_behind(monkeypatch):
    monkeypatch.setattr(Current, "app", None)
    monkeypatch.setattr(module, "_shared", [])
    monkeypatch.delenv("DJANGO_SETTINGS_MODULE", raising=False)


@pytest.fixture
def celery():
    """An app whose tasks run in threads, so that a test may define them."""
    return Celery("tests", broker="memory://", worker_pool="threads")
