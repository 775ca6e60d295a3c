"""Run as a program: a worker for the fault tests' app, in a process that gevent has patched."""

from gevent import monkey

monkey.patch_all()

import asyncio  # noqa: E402

from asyncqueue import Worker  # noqa: E402
from tests.support.fault_tasks import app  # noqa: E402

asyncio.run(Worker(app, lease=1.5).run())
