"""What a worker and its child say to each other, and how it crosses a socket."""

from __future__ import annotations

import asyncio
import pickle
import socket
import struct
from dataclasses import dataclass
from typing import Any, NamedTuple

from asyncqueue.stores.contract.records import ClaimedJob
from asyncqueue.values.meta import Meta

_LENGTH = struct.Struct("!Q")


class Request(NamedTuple):
    """Run one attempt. The answer is a `Reply`."""

    queue: str
    locks: list[tuple[ClaimedJob, str]]
    """The job, or a batch's jobs, each with its token."""
    meta: Meta
    last_attempt: bool


@dataclass(frozen=True, slots=True)
class Raised:
    """An exception from the other process. See `errors.py`."""

    pickled: bytes
    type: str
    message: str
    traceback: str
    final: bool


Reply = bytes | Raised | list[bytes | Raised] | None
"""The encoded result. A batch's is one for each item, or None."""


class WorkerCall(NamedTuple):
    """The child calls a method of the worker's `Services`. The answer is its value, or `Raised`."""

    method: str
    args: tuple[Any, ...]


def _frame(message: object) -> bytes:
    data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return _LENGTH.pack(len(data)) + data


class Channel:
    """The worker's end of a socket. `receive` raises EOFError once the child has gone."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer

    def send(self, message: object) -> None:
        if not self._writer.is_closing():
            self._writer.write(_frame(message))

    async def receive(self) -> Any:
        try:
            [length] = _LENGTH.unpack(await self._reader.readexactly(_LENGTH.size))
            return pickle.loads(await self._reader.readexactly(length))
        except OSError as error:
            raise EOFError from error

    def close(self) -> None:
        self._writer.transport.abort()


class BlockingChannel:
    """The child's end of a socket. `receive` raises EOFError once the worker has closed it."""

    def __init__(self, descriptor: int) -> None:
        self._socket = socket.socket(fileno=descriptor)
        self._socket.setblocking(True)  # whatever default timeout the program has set
        self._file = self._socket.makefile("rb")

    def send(self, message: object) -> None:
        self._socket.sendall(_frame(message))

    def receive(self) -> Any:
        if not (header := self._file.read(_LENGTH.size)):
            raise EOFError
        return pickle.loads(self._file.read(*_LENGTH.unpack(header)))
