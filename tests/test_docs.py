"""The manual's examples run, its links lead somewhere, and its reference is complete."""

import re
from pathlib import Path

import pytest

import asyncqueue
from tests.support import Python

ROOT = Path(__file__).parent.parent
MANUAL = sorted((ROOT / "docs").rglob("*.md"))
PAGES = [*sorted(ROOT.glob("*.md")), *MANUAL]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)

RUNNER = """
import ast, asyncio, inspect, sys, types

page = sys.modules["tasks"] = types.ModuleType("tasks")
code = compile(sys.argv[2], sys.argv[1], "exec", flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
running = eval(code, vars(page))
if inspect.iscoroutine(running):
    asyncio.run(running)
"""


def program_of(page):
    """The page's Python blocks, each on its own lines, so that tracebacks point into the page."""
    text, program = page.read_text(), ""
    for block in BLOCK.finditer(text):
        program += "\n" * (text.count("\n", 0, block.start(1)) - program.count("\n")) + block[1]
    return program


@pytest.mark.slow
@pytest.mark.parametrize("page", [*filter(program_of, PAGES)], ids=lambda page: page.name)
def test_a_pages_examples_run(page, tmp_path):
    env = {"ASYNCQUEUE_URL": "memory://"}
    with Python("-c", RUNNER, page, program_of(page), cwd=tmp_path, env=env) as run:
        assert run.wait_sync(90) == 0, run.output


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors_of(target), link


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in MANUAL if f"({page.relative_to(ROOT)})" not in readme] == []


def test_the_reference_names_everything_public():
    reference = (ROOT / "docs" / "reference.md").read_text()
    names = set(asyncqueue.__all__)
    for name in asyncqueue.__all__:
        value = getattr(asyncqueue, name)
        if isinstance(value, type):
            names |= {member for member in vars(value) if not member.startswith("_")}
    assert sorted(name for name in names if not re.search(rf"\b{name}\b", reference)) == []
