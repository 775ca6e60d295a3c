"""Real servers, real processes and a faulty network, for the tests and the scripts.

Nothing here needs pytest. Whatever is started is a context manager, listens on loopback only, and
ends with the process that started it, even if that one is killed.
"""

from importlib import import_module

from tests.support.ledger import Ledger
from tests.support.processes import Process, Python, WorkerProcess, app_from_env
from tests.support.programs import find_program
from tests.support.proxy import Proxy
from tests.support.servers import Port
from tests.support.waiting import eventually, eventually_sync

__all__ = [
    "Ledger",
    "MariaDB",
    "PgBouncer",
    "Port",
    "Postgres",
    "Process",
    "Proxy",
    "Python",
    "RedisCluster",
    "RedisSentinel",
    "RedisServer",
    "WorkerProcess",
    "app_from_env",
    "eventually",
    "eventually_sync",
    "find_program",
]

_LAUNCHERS = {
    **dict.fromkeys(["RedisCluster", "RedisSentinel", "RedisServer"], "redis_servers"),
    **dict.fromkeys(["MariaDB", "PgBouncer", "Postgres"], "sql_servers"),
}


def __getattr__(name):
    """Importing the servers' drivers would double the start-up time of each test's worker."""
    if name not in _LAUNCHERS:
        raise AttributeError(name)
    return getattr(import_module(f"{__name__}.{_LAUNCHERS[name]}"), name)
