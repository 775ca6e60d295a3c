"""Django projects, each in processes of its own."""

import asyncio
import json
import re
import sqlite3
import textwrap
from importlib.metadata import version

import pytest

from asyncqueue import App
from tests.support import eventually_sync
from tests.support.programs import ROOT

pytestmark = pytest.mark.slow

LAB = {"DJANGO_SETTINGS_MODULE": "lab_settings"}


@pytest.fixture
def project(request, store_kind, shop):
    """The environment of a project whose jobs are on this store."""
    if store_kind == "redis":
        url = request.getfixturevalue("redis_server").url.rsplit("/", 1)[0]
        return {**LAB, "ASYNCQUEUE_URL": f"{url}/9", "LAB_NAIVE": "1"}
    if store_kind == "sqlite":
        return LAB
    server = request.getfixturevalue(f"{store_kind}_server")
    database = {
        "ENGINE": f"django.db.backends.{server.scheme}",
        "NAME": server.create_database().rpartition("/")[2],
        "USER": server.user,
        "HOST": "127.0.0.1",
        "PORT": server.port,
    }
    if store_kind == "postgres":
        pool = {"min_size": 4, "max_size": 4, "timeout": 20}
        database["OPTIONS"] = {"pool": pool, "sslmode": "disable"}
    return {**LAB, "LAB_DATABASE": json.dumps(database)}


@pytest.mark.stores("sqlite", "postgres", "mariadb", "redis")
def test_results_transactions_and_connections(project, run, store_kind):
    more = {"postgres": ["Connections"], "mariadb": []}.get(store_kind, ["Results"])
    assert "\nOK" in run("-m", "lab.on_a_store", "Transactions", *more, **project)


@pytest.mark.stores("sqlite", "postgres")
def test_under_djangos_test_runner(project, run, shop):
    assert "Ran 9 tests" in run("manage.py", "test", "--noinput", **project)
    assert not (shop / "shop.db").exists()


def log_in(client):
    page = client.get("/admin/jobs/", follow_redirects=True)
    assert page.url.path == "/admin/login/"
    form = {"username": "ada", "password": "pw", "csrfmiddlewaretoken": client.cookies["csrftoken"]}
    assert client.post(page.url, data=form, follow_redirects=True).url.path == "/admin/jobs/"


SET_UP = """
from django.contrib.auth.models import User
from django.core.management import call_command

call_command("migrate", verbosity=0)
User.objects.create_superuser("ada", password="pw")
"""


def test_the_shop_takes_orders_under_wsgi_gevent_and_asgi(shop, run, start, serve):
    run("manage.py", "shell", "-c", SET_UP)
    worker = start("manage.py", "asyncqueue", "worker")
    for server in (
        ["gunicorn", "config.wsgi"],
        ["gunicorn", "config.wsgi", "-k", "gevent"],
        ["uvicorn", "config.asgi:application"],
    ):
        with serve(*server) as client:
            for total in ("12.50", "3.00"):  # the ORM still works after an enqueue
                order = {"email": "ada@example.com", "total": total}
                id = client.post("/orders", data=order).json()["id"]
                receipt = eventually_sync(
                    lambda id=id: client.get(f"/receipts/{id}").json()["receipt"], interval=0.1
                )
                assert f"{total} paid by ada@example.com" in receipt
            assert client.get("/receipts/nosuch").status_code == 404
            log_in(client)
            page = client.get(f"/admin/jobs/job?id={id}", follow_redirects=True)
            assert "shop.tasks.write_receipt" in page.text
            assert client.get("/admin/jobs/static/base.css").status_code == 200
            origin = {"origin": str(client.base_url)}
            resumed = client.post("/admin/jobs/resume", data={"queue": "default"}, headers=origin)
            assert resumed.status_code == 303
    worker.terminate()
    assert worker.wait_sync() == 0
    database = sqlite3.connect(shop / "shop.db")
    assert [row[0] for row in database.execute("SELECT points FROM shop_order")] == [12, 3] * 3
    database.close()


