"""One Celery program under Celery and under `asyncqueue.celery`, with equal processes.

Both keep results, and acknowledge early. Celery prefetches as much as the other sections let it.
"""

import struct
import tempfile
from pathlib import Path

from scripts.benchmarks.environments import ROOT, Ours
from scripts.benchmarks.report import Target, grid
from scripts.benchmarks.sections import handlers
from tests.support import Process, RedisServer, eventually_sync

PROGRAM = "scripts.benchmarks.contenders.celery_program"
OURS = Ours("asyncqueue", "asyncqueue.celery", "", ("asyncqueue",), 6_000)
CELERY = handlers.CELERY
COLUMNS = {
    "prefork": "Tasks/s, 2 child processes",
    "prefork_chord": "Chord of 1,000, tasks/s",
    "threads": "Tasks/s, 32 threads",
    "threads_chord": "Chord in threads, tasks/s",
    "delay": "delay()/s",
}
SIZES = {"prefork": 2, "threads": 32}
CHORD, DELAYS = 1000, 500
_END = struct.Struct("id")
_DEADLINE = 180
_FLAGS = {
    "celery": ["--without-gossip", "--without-mingle", "--without-heartbeat"],
    "asyncqueue": [],
}


def measure(run):
    contenders = run.enter([OURS, CELERY])
    for round in range(run.rounds):
        for pool in SIZES:
            for contender in contenders[:: -1 if round % 2 else 1]:
                title = "Celery" if contender is CELERY else contender.title
                with run.attempt(title), RedisServer() as redis:
                    run.note_server("Redis", redis.info("server")["redis_version"])
                    run.record(title, **_measure(run, contender, pool, redis.url))


def _measure(run, contender, pool, url):
    jobs = run.scaled(1500 if contender is CELERY else contender.jobs, 40)
    with tempfile.NamedTemporaryFile() as file:
        given = {"SIDE": contender.name, "URL": url, "POOL": pool, "ENDS": file.name}
        env = {f"BENCH_{name}": value for name, value in {**given, "PREFETCH": 64}.items()}

        def start(*words):
            return Process([contender.python, "-m", *words], env=env, cwd=ROOT)

        def client(routine, size):
            with start(PROGRAM, routine, size) as process:
                assert process.wait_sync(_DEADLINE) == 0, process.output
                return process.output.split()[-1:]

        rates, sent = {}, run.scaled(DELAYS)
        rates["delay"] = float(*client("delays", sent))
        client("backlog", jobs)
        flags = "-c", SIZES[pool], "-l", "warning", *_FLAGS[contender.name]
        with start(contender.name, "-A", PROGRAM, "worker", *flags):
            path, size = Path(file.name), (jobs + sent + 1) * _END.size
            eventually_sync(lambda: path.stat().st_size >= size, timeout=_DEADLINE, interval=0.1)
            rates[pool] = _rate(path.read_bytes())
            rates[f"{pool}_chord"] = float(*client("chords", run.scaled(CHORD)))
    return rates


def _rate(data):
    """Tasks per second, from when every process that took part had run one, so none is cold."""
    ends = sorted(_END.iter_unpack(data), key=lambda end: end[1])
    warm = max(dict(reversed(ends)).values())
    times = [at for _, at in ends if at >= warm]
    if len(times) < len(ends) / 4:  # in a short run, a process may start only near the end
        times = [at for _, at in ends]
    return (len(times) - 1) / (times[-1] - times[0])


def tables(run):
    return [grid(run, COLUMNS, [OURS.title, "Celery"])]


def targets(run):
    names = {
        "prefork": "Plain tasks",
        "prefork_chord": "A chord",
        "threads": "Plain tasks in threads",
        "threads_chord": "A chord in threads",
    }
    return [
        Target(f"{name} / Celery's", run.ratio(OURS.title, metric, "Celery"), "at least", 5)
        for metric, name in names.items()
    ]
