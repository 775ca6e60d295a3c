"""A TCP proxy that misbehaves on request.

It runs on a thread of its own, so it works whatever the test's event loop is doing. Each method
has taken effect by the time it returns.
"""

import asyncio
import re
import threading
from collections import deque
from dataclasses import dataclass

from tests.support.servers import HOST, Launcher, Port


@dataclass
class Rule:
    """A fault that waits for its request. `hits` counts the times it has struck."""

    match: object
    times: float
    reply: bytes | None = None
    cut: bool = True
    taken: int = 0
    hits: int = 0

    def takes(self, data):
        if self.taken >= self.times:
            return False
        if isinstance(self.match, re.Pattern):
            found = self.match.search(data)
        else:
            found = self.match(data) if callable(self.match) else self.match in data
        self.taken += bool(found)
        return bool(found)

    def cancel(self):
        self.times = 0


class Proxy(Launcher):
    """`with Proxy(server) as proxy`, then connect to `proxy.url`. A bare port works too.

    A `match` is bytes to look for, a compiled pattern or a predicate. It is tried on each piece
    that a client sends, which is a whole request unless that is large or pipelined.
    """

    host = HOST

    def __init__(self, target, *, delay=0.0):
        self.delay = delay
        """Seconds added in each direction. Set it at any time."""
        self.accepted = 0
        self._server = target
        self._target = getattr(target, "port", target)
        self._port = Port()
        self.port = self._port.number
        self._links = set()
        self._rules = []
        self._silent = False
        self._listener = None
        self._loop = asyncio.SelectorEventLoop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="proxy", daemon=True)

    @property
    def address(self):
        return f"{self.host}:{self.port}"

    @property
    def url(self):
        """The URL of the server first given, through the proxy."""
        return self._server.url.replace(self._server.address, self.address)

    @property
    def connections(self):
        """How many clients are connected now."""
        return self._do(lambda: sum(link.client.open for link in self._links))

    def start(self):
        self._thread.start()
        self.restore()
        return self

    def cut(self):
        """Close every open connection. New ones work."""
        self._do(lambda: [link.close() for link in list(self._links)])

    def black_hole(self):
        """Silently drop all traffic on the open connections, for good. New ones work."""
        self._do(lambda: [link.go_dark() for link in self._links])

    def silence(self):
        """Black-hole the open connections, and new ones too until `restore`."""
        self._silent = True
        self.black_hole()

    def refuse(self):
        """Close every open connection, and refuse new ones until `restore`."""
        self._run(self._stop_listening())
        self.cut()

    def restore(self):
        """Serve new connections again."""
        self._silent = False
        self._run(self._listen())

    def retarget(self, target):
        """Send new connections to another server or port. Open ones stay where they are."""
        self._target = getattr(target, "port", target)

    def drop_reply(self, match, *, times=1, cut=True):
        """Let the next matching request through and lose its reply.

        The connection is then closed, or with `cut=False` black-holed.
        """
        return self._add(Rule(match, times, cut=cut))

    def answer(self, match, reply, *, times=1):
        """Answer the next matching request with `reply`. The server never sees it."""
        return self._add(Rule(match, times, reply=reply))

    def close(self):
        if self._thread.is_alive():
            self.refuse()
            self._run(self._drain())
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
        self._loop.close()
        self._port.close()

    def _add(self, rule):
        self._do(lambda: self._rules.append(rule))
        return rule

    def _do(self, action):
        async def call():
            return action()

        return self._run(call())

    def _run(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result(30)

    async def _listen(self):
        if self._listener is None:
            self._listener = await self._loop.create_server(
                lambda: _Link(self).client, HOST, self.port, backlog=1024
            )

    async def _stop_listening(self):
        if self._listener is not None:
            # Stop accepting, and let the connections just accepted reach `_links`, before closing.
            self._loop.remove_reader(self._listener.sockets[0].fileno())
            for _ in range(3):
                await asyncio.sleep(0)
            self._listener.close()
            self._listener = None

    async def _drain(self):
        pending = asyncio.all_tasks() - {asyncio.current_task()}
        await asyncio.gather(*pending, return_exceptions=True)


class _End(asyncio.Protocol):
    """One side of a link, with what is on its way there. None stands for the end of the stream."""

    def __init__(self, link, on_data):
        self.link = link
        self.data_received = on_data
        self.transport = None
        self._outbox = deque()
        self._timer = None

    @property
    def open(self):
        return self.transport is not None and not self.transport.is_closing()

    def connection_made(self, transport):
        self.transport = transport
        self.link.connected(self)
        self._flush()

    def connection_lost(self, error):
        self.link.disconnected(self)

    def send(self, data):
        proxy = self.link.proxy
        self._outbox.append((proxy._loop.time() + proxy.delay, data))
        if self._timer is None:
            self._flush()

    def _flush(self):
        loop, self._timer = self.link.proxy._loop, None
        while self._outbox and self.open and not self.link.dark:
            due, data = self._outbox[0]
            if due > loop.time():
                self._timer = loop.call_at(due, self._flush)
                return
            self._outbox.popleft()
            if data is None:
                self.transport.close()
            else:
                self.transport.write(data)


class _Link:
    """A client's connection, and the proxy's own to the server."""

    def __init__(self, proxy):
        self.proxy = proxy
        self.client = _End(self, self._request)
        self.server = _End(self, self._reply)
        self.dark = proxy._silent
        self._dropping = None
        self._dialling = None

    def connected(self, end):
        if end is self.client:
            self.proxy.accepted += 1
            self.proxy._links.add(self)
            if not self.dark:
                self._dialling = asyncio.create_task(self._dial())

    def disconnected(self, end):
        other = self.server if end is self.client else self.client
        other.send(None)
        if not other.open and (self._dialling is None or self._dialling.done()):
            self.proxy._links.discard(self)

    def go_dark(self):
        self.dark = True

    def close(self):
        self.proxy._links.discard(self)
        if self._dialling is not None:
            self._dialling.cancel()
        for end in (self.client, self.server):
            if end.open:
                end.transport.abort()

    async def _dial(self):
        try:
            await self.proxy._loop.create_connection(lambda: self.server, HOST, self.proxy._target)
        except OSError:
            self.close()

    def _request(self, data):
        if self.dark:
            return
        rules = () if self._dropping else self.proxy._rules
        rule = next((rule for rule in rules if rule.takes(data)), None)
        if rule is not None and rule.reply is not None:
            rule.hits += 1
            self.client.send(rule.reply)
        else:
            self._dropping = self._dropping or rule
            self.server.send(data)

    def _reply(self, data):
        if rule := self._dropping:
            self._dropping = None
            rule.hits += 1
            (self.close if rule.cut else self.go_dark)()
        elif not self.dark:
            self.client.send(data)
