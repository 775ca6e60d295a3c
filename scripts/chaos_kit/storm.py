"""A Redis, its producers and workers, each behind a proxy of its own, and the harm done to them."""

import json
import os
import shutil
import sys
import time
from collections import Counter
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path

import asyncqueue
from scripts.chaos_kit.plan import PRODUCERS, REDIS, WORKERS, faults_of
from scripts.chaos_kit.workload import GUN, QUEUES
from tests.support import Process, Proxy, RedisServer, WorkerProcess, eventually_sync
from tests.support.ledger import VARIABLE
from tests.support.programs import ROOT

WORKLOAD = "scripts.chaos_kit.workload"
DEFAULT_LEASE = 15
_SILENCE = 6.0
"""The most seconds that a client takes to give up a silent connection."""
_TOKEN_CHECKS = {
    "settle.lua": (" or job.holder ~= token", ""),
    "renew.lua": (" and job.holder == tokens[i]", ""),
}


class Storm(ExitStack):
    """The ledger gets a "hindered" entry for each time that a target couldn't reach Redis, and an
    "ended" entry for each process that was told to go."""

    def __init__(self, settings, folder, ledger):
        super().__init__()
        self.settings, self.folder, self.ledger = settings, folder, ledger
        self.struck = Counter()
        self._current = {}
        self._ended = set()
        self._all = []

    def gather(self, *, break_token_check=False):
        # The processes import this copy, so that breaking it never touches the real one.
        package = shutil.copytree(Path(asyncqueue.__file__).parent, self.folder / "asyncqueue")
        for name, (check, nothing) in _TOKEN_CHECKS.items() if break_token_check else ():
            path = package / "stores/redis/lua/lib" / name
            if check not in path.read_text():
                raise RuntimeError(f"{name} no longer has the token check {check!r}")
            path.write_text(path.read_text().replace(check, nothing))
        self.redis = self.enter_context(RedisServer(appendonly="yes", appendfsync="always"))
        self._proxies = {
            name: self.enter_context(Proxy(self.redis)) for name in WORKERS + PRODUCERS
        }
        for name in WORKERS + PRODUCERS:
            self._spawn(name)
        eventually_sync(
            lambda: all(process.logs("started") for _, process in self._all), timeout=120
        )

    def rage(self, report):
        """Strike each fault at its time, and undo it once it has lasted."""
        began = time.time()
        (self.folder / GUN).touch()
        steps = []
        for fault in faults_of(self.settings):
            course = self._course(fault)
            steps += [(fault.at, fault, course), (fault.at + fault.length, None, course)]
        for at, fault, course in sorted(steps, key=lambda step: step[0]):
            time.sleep(max(0, began + at - time.time()))
            next(course, None)
            if fault:
                self.struck[fault.kind] += 1
                report(fault)

    def await_producers(self):
        for name in PRODUCERS:
            self._current[name].wait_sync(timeout=300)

    def stop_workers(self):
        workers = [process for name, process in self._all if name in WORKERS and process.alive]
        for process in workers:
            self._ended.add(process.pid)
            process.terminate()
        for process in workers:
            process.wait_sync(timeout=60)

    def casualties(self):
        """The processes that ended by themselves, but for producers that were done."""
        return [
            f"{name} exited with {process.returncode}: {process.output[-1000:]}"
            for name, process in self._all
            if process.pid not in self._ended and (name in WORKERS or process.returncode != 0)
        ]

    def save_logs(self):
        for name, process in self._all:
            (self.folder / f"{name} pid {process.pid}.log").write_text(process.output)

    def _course(self, fault):
        """Runs up to its `yield` when the fault begins, and on from there when it ends."""
        name, began = fault.target, time.time()
        proxy, process = self._proxies.get(name), self._current.get(name)
        lingers = 0.0
        match fault.kind:
            case "kill worker" | "kill producer" | "stop worker":
                self._ended.add(process.pid)
                self.ledger.append("ended", process=process.pid)
                (process.terminate if fault.kind == "stop worker" else process.kill)()
                self._spawn(name)
                return
            case "pause worker" | "freeze worker":
                process.freeze()
                yield
                process.thaw()
            case "partition worker":
                proxy.silence()
                yield
                proxy.restore()
                lingers = _SILENCE
            case "cut":
                proxy.cut()
            case "black-hole":
                proxy.black_hole()
                lingers = _SILENCE
            case "lose reply":
                proxy.drop_reply(b"EVALSHA")
            case "flush scripts":
                self.redis.command("SCRIPT", "FLUSH")
                return
            case "restart redis":
                self.redis.kill()
                yield
                self.redis.start()
            case "freeze redis":
                self.redis.freeze()
                yield
                self.redis.thaw()
        for target in WORKERS if name == REDIS else [name]:
            self.ledger.append("hindered", target=target, began=began, ended=time.time() + lingers)

    def _spawn(self, name):
        env = {
            "ASYNCQUEUE_URL": self._proxies[name].url,
            "PYTHONPATH": os.pathsep.join([str(self.folder), str(ROOT)]),
            VARIABLE: self.ledger.path,
        }
        if name in WORKERS:
            lease = self.settings.lease
            flags = ["--queues", *QUEUES, *([] if lease == DEFAULT_LEASE else ["--lease", lease])]
            process = WorkerProcess(f"{WORKLOAD}:app", *flags, env=env, cwd=self.folder)
        else:
            arguments = map(json.dumps, [asdict(self.settings), self._next_job(name)])
            command = [sys.executable, "-m", WORKLOAD, *arguments]
            process = Process(command, env=env, cwd=self.folder)
        self._current[name] = self.enter_context(process)
        self._all.append((name, process))
        self.ledger.append("spawned", target=name, process=process.pid)

    def _next_job(self, producer):
        """A producer starts after its predecessor's last acknowledged job, and may repeat some."""
        step, first = len(PRODUCERS), PRODUCERS.index(producer)
        lasts = (entry["numbers"][-1] for entry in self.ledger.entries("acknowledged"))
        return max((last + step for last in lasts if last % step == first), default=first)
