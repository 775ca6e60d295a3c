"""One worker with a process to itself. A supervisor starts this module as its child."""

from __future__ import annotations

import asyncio
import gc
import json
import math
import os
import re
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from contextvars import Context
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any, BinaryIO, NamedTuple, NoReturn

from asyncqueue.api.app import App, state_of
from asyncqueue.cli import logs, stalls
from asyncqueue.cli.discovery import Target
from asyncqueue.cli.errors import reporting
from asyncqueue.cli.shutdown import Deadline, on_signals
from asyncqueue.errors import ConfigurationError
from asyncqueue.logs import log
from asyncqueue.worker import Worker
from asyncqueue.worker.lifespan import lifespan_of
from asyncqueue.worker.settings import available_cores

# What a supervisor writes to its child's standard input, after the settings.
DRAIN, HAND_BACK = b"drain\n", b"hand back\n"
# What the child's exit code tells the supervisor, besides 0.
REACHED_MAX_TASKS, MISCONFIGURED = 75, 78


class Prepared(NamedTuple):
    app: App
    worker: Worker
    grace: float


@dataclass(frozen=True, kw_only=True)
class Settings(Target):
    queues: list[str]
    concurrency: int
    max_isolated: int | None
    lease: float
    grace: float
    burst: bool
    max_stall: float
    max_tasks: int | None
    log_level: str
    log_format: str
    log_jobs: bool
    log_headers: list[str]
    uvloop: bool
    metrics: tuple[str, int] | None
    given: list[str]
    """The names of the options that came from a flag or a variable."""

    def for_child(self, number: int, processes: int) -> Settings:
        """Each child has a share of the cores, and a metrics port that its replacements keep."""
        return replace(
            self,
            metrics=self.metrics and (self.metrics[0], self.metrics[1] + number),
            max_isolated=self.max_isolated or math.ceil(available_cores() / processes),
        )

    def dump(self) -> bytes:
        return json.dumps(asdict(self)).encode() + b"\n"

    def prepare(self) -> Prepared:
        """Import the app and set up logging. Whatever is wrong with the settings shows here."""
        app = self.load()
        state = state_of(app)
        state.loader = state.loader or Target(app=self.app, url=self.url, prefix=self.prefix).load
        logs.configure(self.log_level, self.log_format)
        if self.url and state.client.target not in (None, self.url):
            log.warning("--url replaces the store that the app's code names")
        options: dict[str, Any] = {
            "queues": _read_weights(self.queues, app) if self.queues else None,
            "concurrency": self.concurrency,
            "max_isolated": self.max_isolated,
            "grace": self.grace,
        }
        # A subclass of App may have defaults of its own for these, and its own meanings.
        if adapt := getattr(app, "worker_options", None):
            options |= adapt(**{name: options[name] for name in options.keys() & self.given})
        worker = Worker(
            self.apply_to(app),
            **options,
            lease=self.lease,
            max_stall=self.max_stall,
            max_tasks=self.max_tasks,
            log_jobs=self.log_jobs,
            log_headers=self.log_headers,
        )
        return Prepared(app, worker, options["grace"])


def _read_weights(words: list[str], app: App) -> dict[str, int]:
    """Read `mail:3 bulk` or `mail:3,bulk`. A name that the app uses is never taken apart."""
    known, weights = state_of(app).queue_names(), {}
    for word in words:
        whole = word in known or (word.rpartition(":")[0] in known and word[-1].isdigit())
        for part in [word] if whole else filter(None, map(str.strip, word.split(","))):
            name, weight = part, "1"
            if part not in known and (match := re.fullmatch(r"(.+):([-+]?[0-9.]*)", part)):
                name, weight = match.groups()
            if not re.fullmatch(r"[0-9]{1,9}", weight) or not int(weight):
                raise ConfigurationError(
                    f"the weight in {part!r} must be a whole number from 1, as in {name}:3"
                )
            weights[name] = int(weight)
    return weights


def serve(settings: Settings, commands: BinaryIO | None = None, report: int = 2) -> NoReturn:
    """Run the worker until it stops. `commands` come from a supervisor, if there is one.

    If the process stalls or crashes, its stacks are written to the file descriptor `report`.
    """
    deadline = Deadline()
    loop: asyncio.AbstractEventLoop | None = None

    def stop(at_once: bool) -> None:
        if loop is None:
            os._exit(0)  # still importing: there is nothing to drain
        left = 0 if at_once else grace
        deadline.stopping(left)
        with suppress(RuntimeError):  # the loop has closed
            # A signal's handler runs in the context of whichever job it interrupted.
            loop.call_soon_threadsafe(partial(worker.request_stop, grace=left), context=Context())

    # A terminal sends Ctrl-C to the whole group, so a child leaves it to its supervisor.
    on_signals(stop, ctrl_c=commands is None)
    if commands is not None:
        threading.Thread(target=_follow_commands, args=(commands, stop), daemon=True).start()
    app, worker, grace = settings.prepare()
    on_signals(stop, ctrl_c=commands is None)  # again, in case the app's module took them
    if settings.metrics:
        from asyncqueue.telemetry import prometheus

        prometheus.serve(app, host=settings.metrics[0], port=settings.metrics[1])

    ended = 0

    def count(*_: object) -> None:
        nonlocal ended
        ended += 1

    if commands is not None and settings.max_tasks:
        state_of(app).observers.append(count)

    async def run() -> None:
        nonlocal loop
        loop = asyncio.get_running_loop()
        state_of(app).lifespan = stalls.guarded(
            lifespan_of(app),
            max_stall=settings.max_stall,
            lease=settings.lease,
            report=report,
        )
        await worker.run(burst=settings.burst)

    gc.freeze()  # imports are never freed, and scanning them adds 25 ms to each full collection
    code = 1
    with asyncio.Runner(loop_factory=_loop_factory(settings.uvloop)) as runner:
        try:
            with reporting(1 if commands is None else MISCONFIGURED):
                runner.run(run())
            code = REACHED_MAX_TASKS if settings.max_tasks and ended >= settings.max_tasks else 0
        except SystemExit as exit:
            code = exit.code if isinstance(exit.code, int) else 1
        except Exception:
            log.error("worker crashed", exception=traceback.format_exc())
        # Closing the loop waits for every task and thread, and a handler's may never end.
        deadline.stopped(code)
    sys.exit(code)


def _loop_factory(use_uvloop: bool) -> Callable[[], asyncio.AbstractEventLoop] | None:
    if use_uvloop:
        with suppress(ImportError):
            import uvloop

            return uvloop.new_event_loop
    return None


def _follow_commands(commands: BinaryIO, stop: Callable[[bool], None]) -> None:
    for command in commands:
        stop(command == HAND_BACK)
    stop(False)  # the pipe closes when the supervisor dies, even by `kill -9`


def child() -> NoReturn:
    # The pipe leaves standard input, where a handler or its subprocess might read from it.
    commands = os.fdopen(os.dup(0), "rb", buffering=0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    settings = commands.readline()
    if not settings:
        sys.exit(0)
    report = int(sys.argv.pop()) if len(sys.argv) > 1 else sys.stderr.fileno()
    with reporting(MISCONFIGURED):
        serve(Settings(**json.loads(settings)), commands, report)


if __name__ == "__main__":
    child()
