"""What would behave differently is refused by name, and what means nothing is listed."""

import ast
import re
import sys
from datetime import timedelta
from pathlib import Path
from types import ModuleType, SimpleNamespace
from unittest import mock

import pytest
from celery.app.defaults import DEFAULTS

import asyncqueue
from asyncqueue import workflows
from asyncqueue.celery import (
    AsyncResult,
    Celery,
    Task,
    chain,
    group,
    schedules,
    shared_task,
    signals,
)
from asyncqueue.celery.exceptions import ImproperlyConfigured, Unsupported
from asyncqueue.celery.serialization import unpack_exception
from tests.support import Python

PACKAGE = Path(asyncqueue.__file__).parent


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("task_serializer", "pickle"),
        ("result_serializer", "yaml"),
        ("broker_url", "amqp://guest:secret@127.0.0.1//"),
        ("result_backend", "django-db"),
        ("result_backend", "db+postgresql://me:secret@127.0.0.1/results"),
        ("beat_scheduler", "django_celery_beat.schedulers:DatabaseScheduler"),
        ("task_annotations", {"*": {"rate_limit": "1/s"}}),
        ("worker_max_tasks_per_child", 100),
        ("worker_pool", "gevent"),
        ("broker_transport_options", {"priority_steps": [0, 1]}),
        ("broker_transport_options", {"global_keyprefix": "shop"}),
        ("enable_utc", False),
        ("task_not_invented_yet", 1),
    ],
)
def test_a_setting_is_refused_however_it_is_given(name, value):
    def from_object(source, **options):
        app = Celery()
        app.config_from_object(source, **options)
        app.load_asyncqueue()

    ways = [
        lambda: Celery(**{name: value}),
        lambda: Celery().conf.update({name: value}),
        lambda: setattr(Celery().conf, name, value),
        lambda: from_object({name: value}),
        lambda: from_object(
            SimpleNamespace(**{f"CELERY_{name.upper()}": value}), namespace="CELERY"
        ),
    ]
    for way in ways:
        with pytest.raises(Unsupported, match=name) as refusal:
            way()
        assert "secret" not in str(refusal.value)


def test_celerys_own_defaults_are_the_defaults():
    ours = dict(Celery().conf)
    assert ours == {name: DEFAULTS[name] for name in ours}


def test_the_names_of_celery_3_are_understood():
    app = Celery()
    old = {"CELERY_ALWAYS_EAGER": True, "BROKER_URL": "memory://", "CELERYD_TASK_TIME_LIMIT": 5}
    app.config_from_object(SimpleNamespace(**old, CELERY_TASK_RESULT_EXPIRES=9, CELERY_OWN=1))
    conf = app.conf
    assert (conf.task_always_eager, conf.broker_url) == (True, "memory://")
    assert (conf.task_time_limit, conf.result_expires, conf.CELERY_OWN) == (5, 9, 1)
    with pytest.raises(Unsupported, match="task_queues"):
        conf.CELERY_QUEUES = {"mail": {}}


def test_a_setting_that_comes_too_late_is_refused(celery):
    assert celery.asyncqueue is celery.asyncqueue
    with pytest.raises(ImproperlyConfigured, match="broker_url before"):
        celery.conf.broker_url = "sqlite:///other.db"


async def test_the_doctor_lists_settings_that_mean_nothing(celery):
    celery.conf.update(worker_prefetch_multiplier=1, task_acks_late=True)
    celery.conf.broker_transport_options = {"visibility_timeout": 60}
    [finding] = [each for each in await celery.asyncqueue.diagnose() if each.check == "celery"]
    assert finding.message.endswith(
        ": worker_prefetch_multiplier, broker_transport_options.visibility_timeout"
    )


