"""The app of the fault tests, in a process that gevent has patched."""

from gevent import monkey

monkey.patch_all()

from tests.support.fault_tasks import app  # noqa: E402, F401
