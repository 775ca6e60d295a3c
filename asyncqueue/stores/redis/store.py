"""The contract's verbs on Redis: mostly one script each, named after it in lua/."""

from __future__ import annotations

import asyncio
import struct
from collections.abc import Callable, Sequence
from contextlib import suppress
from time import monotonic
from typing import Any, Literal

from redis.exceptions import NoScriptError

from asyncqueue.errors import (
    ConfigurationError,
    StoreAccessDenied,
    StoreFull,
    StoreUnavailable,
)
from asyncqueue.logs import log
from asyncqueue.stores.contract.records import (
    Added,
    Amendment,
    ClaimedJob,
    Exchange,
    ExchangeResult,
    NewJob,
    QueueState,
    ScheduleWrite,
    Signal,
    StoredJob,
    StoredSchedule,
    StoredWorker,
    StoreFormat,
)
from asyncqueue.stores.contract.registers import Register, RegisterWrite, register_topic
from asyncqueue.stores.contract.store import (
    BATCH,
    BATCH_BYTES,
    FORMAT,
    LOCK_EXPIRED,
    Action,
    Listener,
    Store,
    StoreOptions,
)
from asyncqueue.stores.redis import encoding, keys, scripts
from asyncqueue.stores.redis.connection import doctor
from asyncqueue.stores.redis.connection.endpoint import Endpoint
from asyncqueue.stores.redis.connection.pipeline import Argument, Command, Pipeline
from asyncqueue.stores.redis.connection.router import Purpose, Router
from asyncqueue.values import checks
from asyncqueue.values.limits import Limits
from asyncqueue.values.model import STATES, Finding, Sample, State

_LOCK_EXPIRED = encoding.pack_failure(LOCK_EXPIRED)
_SIGNALS = {signal.value.encode(): signal for signal in Signal}
_ENROL_AGAIN = 300.0
_ENROL_RETRY = 20.0
_REPLICA_WAIT = 1000
_SAMPLE = struct.Struct(">5d")


