"""How `worker` finds its app and reads its options, and what it says when they are wrong."""

import os
import subprocess
import sys

import pytest

from asyncqueue import App

SOURCE = """
from asyncqueue import App
app = App("memory://")

@app.task(queue={queue!r})
async def work() -> None: ...
"""


def started(outcome):
    (line,) = [line for line in outcome.logs if line["event"] == "worker started"]
    return line


def test_the_app_is_the_argument_then_the_variable_then_pyproject_then_a_usual_file(run, write):
    for name in ("given", "variable", "configured", "jobs"):
        write(f"{name}.py", SOURCE.format(queue=name))
    env = {"ASYNCQUEUE_APP": "variable:app"}
    assert started(run("worker", "--burst"))["queues"] == ["jobs"]
    write("pyproject.toml", '[tool.asyncqueue]\napp = "configured:app"')
    assert started(run("worker", "--burst"))["queues"] == ["configured"]
    assert started(run("worker", "--burst", env=env))["queues"] == ["variable"]
    assert started(run("worker", "given:app", "--burst", env=env))["queues"] == ["given"]


@pytest.mark.parametrize("name", ["shop.work", "shop.work:app", "shop/work.py", "shop/work.py:app"])
def test_an_app_may_be_named_by_module_or_by_file(run, write, name):
    write("shop/__init__.py", "")
    write("shop/work.py", SOURCE.format(queue="x") + "assert work.name == 'shop.work.work'")
    assert started(run("worker", name, "--burst"))["queues"] == ["x"]


def test_unrelated_files_of_a_usual_name_are_not_imported(run, write):
    write("tasks.py", "raise SystemExit('a build script')")
    write("app.py", SOURCE.format(queue="x"))
    assert started(run("worker", "--burst"))["queues"] == ["x"]


def test_several_apps_are_not_guessed_between(refused, write):
    write("tasks.py", SOURCE.format(queue="x") + "other = App()")
    assert "tasks:app or tasks:other" in refused("worker")
    write("main.py", SOURCE.format(queue="y"))
    assert "tasks.py and main.py each make an App" in refused("worker")


@pytest.mark.parametrize(
    ("words", "env", "queues"),
    [
        (["--queues", "a", "b"], {}, ["a", "b"]),
        (["--queues", "mail:3", "bulk:1", "--lease", "5"], {}, ["mail", "bulk"]),
        (["--queues=a", "b", "-q", "c,d:2"], {}, ["a", "b", "c", "d"]),
        (["--queues", "mail:high", "eu:1", "tasks:app"], {}, ["mail:high", "eu:1"]),
        (["--queues", "eu:1:4"], {}, ["eu:1"]),
        ([], {"ASYNCQUEUE_QUEUES": "a:2 b, c"}, ["a", "b", "c"]),
        (["-q", "a"], {"ASYNCQUEUE_QUEUES": "b"}, ["a"]),
    ],
)
def test_queues_take_several_values_and_weights(run, write, words, env, queues):
    write("tasks.py", SOURCE.format(queue="eu:1"))
    assert started(run("worker", "--burst", *words, env=env))["queues"] == queues


def test_every_flag_has_a_variable(run, write):
    from asyncqueue.cli.worker import worker

    for each in worker.params:
        name = each.opts[0].removeprefix("--").replace("-", "_")
        if each.name not in ("named", "url", "prefix"):  # the app itself reads the last two
            assert each.envvar == f"ASYNCQUEUE_{name.upper()}"
    write("tasks.py", SOURCE.format(queue="x"))
    env = {"ASYNCQUEUE_BURST": "true", "ASYNCQUEUE_CONCURRENCY": "7", "ASYNCQUEUE_LEASE": ""}
    assert started(run("worker", env=env))["concurrency"] == 7


async def test_url_and_prefix_replace_the_apps_own_even_in_handles_made_on_import(
    run, write, tmp_path
):
    write(
        "tasks.py",
        """
        from asyncqueue import App
        app = App("memory://")
        default = app.queue()

        @app.task(name="count")
        async def count() -> int:
            return (await default.counts())["active"]
        """,
    )
    url = f"sqlite:///{tmp_path}/other.db"
    async with App(url, prefix="other") as app:
        job = await app.enqueue("count")
        outcome = run("worker", "--burst", "--url", url, "--prefix", "other")
        assert await job.result(0) == 1
    assert "replaces the store" in outcome.err


@pytest.mark.parametrize("command", [["worker", "--burst"], ["status"], ["enqueue", "t"]])
@pytest.mark.parametrize(
    ("variable", "value"), [("ASYNCQUEUE_URL", "sqlite:///b.db"), ("ASYNCQUEUE_PREFIX", "b")]
)
def test_a_variable_that_contradicts_the_code_is_named(refused, write, command, variable, value):
    write("tasks.py", "from asyncqueue import App\napp = App('sqlite:///a.db', prefix='a')")
    line = refused(*command, env={variable: value})
    assert line.startswith(f"error: {variable}") and "the app's code" in line


