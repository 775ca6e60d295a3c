"""The command line of `scripts/chaos`."""

import asyncio
import multiprocessing
import os
import shutil
import statistics
import sys
import tempfile
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import click

from scripts.chaos_kit import recovery
from scripts.chaos_kit.plan import KINDS, STORES, Settings
from scripts.chaos_kit.trial import PROBLEMS, run_trial
from tests.support import Ledger

POSITIVE = click.FloatRange(0, min_open=True)
_CASES_SHOWN = 3


def read_stores(_context, _option, words):
    """Each store's name, with the numbers that it has of its own."""
    stores = {}
    for word in words:
        name, *numbers = word.split(":")
        if name not in STORES or not all(n.isdecimal() and int(n) for n in numbers) or numbers[2:]:
            raise click.BadParameter(
                f"give one of {', '.join(STORES)}, perhaps with its jobs and its ledger's entries "
                f"as in redis:50000:1000; got {word!r}"
            )
        stores[name] = dict(zip(("jobs", "entries"), map(int, numbers), strict=False))
    return stores


@click.command(context_settings={"show_default": True, "help_option_names": ["-h", "--help"]})
@click.option(
    "--store",
    "stores",
    multiple=True,
    default=["redis"],
    callback=read_stores,
    metavar="NAME[:JOBS[:ENTRIES]]",
    help=f"One of {', '.join(STORES)}. Repeat it to storm several side by side.",
)
@click.option("--seed", default=1, type=click.IntRange(0), help="Decides the jobs and the faults.")
@click.option("--jobs", default=100_000, type=click.IntRange(1), help="On each store.")
@click.option(
    "--entries", default=10_000, type=click.IntRange(0), help="Of the ledger, on each store."
)
@click.option("--accounts", default=1_000, type=click.IntRange(1), help="Of the ledger.")
@click.option("--faults", default=250, type=click.IntRange(1), help="On each store.")
@click.option("--poison", default=4, type=click.IntRange(0), help="Jobs that crash or hang.")
@click.option("--interval", default=1.2, type=POSITIVE, help="Mean seconds between faults.")
@click.option("--lease", default=15.0, type=click.FloatRange(1), help="The workers' lease.")
@click.option("--only", multiple=True, type=click.Choice(KINDS), help="Use only these faults.")
@click.option(
    "--break-token-check", is_flag=True, help="Run broken workers, for the audit to catch."
)
@click.option("--recovery", "timing", is_flag=True, help="Measure two recovery times instead.")
@click.option("--verbose", is_flag=True, help="Print each fault.")
def main(stores, timing, verbose, **options):
    """Run jobs through a storm of faults, on servers of its own, and audit every one."""
    trials = [Settings(store=name, **options | own) for name, own in stores.items()]
    for settings in trials:
        if not settings.kinds:
            raise click.UsageError(f"none of those faults can strike {settings.store}")
    for name in [name for name in os.environ if name.startswith("ASYNCQUEUE_")]:
        if not name.startswith("ASYNCQUEUE_TEST_"):
            del os.environ[name]  # the workers would take their settings from these
    folder = Path(tempfile.mkdtemp(prefix="asyncqueue-chaos-"))
    if not (time_recoveries(folder) if timing else weather(trials, folder, verbose)):
        sys.exit(f"FAILED; the records and the logs are in {folder}")
    shutil.rmtree(folder)
    print("passed")


def time_recoveries(folder):
    passed, ledger = True, Ledger(folder / "ledger.jsonl")
    for scenario, limit in [(recovery.after_kill, 17), (recovery.after_silence, 15)]:
        times = asyncio.run(recovery.measure(scenario, ledger))
        print(scenario.__doc__)
        print(
            f"  {len(times)} trials: least {min(times):.1f} s, "
            f"median {statistics.median(times):.1f} s, most {max(times):.1f} s (limit {limit} s)"
        )
        passed = passed and max(times) <= limit
    return passed


def weather(trials, folder, verbose):
    print(f"seed {trials[0].seed}: about {trials[0].duration:.0f} s of faults", flush=True)
    with ProcessPoolExecutor(len(trials), multiprocessing.get_context("spawn")) as pool:
        running = {t.store: pool.submit(run_trial, t, folder / t.store, verbose) for t in trials}
    reports = {}
    for store, trial in running.items():
        if error := trial.exception():
            print(f"{store}: the run broke down: {error!r}{error.__cause__ or ''}")
        else:
            reports[store] = trial.result()
    print_reports(reports)
    problems = [cases for report in reports.values() for cases in report.problems.values()]
    return len(reports) == len(trials) and not any(problems)


def print_reports(reports):
    columns = {}
    for store, report in reports.items():
        kinds = ", ".join(f"{count} {kind}" for kind, count in report.struck.most_common())
        print(f"{store}, in {report.seconds:.0f} s: {kinds}")
        found = {problem: len(cases) for problem, cases in report.problems.items()}
        columns[store] = Counter({"faults": report.struck.total(), **report.counts, **found})
    labels = dict.fromkeys(label for column in columns.values() for label in column)
    print("".join(f"{heading:>10}" for heading in [*columns, "all"]))
    for label in sorted(labels, key=PROBLEMS.__contains__):
        counts = [column[label] for column in columns.values()]
        print("".join(f"{count:10,}" for count in [*counts, sum(counts)]), label)
    for store, report in reports.items():
        for problem, cases in report.problems.items():
            for case in cases[:_CASES_SHOWN]:
                print(f"{store}: {problem}: {case}")


main(prog_name="scripts/chaos")