def test_a_tasks_options_are_refused_where_it_is_declared(celery):
    class Pickling(Task):
        serializer = "pickle"

    async def waits(): ...

    for declare in (celery.task, shared_task):
        with pytest.raises(Unsupported, match="routing_key"):
            declare(routing_key="a.b")(lambda: None)
        with pytest.raises(Unsupported, match="async def"):
            declare(waits)
    with pytest.raises(Unsupported, match="serializer"):
        celery.task(base=Pickling)(lambda: None)


@pytest.mark.parametrize(
    ("settings", "options", "named"),
    [
        ({}, {"time_limit": 5}, "time limits"),
        ({}, {"rate_limit": "5/day"}, "rate_limit"),
        ({}, {"autoretry_for": [OSError], "retry_kwargs": {"queue": "slow"}}, "queue"),
        ({"task_routes": {"*": {"exchange": "media"}}}, {}, "exchange"),
        ({"beat_schedule": {"a": {"task": "t", "schedule": object()}}}, {}, "schedule"),
        ({"beat_schedule": {"a": {"task": "t", "schedule": 5, "relative": True}}}, {}, "relative"),
    ],
)
def test_the_rest_is_refused_before_a_worker_starts(celery, settings, options, named):
    celery.conf.update(settings)
    with pytest.raises(ImproperlyConfigured, match=named):
        celery.task(name="t", **options)(lambda: None)
        celery.load_asyncqueue()


async def test_a_refused_call_adds_nothing(celery):
    task = celery.task(name="t")(lambda *args: None)
    task.apply_async(task_id="taken")
    refused = {
        "time_limit": lambda: task.apply_async(time_limit=5),
        "serializer": lambda: task.s().set(serializer="pickle"),
        "task_id 'taken'": lambda: (task.s() | task.s()).apply_async(task_id="taken"),
        "link on a group": lambda: group(task.s(), task.s()).apply_async(link=task.s()),
        "9,000": lambda: chain([task.s()] * 9001).delay(),
        "chunks": lambda: task.chunks([], 1),
        "replace": lambda: task.replace(task.s()),
        "remote control": lambda: celery.control.inspect().active(),
        "GroupResult": lambda: celery.GroupResult.restore("id"),
        "on_message": lambda: celery.AsyncResult("id").get(on_message=print),
        "children": lambda: list(celery.AsyncResult("id").children),
        "setup_logging": lambda: signals.setup_logging.connect(print),
        "solar": lambda: schedules.solar("sunset", 0, 0),
        "schedule": lambda: schedules.schedule(timedelta(1)),
        "add_periodic_task": lambda: celery.on_after_configure.connect(print),
        "freeze": lambda: task.s().freeze(),
        "config_source": lambda: Celery(config_source={}),
    }
    for name, call in refused.items():
        with pytest.raises(Unsupported, match=name):
            call()
    assert sum((await celery.asyncqueue.queue("celery").counts()).values()) == 1


async def test_what_would_be_passed_over_in_silence_is_refused(celery):
    class OnCommit(Task):
        def apply_async(self, *args, **options):
            return super().apply_async(*args, **options)

    plain = celery.task(name="plain")(lambda *args: None)
    deferred = celery.task(name="deferred", base=OnCommit)(lambda *args: None)
    quiet = celery.task(name="quiet", ignore_result=True)(lambda: None)
    stops = celery.task(name="stops", bind=True)(lambda self: setattr(self.request, "chain", None))
    refused = [
        ("overrides apply_async", lambda: (plain.s() | deferred.s()).delay()),
        ("overrides apply_async", lambda: plain.apply_async(link=deferred.s())),
        ("ignore_result=False", lambda: quiet.apply_async(ignore_result=False)),
        ("request.chain", stops),
        ("subclass of AsyncResult", lambda: type("Checked", (AsyncResult,), {})),
    ]
    for name, call in refused:
        with pytest.raises(Unsupported, match=name):
            call()
    deferred.s().delay()
    assert sum((await celery.asyncqueue.queue("celery").counts()).values()) == 1


