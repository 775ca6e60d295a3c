"""The package as a user gets it: installed by pip in a fresh environment, outside the checkout."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

ROOT = Path(__file__).parents[1]
TASKS = """
from asyncqueue import App

app = App(prefix={prefix!r})

@app.task
async def add(a: int, b: int) -> int:
    return a + b

if __name__ == "__main__":
    job = add.options(id="sum").enqueue_sync(2, 3)
    print("enqueued" if job.created else job.result_sync(0))
"""


def run(*command, cwd, check=True, **variables):
    env = {
        name: value for name, value in os.environ.items() if not name.startswith(("GIT_", "PYTHON"))
    }
    done = subprocess.run(
        command,
        cwd=cwd,
        env={**env, **variables},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    assert not (check and done.returncode), done.stdout + done.stderr
    return done


class Installation:
    """A copy of the source as a git repository, its wheel, and an environment with no extras."""

    def __init__(self, folder):
        self.source, self.bin = folder / "source", folder / "venv/bin"
        for name in ("asyncqueue", "examples", "scripts"):
            shutil.copytree(
                ROOT / name, self.source / name, ignore=shutil.ignore_patterns("__pycache__")
            )
        for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
            shutil.copy(ROOT / name, self.source)
        git = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost"]
        for words in (
            ["init"],
            ["add", "."],
            ["commit", "--no-gpg-sign", "--no-verify", "-m", "Source"],
        ):
            run(*git, *words, cwd=self.source)
        run(sys.executable, "-m", "venv", self.bin.parent, cwd=folder)
        self.pip("wheel", "--no-deps", "--wheel-dir", folder, self.source)
        (self.wheel,) = folder.glob("*.whl")
        self.pip("install", "--no-compile", self.wheel)

    def pip(self, *words):
        run(self.bin / "python", "-m", "pip", *words, cwd=self.bin)


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    return Installation(tmp_path_factory.mktemp("package"))


def test_the_wheel_holds_the_scripts_the_templates_and_the_type_marker(installed):
    package = installed.source / "asyncqueue"
    files = {str(p.relative_to(installed.source)) for p in package.rglob("*") if p.is_file()}
    with zipfile.ZipFile(installed.wheel) as wheel:
        shipped = {name for name in wheel.namelist() if ".dist-info/" not in name}
    assert shipped >= {name for name in files if not name.endswith((".py", ".pyc"))}
    assert {Path(name).suffix for name in shipped} >= {".lua", ".sql", ".html", ".typed"}


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_the_installed_package_runs_a_job(installed, origin, redis_server, prefix, tmp_path):
    requirement = installed.wheel if origin == "wheel" else f"git+{installed.source.as_uri()}"
    installed.pip("install", "--no-deps", "--no-compile", "--force-reinstall", requirement)
    python = installed.bin / "python"
    found = run(python, "-c", "import asyncqueue; print(asyncqueue.__file__)", cwd=tmp_path).stdout
    assert "site-packages" in found

    (tmp_path / "tasks.py").write_text(TASKS.format(prefix=prefix))
    for store in ({}, {"ASYNCQUEUE_URL": redis_server.url}):
        assert run(python, "tasks.py", cwd=tmp_path, **store).stdout == "enqueued\n"
        run(installed.bin / "asyncqueue", "worker", "--burst", cwd=tmp_path, **store)
        assert run(python, "tasks.py", cwd=tmp_path, **store).stdout == "5\n"
    assert (tmp_path / "asyncqueue.db").exists()


@pytest.mark.parametrize(
    ("extra", "words"),
    [
        ("postgres", ["status", "--url", "postgresql:///jobs?host=/nonexistent"]),
        ("dashboard", ["dashboard", "--url", "memory://"]),
        ("reload", ["worker", "--reload"]),
        ("prometheus", ["worker", "--url", "memory://", "-q", "a", "--metrics", "9100"]),
    ],
)
def test_a_missing_extra_gets_one_line(installed, tmp_path, extra, words):
    (tmp_path / "tasks.py").write_text("from asyncqueue import App\napp = App()")
    done = run(installed.bin / "asyncqueue", *words, cwd=tmp_path, check=False)
    assert done.returncode == 1
    (line,) = done.stderr.splitlines()
    assert f"needs the '{extra}' extra" in line


def test_the_demo_shows_a_retry(installed, redis_server, tmp_path):
    demo, venv = installed.source / "scripts/demo", str(installed.bin.parent)
    done = run(demo, cwd=tmp_path, DEMO_VENV=venv, ASYNCQUEUE_URL=redis_server.url)
    assert "on attempt 3" in done.stdout and redis_server.url in done.stdout
    assert done.stderr.count("job will retry") == 2
    assert "worker stopped" in done.stderr
