"""The code of earlier releases, from this repository's history."""

import io
import os
import subprocess
import zipfile

from tests.support.programs import ROOT

RELEASES = ["f1da252", "1900c18"]
"""Oldest first. They wrote formats 1 and 2."""


def unpack(commit, folder):
    """Put a release's package in a folder. Returns the environment in which Python imports it."""
    archive = subprocess.run(
        ["git", "archive", "--format=zip", commit, "asyncqueue"], cwd=ROOT, capture_output=True
    )
    if archive.returncode:
        raise RuntimeError(f"commit {commit} is needed; in a shallow clone, git fetch --unshallow")
    zipfile.ZipFile(io.BytesIO(archive.stdout)).extractall(folder)
    # Python would otherwise put the working directory, and so the current code, first.
    return {"PYTHONPATH": os.pathsep.join([str(folder), str(ROOT)]), "PYTHONSAFEPATH": "1"}
