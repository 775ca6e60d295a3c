import pytest

from asyncqueue import App
from asyncqueue.testing import Harness


@pytest.fixture
def local():
    """An app for tests of what no store has a part in."""
    return App("memory://")


@pytest.fixture
def harness(local):
    with Harness(local) as harness:
        yield harness
