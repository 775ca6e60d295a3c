"""The groups of measurements. Each has `measure(run)`, `tables(run)` and `targets(run)`."""

from scripts.benchmarks.sections import peers

SECTIONS = {
    "peers": peers,
}