def test_a_producer_and_a_worker_agree_on_the_prefix_variable(run, write, tmp_path):
    write(
        "tasks.py",
        """
        from asyncqueue import App
        app = App("sqlite:///jobs.db")
        app.task(lambda: print("ran"), name="t")
        if __name__ == "__main__":
            app.enqueue_sync("t")
        """,
    )
    env = {"ASYNCQUEUE_PREFIX": "shop"}
    subprocess.run([sys.executable, "tasks.py"], cwd=tmp_path, env=os.environ | env, check=True)
    assert run("worker", "--burst", env=env).out == "ran\n"


@pytest.mark.parametrize(
    "words",
    [["worker", "proj.celery:app"], ["worker", "-A", "proj.celery"], ["-A", "proj", "worker"]],
)
def test_an_object_that_holds_an_app_is_served_with_celerys_flags(run, write, words):
    write("proj/__init__.py", "")
    write(
        "proj/celery.py",
        """
        from types import SimpleNamespace
        from asyncqueue import App
        app = SimpleNamespace(asyncqueue=App("memory://"))
        """,
    )
    line = started(run(*words, "-Q", "a,b", "-c", "3", "-l", "INFO", "--burst"))
    assert (line["queues"], line["concurrency"]) == (["a", "b"], 3)


@pytest.mark.parametrize(("words", "concurrency"), [([], 4), (["-c", "3"], 6)])
def test_a_holder_may_load_its_app_and_an_app_may_adapt_the_options(run, write, words, concurrency):
    write(
        "tasks.py",
        """
        from asyncqueue import App

        class Doubling(App):
            def worker_options(self, concurrency=2):
                return {"concurrency": 2 * concurrency, "queues": ["a"]}

        class Holder:
            def load_asyncqueue(self):
                return Doubling("memory://")

        app = Holder()
        """,
    )
    assert started(run("worker", "tasks:app", "--burst", *words))["concurrency"] == concurrency


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["worker"], "found no App in tasks.py"),
        (["worker", "nowhere:app"], "no module 'nowhere'"),
        (["worker", "no/file.py"], "no file no/file.py"),
        (["worker", "shop:ap"], "has no 'ap'; did you mean shop:app?"),
        (["worker", "shop:work"], "not an asyncqueue App"),
        (["worker", "json"], "has no App"),
        (["worker", ":app"], "module:app"),
        (["worker", "redis://:secret@localhost"], "goes after --url"),
        (["worker", "shop", "--url", "localhost:6379"], "has no scheme"),
        (["worker", "shop", "--url", "reddis://:secret@localhost"], "'reddis://'"),
        (["worker", "shop", "--prefix", "a b"], "prefix must be"),
        (["worker", "shop", "--queues"], "--queues"),
        (["worker", "shop", "--queues", ","], "at least one queue"),
        (["worker", "shop", "--queues", "a:0"], "weight in 'a:0'"),
        (["worker", "shop", "--queues", "a:1.5"], "weight in 'a:1.5'"),
        (["worker", "shop", "--concurrency", "0"], "--concurrency"),
        (["worker", "shop", "--lease", "nan"], "--lease"),
        (["worker", "shop", "--grace", "-1"], "--grace"),
        (["worker", "shop", "--metrics", "host"], "give a port"),
        (["worker", "shop", "--processes", "2"], "can't share memory://"),
        (["worker", "nowhere", "--processes", "2"], "no module 'nowhere'"),
        (["worker", "shop", "--reload", "--burst"], "choose one"),
        (["worker", "misspelt"], "misspelt.py:2"),
        (["wroker"], "did you mean 'worker'?"),
    ],
)
def test_bad_input_gets_one_line(refused, write, words, cause):
    write("shop.py", SOURCE.format(queue="x"))
    write("misspelt.py", "from asyncqueue import App\napp = App('reddis://')")
    line = refused(*words)
    assert cause in line
    assert "secret" not in line


@pytest.mark.parametrize("source", ["import not_installed", "1 / 0", "def ("])
def test_an_error_in_the_users_module_keeps_its_traceback(run, write, source):
    write("tasks.py", source)
    outcome = run("worker", "tasks:app", check=False)
    assert outcome.code == 1
    assert "Traceback" in outcome.err and 'tasks.py", line 1' in outcome.err


@pytest.mark.parametrize(("flag", "loop"), [("--uvloop", "uvloop"), ("--no-uvloop", "asyncio")])
def test_uvloop_is_used_when_installed(run, write, flag, loop):
    write(
        "tasks.py",
        """
        import asyncio
        from asyncqueue import App

        async def lifespan():
            print(type(asyncio.get_running_loop()).__module__)
            yield

        app = App("memory://", lifespan=lifespan)
        """,
    )
    assert run("worker", "--burst", "-q", "a", flag).out.startswith(loop)
