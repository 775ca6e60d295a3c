"""Redis alone, as a cluster, and behind Sentinel."""

import json
import socket
from urllib.parse import quote

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from tests.support.programs import find_program
from tests.support.servers import HOST, START_DEADLINE, Launcher, Server
from tests.support.waiting import eventually_sync

SLOTS = 16384

# The synchronous client of redis-py 7.2, the oldest that is supported, reads this on each command.
if not hasattr(redis.UnixDomainSocketConnection(), "port"):
    redis.UnixDomainSocketConnection.port = None


class RedisServer(Server):
    """`RedisServer(appendonly="yes", maxmemory_policy="noeviction")`: keywords are directives.

    `lines` are added to the configuration as they are, and the server always has a unix socket.
    """

    def __init__(self, *lines, **config):
        super().__init__()
        self.socket = self.folder / "redis.sock"
        self.lines = list(lines)
        self.config = {
            "bind": HOST,
            "port": self.port,
            "dir": self.folder,
            "unixsocket": self.socket,
            "save": "",
            "repl_diskless_sync_delay": 0,
            **config,
        }

    @property
    def url(self):
        return f"redis://{self._credentials}{self.address}/0"

    @property
    def unix_url(self):
        return f"unix://{self._credentials}{self.socket}"

    @property
    def _credentials(self):
        password = self.config.get("requirepass")
        return f":{quote(password, safe='')}@" if password else ""

    def client(self, **options):
        """A synchronous client that decodes replies and never resends."""
        defaults = {
            "unix_socket_path": str(self.socket),
            "password": self.config.get("requirepass"),
            "decode_responses": True,
            "socket_timeout": 30,
            "protocol": 2,
            "retry": Retry(NoBackoff(), 0),
        }
        return redis.Redis(**{**defaults, **options})

    def command(self, *words):
        """Send one command, and return the reply as the server shaped it."""
        with self.client() as client:
            client.response_callbacks.clear()
            return client.execute_command(*words)

    def info(self, *sections):
        with self.client() as client:
            return client.info(*sections)

    def _prepare(self):
        program = find_program("redis")
        path = self.folder / "redis.conf"
        # Written once, because Redis and Sentinel record changes of role in it.
        if not path.exists():
            directives = [
                f"{name.replace('_', '-')} {json.dumps(str(value), ensure_ascii=False)}"
                for name, value in self.config.items()
            ]
            path.write_text("\n".join([*directives, *self.lines, ""]))
        return [program, path]

    def _probe(self):
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(5)
            connection.connect(str(self.socket))
            connection.sendall(b"PING\r\n")
            reply = connection.recv(256)
        assert reply.startswith((b"+PONG", b"-NOAUTH", b"-NOPERM", b"-MASTERDOWN")), reply


class _Group(Launcher):
    nodes: list[RedisServer]

    def close(self):
        for node in self.nodes:
            node.close()


def _start_all(nodes):
    for node in nodes:
        node.start(wait=False)
    for node in nodes:
        node.start()


def _until(probe):
    return eventually_sync(probe, timeout=START_DEADLINE, interval=0.05)


def _in_step(replica):
    return replica.info("replication").get("master_link_status") == "up"


