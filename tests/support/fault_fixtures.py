import contextlib

import pytest
import structlog
from structlog.testing import LogCapture

from asyncqueue import App
from tests.support import Proxy, RedisServer


@pytest.fixture
def redis():
    """A server of the test's own, to harm."""
    with RedisServer(appendonly="yes") as server:
        yield server


@pytest.fixture
def proxy(redis):
    with Proxy(redis) as proxy:
        yield proxy


@pytest.fixture
async def connect(prefix):
    """`connect(url)` makes an app with this test's prefix."""
    apps = []

    def connect(url, **options):
        apps.append(App(url, **{"prefix": prefix, **options}))
        return apps[-1]

    yield connect
    for app in apps:
        with contextlib.suppress(ValueError):  # its URL may be the mistake under test
            async with app:
                pass


@pytest.fixture
def logs():
    """`logs("text")` returns this process's log lines so far whose event contains the text."""
    capture = LogCapture()
    structlog.configure(processors=[capture])
    yield lambda text="": [line for line in capture.entries if text in line["event"]]
    structlog.reset_defaults()
    print(*capture.entries[-40:], sep="\n")
