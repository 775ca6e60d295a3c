"""Figures as Markdown, for the terminal and for the docs alike."""

import operator
import re
from dataclasses import dataclass

from scripts.benchmarks.results import Ratio

_COMPARISONS = {"at least": operator.ge, "at most": operator.le, "under": operator.lt}


@dataclass(frozen=True)
class Target:
    what: str
    value: float | None
    comparison: str
    bound: float

    @property
    def verdict(self):
        if self.value is None:
            return "not measured"
        return "met" if _COMPARISONS[self.comparison](self.value, self.bound) else "missed"


def ratio(value, base):
    return None if value is None or not base else value / base


def figure(value):
    """Three significant digits, and whole counts in full."""
    if value is None:
        return "-"
    if isinstance(value, Ratio) and value.low != value.high:
        return f"{figure(float(value))} ({figure(value.low)} to {figure(value.high)})"
    if isinstance(value, str):
        return value
    if isinstance(value, int):
        return f"{value:,}"
    rounded = float(f"{value:.3g}")
    return f"{rounded:,.{0 if abs(rounded) >= 100 else 1 if abs(rounded) >= 10 else 2}f}"


def table(header, rows, *, align=str.rjust):
    cells = [list(header), *([figure(value) for value in row] for row in rows)]
    widths = [max(3, *map(len, column)) for column in zip(*cells, strict=True)]
    rule = ["-" * (width - 1) + (":" if align is str.rjust else "-") for width in widths]
    cells.insert(1, ["-" * widths[0], *rule[1:]])
    return "\n".join(
        "| " + " | ".join([row[0].ljust(widths[0]), *map(align, row[1:], widths[1:])]) + " |"
        for row in cells
    )


def grid(run, columns, rows=None, corner=""):
    """A table of medians. `columns` maps metrics to their headings."""
    rows = [row for row in rows or run.samples if row in run.samples]
    return table(
        [corner, *columns.values()],
        [[row, *(run.value(row, metric) for metric in columns)] for row in rows],
    )


def render(section, run, *, goals=True):
    """A section's tables, the ratios drawn from them, and how it was run.

    The goals are for the terminal; the docs hold figures alone.
    """
    parts = list(section.tables(run))
    targets = section.targets(run)
    if targets and goals:
        rows = [[t.what, t.value, f"{t.comparison} {t.bound:g}", t.verdict] for t in targets]
        parts.append(table(["Target", "Measured", "Goal", "Verdict"], rows))
    elif ratios := [[t.what, t.value] for t in targets if isinstance(t.value, Ratio)]:
        parts.append(table(["Ratio", "Median (lowest to highest)"], ratios))
    command = f"scripts/bench {run.section}"
    command += f" --only {','.join(run.only)}" * bool(run.only)
    command += f" --scale {run.scale:g}" * (run.scale != 1)
    command += f" --rounds {run.rounds}" * (run.rounds != 3)
    note = f"From `{command}`."
    if run.scale != 1:
        note += " The numbers of jobs were scaled, so this is only a quick look."
    if run.failures:
        note += f" Failed: {', '.join(run.failures)}."
    return "\n\n".join([*parts, note])


def setting(runs):
    """The hardware and versions behind some runs."""
    versions = {}
    for run in runs:
        for title, packages in run.versions.items():
            versions.setdefault(title, {}).update(dict.fromkeys(map(" ".join, packages.items())))
    hardware = "; ".join(dict.fromkeys(run.hardware for run in runs))
    rows = [[title, ", ".join(packages)] for title, packages in versions.items()]
    return f"{hardware}.\n\n{table(['', 'Versions'], rows, align=str.ljust)}"


def replace_block(page, name, text):
    """Put `text` between the page's `<!-- name -->` and `<!-- /name -->`."""
    opening, closing = f"<!-- {name} -->", f"<!-- /{name} -->"
    block = f"{opening}\n\n{text}\n\n{closing}"
    page, found = re.subn(f"{opening}.*?{closing}", lambda _: block, page, flags=re.DOTALL)
    if not found:
        raise LookupError(f"the page has no {opening} ... {closing}")
    return page
