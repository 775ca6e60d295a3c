"""Each store's servers, a client's way to them, and the harm that can be done to them."""

import json
import random
import signal
import sqlite3
from contextlib import ExitStack, closing, contextmanager, suppress

import psutil

from asyncqueue.stores.redis import keys
from tests.support import MariaDB, Postgres, Proxy, RedisCluster, RedisServer

DETOURS = "ASYNCQUEUE_TEST_DETOURS"
"""A variable that maps each server's port to that of a client's own proxy for it."""
_DURABLE = {"appendonly": "yes", "appendfsync": "always"}


class Route(ExitStack):
    """One client's proxies, one for each server, and the environment that sends it through them."""

    def __init__(self, store):
        super().__init__()
        self.proxies = [self.enter_context(Proxy(server)) for server in store.servers]
        self.environment = {"ASYNCQUEUE_URL": store.url}
        if len(self.proxies) == 1:
            self.environment["ASYNCQUEUE_URL"] = self.proxies[0].url
        elif self.proxies:  # a cluster tells its clients the nodes' real addresses
            ports = zip(store.servers, self.proxies, strict=True)
            self.environment[DETOURS] = json.dumps([(a.port, b.port) for a, b in ports])

    def each(self, fault, *args):
        for proxy in self.proxies:
            fault(proxy, *args)


class OnServers(ExitStack):
    """A fault that is a context manager lasts for its block."""

    recovery = 0.0
    """Seconds for which it may still refuse requests once it has started again."""

    def __init__(self, launcher, seed):
        super().__init__()
        self.launcher = self.enter_context(launcher)
        self.url = launcher.url
        self.servers = getattr(launcher, "nodes", [launcher])
        self._rng = random.Random(seed)

    def is_blocked(self):
        """Whether a process that has just been frozen keeps all the others from writing."""
        return False

    @contextmanager
    def down(self):
        server = self._rng.choice(self.servers)
        server.kill()
        yield
        server.start()

    @contextmanager
    def frozen(self):
        # Each of PostgreSQL's processes has a process group of its own.
        leader = psutil.Process(self._rng.choice(self.servers).process.pid)
        leader.suspend()
        family = leader.children()
        _signal_all(family, signal.SIGSTOP)
        try:
            yield
        finally:
            _signal_all([*family, leader], signal.SIGCONT)

    def flush_scripts(self):
        for server in self.servers:
            server.command("SCRIPT", "FLUSH")


class Cluster(OnServers):
    recovery = 3.0

    def move_slot(self, queues):
        cluster = self.launcher.start()  # which waits for a restarted node to rejoin
        slot = keys.slot(keys.stem("asyncqueue", self._rng.choice(queues)))
        owner = cluster.owner(slot)
        cluster.move_slot(slot, self._rng.choice([n for n in self.servers if n is not owner]))


class SqliteFile(ExitStack):
    servers = ()
    recovery = 0.0

    def __init__(self, folder):
        super().__init__()
        self._path = folder / "jobs.db"
        self.url = f"sqlite:///{self._path}"

    def is_blocked(self):
        with self._write_lock() as held:
            return not held

    @contextmanager
    def frozen(self):
        with self._write_lock():
            yield

    @contextmanager
    def _write_lock(self):
        with closing(sqlite3.connect(self._path, timeout=0.5, isolation_level=None)) as connection:
            with suppress(sqlite3.OperationalError):
                connection.execute("BEGIN IMMEDIATE")
            yield connection.in_transaction


def _signal_all(processes, number):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def start_store(settings, folder):
    match settings.store:
        case "redis":
            return OnServers(RedisServer(**_DURABLE), settings.seed)
        case "cluster":
            return Cluster(RedisCluster(**_DURABLE), settings.seed)
        case "postgres":
            return OnServers(Postgres(), settings.seed)
        case "mariadb":
            return OnServers(MariaDB(), settings.seed)
    return SqliteFile(folder)
