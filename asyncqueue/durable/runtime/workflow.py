"""What the worker calls to run a workflow, and how each way of ending is told to the worker."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NoReturn

from pydantic_core import to_json

from asyncqueue.client.outages import persist
from asyncqueue.durable.control import current, reading
from asyncqueue.durable.control.current import NotDurable
from asyncqueue.durable.history import messages
from asyncqueue.durable.history.events import Parked, Stop
from asyncqueue.durable.history.identity import CallId
from asyncqueue.durable.runtime import replay, restarting
from asyncqueue.durable.runtime.errors import Diverged, WorkflowTooLarge
from asyncqueue.durable.runtime.host import Host
from asyncqueue.durable.runtime.inputs import read_input, with_dependencies
from asyncqueue.durable.runtime.joins import Join
from asyncqueue.durable.runtime.journal import Journal
from asyncqueue.durable.runtime.run import Run
from asyncqueue.durable.runtime.runner import Runner
from asyncqueue.durable.runtime.running import Workflow
from asyncqueue.durable.runtime.scheduler import Scheduler
from asyncqueue.errors import ConfigurationError, IdConflict, InvalidArguments, LockLost, StreamFull
from asyncqueue.logs import log
from asyncqueue.stores.contract.records import Suspension
from asyncqueue.values import checks

_FINAL = (Diverged, WorkflowTooLarge, StreamFull, ConfigurationError)
"""If one of these ends an attempt without the workflow's code hearing of it, no retry can help."""

current.runtime.replay = replay.replay


async def execute(host: Host) -> Any:
    """Run one attempt. It ends by returning, by raising, or by the host cancelling it."""
    journal = Journal(host)
    try:
        await journal.load()
        history = journal.history
        await restarting.reclaim(journal)
        if (stop := history.stop) and await _has_failed(journal, stop["error"]):
            journal.add(
                {"resume": stop["causes"] if stop["resumable"] else [], "now": journal.latest()}
            )
        if history.parked and (suspension := await _add_waiting_children(journal, history.parked)):
            host.suspend(suspension)
            await _until_cancelled()
        try:
            arguments, event, result = read_input(host.task, history, host.claimed.payload)
        except InvalidArguments as error:
            host.make_final(error)
            raise
        if event:
            journal.add(event, result)
        return await with_dependencies(host.app, host.task, arguments, partial(_run, journal))
    except LockLost:
        if not journal.lock_lost:
            raise
        host.lose_lock()
        await _until_cancelled()


