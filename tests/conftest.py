"""Fixtures for every test.

A test that asks for `app`, `make_app`, `store`, `store_url` or `store_kind` runs once on each
store. `@pytest.mark.stores("redis", "sqlite")` or `@pytest.mark.stores(exclude=["memory"])`
narrows that for a test, and `--store` for a run. Servers start on first use and are shared by the
tests of one process, which `prefix` keeps apart: a test that harms a server starts its own.
"""

import contextlib
import gc
import inspect
import os
import shutil

import pytest
import structlog

from tests.support import Ledger, MariaDB, Postgres, RedisCluster, RedisServer, WorkerProcess
from tests.support.prefixes import UsedPrefixes, new_prefix
from tests.support.servers import Server

pytest_plugins = ["tests.support.fault_fixtures", "tests.support.web_fixtures"]

MEMORY_DISK = "/dev/shm"
STORES = ["memory", "sqlite", "redis", "cluster", "postgres", "mariadb", "mssql"]
MSSQL_URL = os.environ.get("ASYNCQUEUE_TEST_MSSQL_URL")
SHARED_SUITES = tuple(
    f"tests.{name}."
    for name in ("api", "worker", "durable", "streams", "dashboard", "stores.contract")
)
LONGEST = ("test_chaos.py", "test_package.py")
SERVER_FIXTURES = {
    "redis": "redis_server",
    "cluster": "redis_cluster",
    "postgres": "postgres_server",
    "mariadb": "mariadb_server",
}


def pytest_addoption(parser):
    parser.addoption(
        "--store",
        action="append",
        default=[],
        metavar="NAME[,NAME]",
        help=f"run the per-store tests on these stores only: {', '.join(STORES)}",
    )
    parser.addoption(
        "--no-procedures",
        action="store_true",
        help="on PostgreSQL and MariaDB, use the portable verbs alone",
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "stores(*names, exclude=()): the stores a test runs on")
    config.addinivalue_line("markers", "fresh: its workers are fresh interpreters")
    for name in chosen_stores(config):
        if name not in STORES:
            raise pytest.UsageError(f"unknown store {name!r}; choose from {', '.join(STORES)}")
        if name == "mssql" and not MSSQL_URL:
            raise pytest.UsageError("--store mssql needs ASYNCQUEUE_TEST_MSSQL_URL")
    # Many tests make tables of their own, which is several times faster in memory.
    if os.path.isdir(MEMORY_DISK) and shutil.disk_usage(MEMORY_DISK).free > 8 << 30:
        Server.home = MEMORY_DISK
    # A developer's own settings must never point a test at a store that matters.
    for name in list(os.environ):
        if name.startswith("ASYNCQUEUE_") and not name.startswith("ASYNCQUEUE_TEST_"):
            del os.environ[name]


def chosen_stores(config):
    named = [name for option in config.getoption("store") for name in option.split(",")]
    return named or [name for name in STORES if name != "mssql" or MSSQL_URL]


def pytest_generate_tests(metafunc):
    if "store_kind" in metafunc.fixturenames:
        kinds = STORES
        for mark in metafunc.definition.iter_markers("stores"):
            assert {*mark.args, *mark.kwargs.get("exclude", ())} <= set(STORES), mark
            wanted = set(mark.args or STORES) - set(mark.kwargs.get("exclude", ()))
            kinds = [kind for kind in kinds if kind in wanted]
        metafunc.parametrize("store_kind", kinds, indirect=True)


def pytest_collection_modifyitems(config, items):
    chosen, kept, dropped = chosen_stores(config), [], []
    for item in items:
        kind = item.callspec.params.get("store_kind") if hasattr(item, "callspec") else None
        (kept if kind is None or kind in chosen else dropped).append(item)
    if dropped:
        config.hook.pytest_deselected(items=dropped)
    # Or one process would still be busy with these when the others have finished.
    items[:] = sorted(kept, key=lambda item: item.path.name not in LONGEST)


def pytest_collection_finish():
    # Otherwise each full garbage collection would walk every collected test again.
    gc.collect()
    gc.freeze()
    gc.set_threshold(20_000, 10, 10)


