import os
import shutil
import sys
from contextlib import ExitStack, contextmanager

import httpx
import pytest

from tests.support import Port, Process, eventually_sync
from tests.support.programs import ROOT


@pytest.fixture
def start(tmp_path):
    """Start Python in this test's folder. Django never loads in the tests' own process, where it
    would change how every other test's handlers are called."""
    with ExitStack() as stack:

        def start(*words, **env):
            path = os.pathsep.join(map(str, [ROOT, tmp_path]))
            env = {"PYTHONPATH": path, "PYTHONUNBUFFERED": "1", "no_proxy": "*", **env}
            env["XDG_RUNTIME_DIR"] = tmp_path  # for the control socket of gunicorn
            process = stack.enter_context(Process([sys.executable, *words], cwd=tmp_path, env=env))
            stack.callback(lambda: print(f"--- {words}\n{process.output[-8000:]}"))
            return process

        yield start


@pytest.fixture
def run(start):
    def run(*words, code=0, **env):
        process = start(*words, **env)
        assert process.wait_sync(100) == code, process.output
        return process.output

    return run


@pytest.fixture
def serve(start):
    """`with serve("gunicorn", "config.wsgi") as client:`"""

    @contextmanager
    def serve(server, *words, **env):
        with Port() as port:
            address = f"127.0.0.1:{port.number}"
            where = ["--bind", address] if server == "gunicorn" else ["--port", port.number]
            process = start("-m", server, *words, *where, **env)
            with httpx.Client(base_url=f"http://{address}", timeout=60, trust_env=False) as client:
                eventually_sync(
                    lambda: client.get("/nothing").status_code,
                    404,
                    ignore=[httpx.TransportError],
                    interval=0.1,
                    timeout=60,
                )
                client.server = process
                yield client

    return serve


@pytest.fixture
def shop(tmp_path):
    """A copy of the example project in this test's folder, with the tests' own Django app."""
    ignore = shutil.ignore_patterns("__pycache__", "shop.db*")
    for source in ("examples/django_shop", "tests/django/django_lab"):
        shutil.copytree(ROOT / source, tmp_path, ignore=ignore, dirs_exist_ok=True)
    return tmp_path
