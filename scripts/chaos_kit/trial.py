"""One store's run: start it, storm it, let it settle, and audit it."""

import asyncio
import gc
import json
import time
from collections import Counter, defaultdict
from dataclasses import dataclass
from itertools import chain

from asyncqueue import App
from asyncqueue.api.app import state_of
from asyncqueue.stores.contract.store import BATCH
from scripts.chaos_kit import audit, flows, ledger, promises, records, talk, workload
from scripts.chaos_kit.producer import JobMix
from scripts.chaos_kit.stores import start_store
from scripts.chaos_kit.storm import Storm

CASUALTIES = "processes that died by themselves"
UNSENT = "jobs that were never acknowledged"
PROBLEMS = (*audit.PROBLEMS, *promises.PROBLEMS, *ledger.PROBLEMS, talk.GARBLED, CASUALTIES, UNSENT)


@dataclass(frozen=True)
class Report:
    struck: Counter
    seconds: float
    counts: dict
    problems: dict
    """Each kind of problem, with the evidence of each case."""


def run_trial(settings, folder, verbose):
    def announce(fault):
        if verbose:
            what = f"{fault.kind}: {fault.target}, {fault.length:.1f} s"
            print(f"{settings.store:8} {fault.at:7.1f} s  {what}", flush=True)

    folder.mkdir()
    began = time.monotonic()
    with start_store(settings, folder) as store, Storm(settings, store, folder) as storm:
        app = App(store.url, store_timeout=60)
        asyncio.run(app.migrate())  # or the first fault might freeze a worker in mid-migration
        if ledger.has_table(store.url):
            ledger.create_table(store.url)
        storm.gather()
        storm.rage(announce)
        asyncio.run(_await_calm(app, storm))
        storm.stop_workers()
        gc.disable()  # millions of records are about to be made, and none is garbage
        found = records.read(folder / records.FILE)
        numbers = {number for each in found[records.Acknowledged] for number in each.numbers}
        queues = _jobs_by_queue(JobMix(settings), numbers, found)
        books = audit.Audit(found, settings.lease)
        ends = asyncio.run(_read_ends(app, queues))
        entries = {ledger.QUEUE: [*map(ledger.id_of, range(settings.entries))]}
        posted = asyncio.run(_read_ends(app, entries))
        table = ledger.read_table(store.url) if ledger.has_table(store.url) else None
        verdict = books.judge(ends)
        verdict.problems[CASUALTIES] = storm.casualties(set(books.faults.poisoned))
    for problem, evidence in chain(
        promises.check(books, found, queues, ends),
        ledger.check(books, found, settings, posted, table),
        talk.check(found, ends),
    ):
        verdict.problems[problem].append(evidence)
    verdict.problems[UNSENT] = [f"job {n}" for n in range(settings.jobs) if n not in numbers]
    counts = {
        "jobs acknowledged": len(numbers),
        "workflows": len({each.workflow for each in found[records.StepRan]}),
        "workflows that cleaned up after a cancel": _count_with("release", found),
        "workflows that took the deploy's new step": _count_with("survey", found),
        "entries of the ledger": settings.entries,
        "streams that were read to their end": len(found[records.Heard]),
        "triggers of keys": len(found[records.Triggered]),
        "shares of the limiter": len(found[records.Acquired]),
        "workers that a poison job killed": len(books.faults.poisoned),
        **verdict.counts,
    }
    problems = {problem: verdict.problems[problem] for problem in PROBLEMS}
    return Report(storm.struck, time.monotonic() - began, counts, problems)


def _count_with(step, found):
    return len({each.workflow for each in found[records.StepRan] if each.step == step})


async def _await_calm(app, storm):
    """Wait until every job has finished, or none has for longer than a poison job takes to find."""
    patience, most = 30 + 12 * storm.settings.lease, -1
    async with app:
        while True:
            storm.replace_the_dead()
            producing = storm.producing
            counts = Counter()
            for name in workload.QUEUES:
                counts.update(await app.queue(name).counts())
            finished = counts["completed"] + counts["failed"] + counts["cancelled"]
            # The queues aren't read at one instant, and a workflow passes work between them.
            if finished == counts.total() == most and not producing:
                return
            if finished > most:
                most, deadline = finished, time.monotonic() + patience
            elif time.monotonic() > deadline:
                return
            await asyncio.sleep(0.5)


def _jobs_by_queue(mix, numbers, found):
    queues = defaultdict(list)
    for number in numbers:
        queues[mix.plan(number).queue].append(str(number))
    queues[workload.keyed.queue] += {each.job for each in found[records.Triggered]}
    queues[flows.part.queue] += {each.job for each in found[records.ChildRan]}
    return queues


async def _read_ends(app, queues):
    client, ends = state_of(app).client, {}

    async def read(queue, ids):
        found = await client.ask(lambda store: store.find(queue, ids, bodies=False, results=True))
        ends.update(zip(ids, map(_end_of, found), strict=True))

    async with app:
        for queue, ids in queues.items():
            for first in range(0, len(ids), BATCH):
                await read(queue, ids[first : first + BATCH])
    return ends


def _end_of(job):
    if job is None:
        return None
    result = json.loads(job.result) if job.result else None
    error = job.errors[-1].type if job.errors else None
    return audit.End(job.task, job.state, result, error, job.attempts)
