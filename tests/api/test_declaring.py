"""Declaring apps and tasks, and the mistakes that are refused on the spot."""

import inspect
import logging
import pickle
import subprocess
import sys
from datetime import UTC, datetime

import pytest
from starlette.background import BackgroundTask

from asyncqueue import (
    App,
    ConfigurationError,
    Limit,
    NoCurrentJob,
    Requeue,
    Retry,
    TaskSet,
    Worker,
    current_job,
)

PROGRAM = """
from asyncqueue import App

app = App("memory://")

@app.task
async def send(): ...

print(send.name)
"""


async def add(a: int, b: int = 1) -> int:
    """Adds."""
    return a + b


@pytest.fixture
def app():
    return App("memory://")


async def test_a_task_is_still_its_function(app):
    task, plain = app.task(add), app.task(name="plain")(lambda a: a * 2)
    assert (await task(2, b=3), plain(4)) == (5, 8)
    assert (task.name, task.__name__, task.__doc__) == (f"{__name__}.add", "add", "Adds.")


async def test_a_framework_that_is_handed_a_task_awaits_it(app):
    ran = []

    @app.task
    async def note(value: int) -> None:
        ran.append(value)

    await BackgroundTask(note, 1)()
    assert ran == [1]
    if sys.version_info >= (3, 12):
        assert inspect.iscoroutinefunction(note)
        assert not inspect.iscoroutinefunction(square)


@TaskSet().task
def square(n: int) -> int:
    return n * n


def test_a_task_is_pickled_by_name_as_a_process_pool_needs():
    assert pickle.loads(pickle.dumps(square)) is square


class Mailer:
    async def send(self, to: str) -> str:
        return to


async def test_a_bound_method_may_be_a_task(app):
    job = await app.task(Mailer().send).enqueue("ann")
    await Worker(app).run(burst=True)
    assert await job.result(0) == "ann"


@pytest.mark.slow
@pytest.mark.parametrize(
    "command", [["shop/tasks.py"], ["-m", "shop.tasks"], ["-c", "import shop.tasks"]]
)
def test_a_name_is_the_same_however_its_module_is_run(tmp_path, command):
    (tmp_path / "shop").mkdir()
    (tmp_path / "shop/__init__.py").touch()
    (tmp_path / "shop/tasks.py").write_text(PROGRAM)
    said = subprocess.check_output([sys.executable, *command], cwd=tmp_path, text=True)
    assert said == "shop.tasks.send\n"


def test_two_tasks_with_one_name_are_refused_and_the_first_stays(app):
    first = app.task(name="x")(add)
    more = TaskSet()
    more.task(name="y")(add)
    more.task(name="x")(add)
    with pytest.raises(ConfigurationError, match="two tasks are named 'x'"):
        app.task(name="x")(add)
    with pytest.raises(ConfigurationError, match="two tasks are named 'x'"):
        app.include(more)
    assert dict(app.tasks) == {"x": first}


async def test_a_task_set_works_once_included_and_so_do_its_later_tasks(app):
    mail = TaskSet(queue="mail")
    early = mail.task(name="early")(add)
    with pytest.raises(ConfigurationError, match=r"app\.include"):
        await early.enqueue(1)
    app.include(mail)
    late = mail.task(name="late")(add)
    jobs = [await early.enqueue(1), await late.enqueue(2)]
    await Worker(app).run(burst=True)
    assert [(job.queue, await job.result(0)) for job in jobs] == [("mail", 2), ("mail", 3)]
    with pytest.raises(ConfigurationError, match="already included"):
        App("memory://").include(mail)


def test_defining_an_app_opens_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    app = App()
    app.task(add).call(1)
    Worker(app)
    assert list(tmp_path.iterdir()) == []


async def test_with_no_url_jobs_go_to_a_file_that_is_named_once(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(logging.getLogger("asyncqueue"), "propagate", False)  # pytest has handlers
    async with App() as app:
        await app.enqueue("a")
        await app.enqueue("b")
    said = capsys.readouterr()
    assert (said.out, said.err.count(str(tmp_path / "asyncqueue.db"))) == ("", 1)
    async with App() as again:
        assert (await again.queue().counts())["waiting"] == 2


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda app: App("http://example"), "unknown store URL scheme 'http://'"),
        (lambda app: App("user:secret@host"), "has no scheme"),
        (lambda app: App(prefix="a{b}"), "prefix must be"),
        (lambda app: app.task("name"), "options go by keyword"),
        (lambda app: app.task(retries=3)(add), "unknown task option 'retries'"),
        (lambda app: app.task(retry=3)(add), r"Retry\(attempts=3\)"),
        (lambda app: app.task(timeout=0)(add), "timeout must be more than 0"),
        (lambda app: app.task(lambda: (yield)), "yields"),
        (lambda app: app.task(Mailer.send), "is a method"),
        (lambda app: app.task(classmethod(add)), "made from a function"),
        (lambda app: app.task(max), "cannot read its signature"),
        (lambda app: app.task(app.cron("@daily")(lambda: None)), "@app.cron goes above"),
        (lambda app: app.cron("@daily")(5), "made from a function"),
        (lambda app: App(middleware=add), "middleware= takes a list"),
        (lambda app: App(middleware=[5]), "middleware= takes a list"),
        (lambda app: app.enqueue_many_sync(app.task(add).call(1)), "a list of calls"),
        (lambda app: Retry(delay=lambda attempt: 1), r"\(attempt, error\)"),
        (lambda app: Retry(delay=add), "not an async one"),
        (lambda app: app.task(add).options(dealy=1), "unknown option 'dealy'"),
        (lambda app: app.task(add).options(delay=-1), "delay must be 0 or more"),
        (lambda app: app.task(add).options(delay=float("nan")), "delay must be"),
        (lambda app: app.task(add).options(delay="5m"), "seconds or a timedelta"),
        (lambda app: app.task(add).options(at=datetime.fromisoformat("2030-01-01")), "time zone"),
        (lambda app: app.task(add).options(at=datetime.now(UTC), delay=1), "not both"),
        (lambda app: app.task(add).options(priority=101), "from -100 to 100"),
        (lambda app: app.task(add).options(id=7), "printable text, got 7"),
        (lambda app: app.task(add).options(id="a\nb"), "printable text"),
        (lambda app: app.cron("* * * * *")(add), "called without arguments"),
        (lambda app: app.enqueue_many_sync([add]), "expected a call"),
        (lambda app: app.queue("q", limit=5), "must be a Limit"),
        (lambda app: Limit(concurrency=0), "from 1"),
        (lambda app: Retry(attempts=0), "attempts"),
        (lambda app: Retry(delay=5), "for a fixed delay"),
        (lambda app: Retry(on="ValueError"), "exception class"),
        (lambda app: Requeue(offset=10**6), "offset"),
        (lambda app: Worker(app, queues=[]), "at least one queue"),
        (lambda app: Worker(app, queues="mail"), r"\['mail'\]"),
        (lambda app: Worker(app, queues={"a": 0}), "weight"),
        (lambda app: Worker(app, concurrency=0), "concurrency"),
    ],
)
def test_a_mistake_is_refused_in_one_line_that_names_it(app, mistake, message):
    with pytest.raises(ConfigurationError, match=message) as refusal:
        mistake(app)
    assert "\n" not in str(refusal.value)
    assert "secret" not in str(refusal.value)


def test_there_is_no_current_job_outside_a_worker():
    with pytest.raises(NoCurrentJob):
        current_job()