@pytest.mark.parametrize(
    "line",
    [
        "from celery import shared_task",
        "from celery.exceptions import SoftTimeLimitExceeded",
        "from celery.signals import task_failure",
        "from kombu.exceptions import OperationalError",
        "import celery",
    ],
)
def test_a_module_of_tasks_with_an_import_left_unchanged_is_refused(line, celery, monkeypatch):
    module = ModuleType("forgotten")
    exec(line, vars(module))
    monkeypatch.setitem(sys.modules, "forgotten", module)
    celery.conf.include = ["forgotten"]
    with pytest.raises(Unsupported, match=f"{line.split()[-1]} in forgotten"):
        celery.load_asyncqueue()


def test_celerys_environment_variables_are_read_and_checked(monkeypatch):
    module = SimpleNamespace(task_default_queue="named")
    monkeypatch.setitem(sys.modules, "named_config", module)
    monkeypatch.setenv("CELERY_CONFIG_MODULE", "named_config")
    assert Celery().conf.task_default_queue == "named"
    monkeypatch.setenv("CELERY_RESULT_BACKEND", "django-db")
    with pytest.raises(Unsupported, match="django-db"):
        Celery(broker="memory://").load_asyncqueue()


def test_a_shared_task_can_be_patched_as_under_celery():
    task = shared_task(name="t")(lambda: 1)
    app = Celery(broker="memory://", task_always_eager=True)
    with mock.patch.object(task, "delay", return_value="patched"):
        assert app.tasks["t"].delay() == "patched"
    with mock.patch.object(SimpleNamespace(task=task), "task") as whole:
        whole.delay()
    assert (task.delay().get(), isinstance(task, Task), task.app) == (1, True, app)


def test_a_stored_exception_imports_nothing_and_calls_only_exception_classes(tmp_path):
    path = tmp_path / "made"
    error = unpack_exception({"exc_module": "os", "exc_type": "mkdir", "exc_message": [str(path)]})
    assert (type(error).__name__, path.exists()) == ("mkdir", False)
    unpack_exception({"exc_module": "this", "exc_type": "Error"})
    assert "this" not in sys.modules


def test_it_uses_only_public_names_and_nothing_uses_it():
    public = {"asyncqueue": asyncqueue.__all__, "asyncqueue.workflows": workflows.__all__}
    for path in PACKAGE.rglob("*.py"):
        source = path.read_text()
        if not path.is_relative_to(PACKAGE / "celery"):
            assert not re.search(r"(from|import) asyncqueue(\.| import )celery", source), path
            continue
        assert not re.search(r"(?m)^\s*(from|import) (celery|kombu|pickle)\b", source), path
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.ImportFrom) and re.match(r"asyncqueue(?!.celery)", node.module):
                assert {each.name for each in node.names} <= {*public[node.module]}, path


def test_it_touches_no_private_member_but_its_own():
    sources = [path.read_text() for path in (PACKAGE / "celery").rglob("*.py")]
    assert not any(re.search(r"(?m)^\s*import asyncqueue", source) for source in sources)
    nodes = [node for source in sources for node in ast.walk(ast.parse(source))]
    members = [node for node in nodes if isinstance(node, ast.Attribute)]
    own = {node.attr for node in members if isinstance(node.ctx, ast.Store)}
    own |= {node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)}
    own |= {getattr(node.target, "id", "") for node in nodes if isinstance(node, ast.AnnAssign)}
    assert {node.attr for node in members if re.match("_[a-z]", node.attr)} - own == set()


def test_a_worker_names_the_refusal_and_its_line(tmp_path):
    source = "from asyncqueue.celery import Celery\napp = Celery(task_serializer='pickle')\n"
    (tmp_path / "jobs.py").write_text(source)
    with Python("-m", "asyncqueue", "worker", "jobs:app", cwd=tmp_path) as worker:
        assert worker.wait_sync() != 0
        assert re.search(r"task_serializer='pickle'; pass ids.*jobs.py:2", worker.output, re.DOTALL)
