"""A Flask site that enqueues on import too, which under --preload is before the fork."""

import asyncio

from flask import Flask

from tests.support.processes import app_from_env

app = app_from_env()
site = Flask(__name__)


@app.task(name="double")
async def double(n: int) -> int:
    return 2 * n


double.enqueue_sync(0)


@site.get("/double/<int:n>")
def ask(n):
    result = double.enqueue_sync(n).result_sync(60)
    try:
        asyncio.get_running_loop()  # Django's ORM refuses to work if this finds one
    except RuntimeError:
        return {"result": result}
    return "an event loop is running in this request", 500
