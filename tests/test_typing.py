"""Both type checkers accept the programs in tests/typing.

Each `type: ignore` there asserts that the mistake on its line is caught, since an unused one fails.
"""

import json
import subprocess
import sys

import pytest

from tests.support.programs import ROOT

pytestmark = pytest.mark.slow

PROGRAMS = sorted((ROOT / "tests" / "typing").glob("*.py"))


def check(*command):
    done = subprocess.run(
        [sys.executable, "-m", *command], cwd=ROOT, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr


def test_mypy_checks_arguments_and_results():
    check("mypy", "--strict", *PROGRAMS)


def test_pyright_checks_arguments_and_results(tmp_path):
    settings = {"extraPaths": [str(ROOT)], "reportUnnecessaryTypeIgnoreComment": "error"}
    (tmp_path / "pyrightconfig.json").write_text(json.dumps(settings))
    for program in PROGRAMS:
        (tmp_path / program.name).write_text(program.read_text())
    check("pyright", "--project", tmp_path, "--pythonpath", sys.executable)
