"""Who takes part, and the environment that each runs in."""

import json
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
HOME = ROOT / ".bench"

_CLIENTS = ("redis", "hiredis", "coredis", "asyncpg", "psycopg", "uvloop")
_LIST_VERSIONS = (
    "import importlib.metadata as m, json;"
    "print(json.dumps({d.name.lower(): d.version for d in m.distributions()}))"
)


@dataclass(frozen=True)
class Contender:
    name: str
    title: str
    module: str
    packages: tuple[str, ...]
    jobs: int
    """How many jobs it drains: a few seconds' worth."""

    @property
    def folder(self):
        return HOME / "envs" / self.name

    @property
    def python(self):
        return self.folder / "bin" / "python"

    @property
    def command(self):
        return [self.python, "-m", f"scripts.benchmarks.contenders.{self.module}"]

    @property
    def variables(self):
        return {}

    def prepare(self):
        """Install the latest releases, unless that was done before. Returns their versions."""
        stamp, wanted = self.folder / "installed", " ".join(self.packages)
        if not stamp.exists() or stamp.read_text() != wanted:
            print(f"==> Installing {wanted} into {self.folder.relative_to(ROOT)}", file=sys.stderr)
            shutil.rmtree(self.folder, ignore_errors=True)
            self.folder.mkdir(parents=True)
            self._install()
            stamp.write_text(wanted)
        return self._versions()

    def _install(self):
        output(sys.executable, "-m", "venv", "--without-pip", self.folder)
        pip = [sys.executable, "-m", "pip", "--python", self.python]
        output(*pip, "install", "--disable-pip-version-check", "uvloop", *self.packages)

    def _versions(self):
        found = json.loads(output(self.python, "-c", _LIST_VERSIONS))
        names = [package.partition("[")[0] for package in self.packages]
        return {name: found[name] for name in (*names, *_CLIENTS) if name in found}


class Ours(Contender):
    python = sys.executable

    def prepare(self):
        return self._versions()


class OnNode(Contender):
    @property
    def command(self):
        return ["node", Path(__file__).with_name("contenders") / self.module]

    @property
    def variables(self):
        return {"NODE_PATH": self.folder / "node_modules"}

    def _install(self):
        output("npm", "install", "--no-audit", "--no-fund", "--prefix", self.folder, *self.packages)

    def _versions(self):
        modules = self.folder / "node_modules"
        versions = {
            name: json.loads((modules / name / "package.json").read_text())["version"]
            for name in self.packages
        }
        return {**versions, "Node": output("node", "--version").lstrip("v")}


def output(*command):
    if not shutil.which(command[0]):
        raise RuntimeError(f"{command[0]} is not installed")
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    if done.returncode:
        raise RuntimeError(f"{' '.join(map(str, command))} failed:\n{done.stderr[-2000:]}")
    return done.stdout.strip()


OURS = Ours("asyncqueue", "asyncqueue", "asyncqueue", ("asyncqueue",), 120_000)
TASKIQ = Contender("taskiq", "taskiq", "taskiq", ("taskiq", "taskiq-redis"), 10_000)
NODE = OnNode("bullmq-node", "BullMQ on Node", "bullmq.cjs", ("bullmq", "ioredis"), 60_000)
ON_REDIS = (
    OURS,
    NODE,
    TASKIQ,
    Contender("bullmq-python", "BullMQ for Python", "bullmq", ("bullmq",), 2_000),
    Contender("streaq", "streaQ", "streaq", ("streaq",), 2_000),
    # SAQ imports typing-extensions without declaring it.
    Contender("saq", "SAQ", "saq", ("saq[hiredis]", "typing-extensions"), 2_000),
    Contender("docket", "docket", "docket", ("pydocket",), 1_500),
    Contender("arq", "arq", "arq", ("arq",), 1_500),
)
PGQUEUER = Contender("pgqueuer", "PgQueuer", "pgqueuer", ("pgqueuer[asyncpg]",), 10_000)
PROCRASTINATE = Contender(
    "procrastinate", "Procrastinate", "procrastinate", ("procrastinate", "psycopg[binary]"), 1_500
)
GRAPHILE = OnNode("graphile", "Graphile Worker", "graphile.cjs", ("graphile-worker",), 60_000)
ON_POSTGRES = (OURS, GRAPHILE, PGQUEUER, PROCRASTINATE)