async def _run(journal: Journal, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    host, history = journal.host, journal.history
    is_new = not history.begun and not history.records
    if not history.begun:
        journal.add({"begin": journal.latest()})
    workflow = Workflow(host.app, host.task, journal.run_id, history, replaying=not is_new)
    scheduler, run = workflow.scheduler, Run(workflow, Runner(journal))
    workflow.start(args, kwargs)
    end: Callable[[], None] | None
    try:
        try:
            suspension = await run.perform()
        except _FINAL as error:
            if not (isinstance(error, Diverged) and error.newer_code):
                host.make_final(error)
                raise
            end = partial(host.hand_back, error)
        else:
            end = partial(host.suspend, suspension) if suspension else None
        finally:
            await run.close()
        if end is None:
            return await _conclude(journal, scheduler)
    finally:
        scheduler.close()
    end()
    return await _until_cancelled()


async def _conclude(journal: Journal, scheduler: Scheduler) -> Any:
    """The code has finished. Return what it returned, raise what it raised, or restart it."""
    host, main, cancelled = journal.host, scheduler.main, journal.history.cancelled
    assert main is not None
    if scheduler.restart is not None and not cancelled:
        await restarting.restart(journal, scheduler.restart)
        host.suspend(Suspension({}, journal.now(), b""))
        await _until_cancelled()
    if error := scheduler.error:
        if await _note_failure(journal, scheduler, error):
            await _warn_of_unread_signals(journal)
        raise error
    await _warn_of_unread_signals(journal)
    if cancelled:
        host.cancelled()
        await _until_cancelled()
    return main.result()


async def _note_failure(journal: Journal, scheduler: Scheduler, error: BaseException) -> bool:
    """Says whether the job fails. If recorded failures are why, note which, for `job.retry()`."""
    host, raised, chain = journal.host, scheduler.failures.copy(), _with_causes(error)
    if timeout := scheduler.timeout:
        raised |= {id(each): timeout for each in chain if _is_asyncio_timeout(each)}
    for each in chain:
        if isinstance(each, RuntimeError) and "a different" in str(each) and "loop" in str(each):
            each.add_note(str(NotDurable("using what belongs to the worker's event loop")))
            host.make_final(error)
    recorded = any(id(each) in raised for each in _members(error))
    if recorded or any(isinstance(each, NotDurable) for each in chain):
        host.make_final(error)
    stored_as = host.final_error(error)
    if stored_as is not None and (causes := [raised[id(e)] for e in chain if id(e) in raised]):
        # Other branches' failures that were recorded meanwhile are retried too.
        outcomes = journal.history.outcomes
        unheard = [c for c in outcomes.keys() - scheduler.answered if outcomes[c].state == "failed"]
        stop: Stop = {
            "causes": list({*(cause.id for cause in causes), *unheard}),
            "resumable": all(cause.calls_before == scheduler.made for cause in causes),
            "error": stored_as,
        }
        journal.add({"stop": stop})
        await journal.flush()
    return stored_as is not None


async def _warn_of_unread_signals(journal: Journal) -> None:
    host, history = journal.host, journal.history
    if not history.taken and not journal.may_have_signals:
        return
    client, job = host.app.client, host.claimed.id
    unread = await persist(
        lambda: reading.unread_signals(client, host.queue, job, history, with_values=False)
    )
    if unread:
        signals = ", ".join(f"{each.name} ({each.count:,})" for each in unread)
        log.warning("workflow ended with unread signals", signals=signals)


async def _add_waiting_children(journal: Journal, parked: Parked) -> Suspension | None:
    """If the job was woken only because a gather has room, fill it, without running any code."""
    history, wants, until = journal.history, parked["wants"].copy(), parked["until"]
    counts = await journal.count(list(wants))
    if any(count >= wanted for count, wanted in zip(counts, wants.values(), strict=True)):
        return None
    if (until and until <= journal.now()) or (journal.cancel and not history.cancelled):
        return None
    records = [history.records[CallId(*id)] for id in parked["gathers"]]
    if any(map(history.precedes_cancel, records)):
        return None
    try:
        for record in records:
            join = Join(journal, record)
            wants[join.topic] = await join.add_children(None, None)
    except IdConflict:  # the code must hear of it
        return None
    if not history.cancelled:
        wants[messages.CANCEL] = 1
    return Suspension(wants, until, to_json(parked["reason"]))


async def _has_failed(journal: Journal, error: str) -> bool:
    """Whether the job did fail and was then retried. Its worker may have died just before."""
    queue, id = journal.host.queue, journal.host.claimed.id
    [job] = await persist(lambda: journal.store.find(queue, [id], bodies=True))
    since = checks.to_datetime(journal.history.stopped_at)
    return job is not None and any(each.type == error and each.at >= since for each in job.errors)


async def _until_cancelled() -> NoReturn:
    await asyncio.get_running_loop().create_future()
    raise asyncio.CancelledError


def _is_asyncio_timeout(error: BaseException) -> bool:
    cause = error.__cause__ or error.__context__
    return type(error) is TimeoutError and isinstance(cause, asyncio.CancelledError)


def _members(error: BaseException) -> Iterator[BaseException]:
    if isinstance(error, BaseExceptionGroup):
        for member in error.exceptions:
            yield from _members(member)
    else:
        yield error


def _with_causes(error: BaseException) -> list[BaseException]:
    found: dict[int, BaseException] = {}
    unseen = [error]
    while unseen:
        for each in _members(unseen.pop()):
            if id(each) not in found:
                found[id(each)] = each
                unseen += filter(None, (each.__cause__, each.__context__))
    return list(found.values())
