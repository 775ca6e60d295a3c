"""The commands for workflows alone: `signal`, `children` and `replay`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import click

from asyncqueue.api.app import App, state_of
from asyncqueue.api.selection import UNFINISHED, Selection
from asyncqueue.api.selector import Selector
from asyncqueue.cli import output, prompts, text
from asyncqueue.cli.options import json_option, queues_option, with_app
from asyncqueue.cli.output import STATE_STYLES, cell
from asyncqueue.cli.selecting import locate
from asyncqueue.errors import AsyncQueueError, ConfigurationError, JobNotFound, StoreError
from asyncqueue.operations import signals, workflows
from asyncqueue.operations.formats import plural
from asyncqueue.operations.lookup import choose_queues
from asyncqueue.values import meta
from asyncqueue.values.model import JobInfo, JobRef
from asyncqueue.workflows import Diverged


@click.command()
@click.argument("id")
@click.argument("name")
@click.argument("value", default="null", metavar="[JSON]")
@queues_option
@click.option("--id", "signal_id", metavar="ID", help="A signal with the same id is ignored.")
@with_app()
async def signal(
    app: App, id: str, name: str, value: str, names: Sequence[str], signal_id: str | None
) -> None:
    """Send a signal to a workflow. One that it waits for is checked against the signal's type.

    \b
      asyncqueue signal order-7 approved '{"ok": true}'
    """
    job = await locate(await choose_queues(app, names), id)
    workflow = await workflows.read_workflow(app, job)
    awaited = signals.find_awaited(workflow, name)
    if not await signals.send_typed(app, job, name, value, awaited, signal_id):
        raise click.ClickException(
            f"job {job.id!r} has finished or been cancelled, so it takes no signal"
        )
    output.say(f"Sent {name} to {job.id} in {job.queue}.")
    if workflow and workflow.awaited and not awaited:
        others = " or ".join(dict.fromkeys(repr(each.name) for each in workflow.awaited))
        output.say(f"warning: it is waiting for the signal {others}", err=True)


@click.command()
@click.argument("id")
@click.argument("step", type=click.IntRange(min=1))
@queues_option
@click.option("--state", "-s", type=click.Choice(workflows.CHILD_STATES), help="Only these.")
@click.option(
    "--limit", "-n", type=click.IntRange(min=1), default=20, show_default=True, metavar="N"
)
@json_option
@with_app(reads=True)
async def children(
    app: App, id: str, step: int, names: Sequence[str], state: str | None, limit: int, as_json: bool
) -> None:
    """List the child jobs of one of a workflow's steps. `show` numbers the steps."""
    job = await locate(await choose_queues(app, names), id)
    workflow, _ = await workflows.read_parent(app, job, step)
    page = await workflows.list_children(app, workflow, step, state, limit=limit)
    if as_json:
        output.print_json(page)
        return
    output.say(str(page))
    rows = [
        [
            child.index,
            child.job.id if child.job else "",
            child.job.queue if child.job else "",
            cell(child.state, STATE_STYLES.get(child.state, "")),
            child.error or "",
        ]
        for child in page.children
    ]
    output.print_table([">#", "id", "queue", "state", "error"], rows, empty="None matches.")


@click.command()
@click.argument("ids", nargs=-1, metavar="[ID]...")
@queues_option
@json_option
@with_app(tasks=True)
async def replay(app: App, ids: Sequence[str], names: Sequence[str], as_json: bool) -> int:
    """Check that the code here can resume every unfinished workflow, or those named.

    It runs no step and changes nothing. It exits with 1 if any would fail, to gate a deploy.
    """
    if not app.tasks:
        raise ConfigurationError("a replay needs the workflows' code; name its app with --app")
    queues = await choose_queues(app, names)
    if ids:
        jobs = [_ref(await locate(queues, id)) for id in ids]
    else:
        jobs = await _unfinished_workflows(app, [queue.name for queue in queues])
    problems = []
    with prompts.progress("Replaying", len(jobs)) as show:
        for done, job in enumerate(jobs, 1):
            if problem := await _replay_one(app, job):
                problems.append(problem)
            show(done)
    if as_json:
        output.print_json({"replayed": len(jobs), "problems": problems})
    else:
        for problem in problems:
            output.say(f"{problem['id']} in {problem['queue']}: {problem['error']}")
            for side, label in (("recorded", "recorded:"), ("made", "now:     ")):
                if problem.get(side):
                    click.echo(f"  {label} {text.line(problem[side])}")
        verdict = f"{len(problems):,} would fail" if problems else "none would fail"
        output.say(f"Replayed {plural(len(jobs), 'workflow')}; {verdict}.")
    return 1 if problems else 0


def _ref(job: JobInfo) -> JobRef:
    return JobRef(queue=job.queue, id=job.id)


async def _unfinished_workflows(app: App, queues: Sequence[str]) -> list[JobRef]:
    """A running workflow may go back to a state that has been read, so each is read twice."""
    found: dict[JobRef, None] = {}
    selector = Selector(states=(*UNFINISHED, *UNFINISHED))
    for queue in queues:
        async for page in Selection(state_of(app), queue, selector).pages():
            ids = (job.id for job in page if meta.load(job.meta).get("workflow"))
            found |= dict.fromkeys(JobRef(queue=queue, id=id) for id in ids)
    return list(found)


async def _replay_one(app: App, job: JobRef) -> dict[str, Any] | None:
    try:
        await app.queue(job.queue).job(job.id).replay()
    except JobNotFound:
        return None  # it has finished and gone since it was listed
    except StoreError:
        raise
    except AsyncQueueError as error:
        summary = f"{type(error).__name__}: {error}".partition("\n")[0]
        problem: dict[str, Any] = {"queue": job.queue, "id": job.id, "error": summary}
        if isinstance(error, Diverged):
            problem |= {"step": error.step, "recorded": error.recorded, "made": error.made}
        return problem
    return None
