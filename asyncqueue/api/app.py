"""The app: a set of tasks, and the store that their jobs go to."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self, TypeVar, Unpack

from asyncqueue.api import doctor, schedules, transfer
from asyncqueue.api.call import Call, spec_of
from asyncqueue.api.context import Middleware
from asyncqueue.api.declaring import define_hook
from asyncqueue.api.job import Job
from asyncqueue.api.limiter import Limiter, describe_limiters
from asyncqueue.api.options import JobOptions, Options
from asyncqueue.api.plan import Plan
from asyncqueue.api.producer import Producer
from asyncqueue.api.queue import Queue
from asyncqueue.api.recording import recorded
from asyncqueue.api.registry import TaskSet
from asyncqueue.api.schedules import ScheduleInfo, Schedules
from asyncqueue.api.spec import JobAddress, JobSpec
from asyncqueue.api.state import AppState, Membership
from asyncqueue.api.task import Hook, Task, definition_of, register
from asyncqueue.api.transfer import Transferred
from asyncqueue.client import Client
from asyncqueue.errors import ConfigurationError
from asyncqueue.stores.contract.store import StoreOptions
from asyncqueue.values import checks
from asyncqueue.values.checks import Duration
from asyncqueue.values.cron import Cron
from asyncqueue.values.data import decode_data, encode_data
from asyncqueue.values.limits import Limit, Limits
from asyncqueue.values.model import Finding, JobInfo, LimiterInfo, WorkerInfo
from asyncqueue.values.sizes import LARGEST

if TYPE_CHECKING:
    from redis.asyncio import Redis, RedisCluster

R = TypeVar("R")
T = TypeVar("T")
Stamp = TypeVar("Stamp", bound=Callable[[dict[str, str]], object])
Lifespan = (
    Callable[["App"], AbstractAsyncContextManager[Any]]
    | Callable[[], AbstractAsyncContextManager[Any]]
    | AbstractAsyncContextManager[Any]
)


class App(TaskSet):
    """Tasks and their store. Making one opens nothing; connections open on first use.

    `url` is a store's URL or a redis-py asyncio client. Without one the app reads ASYNCQUEUE_URL,
    and failing that keeps its jobs in ./asyncqueue.db.

    prefix         keeps apps apart on one server; by default ASYNCQUEUE_PREFIX, or "asyncqueue"
    lifespan       an async context manager, or a function that makes one and may take the app;
                   each worker enters it once, and what it yields is `current_job().state`
    middleware     `async def middleware(job, call_next)` functions, outermost first
    store_timeout  how long a call keeps trying an absent store before `StoreUnavailable`
    max_payload    the most bytes that a job's arguments, or its result, may encode to
    max_stream     the most bytes that the items of one job's streams may encode to
    replicas       on Redis, how many replicas must hold a job before `enqueue` returns
    migrate        on SQL, whether first use may create or upgrade the schema
    """

    def __init__(
        self,
        url: str | Redis | RedisCluster | None = None,
        *,
        prefix: str | None = None,
        lifespan: Lifespan | None = None,
        middleware: Sequence[Middleware] = (),
        store_timeout: Duration = 10,
        max_payload: int = 16 << 20,
        max_stream: int = 64 << 20,
        replicas: int = 0,
        migrate: bool = True,
    ) -> None:
        super().__init__()
        options = StoreOptions(replicas=checks.integer("replicas", replicas, 0), migrate=migrate)
        timeout = checks.seconds("store_timeout", store_timeout, positive=True)
        self._client = Client(url, prefix, options, timeout)
        self._producer = Producer(
            self._client, checks.integer("max_payload", max_payload, 2, LARGEST)
        )
        layers = _listed("middleware= takes a list of functions", middleware)
        for layer in layers:
            if not callable(layer):
                raise ConfigurationError(
                    f"middleware= takes a list of functions, got {checks.brief(layer)} in it"
                )
        self._state = AppState(
            client=self._client,
            producer=self._producer,
            max_stream=checks.integer("max_stream", max_stream, 1, 1 << 40),
            lifespan=lifespan,
            middleware=layers,
        )

    async def __aenter__(self) -> Self:
        await self._client.session().hold()
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self._client.session().release()

    def on_failure(self, hook: Hook, /) -> Hook:
        """Run `hook(job: JobInfo)`, as a job, for each job that becomes failed, for any reason."""
        definition = self._state.register_hook(define_hook(hook))
        if definition not in self._state.failure_hooks:
            self._state.failure_hooks.append(definition)
        return hook

    def on_enqueue(self, hook: Stamp, /) -> Stamp:
        """Call `hook(headers)` on each enqueue, in the caller's context, to set the headers."""
        if not callable(hook) or inspect.iscoroutinefunction(hook):
            raise ConfigurationError(
                f"on_enqueue takes a plain function of the headers, got {checks.brief(hook)}"
            )
        self._producer.hooks.append(lambda _, headers: nullcontext(hook(headers)))
        return hook

    def call(
        self, task: str, arguments: Mapping[str, Any] | None = None, **options: Unpack[JobOptions]
    ) -> Call[Any]:
        """A call by name, with arguments as JSON data. They are checked if the task is known."""
        name = checks.name("a task's name", task)
        limit = self._producer.max_payload
        payload = encode_data(name, {} if arguments is None else arguments, limit)
        defaults, decode = Options(), decode_data
        if known := self._state.tasks.get(name):
            known.codec.validate(payload, arguments or {})
            defaults, decode = known.options, known.codec.decode_result
        spec = JobSpec(name, payload, defaults.merge(options), decode)
        return Call(self._producer.check(spec), Membership(name, self._state))

    async def enqueue(
        self, task: str, arguments: Mapping[str, Any] | None = None, **options: Unpack[JobOptions]
    ) -> Job[Any]:
        """Add a job by its task's name. This process needn't have the task's code."""
        spec = spec_of(self.call(task, arguments, **options))
        return Job(self._state, await self._producer.send_one(spec), spec.decode)

    def enqueue_sync(
        self, task: str, arguments: Mapping[str, Any] | None = None, **options: Unpack[JobOptions]
    ) -> Job[Any]:
        """`enqueue`, for synchronous code in any thread."""
        return self.enqueue_many_sync([self.call(task, arguments, **options)])[0]

    async def enqueue_many(self, calls: Iterable[Call[R]]) -> list[Job[R]]:
        """Add many jobs, in order. All are checked first; they are then sent in batches."""
        specs = _specs(calls)
        return self._handles(specs, await self._producer.send(specs))

    def enqueue_many_sync(self, calls: Iterable[Call[R]]) -> list[Job[R]]:
        """`enqueue_many`, for synchronous code in any thread."""
        specs = _specs(calls)
        return self._handles(specs, self._producer.send_sync(specs))

    def queue(
        self, name: str = "default", *, limit: Limit | None = None, group_limit: Limit | None = None
    ) -> Queue:
        """A handle on a queue. Limits given here are declared, and workers apply them at start."""
        queue = Queue(self._state, name)
        if limit is not None or group_limit is not None:
            before = self._state.limits.get(queue.name, Limits())
            self._state.limits[queue.name] = Limits(
                limit=before.limit if limit is None else limit,
                group_limit=before.group_limit if group_limit is None else group_limit,
            )
        return queue

    def limiter(self, name: str, limit: Limit, *, lease: Duration = 15) -> Limiter:
        """A limit that all code with this store shares by name. A dead holder's place under the
        concurrency returns within `lease`."""
        return Limiter(self._client, name, limit, lease)

    @recorded
    async def limiters(self) -> list[LimiterInfo]:
        """The limiters, and their groups, that have been in use lately; at most 500."""
        return await describe_limiters(self._client)

    async def queues(self) -> list[Queue]:
        """Every queue that the store knows or this app names, by name."""
        return [self.queue(name) for name in await self._queues()]

    @recorded
    async def workers(self) -> list[WorkerInfo]:
        """The live workers, oldest first, with the jobs that they are running."""
        workers: dict[str, WorkerInfo] = {}
        running: dict[str | None, list[JobInfo]] = {}
        for queue in await self.queues():
            for worker in (await queue.info()).workers:
                seen = workers.get(worker.id, worker)
                waits = dict.fromkeys([*seen.stuck_waits, *worker.stuck_waits])
                workers[worker.id] = replace(worker, stuck_waits=tuple(waits))
            async for job in queue.jobs("active"):
                running.setdefault(job.worker, []).append(job)
        return [
            replace(worker, running=tuple(running.get(worker.id, ())))
            for worker in sorted(workers.values(), key=lambda worker: worker.started_at)
        ]

    @recorded
    async def schedule(self, id: str, cron: Cron, call: Call[Any]) -> None:
        """Add a schedule at run time, or replace the one with that id.

        Raises `IdConflict` if that one is another task's.
        """
        id = self._run_time_id(id)
        if not isinstance(cron, Cron):
            raise ConfigurationError(
                f"schedule() takes a Cron, such as Cron('0 9 * * *'), got {checks.brief(cron)}"
            )
        spec = self._producer.check(spec_of(call))
        await schedules.schedule(self._client, spec.options.queue, id, Plan.of(cron, spec))

    @recorded
    async def unschedule(self, id: str) -> bool:
        """Remove a schedule. False if there was none. Jobs that it already made stay."""
        return await schedules.unschedule(self._client, self._run_time_id(id))

    @recorded
    async def schedules(self) -> list[ScheduleInfo]:
        """Every stored schedule, by id. A declared one is stored when a worker starts."""
        found = [
            schedule
            for queue in await self.queues()
            for schedule in await Schedules(self._client, queue.name).describe()
        ]
        return sorted(found, key=lambda schedule: schedule.id)

    @recorded
    async def prune(self) -> int:
        """Delete the jobs that outlived their retention, as workers do. Returns how many."""
        return sum([await queue.prune() for queue in await self.queues()])

    @recorded
    async def diagnose(self) -> list[Finding]:
        """Check the store's set-up, a wake-up's round trip, and that queues have workers."""
        return await doctor.diagnose(self._client)

    @recorded
    async def migrate(self) -> int:
        """Bring the store to this release's format, and return the format's number.

        First use does this too, but not while a worker of an earlier format is alive.
        """
        async with self._client.session() as session:
            return await session.store.migrate()  # with no timeout: a large store takes long

    @recorded
    async def copy_to(self, other: App, /) -> Transferred:
        """Copy every job, schedule, pause and limit to another app's store; return how many jobs.

        Neither store may have live workers. If it is interrupted, run it again.
        """
        if not isinstance(other, App):
            raise ConfigurationError(
                f"copy_to() takes an App, such as App(url), got a {type(other).__name__}"
            )
        return transfer.reported(await transfer.copy_store(self._client, other._client))

    def _add(
        self, tasks: dict[str, Task[..., Any]], crons: dict[str, tuple[Cron, Task[..., Any]]]
    ) -> None:
        super()._add(tasks, crons)
        for task in tasks.values():
            register(task, self._state)
        for id, (cron, task) in crons.items():
            self._state.crons[id] = cron, definition_of(task)

    def _handles(self, specs: Sequence[JobSpec], added: Sequence[JobAddress]) -> list[Job[Any]]:
        return [Job(self._state, job, spec.decode) for spec, job in zip(specs, added, strict=True)]

    @recorded
    async def _queues(self) -> list[str]:
        stored = await self._client.ask(lambda store: store.queues())
        return sorted({*stored, *self._state.queue_names()})

    def _run_time_id(self, id: str) -> str:
        if checks.name("a schedule's id", id) in self._crons:
            raise schedules.declared_in_code(id)
        return id


def state_of(app: App) -> AppState:
    return app._state


def _specs(calls: Iterable[Call[Any]]) -> list[JobSpec]:
    return [spec_of(call) for call in _listed("expected a list of calls", calls)]


def _listed(expectation: str, items: Iterable[T]) -> list[T]:
    try:
        iterator = iter(items)
    except TypeError:
        raise ConfigurationError(f"{expectation}, got {checks.brief(items)}") from None
    return list(iterator)
