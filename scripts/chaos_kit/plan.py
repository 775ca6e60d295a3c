"""The faults of a run. They depend on the settings alone, so a seed repeats them."""

import random
from dataclasses import dataclass

WORKERS = [f"worker {number}" for number in range(4)]
PRODUCERS = [f"producer {number}" for number in range(2)]
REDIS = "redis"
_MOST_WORKERS_DOWN = 2

# Each kind's weight, its targets, and the range of its length in leases.
KINDS = {
    "kill worker": (3, WORKERS, None),
    "stop worker": (1, WORKERS, None),
    "pause worker": (1, WORKERS, (0.02, 0.3)),
    "freeze worker": (2, WORKERS, (1.05, 1.3)),
    "partition worker": (1, WORKERS, (0.1, 1.3)),
    "kill producer": (1, PRODUCERS, None),
    "cut": (3, WORKERS + PRODUCERS, None),
    "black-hole": (2, WORKERS + PRODUCERS, None),
    "lose reply": (3, WORKERS + PRODUCERS, None),
    "flush scripts": (2, [REDIS], None),
    "restart redis": (1, [REDIS], (0.01, 0.1)),
    "freeze redis": (1, [REDIS], (0.02, 0.2)),
}


@dataclass(frozen=True, kw_only=True)
class Settings:
    seed: int
    jobs: int
    faults: int
    interval: float
    """Seconds between faults, on average."""
    lease: float
    only: tuple[str, ...] = ()
    """The kinds of fault to use, if not all."""

    @property
    def duration(self):
        return self.faults * self.interval


@dataclass(frozen=True)
class Fault:
    at: float
    kind: str
    target: str
    length: float


def faults_of(settings):
    """Kinds are dealt from a shuffled deck, so that even a short run meets nearly all of them."""
    rng = random.Random(settings.seed)
    faults, deck, busy_until = [], [], {}
    turn = 0
    while len(faults) < settings.faults:
        if not deck:
            deck = [kind for kind in settings.only or KINDS for _ in range(KINDS[kind][0])]
            rng.shuffle(deck)
        kind, at = deck.pop(), (turn + rng.random()) * settings.interval
        _, targets, leases = KINDS[kind]
        busy = {target for target, until in busy_until.items() if until >= at}
        free = [target for target in targets if target not in busy]
        crowded = leases and targets is WORKERS and len(busy - {REDIS}) >= _MOST_WORKERS_DOWN
        if free and not crowded:
            length = rng.uniform(*leases) * settings.lease if leases else 0
            faults.append(Fault(at, kind, rng.choice(free), length))
            if length:
                busy_until[faults[-1].target] = at + length
        turn += bool(free and not crowded) or not deck  # let time pass, if no kind can strike now
    return faults
