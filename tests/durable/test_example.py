import subprocess
import sys

import pytest

from tests.support.programs import ROOT


@pytest.mark.slow
def test_the_ingest_example_survives_being_stopped_while_it_waits(tmp_path):
    (tmp_path / "notes.txt").write_text("apples and pears\n\npears and plums\n\npears")
    command = [sys.executable, ROOT / "examples" / "ingest.py", "notes.txt"]

    def run(answer):
        return subprocess.run(
            command, cwd=tmp_path, input=answer, capture_output=True, text=True, timeout=90
        )

    assert "EOFError" in run("").stderr
    [upload] = (tmp_path / "library").iterdir()
    upload.unlink()  # so that a second upload, or a second extraction, would show

    done = run("y\n")
    assert done.returncode == 0, done.stderr
    assert "gather ingest.index completed" in done.stdout
    [published] = (tmp_path / "library").iterdir()
    assert published.read_text().split()[:2] == ["pears", "and"]