class RedisCluster(_Group):
    """Three primaries, each with `replicas` replicas. `nodes` starts with the first primaries."""

    def __init__(self, *, replicas=0, **config):
        config = {"cluster_enabled": "yes", "cluster_node_timeout": 15_000, **config}
        self.nodes = [RedisServer(**config) for _ in range(3 * (1 + replicas))]
        for node in self.nodes:
            node.config["cluster_port"] = node.reserve_port()
        self._formed = False

    @property
    def url(self):
        return "redis+cluster://" + ",".join(node.address for node in self.nodes[:3])

    def start(self):
        """Start the nodes that aren't running, and wait until the cluster is whole."""
        _start_all(self.nodes)
        if not self._formed:
            self._form()
            self._formed = True
        _until(lambda: all("cluster_state:ok" in n.command("CLUSTER", "INFO") for n in self.nodes))
        return self

    def slot(self, key):
        return redis.crc.key_slot(key.encode())

    def owner(self, slot, *, ask=None):
        """The primary of a slot, as `ask` or else the first running node sees it."""
        ask = ask or next(node for node in self.nodes if node.alive)
        ranges = ask.command("CLUSTER", "SLOTS")
        port = next(primary[1] for low, high, primary, *_ in ranges if low <= slot <= high)
        return next(node for node in self.nodes if node.port == port)

    def move_slot(self, slot, target):
        """Reshard one slot, with its keys, to another primary."""
        source = self.owner(slot)
        target.command("CLUSTER", "SETSLOT", slot, "IMPORTING", _node_id(source))
        source.command("CLUSTER", "SETSLOT", slot, "MIGRATING", _node_id(target))
        while keys := source.command("CLUSTER", "GETKEYSINSLOT", slot, 10):
            source.command("MIGRATE", HOST, target.port, "", 0, 30_000, "KEYS", *keys)
        others = [node for node in self.nodes if node.alive and node not in (source, target)]
        for node in [target, source, *others]:
            if node.command("ROLE")[0] == "master":
                node.command("CLUSTER", "SETSLOT", slot, "NODE", _node_id(target))

    def _form(self):
        primaries, replicas = self.nodes[:3], self.nodes[3:]
        for index, node in enumerate(self.nodes):
            node.command("CLUSTER", "SET-CONFIG-EPOCH", index + 1)
        for index, node in enumerate(primaries):
            low, high = SLOTS * index // 3, SLOTS * (index + 1) // 3 - 1
            node.command("CLUSTER", "ADDSLOTSRANGE", low, high)
        for index, node in enumerate(self.nodes):
            for other in self.nodes[:index]:
                node.command("CLUSTER", "MEET", HOST, other.port, other.config["cluster_port"])
        ids = [_node_id(node) for node in self.nodes]
        _until(lambda: all(known in view for view in self._views() for known in ids))
        for index, node in enumerate(replicas):
            node.command("CLUSTER", "REPLICATE", ids[index % 3])
        _until(lambda: all(map(_in_step, replicas)))
        _until(lambda: all(view.count("slave") == len(replicas) for view in self._views()))

    def _views(self):
        return [node.command("CLUSTER", "NODES") for node in self.nodes]


def _node_id(node):
    return node.command("CLUSTER", "MYID")


class _Sentinel(RedisServer):
    def __init__(self, *lines):
        super().__init__(*lines)
        del self.config["save"], self.config["repl_diskless_sync_delay"]

    def _prepare(self):
        return [*super()._prepare(), "--sentinel"]


class RedisSentinel(_Group):
    """A primary and its replicas (`servers`), watched by `sentinels`."""

    service = "jobs"

    def __init__(self, *, replicas=1, sentinels=3, down_after=2.0, **config):
        first = RedisServer(**config)
        follow = f"replicaof {HOST} {first.port}"
        self.servers = [first, *(RedisServer(follow, **config) for _ in range(replicas))]
        lines = [
            f"sentinel monitor {self.service} {HOST} {first.port} {sentinels // 2 + 1}",
            f"sentinel down-after-milliseconds {self.service} {round(down_after * 1000)}",
            f"sentinel failover-timeout {self.service} 5000",
        ]
        if password := config.get("requirepass"):
            lines.append(f"sentinel auth-pass {self.service} {json.dumps(password)}")
            for server in self.servers:
                server.config["masterauth"] = password
        self.sentinels = [_Sentinel(*lines) for _ in range(sentinels)]
        self.nodes = [*self.servers, *self.sentinels]

    @property
    def url(self):
        addresses = ",".join(sentinel.address for sentinel in self.sentinels)
        return f"redis+sentinel://{self.servers[0]._credentials}{addresses}/{self.service}"

    @property
    def primary(self):
        """The server that the first running sentinel names now."""
        _, port = self._ask("GET-MASTER-ADDR-BY-NAME")
        return next(server for server in self.servers if server.port == int(port))

    def start(self):
        """Start what isn't running, and wait until a failover could succeed."""
        _start_all(self.servers)
        # A sentinel looks for replicas when it starts, and then only every ten seconds.
        _until(lambda: sum(map(_in_step, self.servers)) == len(self.servers) - 1)
        _start_all(self.sentinels)
        _until(lambda: all(map(self._knows_everyone, self.sentinels)))
        return self

    def failover(self):
        """Ask for a manual failover, and return the new primary."""
        old = self.primary
        eventually_sync(lambda: self._ask("FAILOVER"), interval=0.2, ignore=[redis.ResponseError])
        _until(lambda: self.primary is not old)
        return self.primary

    def _ask(self, question):
        sentinel = next(sentinel for sentinel in self.sentinels if sentinel.alive)
        return sentinel.command("SENTINEL", question, self.service)

    def _knows_everyone(self, sentinel):
        seen = sentinel.info("sentinel")["master0"]
        return seen["slaves"] >= len(self.servers) - 1 and seen["sentinels"] >= len(self.sentinels)
