"""A schedule as it is stored: its timing, its call, and how far it has come."""

from __future__ import annotations

from collections.abc import Sequence

from pydantic import BaseModel

from asyncqueue.api.options import Options
from asyncqueue.api.spec import JobSpec
from asyncqueue.errors import ConfigurationError
from asyncqueue.stores.contract.records import NewJob, ScheduleWrite, StoredSchedule
from asyncqueue.values import checks, meta
from asyncqueue.values.cron import CatchUp, Cron, plain_expression, tick_after
from asyncqueue.values.data import decode_data

_RECENT_JOBS = 3


class Plan(BaseModel, frozen=True, defer_build=True, extra="allow"):
    """A stored schedule's data."""

    expression: str | None
    """With no `?` and no range that wraps."""
    written: str | None = None
    """The expression as it was given, if that differs."""
    every: float | None
    tz: str
    catch_up: CatchUp
    overlap: bool
    task: str
    payload: str
    priority: int
    group: str
    timeout: float | None
    keep: float | None
    owner: str = ""
    """The digest of the code that declared it; empty for one added at run time."""
    cursor: int = 0
    """The first tick that has not been dealt with."""
    last_job: str | None = None
    earlier_jobs: tuple[str, ...] = ()
    """The few jobs before the last one, latest first."""
    last_queue: str | None = None
    """Where those jobs are, if the schedule has moved to another queue since."""
    last_tick: int | None = None
    standby: bool = False
    """The schedule has moved to another queue. This record fires nothing, unless it takes over."""
    key: str | None = None
    debounce: int | None = None
    max_wait: int | None = None
    throttle: int | None = None
    expires_in: int | None = None
    """From each tick."""
    headers: dict[str, str] | None = None
    workflow: bool = False
    sequence: str = ""

    @classmethod
    def of(cls, cron: Cron, spec: JobSpec) -> Plan:
        options = spec.options
        if options.id or options.delay or options.at is not None or options.tx is not None:
            raise ConfigurationError("a scheduled call can't have id=, delay=, at= or tx=")
        if options.expires_at is not None:
            raise ConfigurationError("a scheduled call's expires= is a duration, from each tick")
        plain = plain_expression(cron)
        return cls(
            expression=plain,
            written=None if plain == cron.expression else cron.expression,
            every=checks.optional_seconds("every", cron.every),
            tz=str(cron.tz),
            catch_up=cron.catch_up,
            overlap=cron.overlap,
            task=spec.task,
            payload=spec.payload.decode(),
            priority=options.priority,
            group=options.group,
            timeout=options.timeout,
            keep=options.keep,
            key=options.key,
            debounce=options.debounce,
            max_wait=options.max_wait,
            throttle=options.throttle,
            expires_in=options.expires_in,
            headers=dict(options.headers) if options.headers else None,
            workflow=options.workflow,
            sequence=options.sequence,
        )

    @classmethod
    def read(cls, stored: StoredSchedule) -> Plan | None:
        try:
            return cls.model_validate_json(stored.data)
        except ValueError:
            return None

    def cron(self) -> Cron:
        return Cron(
            self.written or self.expression,
            every=self.every,
            tz=self.tz if self.expression else "UTC",
            catch_up=self.catch_up,
            overlap=self.overlap,
        )

    def job(self, tick: int) -> NewJob:
        keep = self.keep
        if keep is None:
            # The last run stays on show until the next one has had time to replace it.
            gap = tick_after(self.cron(), tick) - tick
            keep = min((gap + meta.retention({})) / 1000, checks.MAX_SECONDS)
        options = Options(
            priority=self.priority,
            group=self.group,
            timeout=self.timeout,
            keep=keep,
            key=self.key,
            debounce=self.debounce,
            max_wait=self.max_wait,
            throttle=self.throttle,
            expires_at=self.expires_in and tick + self.expires_in,
            headers=self.headers,
            workflow=self.workflow,
            sequence=self.sequence,
        )
        spec = JobSpec(self.task, self.payload.encode(), options, decode_data)
        return spec.new_job({"tick": tick})

    @property
    def recent_jobs(self) -> tuple[str, ...]:
        """Latest first."""
        return (self.last_job, *self.earlier_jobs) if self.last_job else ()

    def fired(self, ticks: Sequence[int], jobs: Sequence[NewJob], cursor: int) -> Plan:
        """This plan, once these ticks have made these jobs."""
        if not jobs:
            return self.model_copy(update={"cursor": cursor})
        last, *earlier = [*(job.id for job in reversed(jobs)), *self.recent_jobs][:_RECENT_JOBS]
        jobs_made = {"last_job": last, "earlier_jobs": tuple(earlier), "last_queue": None}
        return self.model_copy(update={"cursor": cursor, "last_tick": ticks[-1], **jobs_made})

    def replacing(self, old: Plan | None, now: int) -> Plan:
        """This plan, carrying on where `old` was. A tick already due is owed, whatever changes."""
        owed = old is not None and 0 < old.cursor <= now
        # Another worker may have fired a tick since `now` was read.
        since = max(now, old.last_tick or 0) if old else now
        cursor = old.cursor if old and owed else tick_after(self.cron(), since)
        kept = ("last_job", "earlier_jobs", "last_queue", "last_tick") if old else ()
        last = {name: getattr(old, name) for name in kept}
        return self.model_copy(update={"cursor": cursor, "standby": False, **last})

    def write(self, id: str, expect: str | None, jobs: Sequence[NewJob] = ()) -> ScheduleWrite:
        return ScheduleWrite(id, expect, self._stored(id, self.cursor), jobs)

    def write_standby(self, id: str, expect: str | None, review_at: int) -> ScheduleWrite:
        standby = self.model_copy(update={"standby": True})
        return ScheduleWrite(id, expect, standby._stored(id, review_at))

    def _stored(self, id: str, due_at: int) -> StoredSchedule:
        return StoredSchedule(id, meta.new_id(), due_at, self.model_dump_json().encode())