def test_sigterm_drains_a_worker_whose_processes_and_children_load_the_project(shop, run, start):
    enqueue = textwrap.dedent("""
        from django.core.management import call_command
        from lab import tasks

        call_command("migrate", "shop", verbosity=0)
        tasks.isolated.options(id="isolated").enqueue_sync()
        open("id", "w").write(tasks.gated.using(queue_name="mail").enqueue().id)
    """)
    run("manage.py", "shell", "-c", enqueue, **LAB)
    worker = start("manage.py", "asyncqueue", "worker", "--processes=1", "--settings=lab_settings")
    app = App(f"sqlite:///{shop}/shop.db")
    child, orders = app.queue("isolated").job("isolated").result_sync(60)
    eventually_sync((shop / "started").exists)
    worker.terminate()
    asyncio.run(worker.logged("worker stopping"))
    (shop / "go").touch()
    assert worker.wait_sync() == 0
    assert app.queue("mail").job((shop / "id").read_text()).result_sync(0) == orders == 0
    assert child != worker.pid


URLS = """
import django
from django.conf import settings

def entry(engine, **entry):
    return {"ENGINE": f"django.db.backends.{engine}", **entry}

import pymysql
pymysql.install_as_MySQLdb()
settings.configure(INSTALLED_APPS=["asyncqueue.django"], DATABASES={
    "default": entry("sqlite3", NAME="/srv/a b?#%.db"),
    "uri": entry("sqlite3", NAME="file:/srv/a%20b.db?mode=rwc"),
    "marks": entry("postgresql", NAME="a/b", USER="u@x", PASSWORD="p/?#@:%", HOST="::1", PORT=1),
    "socket": entry("postgresql", NAME="db", HOST="/run/pg", PORT="2", OPTIONS={
        "assume_role": "app",
    }),
    "hosts": entry("postgresql", NAME="db", HOST="a,b", PORT="3", OPTIONS={
        "sslmode": "verify-full", "pool": True, "options": "-c search_path=x",
    }),
    "tls": entry("mysql", NAME="db", USER="u", HOST="h", OPTIONS={
        "ssl": {"ca": "/ca.pem"}, "init_command": "SET x=1",
    }),
    "file": entry("mysql", OPTIONS={"read_default_file": "/my.cnf"}),
    "memory": entry("sqlite3", NAME=":memory:"),
})
django.setup()

from django.core.exceptions import ImproperlyConfigured
from django.db import connections
from asyncqueue.django.apps import check_store
from asyncqueue.django.databases import url_of

for alias in connections:
    try:
        print(url_of(connections[alias]))
    except ImproperlyConfigured as error:
        print(str(error).partition(";")[0])
print(*(message.id for message in check_store()))
"""


def test_the_stores_url_follows_the_databases_setting(run):
    assert run("-c", URLS).splitlines() == [
        "sqlite:////srv/a%20b%3F%23%25.db",
        "sqlite:////srv/a%20b.db",
        "postgresql://u%40x:p%2F%3F%23%40%3A%25@[::1]:1/a%2Fb",
        "postgresql:///db?role=app&host=%2Frun%2Fpg&port=2",
        "postgresql://a:3,b:3/db?sslmode=verify-full&options=-c+search_path%3Dx",
        "mysql://u@h/db?ssl_ca=%2Fca.pem&ssl_mode=VERIFY_CA",
        "DATABASES['file'] takes its login from an option file",
        "DATABASES['memory'] is in memory, where no worker can reach it",
        "asyncqueue.W001",
    ]


WITHOUT_DJANGO = """
import asyncio, sys
import asyncqueue.cli.worker, asyncqueue.testing
from asyncqueue import App, Depends, Worker

app = App("memory://")

@app.task
def plain(n: int = Depends(int)) -> int:
    return n

job = plain.enqueue_sync()
asyncio.run(Worker(app, log_jobs=False).run(burst=True))
assert job.result_sync(0) == 0
assert not {"django", "asgiref", "gevent", "fastapi"} & sys.modules.keys()
"""


def test_a_program_that_does_not_use_a_framework_never_imports_it(run):
    run("-c", WITHOUT_DJANGO)


def test_the_manuals_blocks_make_a_project_whose_tests_pass(run, tmp_path):
    run("-m", "django", "startproject", "mysite", ".")
    (tmp_path / "accounts").mkdir()
    (tmp_path / "accounts" / "__init__.py").touch()
    page = (ROOT / "docs" / "django.md").read_text()
    if version("django").startswith("5."):
        page = page.replace("from django.tasks", "from django_tasks")
    blocks = re.findall(r"^```py\n# (\S+)\n(.*?)^```", page, re.MULTILINE | re.DOTALL)
    assert len(blocks) == page.count("```py")
    for name, code in [*blocks, ("mysite/settings.py", "INSTALLED_APPS += ['accounts']\n")]:
        with (tmp_path / name).open("a") as file:
            file.write(code)
    assert "Ran 1 test" in run("manage.py", "test")
