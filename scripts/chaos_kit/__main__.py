"""The command line of `scripts/chaos`."""

import asyncio
import os
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path

import click

from scripts.chaos_kit import audit, recovery
from scripts.chaos_kit.plan import KINDS, Settings
from scripts.chaos_kit.storm import DEFAULT_LEASE, Storm
from tests.support import Ledger

POSITIVE = click.FloatRange(0, min_open=True)


@click.command(context_settings={"show_default": True, "help_option_names": ["-h", "--help"]})
@click.option("--seed", default=1, help="Decides the jobs and the faults.")
@click.option("--jobs", default=100_000, type=click.IntRange(1))
@click.option("--faults", default=250, type=click.IntRange(1))
@click.option("--interval", default=1.2, type=POSITIVE, help="Mean seconds between faults.")
@click.option(
    "--lease", default=DEFAULT_LEASE, type=click.FloatRange(1), help="The workers' lease."
)
@click.option("--only", multiple=True, type=click.Choice(KINDS), help="Use only these faults.")
@click.option("--break-token-check", is_flag=True, help="Run a broken copy, to see the audit fail.")
@click.option("--recovery", "timing", is_flag=True, help="Measure two recovery times instead.")
@click.option("--verbose", is_flag=True, help="Print each fault.")
def main(break_token_check, timing, verbose, **settings):
    """Run jobs through a storm of faults, on a Redis of its own, and audit every one."""
    for name in [name for name in os.environ if name.startswith("ASYNCQUEUE_")]:
        if not name.startswith("ASYNCQUEUE_TEST_"):
            del os.environ[name]  # the workers would take their settings from these
    folder = Path(tempfile.mkdtemp(prefix="asyncqueue-chaos-"))
    ledger = Ledger(folder / "ledger.jsonl")
    if timing:
        passed = time_recoveries(ledger)
    else:
        passed = weather(Settings(**settings), folder, ledger, break_token_check, verbose)
    if not passed:
        sys.exit(f"FAILED; the ledger and the logs are in {folder}")
    shutil.rmtree(folder)
    print("passed")


def time_recoveries(ledger):
    passed = True
    for scenario, limit in [(recovery.after_kill, 17), (recovery.after_silence, 15)]:
        times = asyncio.run(recovery.measure(scenario, ledger))
        print(scenario.__doc__)
        print(
            f"  {len(times)} trials: least {min(times):.1f} s, "
            f"median {statistics.median(times):.1f} s, most {max(times):.1f} s (limit {limit} s)"
        )
        passed = passed and max(times) <= limit
    return passed


def weather(settings, folder, ledger, break_token_check, verbose):
    def report(fault):
        if verbose:
            print(f"{fault.at:7.1f} s  {fault.kind}: {fault.target}, {fault.length:.1f} s")

    print(f"seed {settings.seed}: about {settings.duration:.0f} s of faults", flush=True)
    began = time.monotonic()
    with Storm(settings, folder, ledger) as storm:
        try:
            storm.gather(break_token_check=break_token_check)
            storm.rage(report)
            storm.await_producers()
            asyncio.run(audit.await_calm(storm.redis.url, patience=30 + 3 * settings.lease))
            storm.stop_workers()
        finally:
            storm.save_logs()
        books = audit.Audit(ledger, settings.lease)
        verdict = books.verdict(asyncio.run(audit.read_jobs(storm.redis.url, books.ids)))
        problems = {**verdict.problems, "processes that died by themselves": storm.casualties()}

    kinds = ", ".join(f"{count} {kind}" for kind, count in storm.struck.most_common())
    print(f"{storm.struck.total()} faults in {time.monotonic() - began:.0f} s: {kinds}")
    for count, label in [
        (verdict.acknowledged, "jobs acknowledged"),
        (verdict.runs, "runs"),
        (verdict.planned_repeats, "planned retries"),
        (verdict.fault_repeats, "repeats explained by a fault"),
        (verdict.out_of_attempts, "dead letters because faults used up their attempts"),
        *((len(cases), problem) for problem, cases in problems.items()),
    ]:
        print(f"{count:9,} {label}")
    for problem, cases in problems.items():
        for case in cases[:3]:
            print(f"{problem}: {case}")
    return verdict.acknowledged == settings.jobs and not any(problems.values())


main(prog_name="scripts/chaos")
