"""The groups of measurements. Each has `measure(run)`, `tables(run)` and `targets(run)`."""

from scripts.benchmarks.sections import (
    depth,
    growth,
    idle,
    limits,
    peers,
    postgres,
    sql_depth,
    variants,
)

SECTIONS = {
    "peers": peers,
    "variants": variants,
    "growth": growth,
    "idle": idle,
    "depth": depth,
    "limits": limits,
    "postgres": postgres,
    "sql-depth": sql_depth,
}