@pytest.fixture(autouse=True)
def unconfigured_structlog():
    """`capture_logs` leaves structlog marked as configured, which changes where lines go."""
    yield
    structlog.reset_defaults()


@pytest.fixture(scope="session")
def redis_server():
    with RedisServer() as server:
        yield server


@pytest.fixture(scope="session")
def redis_cluster():
    with RedisCluster() as cluster:
        yield cluster


@pytest.fixture(scope="session")
def postgres_server():
    with Postgres() as server:
        yield server


@pytest.fixture(scope="session")
def mariadb_server():
    # MariaDB's own default leaves no room for the largest payload.
    with MariaDB(max_allowed_packet="64M") as server:
        yield server


@pytest.fixture
def store_kind(request):
    return request.param


@pytest.fixture
def store_url(request, store_kind, tmp_path):
    """The store's URL. Use it together with `prefix`."""
    if store_kind in SERVER_FIXTURES:
        url = request.getfixturevalue(SERVER_FIXTURES[store_kind]).url
        portable = store_kind in ("postgres", "mariadb") and request.config.option.no_procedures
        return url + "?procedures=off" * portable
    urls = {"memory": "memory://", "sqlite": f"sqlite:///{tmp_path}/jobs.db", "mssql": MSSQL_URL}
    return urls[store_kind]


@pytest.fixture(scope="session")
def used_prefixes():
    """For each SQL server, the prefixes that tests have finished with."""
    pools = {}
    yield lambda server: pools.setdefault(server, UsedPrefixes(server))
    for pool in pools.values():
        pool.close()


@pytest.fixture
def prefix(request, used_prefixes):
    """A prefix with no jobs. It is also new, unless the test can't tell the difference."""
    kind = request.getfixturevalue("store_kind") if "store_kind" in request.fixturenames else None
    looks_below = "prefix" in inspect.signature(request.function).parameters or (
        {"spawn_worker", "raw"} & {*request.fixturenames}
    )
    in_shared_suite = request.module.__name__.startswith(SHARED_SUITES)
    if kind in ("postgres", "mariadb") and in_shared_suite and not looks_below:
        with used_prefixes(request.getfixturevalue(SERVER_FIXTURES[kind])).lend() as prefix:
            yield prefix
    else:
        yield new_prefix()


@pytest.fixture
async def store(store_url, prefix):
    """The store itself, below the public API."""
    from asyncqueue.stores import StoreOptions, load_backend

    store = load_backend(store_url, StoreOptions(prefix=prefix)).open()
    yield store
    await store.close()


@pytest.fixture
async def make_app(store_url, prefix):
    """Make any number of apps on this test's store, as separate programs would."""
    from asyncqueue import App

    apps = []

    def make(**options):
        apps.append(App(store_url, **{"prefix": prefix, **options}))
        return apps[-1]

    yield make
    for app in apps:
        async with app:
            pass


@pytest.fixture
def app(make_app):
    return make_app()


@pytest.fixture
def ledger(tmp_path):
    return Ledger(tmp_path / "ledger.jsonl")


@pytest.fixture
def spawn_worker(request, prefix, ledger, tmp_path):
    """`spawn_worker("tests.x.tasks:app", "--burst")` starts a `WorkerProcess`.

    It gets this test's prefix and ledger, and its store unless given `url=`. Its output is shown
    if the test fails. A test that is marked `fresh` gets fresh interpreters, and not forks.
    """
    defaults = {"prefix": prefix, "ledger": ledger, "cwd": tmp_path}
    defaults["fresh"] = bool(request.node.get_closest_marker("fresh"))
    if "store_url" in request.fixturenames:
        defaults["url"] = request.getfixturevalue("store_url")

    with contextlib.ExitStack() as stack:

        def spawn(target, *flags, **options):
            worker = stack.enter_context(WorkerProcess(target, *flags, **{**defaults, **options}))
            stack.callback(lambda: print(f"--- worker {worker.pid}\n{worker.output[-6000:]}"))
            return worker

        yield spawn
