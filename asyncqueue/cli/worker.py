"""The `worker` command."""

from __future__ import annotations

import atexit
import logging
import os
import sys
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import click

from asyncqueue.api.app import state_of
from asyncqueue.cli import logs
from asyncqueue.cli.process import Settings, serve
from asyncqueue.cli.shutdown import on_signals
from asyncqueue.errors import ConfigurationError, missing_extra
from asyncqueue.values import checks

F = TypeVar("F", bound=Callable[..., Any])

_QUEUE_FLAGS = ("--queues", "-q", "-Q")


class _Command(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """click has no option of many values, so `--queues a b` is given to it as two."""
        spread: list[str] = []
        listing = False
        for word in args:
            if word.startswith("-"):
                listing = word.partition("=")[0] in _QUEUE_FLAGS
            elif listing and spread[-1] not in _QUEUE_FLAGS and not word.endswith(":app"):
                spread.append("--queues")
            spread.append(word)
        return super().parse_args(ctx, spread)


def _option(flag: str, *aliases: str, **settings: Any) -> Callable[[F], F]:
    variable = "ASYNCQUEUE_" + flag.partition("/")[0].removeprefix("--").replace("-", "_").upper()
    return click.option(
        flag, *aliases, envvar=variable, show_envvar=True, show_default=True, **settings
    )


def _address(
    ctx: click.Context, param: click.Parameter, value: str | None
) -> tuple[str, int] | None:
    if value is None:
        return None
    host, _, port = value.rpartition(":")
    if not port.isdecimal() or not 0 < int(port) < 65536:
        raise click.BadParameter(f"give a port, such as 9100 or 0.0.0.0:9100, not {value!r}")
    return host.strip("[]") or "127.0.0.1", int(port)


_COUNT: dict[str, Any] = {"type": click.IntRange(min=1), "metavar": "N"}
_SECONDS: dict[str, Any] = {"type": float, "metavar": "SECONDS"}


@click.command(cls=_Command)
@click.argument("app", required=False, envvar="ASYNCQUEUE_APP", metavar="[MODULE:APP]")
@click.option("--app", "-A", "named", metavar="MODULE:APP", help="The same as the argument.")
@click.option("--url", metavar="URL", help="The store, in place of the app's own.")
@click.option("--prefix", help="The prefix in the store, in place of the app's own.")
@_option(
    *_QUEUE_FLAGS,
    multiple=True,
    metavar="NAME[:WEIGHT]...",
    help="The queues to serve; by default, all that the app's tasks name.",
)
@_option("--concurrency", "-c", default=50, help="Jobs at once in each process.", **_COUNT)
@_option(
    "--max-isolated",
    help="Child processes at once for isolate=True; by default, the cores, shared by --processes.",
    **_COUNT,
)
@_option("--lease", default=15, help="How long a dead worker's jobs stay locked.", **_SECONDS)
@_option("--grace", default=25, help="How long running jobs get after SIGTERM.", **_SECONDS)
@_option(
    "--max-stall", default=300, help="End a process that stops answering for this long.", **_SECONDS
)
@_option("--burst/--no-burst", help="Exit when no job is due.")
@_option("--max-tasks", help="Exit after N jobs; with --processes, be replaced.", **_COUNT)
@_option("--processes", help="Run N worker processes under a supervisor.", **_COUNT)
@_option("--reload/--no-reload", help="Restart when a Python file under this folder changes.")
@_option(
    "--log-level",
    "--loglevel",
    "-l",
    type=click.Choice(logs.LEVELS, case_sensitive=False),
    default="info",
)
@_option(
    "--log-format",
    type=click.Choice(logs.FORMATS, case_sensitive=False),
    default="auto",
    help="auto is text on a terminal and JSON elsewhere.",
)
@_option("--log-jobs/--no-log-jobs", default=True, help="Log each job that completes.")
@_option(
    "--log-header",
    "log_headers",
    multiple=True,
    metavar="NAME",
    help="Put this header of a job in every line about it; repeatable.",
)
@_option(
    "--metrics",
    metavar="[HOST:]PORT",
    callback=_address,
    help="Serve Prometheus metrics; under --processes, on one port each from PORT up.",
)
@_option("--uvloop/--no-uvloop", default=True, help="Use uvloop if it is installed.")
def worker(
    app: str | None, named: str | None, processes: int | None, reload: bool, **options: Any
) -> None:
    """Run jobs until stopped.

    Without MODULE:APP, the app is ASYNCQUEUE_APP, then `app` under [tool.asyncqueue] in
    pyproject.toml, then the one App in tasks.py, jobs.py, main.py or app.py.

    SIGTERM or Ctrl-C lets running jobs finish within the grace and hands the rest back.
    A second Ctrl-C hands them back at once.
    """
    source = click.get_current_context().get_parameter_source
    given = [name for name in options if source(name) is not click.core.ParameterSource.DEFAULT]
    settings = Settings(app=named or app, given=given, **options)
    checks.seconds("--lease", settings.lease, positive=True)
    checks.seconds("--grace", settings.grace)
    if processes is None and not reload:
        serve(settings)

    from asyncqueue.cli.supervisor import Supervisor

    on_signals(lambda at_once: os._exit(0))  # until there are children to drain
    if reload:
        if settings.burst:
            raise click.UsageError("--reload keeps running and --burst exits; choose one")
        supervisor = Supervisor(settings, processes or 1, grace=settings.grace, reloading=True)
        _watch(supervisor.reload)
        logs.configure(settings.log_level, settings.log_format)
    else:
        # A mistake is then reported once, rather than by each child over and over.
        prepared = settings.prepare()
        if state_of(prepared.app).client.backend.description.startswith("memory:"):
            raise ConfigurationError("processes can't share memory://; use sqlite:///jobs.db")
        supervisor = Supervisor(settings, processes or 1, grace=prepared.grace, reloading=False)
    sys.exit(supervisor.run())


def _watch(changed: Callable[[str], None]) -> None:
    try:
        import watchfiles
    except ImportError:
        raise missing_extra("--reload", "reload") from None
    done = threading.Event()

    def watch() -> None:
        for changes in watchfiles.watch(
            ".",
            watch_filter=watchfiles.PythonFilter(),
            stop_event=done,
            ignore_permission_denied=True,
        ):
            changed(os.path.relpath(min(path for _, path in changes)))

    logging.getLogger("watchfiles").setLevel(logging.WARNING)
    thread = threading.Thread(target=watch, daemon=True)
    thread.start()

    @atexit.register
    def finish() -> None:
        """Native code aborts the process if the interpreter ends around it."""
        done.set()
        thread.join()