class RedisStore(Store):
    def __init__(self, endpoint: Endpoint, options: StoreOptions) -> None:
        self._router = Router(endpoint)
        self._description = endpoint.description
        self._prefix = options.prefix
        self._replicas = options.replicas
        self._enrolled: dict[str, float] = {}
        self._oldest = 1
        self._has_rights = False
        self._warned_mute = False

    async def add(self, queue: str, jobs: Sequence[NewJob]) -> list[Added]:
        created, muted, new = await self._write(
            "add", queue, encoding.pack_jobs(jobs), "replicated" if self._replicas else "main"
        )
        if new:  # the server may have lost its data since the queue was enrolled
            await self._enrol(queue)
        if muted and not self._warned_mute:
            self._warned_mute = True
            log.warning("this Redis user has no channel rights; workers will poll for its jobs")
        return [bool(flag) for flag in created]

    async def exchange(self, queue: str, request: Exchange) -> ExchangeResult:
        presence = request.presence
        followups = [
            (outcome.id, *encoding.pack_jobs([job]))
            for outcome in request.outcomes
            for job in outcome.followups
        ]
        arguments: Command = (
            request.worker,
            request.sequence,
            request.count,
            request.lease,
            presence.ttl if presence else 0,
            presence.info if presence else b"",
            int(request.leaving),
            _LOCK_EXPIRED,
            "\0".join(request.wanted),
            len(followups),
            *(part for followup in followups for part in followup),
            *map(encoding.pack_outcome, request.outcomes),
        )
        reply = await self._write("exchange", queue, arguments)
        now, claimed, rejected, more, backlog, wait, due, prunable, peers, joined, held = reply
        if joined and request.sequence > 1:  # the server may have lost its data
            self._enrolled.pop(queue, None)
        pairs = iter(claimed)
        jobs = [encoding.unpack_claimed(id, next(pairs), now) for id in pairs]
        if large := [job for job in jobs if job.payload[:1] == encoding.ELSEWHERE]:
            await self._fetch_payloads(queue, large, request, jobs)
        return ExchangeResult(
            now,
            jobs,
            [id.decode() for id in rejected],
            more=bool(more),
            backlog=bool(backlog),
            wait=None if wait < 0 else wait,
            schedules_due=bool(due),
            held_back=[id.decode() for id in held],
            prunable=bool(prunable),
            peers=peers,
            joined=bool(joined),
        )

    async def extend(
        self, queue: str, locks: Sequence[tuple[str, str]], lease: int
    ) -> list[tuple[str, str]]:
        arguments: Command = (lease, *(part for lock in locks for part in lock))
        return [locks[n - 1] for n in await self._run("extend", queue, arguments, "locks")]

    async def amend(self, queue: str, amendments: Sequence[Amendment]) -> list[bool]:
        arguments: list[Argument] = []
        for each in amendments:
            arguments += (each.id, each.token, each.note, each.attempts)
        return [bool(flag) for flag in await self._run("amend", queue, arguments)]

    async def progress(self, queue: str, job: str, token: str, data: bytes) -> bool:
        return bool(await self._run("progress", queue, (job, token, data)))

    def listen(self, queue: str, listener: Listener, *, worker: str = "") -> Callable[[], None]:
        def hear(message: bytes | None) -> None:
            if message is None:
                listener(Signal.RESET, ())
            elif worker:
                listener(_SIGNALS.get(message, Signal.ADDED), ())
            else:
                listener(Signal.CHANGED, message.decode(errors="replace").split("\0"))

        channel = f"added:{worker}" if worker else "changed"
        return self._router.subscriber.listen(self._stem(queue) + channel.encode(), hear)

    async def find(
        self,
        queue: str,
        ids: Sequence[str],
        *,
        bodies: bool,
        results: bool = False,
        watch: bool = False,
    ) -> list[StoredJob | None]:
        found = await self._run("find", queue, (1 if bodies else 2 if results else 0, *ids))
        # An unreadable record stays pending until a claim reaches it and turns it into a failure.
        return [
            encoding.unpack_stored(id, parts, bodies=bodies)
            or (None if parts[0] is None else encoding.unreadable(id, "waiting"))
            for id, parts in zip(ids, found, strict=True)
        ]

    async def scan(
        self,
        queue: str,
        state: State,
        *,
        task: str | None = None,
        group: str | None = None,
        cursor: str | None = None,
        limit: int = BATCH,
        reverse: bool = False,
    ) -> tuple[list[StoredJob], str | None]:
        most = limit if task is None and group is None else BATCH
        entries = await self._index(queue, state, cursor, most + 1, reverse)
        ids = [encoding.id_in(state, entry) for entry, _ in entries[:most]]
        found = await self._run("find", queue, (0, *ids))
        jobs: list[StoredJob] = []
        read = 0
        while read < len(ids) and len(jobs) < limit:
            job = encoding.unpack_stored(ids[read], found[read], bodies=False)
            if job is None and await self._still_indexed(queue, state, entries[read][0]):
                job = encoding.unreadable(ids[read], state)
            if (
                job
                and job.state == state
                and task in (None, job.task)
                and group in (None, job.group)
            ):
                jobs.append(job)
            read += 1
        if read == len(entries):
            return jobs, None
        entry, score = entries[read - 1]
        return jobs, f"{score}.{entry.hex()}"

    async def change(
        self,
        queue: str,
        action: Action,
        ids: Sequence[str],
        *,
        only: State | None = None,
        keep: int | None = None,
        request: str = "",
    ) -> int:
        await self._check_rights(queue)
        arguments = (
            action,
            encoding.CODES[only] if only else "",
            "" if keep is None else keep,
            *ids,
        )
        return int(await self._run("change", queue, arguments))

    async def prune(self, queue: str, limit: int = BATCH) -> int:
        await self._check_rights(queue)
        return int(await self._run("prune", queue, (limit,)))

    async def inspect(self, queue: str) -> QueueState:
        now, counts, fronts, paused, declared, override, workers = await self._run("inspect", queue)
        badges = [badge.split(b" ", 1) for badge in workers[1::2]]
        return QueueState(
            now=now,
            counts=dict(zip(STATES, counts, strict=True)),
            oldest_ready_at=min(
                (encoding.unpack_claimed(b"", front, now).ready_at for front in fronts),
                default=None,
            ),
            paused=bool(paused),
            declared=encoding.unpack_limits(declared),
            override=encoding.unpack_limits(override),
            workers=[
                StoredWorker(id.decode(), info, int(seen_at))
                for id, (seen_at, info) in zip(workers[::2], badges, strict=True)
            ],
        )

    async def history(self, queue: str, minutes: int) -> list[Sample]:
        now, samples = await self._run("history", queue)
        return [
            Sample(
                at=checks.to_datetime(int(minute) * 60_000),
                completed=int(completed),
                failed=int(failed),
                retried=int(retried),
                waited=waited / 1000,
            )
            for minute, completed, failed, retried, waited in sorted(map(_SAMPLE.unpack, samples))
            if minute > now // 60_000 - minutes
        ]

    async def set_paused(self, queue: str, paused: bool, duration: int | None = None) -> None:
        await self._write("configure", queue, ("paused", "1" if paused else ""))

    async def set_limits(
        self, queue: str, layer: Literal["declared", "override"], limits: Limits | None
    ) -> None:
        await self._write(
            "configure", queue, (layer, encoding.pack_limits(limits) if limits else "")
        )

    async def schedules(
        self,
        queue: str,
        *,
        ids: Sequence[str] | None = None,
        due: bool = False,
        after: str = "",
    ) -> tuple[int, list[StoredSchedule]]:
        arguments: Sequence[Argument] = ("due" if due else "after", BATCH, after)
        now, names, values = await self._run(
            "schedules", queue, arguments if ids is None else ("ids", *ids)
        )
        return now, [
            encoding.unpack_schedule(id, value)
            for id, value in zip(names, values, strict=True)
            if value is not None
        ]

    async def write_schedules(self, queue: str, writes: Sequence[ScheduleWrite]) -> list[bool]:
        arguments: list[Argument] = []
        for write in writes:
            new = write.schedule or StoredSchedule(write.id, "", 0, b"")
            arguments += (write.id, write.expect or "", new.revision, new.due_at, new.data)
            arguments += (len(write.jobs), *encoding.pack_jobs(write.jobs))
        return [bool(flag) for flag in await self._write("write_schedules", queue, arguments)]

    async def queues(self) -> list[str]:
        key = keys.registry(self._prefix)
        return sorted(name.decode() for name in await self._router.call(key, ("SMEMBERS", key)))

    async def diagnose(self) -> list[Finding]:
        stem = self._stem("default")
        return await doctor.examine(lambda command: self._router.call(stem, command), stem)

    async def migrate(self, *, finish: bool = False) -> int:
        await self._format("record")
        for queue in await self.queues():
            await self._run("enrol", queue, (FORMAT if finish else self._oldest,))
        if finish:
            await self._format("finish")
        return FORMAT

    async def format(self) -> StoreFormat:
        return await self._format("read")

    async def _format(self, mode: str) -> StoreFormat:
        found = StoreFormat(*await self._script("format", keys.store_stem(self._prefix), (mode,)))
        if found.oldest != self._oldest:
            self._oldest = found.oldest
            self._enrolled.clear()
        return found

    async def swap(self, name: str, group: str, write: RegisterWrite | None) -> Register:
        topic = register_topic(name)
        arguments: Command = (group,)
        if write:
            arguments += (write.expect, write.revision, write.data, write.keep, int(write.signal))
            if monotonic() > self._enrolled.get(topic, 0):
                key = keys.store_stem(self._prefix) + b"registers"
                await self._router.attempt(key, ("SADD", key, name))
                self._enrolled[topic] = monotonic() + _ENROL_AGAIN
        now, register = await self._run("swap", topic, arguments)
        return encoding.unpack_register(name, group, now, register)

    async def registers(self) -> list[Register]:
        key = keys.store_stem(self._prefix) + b"registers"
        found: list[Register] = []
        for name in sorted(n.decode() for n in await self._router.call(key, ("SMEMBERS", key))):
            room = BATCH - len(found)
            now, groups, values = await self._run("registers", register_topic(name), (room,))
            found += (
                encoding.unpack_register(name, group.decode(), now, value)
                for group, value in zip(groups, values, strict=True)
            )
        return found

    async def close(self) -> None:
        await self._router.close()

    def _stem(self, queue: str) -> bytes:
        return keys.stem(self._prefix, queue)

    async def _run(
        self, verb: str, queue: str, arguments: Sequence[Argument] = (), purpose: Purpose = "main"
    ) -> Any:
        return await self._script(verb, self._stem(queue), arguments, purpose)

    async def _script(
        self, verb: str, stem: bytes, arguments: Sequence[Argument], purpose: Purpose = "main"
    ) -> Any:
        command = (*scripts.invocation(verb, stem), *arguments)

        async def talk(pipeline: Pipeline) -> Any:
            try:
                reply = await pipeline.call(command)
            except NoScriptError:
                source = scripts.script(verb).source
                reply = await pipeline.call(("EVAL", source, *command[2:]))
            if purpose == "replicated":
                await self._await_replicas(pipeline)
            return reply

        return await self._router.use(stem, purpose, talk)

    async def _await_replicas(self, pipeline: Pipeline) -> None:
        copies = await pipeline.call(("WAIT", self._replicas, _REPLICA_WAIT))
        if copies < self._replicas:
            raise StoreUnavailable(
                f"{copies} of the {self._replicas} replicas asked for confirmed the job at "
                f"{self._description}; the primary has it, and it may still run"
            )

    async def _write(
        self, verb: str, queue: str, arguments: Sequence[Argument], purpose: Purpose = "main"
    ) -> Any:
        """Run a script that may bring a queue into being."""
        if monotonic() > self._enrolled.get(queue, 0):
            await self._check_rights(queue)
            await self._enrol(queue)
        return await self._run(verb, queue, arguments, purpose)

    async def _enrol(self, queue: str) -> None:
        """List the queue's name. The list is on another slot, so no script can do this."""
        key, listed = keys.registry(self._prefix), False
        with suppress(StoreUnavailable, TimeoutError):
            async with asyncio.timeout(1):
                await self._format("record")
        await self._run("enrol", queue, (self._oldest,))
        with suppress(StoreFull):
            listed = await self._router.attempt(key, ("SADD", key, queue))
        if len(self._enrolled) > 10_000:
            self._enrolled.clear()
        self._enrolled[queue] = monotonic() + (_ENROL_AGAIN if listed else _ENROL_RETRY)

    async def _check_rights(self, queue: str) -> None:
        if self._has_rights:
            return
        if refused := await self._run("rights", queue, scripts.key_commands()):
            raise StoreAccessDenied(
                f"the user of {self._description} may not run "
                f"{b', '.join(refused).decode()} on {self._prefix}:*, which asyncqueue needs"
            )
        self._has_rights = True

    async def _fetch_payloads(
        self, queue: str, jobs: list[ClaimedJob], request: Exchange, claimed: list[ClaimedJob]
    ) -> None:
        """Large payloads come by plain commands, a few at a time, and never pass through Lua.

        The worker doesn't know of the claim's locks until then, so they are refreshed here.
        """
        stem, refreshed_at = self._stem(queue), monotonic()
        while jobs:
            if (monotonic() - refreshed_at) * 1000 > request.lease / 3:
                refreshed_at = monotonic()
                locks = [(job.id, request.token) for job in claimed]
                await self.extend(queue, locks, request.lease)
            size = count = 0
            while count < len(jobs) and size < BATCH_BYTES:
                digits = jobs[count].payload[1:]
                size += int(digits) if digits.isdigit() else 0
                count += 1
            batch, jobs = jobs[:count], jobs[count:]
            command: Command = ("HMGET", stem + b"payloads", *(job.id for job in batch))
            for job, payload in zip(batch, await self._router.call(stem, command), strict=True):
                job.payload = payload or b""

    async def _index(
        self, queue: str, state: State, cursor: str | None, count: int, reverse: bool
    ) -> list[tuple[bytes, int]]:
        """The entries, with their scores, that follow a cursor in a state's index."""
        try:
            score, _, member = (cursor or "0.").partition(".")
            after = (int(score), bytes.fromhex(member))
        except ValueError:
            raise ConfigurationError(f"{checks.brief(cursor)} is not a page's cursor") from None
        if state == "active":
            # Scores are lock expiries, which move. There are only as many entries as busy slots.
            stem = self._stem(queue)
            entries = await self._router.call(stem, ("ZRANGE", stem + b"active", 0, -1))
            rest = (e for e in entries if not cursor or (e < after[1] if reverse else e > after[1]))
            return [(entry, 0) for entry in sorted(rest, reverse=reverse)[:count]]
        flat = await self._run(
            "scan", queue, (state, count, int(reverse), *(after if cursor else ("", "")))
        )
        return [(entry, int(float(n))) for entry, n in zip(flat[::2], flat[1::2], strict=True)]

    async def _still_indexed(self, queue: str, state: State, entry: bytes) -> bool:
        """Tells a job whose record is lost from one that was deleted a moment ago."""
        stem = self._stem(queue)
        return await self._router.call(stem, ("ZSCORE", stem + state.encode(), entry)) is not None
