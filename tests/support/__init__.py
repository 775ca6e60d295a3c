"""Real servers, real processes and a faulty network, for the tests and the scripts.

Nothing here needs pytest. Whatever is started is a context manager, listens on loopback only, and
ends with the process that started it, even if that one is killed.
"""

from tests.support.ledger import Ledger
from tests.support.processes import Process, WorkerProcess, app_from_env
from tests.support.programs import find_program
from tests.support.proxy import Proxy
from tests.support.redis_servers import RedisCluster, RedisSentinel, RedisServer
from tests.support.servers import Port
from tests.support.sql_servers import MariaDB, PgBouncer, Postgres
from tests.support.waiting import eventually, eventually_sync

__all__ = [
    "Ledger",
    "MariaDB",
    "PgBouncer",
    "Port",
    "Postgres",
    "Process",
    "Proxy",
    "RedisCluster",
    "RedisSentinel",
    "RedisServer",
    "WorkerProcess",
    "app_from_env",
    "eventually",
    "eventually_sync",
    "find_program",
]
