"""One section's run: its settings, what it measured, and where."""

import json
import os
import platform
import re
import statistics
import sys
import traceback
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path


def _hardware():
    cpuinfo = Path("/proc/cpuinfo")
    model = cpuinfo.exists() and re.search(r"model name\s*: (.*)", cpuinfo.read_text())
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2**30
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return (
        f"{cores} cores of {model[1] if model else platform.machine()}, {memory:.0f} GiB, "
        f"{platform.system()}, Python {platform.python_version()}"
    )


class Ratio(float):
    """The median of the rounds' ratios, with the lowest and the highest of them."""

    def __new__(cls, ratios):
        ratio = super().__new__(cls, statistics.median(ratios))
        ratio.low, ratio.high = min(ratios), max(ratios)
        return ratio


@dataclass
class Run:
    section: str
    scale: float = 1.0
    rounds: int = 3
    only: list[str] = field(default_factory=list)
    hardware: str = field(default_factory=_hardware)
    versions: dict = field(default_factory=dict)
    samples: dict = field(default_factory=dict)
    """For each row and each metric, one value a round."""
    failures: list[str] = field(default_factory=list)

    def scaled(self, count, least=20):
        return max(least, round(count * self.scale))

    def chooses(self, name):
        return not self.only or name in self.only

    def enter(self, contenders):
        """The chosen contenders, less any that can't be installed."""
        ready = []
        for contender in contenders:
            if self.chooses(contender.name):
                with self.attempt(contender.title):
                    self.versions[contender.title] = contender.prepare()
                    ready.append(contender)
        return ready

    def note_server(self, name, version):
        self.versions.setdefault("Servers", {})[name] = str(version)

    def record(self, row, **values):
        for metric, value in values.items():
            self.samples.setdefault(row, {}).setdefault(metric, []).append(value)

    def value(self, row, metric, pick=statistics.median):
        """The median of the rounds, or None if it wasn't measured."""
        values = self.samples.get(row, {}).get(metric)
        return pick(values) if values else None

    def ratio(self, row, metric, other_row, other_metric=None):
        """One figure over another, round by round, since a machine's speed drifts between rounds.

        None if either wasn't measured.
        """
        tops = self.samples.get(row, {}).get(metric, [])
        bottoms = self.samples.get(other_row, {}).get(other_metric or metric, [])
        ratios = [top / bottom for top, bottom in zip(tops, bottoms, strict=False) if bottom]
        return Ratio(ratios) if ratios else None

    @contextmanager
    def attempt(self, what):
        """Note a failure and carry on, so that it costs no other figure."""
        try:
            yield
        except Exception:
            print(f"error: {what} failed\n{traceback.format_exc()}", file=sys.stderr)
            if what not in self.failures:
                self.failures.append(what)

    def save(self, folder):
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"{self.section}.json").write_text(json.dumps(asdict(self), indent=1))

    @classmethod
    def load(cls, folder, section):
        path = folder / f"{section}.json"
        return cls(**json.loads(path.read_text())) if path.exists() else None
