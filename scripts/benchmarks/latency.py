"""A TCP proxy that adds a fixed time to each round trip, and does nothing else.

The tests' proxy is too dear for this: it runs on asyncio, whose timers also round up to the next
millisecond. This one is a process of its own around `select`, which takes microseconds.
"""

import select
import socket
import sys
import time
from collections import deque
from contextlib import contextmanager, suppress

HOST = "127.0.0.1"


@contextmanager
def delayed(server, seconds):
    """The address at which `server` answers so many seconds later."""
    from scripts.benchmarks.environments import ROOT
    from tests.support import Port, Process, eventually_sync

    with Port() as port:
        arguments = map(str, (port.number, server.port, seconds))
        with Process([sys.executable, "-m", __name__, *arguments], cwd=ROOT) as process:
            eventually_sync(lambda: "listening" in process.output)
            yield f"{HOST}:{port.number}"


def serve(port, target, seconds):
    """Hold back requests, and pass replies on at once."""
    listener = socket.create_server((HOST, port), backlog=256)
    print("listening", flush=True)
    peers, clients, held = {}, set(), deque()
    while True:
        timeout = max(0, held[0][0] - time.monotonic()) if held else None
        for source in select.select([listener, *peers], [], [], timeout)[0]:
            if source is listener:
                client, server = listener.accept()[0], socket.create_connection((HOST, target))
                for end in (client, server):
                    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                peers |= {client: server, server: client}
                clients.add(client)
            elif source in peers:
                data = _receive(source)
                if not data:
                    ends = source, peers.pop(source)
                    del peers[ends[1]]
                    clients.difference_update(ends)
                    for end in ends:
                        end.close()
                elif source in clients:
                    held.append((time.monotonic() + seconds, peers[source], data))
                else:
                    _send(peers[source], data)
        while held and held[0][0] <= time.monotonic():
            _, server, data = held.popleft()
            _send(server, data)


def _receive(source):
    try:
        return source.recv(1 << 16)
    except OSError:
        return b""


def _send(sink, data):
    with suppress(OSError):  # the next read of it finds that it has closed
        sink.sendall(data)


if __name__ == "__main__":
    serve(int(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3]))
