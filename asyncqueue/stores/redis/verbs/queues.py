"""A queue as a whole: its counts, groups, sequences, stats, settings and schedules."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

from asyncqueue.stores.contract.records import (
    GroupState,
    QueueState,
    ScheduleWrite,
    SequenceState,
    StoredSchedule,
    StoredWorker,
    TaskStats,
)
from asyncqueue.stores.contract.store import BATCH
from asyncqueue.stores.redis import decoding, encoding
from asyncqueue.stores.redis.catalog import ANY_JOB, Feature, features_of
from asyncqueue.stores.redis.connection.pipeline import Argument
from asyncqueue.stores.redis.encoding import FIVE_DOUBLES
from asyncqueue.stores.redis.verbs.base import Verbs
from asyncqueue.values import checks
from asyncqueue.values.limits import Limits
from asyncqueue.values.model import STATES, Sample

_LANES_AT_ONCE = 50


class _Lane(NamedTuple):
    name: bytes
    length: int
    ready_at: int
    active_in_group: int

    @property
    def group(self) -> str:
        return self.name[1:].decode()


class QueueVerbs(Verbs):
    async def inspect(self, queue: str) -> QueueState:
        found = await self._runner.script("inspect", queue)
        now, counts, held_up, oldest, oldest_claimable, *settings, heartbeats = found
        suspended, behind_key, behind_sequence, blocked_sequences = held_up
        paused, paused_until, declared, override = settings
        workers = []
        for id, heartbeat in decoding.pairs(heartbeats):
            seen_at, info = heartbeat.split(b" ", 1)
            workers.append(StoredWorker(id.decode(), info, int(seen_at)))
        return QueueState(
            now=now,
            counts=dict(zip(STATES, counts, strict=True)),
            oldest_ready_at=oldest,
            paused=bool(paused),
            declared=decoding.limits(declared),
            override=decoding.limits(override),
            workers=workers,
            paused_until=paused_until,
            suspended=suspended,
            behind_key=behind_key,
            behind_sequence=behind_sequence,
            blocked_sequences=blocked_sequences,
            oldest_claimable_at=oldest_claimable,
        )

    async def sequences(
        self, queue: str, *, names: Sequence[str] | None = None, limit: int = BATCH
    ) -> list[SequenceState]:
        asked = (limit,) if names is None else ("", *names)
        return [
            SequenceState(name=name.decode(), job=id.decode(), blocked=bool(blocked), behind=behind)
            for name, id, blocked, behind in await self._runner.script("sequences", queue, asked)
        ]

    async def groups(self, queue: str, limit: int) -> list[GroupState]:
        lanes: dict[bytes, _Lane] = {}
        if waiting := await self._measure_lanes(queue, lanes, step=1):
            # There are too many to measure all, and a sample by job finds the long ones.
            await self._measure_lanes(queue, lanes, step=waiting // BATCH + 1)

        groups: dict[str, GroupState] = {}
        for name, ends_at, active in await self._runner.script("holds", queue):
            groups[name.decode()] = _empty_group(name.decode(), active, ends_at)
        for lane in lanes.values():
            group = groups.get(lane.group) or _empty_group(lane.group, lane.active_in_group, None)
            oldest = min(group.oldest_ready_at or lane.ready_at, lane.ready_at)
            waiting = group.waiting + lane.length
            groups[lane.group] = replace(group, waiting=waiting, oldest_ready_at=oldest)
        groups.pop("", None)
        return sorted(groups.values(), key=lambda group: (-group.waiting, group.name))[:limit]

    async def queue_stats(self, queue: str, minutes: int) -> list[Sample]:
        now, packed = await self._runner.script("queue_stats", queue)
        samples = sorted(map(FIVE_DOUBLES.unpack, packed))
        return [
            Sample(
                at=checks.to_datetime(int(minute) * 60_000),
                completed=int(completed),
                failed=int(failed),
                retried=int(retried),
                waited=waited / 1000,
            )
            for minute, completed, failed, retried, waited in samples
            if minute > now // 60_000 - minutes
        ]

    async def add_task_stats(self, queue: str, minutes: Sequence[TaskStats]) -> None:
        arguments: list[Argument] = []
        for each in minutes:
            numbers = (each.completed, each.failed, each.retried, each.ran, each.longest)
            arguments += (each.task, each.minute, FIVE_DOUBLES.pack(*numbers))
        await self._catalog.write("add_task_stats", queue, arguments)

    async def task_stats(self, queue: str, task: str, minutes: int) -> list[TaskStats]:
        first, packed = await self._runner.script("task_stats", queue, (task, minutes))
        return [
            TaskStats(task, minute, *map(int, FIVE_DOUBLES.unpack(numbers)))
            for minute, numbers in enumerate(packed, first)
            if numbers
        ]

    async def tasks_with_stats(self, queue: str) -> list[str]:
        return sorted(
            name.decode() for name in await self._runner.script("tasks_with_stats", queue)
        )

    async def set_paused(self, queue: str, paused: bool, duration: int | None = None) -> None:
        needs: list[Feature] = ["limits"] if paused and duration is not None else []
        arguments = (int(paused), "" if duration is None else duration)
        await self._catalog.write("pause", queue, arguments, needs=needs)

    async def set_limits(
        self, queue: str, layer: Literal["declared", "override"], limits: Limits | None
    ) -> None:
        needs: list[Feature] = ["limits"] if limits else []
        arguments = (layer, encoding.pack_limits(limits) if limits else "")
        await self._catalog.write("set_limits", queue, arguments, needs=needs)

    async def schedules(
        self,
        queue: str,
        *,
        ids: Sequence[str] | None = None,
        due: bool = False,
        after: str = "",
    ) -> tuple[int, list[StoredSchedule]]:
        asked = ("due" if due else "after", after) if ids is None else ("ids", *ids)
        now, names, values = await self._runner.script("schedules", queue, asked)
        while len(values) < len(names):
            rest = ("ids", *names[len(values) :])
            now, _, more_values = await self._runner.script("schedules", queue, rest)
            values += more_values
        found = zip(names, values, strict=True)
        return now, [decoding.schedule(id, value) for id, value in found if value is not None]

    async def write_schedules(self, queue: str, writes: Sequence[ScheduleWrite]) -> list[bool]:
        arguments: list[Argument] = []
        for write in writes:
            new = write.schedule or StoredSchedule(write.id, "", 0, b"")
            jobs = encoding.frame(*encoding.pack_jobs(write.jobs))
            arguments += (write.id, write.expect or "", new.revision, new.due_at, new.data, jobs)
        needs = features_of(job for write in writes for job in write.jobs)
        done = await self._catalog.write(
            "write_schedules", queue, arguments, needs=needs, parts=ANY_JOB
        )
        return list(map(bool, done))

    async def _measure_lanes(self, queue: str, lanes: dict[bytes, _Lane], *, step: int) -> int:
        """Add to `lanes`. If that stops short of the last one, return how many jobs are waiting."""
        after, groups = b"", set[str]()
        while True:
            arguments = (after, step, _LANES_AT_ONCE)
            waiting, page = await self._runner.script("groups", queue, arguments)
            for lane in map(_Lane._make, page):
                lanes[after := lane.name] = lane
                groups.add(lane.group)
            if len(page) < _LANES_AT_ONCE:
                return 0
            if len(groups - {""}) > BATCH:
                return int(waiting)


def _empty_group(name: str, active: int, held_until: int | None) -> GroupState:
    return GroupState(
        name=name, waiting=0, active=active, oldest_ready_at=None, held_until=held_until
    )
