"""The benchmarks still run, and report what they measured. Nothing here judges speed."""

import shutil
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from scripts.benchmarks import report
from scripts.benchmarks.__main__ import write_page
from scripts.benchmarks.environments import ROOT
from scripts.benchmarks.results import Run
from scripts.benchmarks.sections import SECTIONS, peers


def bench(*arguments):
    command = [sys.executable, "-m", "scripts.benchmarks", *map(str, arguments)]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


@pytest.mark.slow
@pytest.mark.parametrize("section", ["peers", "limits", "sql-depth"])
def test_a_small_run_saves_its_figures(section, tmp_path):
    only = "--only=sqlite" if section == "sql-depth" else "--only=asyncqueue"
    done = bench(section, only, "--scale=0.001", "--rounds=1", "--results", tmp_path)

    assert done.returncode == 0, done.stderr
    run = Run.load(tmp_path, section)
    assert report.render(SECTIONS[section], run) in done.stdout
    if section == "peers":
        assert all(run.value("asyncqueue", m) > 0 for m in (*peers.WORKING, *peers.ENQUEUEING))
    elif section == "sql-depth":
        assert run.ratio("SQLite", "deep", "SQLite", "shallow") > 0
    else:
        assert all(target.value is not None for target in SECTIONS[section].targets(run))


def test_ratios_are_taken_round_by_round_and_only_the_terminal_shows_goals():
    run = Run("peers")
    for ours, theirs in [(100.0, 10.0), (900.0, 100.0), (5000.0, 250.0)]:
        run.record("asyncqueue", drain100=ours, drain10=ours)
        run.record("taskiq", drain100=theirs, drain10=theirs * 4)

    first = [(target.value, target.verdict) for target in peers.targets(run)[:3]]
    assert first == [(10, "met"), (None, "not measured"), (2.5, "missed")]
    page = report.render(peers, run, goals=False)
    assert "10.0 (9.00 to 20.0)" in page
    assert ("missed" in page, "missed" in report.render(peers, run)) == (False, True)


def test_a_failure_is_reported_and_costs_no_other_figure():
    run = Run("peers")
    with run.attempt("arq"):
        raise RuntimeError("no such release")
    run.record("asyncqueue", drain100=12_345.0)

    text = report.render(peers, run)
    assert "Failed: arq" in text
    assert "12,300" in text


def test_the_page_and_its_chart_are_rewritten_from_saved_results(tmp_path):
    page = tmp_path / "performance.md"
    shutil.copy(ROOT / "docs" / page.name, page)
    for name in SECTIONS:
        Run(name).save(tmp_path)
    for rate in (111_000_000.0, 222_000_000.0):
        run = Run("peers")
        run.record("asyncqueue", drain100=rate, cpu=10.0)
        run.save(tmp_path)
        write_page(tmp_path, page)

    text = page.read_text()
    assert "222,000,000" in text
    assert "111,000,000" not in text
    assert "## Method" in text
    assert "222,000,000" in ElementTree.parse(page.with_suffix(".svg")).getroot().itertext()


def test_rewriting_one_section_keeps_the_versions_behind_the_others(tmp_path):
    page = tmp_path / "performance.md"
    shutil.copy(ROOT / "docs" / page.name, page)
    before = page.read_text()
    Run("plain").save(tmp_path)

    write_page(tmp_path, page)

    after, marker = page.read_text(), "<!-- setting -->"
    assert after != before
    assert after.split(marker)[1] == before.split(marker)[1]
