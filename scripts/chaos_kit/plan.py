"""The faults of a run. They depend on the settings alone, so a seed repeats them."""

import random
from dataclasses import dataclass

WORKERS = [f"worker {number}" for number in range(4)]
PRODUCERS = [f"producer {number}" for number in range(2)]
STORE = "store"
DEPLOYED = "ASYNCQUEUE_TEST_DEPLOYED"
"""Set for the workers that start in the second half of a run, which have newer code."""
_MOST_WORKERS_DOWN = 2

STORES = ("redis", "cluster", "sqlite", "postgres", "mariadb")
_SERVERS = ("redis", "cluster", "postgres", "mariadb")


@dataclass(frozen=True)
class Kind:
    weight: int
    targets: list[str]
    leases: tuple[float, float] | None = None
    """The range of its length, if it has one."""
    stores: tuple[str, ...] = STORES


KINDS = {
    "kill worker": Kind(3, WORKERS),
    "stop worker": Kind(1, WORKERS),
    "pause worker": Kind(1, WORKERS, (0.02, 0.3)),
    "freeze worker": Kind(2, WORKERS, (1.05, 1.3)),
    "freeze worker for good": Kind(1, WORKERS),
    "partition worker": Kind(1, WORKERS, (0.1, 1.3), _SERVERS),
    "partition worker for good": Kind(1, WORKERS, None, _SERVERS),
    "kill producer": Kind(1, PRODUCERS),
    "cut": Kind(3, WORKERS + PRODUCERS, None, _SERVERS),
    "black-hole": Kind(2, WORKERS + PRODUCERS, None, _SERVERS),
    "lose reply": Kind(3, WORKERS + PRODUCERS, None, _SERVERS),
    "flush scripts": Kind(2, [STORE], None, ("redis", "cluster")),
    "move slot": Kind(1, [STORE], None, ("cluster",)),
    "restart store": Kind(1, [STORE], (0.01, 0.1), _SERVERS),
    "freeze store": Kind(1, [STORE], (0.02, 0.2)),
}


@dataclass(frozen=True, kw_only=True)
class Settings:
    store: str
    seed: int
    jobs: int
    faults: int
    interval: float
    """Seconds between faults, on average."""
    lease: float
    poison: int
    """How many of the jobs crash or hang whatever runs them."""
    entries: int = 0
    """How many entries the ledger gets, beside the other jobs."""
    accounts: int = 1000
    only: tuple[str, ...] = ()
    """The kinds of fault to use, if not all."""
    break_token_check: bool = False

    @property
    def duration(self):
        return self.faults * self.interval

    @property
    def kinds(self):
        return [name for name in self.only or KINDS if self.store in KINDS[name].stores]


@dataclass(frozen=True)
class Fault:
    at: float
    kind: str
    target: str
    length: float


def faults_of(settings):
    """Kinds are dealt from a shuffled deck, so that even a short run meets nearly all of them."""
    rng = random.Random(f"{settings.seed} {settings.store}")
    faults, deck, busy_until = [], [], {}
    turn = 0
    while len(faults) < settings.faults:
        if not deck:
            deck = [name for name in settings.kinds for _ in range(KINDS[name].weight)]
            rng.shuffle(deck)
        name, at = deck.pop(), (turn + rng.random()) * settings.interval
        kind = KINDS[name]
        busy = {target for target, until in busy_until.items() if until >= at}
        free = [target for target in kind.targets if target not in busy]
        downs_a_worker = kind.leases and kind.targets is WORKERS
        can_strike = free and not (downs_a_worker and len(busy - {STORE}) >= _MOST_WORKERS_DOWN)
        if can_strike:
            length = rng.uniform(*kind.leases) * settings.lease if kind.leases else 0
            faults.append(Fault(at, name, rng.choice(free), length))
            if length:
                busy_until[faults[-1].target] = at + length
        turn += bool(can_strike) or not deck  # let time pass, if no kind can strike now
    return faults
