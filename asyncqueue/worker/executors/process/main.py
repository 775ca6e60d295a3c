"""The child process: load the app, enter its lifespan, and run attempts one at a time.

A plain handler runs on the main thread. The lifespan and async handlers share an event loop on
another, which keeps turning between attempts as a worker's does.
"""

from __future__ import annotations

import asyncio
import faulthandler
import gc
import inspect
import os
import sys
import threading
from collections.abc import Awaitable, Callable
from contextlib import suppress
from contextvars import Context
from functools import partial
from typing import Any, TypeVar

from asyncqueue.api.app import App, state_of
from asyncqueue.api.context import CURRENT, DetachedJob, flush_writers
from asyncqueue.api.definition import TaskDefinition
from asyncqueue.api.handlers import prepare
from asyncqueue.client import limiting
from asyncqueue.errors import ConfigurationError, InvalidResult
from asyncqueue.worker.completion import JobCompletion
from asyncqueue.worker.executors.process import errors
from asyncqueue.worker.executors.process.link import WorkerLink, WorkersBackend, forward_logs
from asyncqueue.worker.executors.process.loading import AppLoader
from asyncqueue.worker.executors.process.messages import BlockingChannel, Raised, Reply, Request
from asyncqueue.worker.lifespan import lifespan_of

T = TypeVar("T")


def serve(jobs_descriptor: int, calls_descriptor: int) -> None:
    """The first answer is this process's id, or `Raised` if it can't run attempts."""
    faulthandler.enable()
    jobs, link = BlockingChannel(jobs_descriptor), WorkerLink(BlockingChannel(calls_descriptor))
    pid = os.getpid()
    with suppress(EOFError, ConnectionError):
        loader: AppLoader = jobs.receive()
        try:
            runner = _Runner(_load(loader, link), link)
        except BaseException as error:
            jobs.send(errors.pack(error))
            return
        try:
            gc.freeze()  # or each full collection would scan all that was imported
            jobs.send(pid)
            while True:
                reply = Context().run(runner.run, jobs.receive())
                _flush()
                if os.getpid() != pid:  # the handler forked, and its copy returned too
                    os._exit(0)
                jobs.send(reply)
        finally:
            runner.close()


def _load(loader: AppLoader, link: WorkerLink) -> App:
    app = loader.load()
    target = WorkersBackend(link) if loader.private_store else loader.url
    state_of(app).client.retarget(target, prefix=loader.prefix)
    limiting.report_use(state_of(app).client, partial(link.tell, "note_limiter"))
    forward_logs(link, loader.log_levels)
    return app


def _flush() -> None:
    """What a job printed must not be lost when a later one gets the process killed."""
    with suppress(Exception):
        sys.stdout.flush()


class _Runner:
    def __init__(self, app: App, link: WorkerLink) -> None:
        self._app = state_of(app)
        self._link = link
        self._handlers: dict[str, Callable[..., Any]] = {}
        self._state: Any = None
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, name="asyncqueue-loop", daemon=True).start()
        self._closing = asyncio.Event()
        self._life = self._wait(partial(self._start, app))

    def run(self, request: Request) -> Reply:
        (claimed, token), link = request.locks[0], self._link
        if (task := self._app.tasks.get(claimed.task)) is None:
            problem = f"{claimed.task}() was registered too late for a child process to have it"
            return errors.pack(ConfigurationError(problem))

        def completes() -> None:
            job.completing = True
            link.tell("note_completion", token, claimed.id)

        job = DetachedJob(
            claimed=claimed,
            queue=request.queue,
            token=token,
            locks=request.locks,
            app=self._app,
            meta=request.meta,
            state=self._state,
            loop=self._loop,
            task=task,
            last_attempt=request.last_attempt,
            completion=JobCompletion(self._app, request.queue, task, request.locks, completes),
            on_progress=partial(link.report, token, claimed.id),
            lending=link.lending,
        )
        CURRENT.set(job)
        try:
            try:
                value = self._call(task, [each.payload for each, _ in request.locks])
            finally:
                if job.writers:
                    self._wait(partial(flush_writers, job))
        except BaseException as error:
            return errors.pack(error)
        encode = _encode if task.batch is None else _encode_items
        return encode(task, value, self._app.producer.max_payload)

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._closing.set)
        self._wait(lambda: self._life)

    def _call(self, task: TaskDefinition, payloads: list[bytes]) -> Any:
        if (handler := self._handlers.get(task.name)) is None:
            handler = self._handlers[task.name] = self._wait(partial(self._prepare, task))
        if task.batch is None:
            args, kwargs = task.codec.decode(payloads[0])
            value = handler(*args, **kwargs)
        else:
            value = handler([task.codec.decode_item(payload) for payload in payloads])
        return self._wait(lambda: value) if inspect.iscoroutine(value) else value

    async def _start(self, app: App) -> asyncio.Task[None]:
        """Returns the task that holds the lifespan, which must be left by the task that entered."""
        entered = self._loop.create_future()

        async def live() -> None:
            async with lifespan_of(app) as self._state:
                entered.set_result(None)
                await self._closing.wait()

        life = asyncio.create_task(live())
        await asyncio.wait([life, entered], return_when=asyncio.FIRST_COMPLETED)
        if life.done():
            life.result()
        return life

    async def _prepare(self, task: TaskDefinition) -> Callable[..., Any]:
        """On the loop, which is then where a plain handler's async dependencies run."""
        return prepare(task.function, self._app.overrides)

    def _wait(self, work: Callable[[], Awaitable[T]]) -> T:
        """Await something on the loop, in this thread's context."""
        values: list[T] = []
        raised: list[BaseException] = []

        async def contain() -> None:
            try:
                values.append(await work())
            except BaseException as error:  # SystemExit would stop the loop
                raised.append(error)

        asyncio.run_coroutine_threadsafe(contain(), self._loop).result()
        if raised:
            raise raised.pop()
        return values[0]


def _encode(task: TaskDefinition, value: Any, limit: int) -> bytes | Raised:
    try:
        return task.codec.encode_result(value, limit)
    except BaseException as error:
        return errors.pack(error, final=True)


def _encode_items(task: TaskDefinition, values: Any, limit: int) -> Reply:
    if values is None:
        return None
    if not isinstance(values, list | tuple):
        problem = f"{task.name}(): a batch returns a list or None, not {type(values).__name__}"
        return errors.pack(InvalidResult(problem), final=True)
    return [
        errors.pack(value) if isinstance(value, BaseException) else _encode(task, value, limit)
        for value in values
    ]
