import os
import time
from contextlib import asynccontextmanager
from pathlib import Path

import django
from asgiref.sync import sync_to_async
from django.db import connection, transaction
from shop.models import Order
from shop.tasks import task

from asyncqueue import Depends, Retry, current_job
from asyncqueue.django import app
from asyncqueue.workflows import sleep

ran = []


class OutOfStock(Exception):
    pass


@asynccontextmanager
async def lifespan():
    yield "from the lifespan"


async def middleware(job, call_next):
    await Order.objects.acount()
    result = await call_next()
    await Order.objects.acount()
    return result


@task
def echo(*args, **kwargs):
    ran.append(args)
    return args, kwargs


@task(takes_context=True, queue_name="mail")
async def flaky(context):
    if context.attempt == 1:
        raise OutOfStock("first time")
    assert [error.exception_class for error in context.task_result.errors] == [OutOfStock]
    return [context.attempt, context.task_result.id, current_job().state]


@task(**({} if django.VERSION[:2] == (6, 0) else {"timeout": 60}))
def broken():
    raise ValueError("no")


@task
def unstorable():
    ran.append("unstorable")
    return {1, 2}


@task
def verbose():
    return "x" * 20_000


@task
def overrun():
    while not current_job().interrupted:
        time.sleep(0.01)
    ran.append("overrun")


@app.task
def typed_and_broken() -> None:
    raise OutOfStock


@app.workflow
async def welcome() -> tuple[str, str]:
    result = await echo.aenqueue("once")
    await sleep(0.01)
    await result.arefresh()
    return result.id, result.args[0]


@app.workflow(retry=Retry(attempts=1))
async def welcome_blocking() -> None:
    echo.enqueue("never")


@task(backend="dummy")
def elsewhere():
    return "here after all"


@task
def gated():
    Path("started").touch()
    while not Path("go").exists():
        time.sleep(0.02)
    return Order.objects.count()


@app.task(isolate=True, queue="isolated")
def isolated() -> tuple[int, int]:
    return os.getpid(), Order.objects.count()


@app.task
def count() -> int:
    return Order.objects.count()


@app.task
async def acount() -> int:
    return await Order.objects.acount()


@app.task(retry=Retry(attempts=2, base=0))
async def cut_off() -> int:
    """The server ends the connection in the first attempt."""
    if current_job().attempt == 1:
        query = "SELECT 1 AS id FROM pg_terminate_backend(pg_backend_pid())"
        [row async for row in Order.objects.raw(query)]
    return await Order.objects.acount()


@task
def order_once(commit):
    """Raises after its transaction, which makes another attempt only if that was rolled back."""
    with transaction.atomic():
        Order.objects.create(email="once@example.com", total=1)
        current_job().complete_sync("ordered", tx=connection)
        transaction.set_rollback(not commit)
    raise OutOfStock


@app.task(timeout=0.2)
async def slow_query() -> None:
    def query():
        ran.append("began")
        time.sleep(0.6 if current_job().attempt == 1 else 0)
        ran.append("ended")

    await sync_to_async(query)()


@task
async def order_and_fail(_=Depends(transaction.atomic)):
    await Order.objects.acreate(email="undone@example.com", total=1)
    raise OutOfStock


@app.task(retry=Retry(attempts=1))
async def order_atomically(fail: bool, _=Depends(transaction.atomic)) -> None:
    await Order.objects.acreate(email="atomic@example.com", total=1)
    if fail:
        raise OutOfStock
