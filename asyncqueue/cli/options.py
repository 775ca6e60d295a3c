"""What the commands that talk to a store have in common."""

from __future__ import annotations

import asyncio
import functools
import os
import sys
from collections.abc import Callable, Coroutine
from contextlib import closing, redirect_stdout
from typing import Any

import click

from asyncqueue.api.app import App, state_of
from asyncqueue.api.queue import Queue
from asyncqueue.cli import logs, output
from asyncqueue.cli.discovery import Target
from asyncqueue.errors import ConfigurationError
from asyncqueue.operations.parsing import suggest
from asyncqueue.values import checks

_READ_TIMEOUT = 4.0
"""A command that only reads gives up sooner than the app would, since a person is waiting."""

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
queues_option = click.option(
    "--queue", "-q", "names", multiple=True, metavar="NAME", help="Only this queue; repeatable."
)


_url_option = click.option("--url", metavar="URL", help="The store, in place of the app's own.")
_prefix_option = click.option("--prefix", help="The prefix there, in place of the app's own.")
_app_option = click.option(
    "--app",
    "-A",
    metavar="MODULE:APP",
    envvar="ASYNCQUEUE_APP",
    show_envvar=True,
    help="Take the store from this app; by default, the one that `worker` would find.",
)
_timeout_option = click.option(
    "--store-timeout",
    type=float,
    metavar="SECONDS",
    envvar="ASYNCQUEUE_STORE_TIMEOUT",
    show_envvar=True,
    help="How long to keep trying a store that doesn't answer.",
)


def store_options(function: Callable[..., Any]) -> Callable[..., Any]:
    return _url_option(_prefix_option(_app_option(_timeout_option(function))))


def open_app(
    options: dict[str, Any],
    *,
    reads: bool = False,
    creates: bool = False,
    tasks: bool = False,
    log_as: tuple[str, str] = ("warning", "text"),
) -> App:
    """Take the store's options out of a command's, and return the app that they describe.

    With `--url`, no code is imported unless `--app` names it or the command wants the `tasks`.
    """
    target = Target(app=options.pop("app"), url=options.pop("url"), prefix=options.pop("prefix"))
    only_url = target.url and not (target.app or tasks)
    # Whatever the module prints must not end up in the command's JSON.
    with redirect_stdout(sys.stderr):
        found = None if only_url else target.find()
    logs.configure(*log_as)
    app = target.apply_to(found or App())
    client = state_of(app).client
    if (timeout := options.pop("store_timeout")) is not None:
        client.timeout = checks.seconds("--store-timeout", timeout, positive=True)
    elif reads:
        client.timeout = min(client.timeout, _READ_TIMEOUT)
    file = getattr(client.backend, "path", None)
    if file and not creates and not os.path.exists(file):
        raise ConfigurationError(
            f"there is no SQLite store at {file}; check --url or ASYNCQUEUE_URL, "
            "or make the store with `asyncqueue migrate`"
        )
    return app


def with_app(
    *, reads: bool = False, creates: bool = False, tasks: bool = False, log_level: str = "warning"
) -> Callable[[Callable[..., Coroutine[Any, Any, int | None]]], Callable[..., Any]]:
    """Make a command of `async def command(app, **options)`, which may return an exit code."""

    def decorate(command: Callable[..., Coroutine[Any, Any, int | None]]) -> Callable[..., Any]:
        @functools.wraps(command)
        def invoke(**options: Any) -> int | None:
            app = open_app(
                options, reads=reads, creates=creates, tasks=tasks, log_as=(log_level, "text")
            )
            return run(app, command(app, **options))

        return store_options(invoke)

    return decorate


def run(app: App, work: Coroutine[Any, Any, int | None]) -> int | None:
    async def main() -> int | None:
        async with app:
            return await work

    with closing(work):
        return asyncio.run(main())


async def warn_if_new(app: App, name: str) -> Queue:
    """A queue may be set up before its first job, so an unknown name is only warned of."""
    queue, known = app.queue(name), [queue.name for queue in await app.queues()]
    if name not in known:
        output.say(f"warning: queue {name!r} is new{suggest(name, known)}", err=True)
    return queue
