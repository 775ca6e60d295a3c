"""Checks of a deployment that work the same way on every store."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Sequence
from operator import methodcaller

from asyncqueue.client import Client
from asyncqueue.errors import StoreError
from asyncqueue.stores.contract.changes import Change
from asyncqueue.stores.contract.records import NewJob, Notification
from asyncqueue.values import meta
from asyncqueue.values.model import Finding

_WAIT = 3.0
_DAY = 86_400_000


async def diagnose(client: Client) -> list[Finding]:
    findings = await client.ask(lambda store: store.diagnose())
    names = sorted(await client.ask(lambda store: store.queues()))
    findings.append(await _wake_up(client, names[0] if names else "default"))
    unserved = []
    for name in names:
        info = await client.ask(methodcaller("inspect", name))
        pending = info.counts["waiting"] + info.counts["scheduled"] + info.counts["active"]
        if pending and not info.workers:
            problem = f"no live worker serves queue {name!r}, which has {pending:,} unfinished jobs"
            unserved.append(Finding(check="workers", level="warning", message=problem))
        if info.blocked_sequences:
            problem = (
                f"in queue {name!r}, failed jobs hold up {info.blocked_sequences:,} of the "
                "sequences; retry, skip or delete those jobs"
            )
            findings.append(Finding(check="sequences", level="warning", message=problem))
    served = Finding(check="workers", level="ok", message="every queue with work has a worker")
    return findings + (unserved or [served])


async def _wake_up(client: Client, queue: str) -> Finding:
    """Time a real notification: that of cancelling a job which is added only for the purpose."""
    # If this process dies before it deletes the job, the job expires, and never runs.
    probe = NewJob(meta.new_id(), "asyncqueue.probe", b"{}", delay=_DAY, expires_in=_DAY // 24)
    heard = asyncio.Event()

    def hear(kind: Notification, jobs: Sequence[str]) -> None:
        if not jobs or probe.id in jobs:
            heard.set()

    async with client.session() as session:
        store = session.store
        stop = store.listen(queue, hear)
        try:
            await asyncio.wait_for(heard.wait(), _WAIT)
            await store.add(queue, [probe])
            try:
                await store.find(queue, [probe.id], bodies=False, watch=True)
                heard.clear()
                began = time.monotonic()
                await store.change(queue, Change("cancel", [probe.id], keep=0))
                await asyncio.wait_for(heard.wait(), _WAIT)
                took = time.monotonic() - began
            finally:
                await store.change(queue, Change("delete", [probe.id]))
        except TimeoutError:
            problem = f"no notification came in {_WAIT:g} s; jobs will start late"
            return Finding(check="wake-up", level="warning", message=problem)
        except StoreError as error:
            return Finding(check="wake-up", level="error", message=str(error))
        finally:
            stop()
    return Finding(check="wake-up", level="ok", message=f"round trip in {took * 1000:.1f} ms")
