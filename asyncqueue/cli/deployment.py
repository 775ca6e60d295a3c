"""The commands for running a deployment: `health`, `doctor` and `dashboard`."""

from __future__ import annotations

import asyncio
import os
import socket
import sys
from collections.abc import Sequence
from typing import Any

import click

from asyncqueue.api.app import App, state_of
from asyncqueue.cli import output
from asyncqueue.cli.options import json_option, open_app, store_options, with_app
from asyncqueue.errors import StoreError, StoreUnavailable
from asyncqueue.operations.formats import plural
from asyncqueue.values.model import Finding, WorkerInfo


@click.command()
@click.option(
    "--check",
    type=click.Choice(["local", "any", "store"]),
    default="local",
    show_default=True,
    help="What must be live besides the store: a worker on this host, one anywhere, or none.",
)
@click.option(
    "--queue",
    "-q",
    "names",
    multiple=True,
    metavar="NAME",
    help="Require a worker for this queue; repeatable.",
)
@click.option(
    "--liveness",
    is_flag=True,
    help="Pass while the store is unreachable, which restarting a worker won't cure.",
)
@json_option
@with_app(reads=True)
async def health(app: App, check: str, names: Sequence[str], liveness: bool, as_json: bool) -> int:
    """Probe this host's worker, for containers.

    Exits with 0 if the store answers and a worker on this host is live, or else with 1.
    """
    try:
        healthy, message = await _health(app, check, names)
    except StoreError as error:
        healthy, message = liveness and isinstance(error, StoreUnavailable), str(error)
    if as_json:
        output.print_json({"healthy": healthy, "message": message})
    else:
        output.say(f"{'ok' if healthy else 'unhealthy'}: {message}")
    return 0 if healthy else 1


async def _health(app: App, check: str, names: Sequence[str]) -> tuple[bool, str]:
    queues = [app.queue(name) for name in names] or await app.queues()
    if check == "store" and not names:
        return True, f"{state_of(app).client.backend.description} answers"
    where = f" on {socket.gethostname()}" if check == "local" else ""
    live = set()
    for info in await asyncio.gather(*(queue.info() for queue in queues)):
        serving = {worker.id for worker in info.workers if check != "local" or _is_local(worker)}
        if names and not serving:
            return False, f"no live worker{where} serves queue {info.name!r}"
        live |= serving
    if not live:
        return False, f"the store answers, but no worker{where} is live (--check store needs none)"
    return True, f"{plural(len(live), 'live worker')}{where}"


def _is_local(worker: WorkerInfo) -> bool:
    """The store goes on listing a killed worker for a while, so its process is looked for too."""
    if worker.host != socket.gethostname():
        return False
    if sys.platform != "win32":
        try:
            os.kill(worker.pid, 0)
        except ProcessLookupError:
            return False
        except PermissionError:
            pass  # it exists, as another user's
    return True


@click.command()
@click.option("--strict", is_flag=True, help="Exit with 1 on a warning too.")
@json_option
@with_app(reads=True)
async def doctor(app: App, strict: bool, as_json: bool) -> int:
    """Check the store's set-up for whatever could lose or delay jobs."""
    store = state_of(app).client.backend.description
    try:
        findings = [Finding(check="store", level="ok", message=store), *await app.diagnose()]
    except StoreError as error:
        findings = [Finding(check="store", level="error", message=str(error))]
    if as_json:
        output.print_json(findings)
    else:
        rows = (
            [output.cell(f.level, output.LEVEL_STYLES[f.level]), f.check, f.message]
            for f in findings
        )
        output.show(output.table(["", "", ""], rows))
    return int(any(f.level == "error" or (strict and f.level == "warning") for f in findings))


@click.command()
@click.option(
    "--host",
    default="127.0.0.1",
    show_default=True,
    envvar="ASYNCQUEUE_DASHBOARD_HOST",
    show_envvar=True,
    help="The address to listen on.",
)
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    metavar="PORT",
    default=8765,
    show_default=True,
    envvar="ASYNCQUEUE_DASHBOARD_PORT",
    show_envvar=True,
)
@click.option(
    "--token",
    envvar="ASYNCQUEUE_DASHBOARD_TOKEN",
    show_envvar=True,
    help="The password that visitors must give; by default, a new one in a printed link.",
)
@click.option(
    "--read-only",
    is_flag=True,
    envvar="ASYNCQUEUE_DASHBOARD_READ_ONLY",
    show_envvar=True,
    help="Allow no changes.",
)
@store_options
def dashboard(host: str, port: int, token: str | None, read_only: bool, **options: Any) -> None:
    """Serve the web dashboard."""
    from asyncqueue.dashboard.server import serve

    app = open_app(options, reads=True, log_as=("info", "auto"))
    serve(app, host=host, port=port, token=token, read_only=read_only)
