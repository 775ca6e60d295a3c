"""Starting a contender's producers and workers, and reading their reports."""

import json
import signal
import statistics
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from scripts.benchmarks.environments import ROOT
from tests.support import Process

DEADLINE = 600
_DEFAULTS = {
    "steps": [],
    "concurrency": 100,
    "every": 1,
    "memory": False,
    "variant": "noop",
    "flags": ["--no-log-jobs"],
}


class Workers(ExitStack):
    """Processes of one contender, with the same orders and one report. See contenders/probe.py."""

    def __init__(self, contender, url, *, size=1, ending=signal.SIGKILL, **orders):
        super().__init__()
        self._path = Path(self.enter_context(tempfile.TemporaryDirectory())) / "report"
        self._path.touch()
        orders = {**_DEFAULTS, "url": url, "report": str(self._path), **orders}
        env = {**contender.variables, "BENCH": json.dumps(orders)}
        self.processes = [
            self.enter_context(Process(contender.command, env=env, cwd=ROOT, ending=ending))
            for _ in range(size)
        ]

    @property
    def reports(self):
        return [json.loads(line) for line in self._path.read_text().split("\n")[:-1]]

    def wait_for(self, count):
        """The first `count` reports, once they are in."""
        self.wait_until(lambda: len(self.reports) >= count)
        return self.reports[:count]

    def wait_until(self, condition):
        deadline = time.monotonic() + DEADLINE
        while True:
            gone = [process for process in self.processes if not process.alive]
            if condition():
                return
            if gone or time.monotonic() > deadline:
                process = (gone or self.processes)[0]
                what = f"exited with {process.returncode}" if gone else "took too long"
                raise RuntimeError(f"{process.command[-1]} {what}:\n{process.output[-3000:]}")
            time.sleep(0.05)


def produce(contender, url, *steps, **orders):
    """Run a producer through (routine, jobs) steps, and return each one's jobs per second."""
    with Workers(contender, url, steps=steps, **orders) as workers:
        rates = [report["rate"] for report in workers.wait_for(len(steps))]
        workers.processes[0].wait_sync(DEADLINE)
        return rates


def fill(contender, url, jobs, **orders):
    produce(contender, url, ("bulk", jobs), **orders)


def drain(contender, url, jobs, **orders):
    """Jobs per second, from the first handler's start to the last one's."""
    with Workers(contender, url, every=jobs, **orders) as workers:
        first, last = workers.wait_for(2)
    return (jobs - 1) / (last["at"] - first["at"])


def warm_up(contender, url, workers, **orders):
    """Prove that the workers are up, and let them go idle."""
    before = len(workers.reports)
    produce(contender, url, ("one", 5), **orders)
    workers.wait_for(before + 5)
    time.sleep(0.2)


def lags(contender, url, workers, jobs, **orders):
    """Trickle jobs to idle workers, and return how many milliseconds late each one started."""
    before = len(workers.reports)
    produce(contender, url, ("trickle", jobs), **orders)
    return [report["lag"] * 1000 for report in workers.wait_for(before + jobs)[before:]]


def percentile(values, percent):
    return statistics.quantiles(values, n=100, method="inclusive")[percent - 1]


def cpu_used(redis):
    """Microseconds, in user and kernel mode."""
    info = redis.info("cpu")
    return (info["used_cpu_user"] + info["used_cpu_sys"]) * 1e6


def memory_used(redis):
    """Bytes, less what connections and cached scripts take."""
    info = redis.info("memory")
    return info["used_memory"] - info["mem_clients_normal"] - info["used_memory_scripts"]


def command_stats(redis, *commands):
    """How often these commands have run, and for how many microseconds in all."""
    stats = redis.info("commandstats")
    found = [stats[f"cmdstat_{name}"] for name in commands if f"cmdstat_{name}" in stats]
    return sum(entry["calls"] for entry in found), sum(entry["usec"] for entry in found)
