"""A store's producers and workers, each behind proxies of its own, and the harm done to them."""

import json
import signal
import time
from collections import Counter
from contextlib import ExitStack, contextmanager
from dataclasses import asdict

from asyncqueue.cli.stalls import is_stall
from scripts.chaos_kit import producer, records, worker, workload
from scripts.chaos_kit.plan import DEPLOYED, PRODUCERS, STORE, WORKERS, faults_of
from scripts.chaos_kit.processes import Forked
from scripts.chaos_kit.stores import Route
from tests.support import Proxy, eventually_sync

_SILENCE = 6.0
"""The most seconds that a client takes to give up a silent connection."""
_TICK = 0.2
_WAKING = 0.1
"""Seconds in which a thawed process may not yet have run."""
_LEAST_REQUEST = 100
"""A request of more bytes than this is no greeting, ping or commit."""


def _has_stalled(process):
    return any(map(is_stall, process.output.splitlines()))


class Storm(ExitStack):
    def __init__(self, settings, store, folder):
        super().__init__()
        self.settings, self.store, self.folder = settings, store, folder
        self.struck = Counter()
        self._routes = {}
        self._current = {}
        self._ended = set()
        self._all = []
        self._max_stall = 2 * settings.lease + 5
        self._freezes = {}
        self._may_stall = set()
        self._deployed = False
        self._outdated = []

    def gather(self):
        for name in WORKERS + PRODUCERS:
            self._routes[name] = self.enter_context(Route(self.store))
            self._spawn(name)

        def have_started():
            for process in self._all:
                if process.code is not None:
                    raise RuntimeError(f"{process.name} did not start:\n{process.output}")
            return all(" started" in process.output for process in self._all)

        eventually_sync(have_started, timeout=120)

    def rage(self, report):
        """Strike each fault at its time, and undo it once it has lasted."""
        began = time.time()
        (self.folder / producer.GUN).touch()
        steps = []
        for fault in faults_of(self.settings):
            course = self._course(fault)
            steps += [(fault.at, fault, course), (fault.at + fault.length, None, course)]
        for at, fault, course in sorted(steps, key=lambda step: step[0]):
            while (left := began + at - time.time()) > 0:
                time.sleep(min(left, _TICK))
                self.replace_the_dead()
            next(course, None)
            self._deployed = at > self.settings.duration / 2
            if fault:
                self.struck[fault.kind] += 1
                report(fault)
        self._finish_deploy()

    def _finish_deploy(self):
        """Old and new code have run side by side, as the faults replaced workers."""
        self._deployed = True
        for name in WORKERS:
            if self._current[name] in self._outdated:
                self._replace(self._current[name], signal.SIGTERM)

    def replace_the_dead(self):
        """Restart the workers that a job has killed, as a platform would.

        One that a job has hung may be holding SQLite's write lock, as a frozen one may.
        """
        began, living = time.time(), [each for each in self._all if each.code is None]
        hung = any((self.folder / f"{each.pid}.hang").exists() for each in living)
        if hung and self.store.is_blocked():
            self._note(records.Hindered(STORE, began, time.time() + _TICK))
        for name in WORKERS:
            if self._current[name].code is not None:
                self._spawn(name)

    @property
    def producing(self):
        return any(self._current[name].code is None for name in PRODUCERS)

    def stop_workers(self):
        """Those that were frozen or cut off for good stay so."""
        workers = [self._current[name] for name in WORKERS]
        for process in workers:
            if process.code is None:
                self._end(process, signal.SIGTERM)
        eventually_sync(lambda: all(process.code is not None for process in workers), timeout=60)

    def casualties(self, poisoned):
        """The processes that ended by themselves, but for producers that were done."""
        return [
            f"{process.name} exited with {process.code}: {process.output[-1000:]}"
            for process in self._all
            if process.pid not in self._ended | poisoned
            and (process.name in WORKERS or process.code != 0)
            and not (process.pid in self._may_stall and _has_stalled(process))
        ]

    def _course(self, fault):
        """Runs up to its `yield` when the fault begins, and on from there when it ends."""
        name = fault.target
        route, process = self._routes.get(name), self._current.get(name)
        match fault.kind:
            case "kill worker" | "kill producer":
                self._replace(process, signal.SIGKILL)
            case "stop worker":
                self._replace(process, signal.SIGTERM)
            case "pause worker" | "freeze worker":
                with self._hindering(name), self._timing_freeze(process), ExitStack() as also:
                    process.signal(signal.SIGSTOP)
                    if self.store.is_blocked():
                        also.enter_context(self._hindering(STORE))
                    yield
                    process.signal(signal.SIGCONT)
            case "freeze worker for good":
                self._end(process, signal.SIGSTOP)
                if self.store.is_blocked():  # SQLite would wait for it for ever, as documented
                    process.signal(signal.SIGKILL)
                self._spawn(name)
            case "partition worker":
                with self._hindering(name, lingers=_SILENCE):
                    route.each(Proxy.silence)
                    yield
                    route.each(Proxy.restore)
            case "partition worker for good":
                self._end(process, None)
                route.each(Proxy.silence)
                self._routes[name] = self.enter_context(Route(self.store))
                self._spawn(name)
            case "cut":
                route.each(Proxy.cut)
            case "black-hole":
                with self._hindering(name, lingers=_SILENCE):
                    route.each(Proxy.black_hole)
            case "lose reply":
                route.each(Proxy.drop_reply, lambda request: len(request) > _LEAST_REQUEST)
            case "flush scripts":
                self.store.flush_scripts()
            case "move slot":
                with self._hindering(STORE):
                    self.store.move_slot(workload.QUEUES)
            case "restart store":
                with self._hindering(STORE, lingers=self.store.recovery), self.store.down():
                    yield
            case "freeze store":
                with self._hindering(STORE), self.store.frozen():
                    yield

    @contextmanager
    def _hindering(self, target, lingers=0.0):
        began = time.time()
        yield
        self._note(records.Hindered(target, began, time.time() + lingers))

    @contextmanager
    def _timing_freeze(self, process):
        """Freezes that follow each other at once are one stall, and `max_stall` rightly ends it."""
        now = time.time()
        began, thawed = self._freezes.get(process.pid, (now, 0))
        began = began if now - thawed < _WAKING else now
        yield
        self._freezes[process.pid] = began, time.time()
        if time.time() - began > self._max_stall:
            self._may_stall.add(process.pid)

    def _replace(self, process, number):
        self._end(process, number)
        if process.name in PRODUCERS:  # two at once would both write its progress
            process.close()
        self._spawn(process.name)

    def _end(self, process, number):
        if process.code is None:
            self._ended.add(process.pid)
            self._note(records.Ended(process.pid, time.time()))
        if number is not None:
            process.signal(number)

    def _spawn(self, name):
        settings = self.settings
        environment = {
            **self._routes[name].environment,
            "ASYNCQUEUE_LEASE": str(settings.lease),
            "ASYNCQUEUE_TEST_BREAK_TOKEN_CHECK": "1" * settings.break_token_check,
            DEPLOYED: "1" * self._deployed,
        }
        if name in WORKERS:
            module = worker.__name__
            arguments = ["worker", f"{module}:app", "--queues", *workload.QUEUES, "--no-log-jobs"]
            arguments += ["--max-stall", self._max_stall, "--max-isolated", 1]
        else:
            module, arguments = producer.__name__, [name, json.dumps(asdict(settings))]
        process = self._current[name] = Forked(name, module, arguments, self.folder, environment)
        self.callback(process.close)
        self._all.append(process)
        if not self._deployed:
            self._outdated.append(process)
        self._note(records.Spawned(name, process.pid))

    def _note(self, record):
        records.write(record, self.folder / records.FILE)
