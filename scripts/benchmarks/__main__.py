"""The command line of scripts/bench."""

import os
import time
from collections import Counter
from pathlib import Path

import click

from scripts.benchmarks import chart, report
from scripts.benchmarks.environments import HOME, ON_POSTGRES, ON_REDIS, OURS, ROOT
from scripts.benchmarks.results import Run
from scripts.benchmarks.sections import SECTIONS

NAMES = [*dict.fromkeys(c.name for c in (*ON_REDIS, *ON_POSTGRES)), "sqlite", "postgres", "mariadb"]
EPILOG = "\b\nSections:\n" + "\n".join(
    f"  {name:10} {section.__doc__.splitlines()[0]}" for name, section in SECTIONS.items()
)


def read_names(_context, _option, text):
    names = text.split(",") if text else []
    if unknown := set(names) - set(NAMES):
        raise click.BadParameter(f"unknown: {', '.join(unknown)}; choose from {', '.join(NAMES)}")
    return names


def measure(run, folder):
    click.echo(f"==> Measuring {run.section}", err=True)
    began = time.monotonic()
    with run.attempt(run.section):
        SECTIONS[run.section].measure(run)
    click.echo(f"==> {run.section} took {time.monotonic() - began:.0f} s", err=True)
    run.save(folder)
    return run


def write_page(folder, page):
    """Rewrite the page's figures, and the chart beside it, from the saved results."""
    runs = {name: run for name in SECTIONS if (run := Run.load(folder, name))}
    text = page.read_text()
    for name, run in runs.items():
        text = report.replace_block(text, name, report.render(SECTIONS[name], run, goals=False))
    if (peers := runs.get("peers")) and peers.value(OURS.title, "drain100"):
        rates = {row: rate for row in peers.samples if (rate := peers.value(row, "drain100"))}
        title = "Jobs per second: one worker process, concurrency 100, local Redis"
        picture = page.with_suffix(".svg")
        picture.write_text(chart.bars(title, rates, OURS.title))
        text = report.replace_block(text, "chart", f"![{title}]({picture.name})")
        text = report.replace_block(text, "estimate", SECTIONS["peers"].estimate(peers))
    if len(runs) == len(SECTIONS):
        text = report.replace_block(text, "setting", report.setting(runs.values()))
    else:
        click.echo("Some sections have no saved results, so the versions were left as they are.")
    page.write_text(text)


@click.command(epilog=EPILOG, context_settings={"help_option_names": ["-h", "--help"]})
@click.argument("sections", nargs=-1, type=click.Choice(list(SECTIONS)), metavar="[SECTION]...")
@click.option("--only", callback=read_names, metavar="A,B", help="Only these peers or SQL stores.")
@click.option(
    "--scale",
    type=click.FloatRange(0, min_open=True),
    default=1.0,
    help="Multiply the numbers of jobs by this.",
)
@click.option("--rounds", type=click.IntRange(1), default=3, help="Take medians of this many.")
@click.option(
    "--results",
    type=click.Path(file_okay=False, path_type=Path),
    default=HOME / "results",
    help="Where results are saved.  [default: .bench/results]",
)
@click.option("--saved", is_flag=True, help="Measure nothing; use the saved results.")
@click.option("--write-docs", is_flag=True, help="Then rewrite the figures in docs/performance.md.")
def main(sections, only, scale, rounds, results, saved, write_docs):
    """Run the benchmarks, all of them unless some sections are named.

    The exit code is 1 if a measurement failed. A missed target is reported, but is no failure.
    """
    # These would change the workers' defaults, or point them at a store that isn't ours.
    for variable in [name for name in os.environ if name.startswith("ASYNCQUEUE_")]:
        if not variable.startswith("ASYNCQUEUE_TEST_"):
            del os.environ[variable]

    runs = []
    for name in sections or SECTIONS:
        run = Run.load(results, name) if saved else measure(Run(name, scale, rounds, only), results)
        if run:
            runs.append(run)
            click.echo(f"\n## {name}\n\n{report.render(SECTIONS[name], run)}\n")
    if not runs:
        raise click.ClickException(f"no saved results in {results}; run without --saved first")

    verdicts = Counter(t.verdict for run in runs for t in SECTIONS[run.section].targets(run))
    if verdicts:
        click.echo("Targets: " + ", ".join(f"{n} {verdict}" for verdict, n in verdicts.items()))
    if write_docs:
        write_page(results, ROOT / "docs" / "performance.md")
    if failures := [what for run in runs for what in run.failures]:
        raise click.ClickException(f"could not measure: {', '.join(failures)}")


if __name__ == "__main__":
    main(prog_name="scripts/bench")
