"""A service that delivers webhooks, with its worker inside the web server.

    pip install fastapi httpx uvicorn
    uvicorn examples.webhooks:api

    curl localhost:8000/hooks -H 'content-type: application/json' \
        -d '{"id": "order-7", "url": "http://localhost:9000/", "body": {"paid": true}}'
    curl localhost:8000/hooks/order-7

It posts to any URL that it is given. Before exposing such a service, authenticate its callers
and restrict where it may connect.
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import httpx
from fastapi import FastAPI, HTTPException, Request, Response
from fastapi.responses import JSONResponse
from pydantic import BaseModel, Field, HttpUrl

from asyncqueue import (
    App,
    Depends,
    Fail,
    JobNotFound,
    Retry,
    Snooze,
    StoreError,
    Worker,
    current_job,
)


class Hook(BaseModel):
    id: str = Field(pattern=r"^[A-Za-z0-9_.-]{1,100}$")
    url: HttpUrl
    body: dict[str, Any]


class Receipt(BaseModel):
    status: int


@asynccontextmanager
async def http_client() -> AsyncIterator[httpx.AsyncClient]:
    async with httpx.AsyncClient(timeout=10) as client:
        yield client


app = App(prefix="webhooks", lifespan=http_client)


async def get_client() -> httpx.AsyncClient:
    """The lifespan's one client, so that all the jobs share its connections."""
    client: httpx.AsyncClient = current_job().state
    return client


@app.task(name="deliver", queue="hooks", timeout=30, retry=Retry(attempts=8, base=1, cap=600))
async def deliver(hook: Hook, http: httpx.AsyncClient = Depends(get_client)) -> Receipt:
    # A job may run more than once, so the receiver gets a key by which to tell.
    headers = {"Idempotency-Key": current_job().id}
    reply = await http.post(str(hook.url), json=hook.body, headers=headers)
    if reply.status_code == 429:
        pause = reply.headers.get("Retry-After", "")
        raise Snooze(min(max(int(pause), 1), 3600) if pause.isdecimal() else 30)
    if reply.is_client_error:
        raise Fail(f"the receiver refused it with HTTP {reply.status_code}")
    if not reply.is_success:
        raise ConnectionError(f"the receiver answered HTTP {reply.status_code}")
    return Receipt(status=reply.status_code)


worker = Worker(app)
api = FastAPI(lifespan=worker.lifespan)


@api.post("/hooks", status_code=202)
async def send(hook: Hook) -> dict[str, Any]:
    """Posting an id again changes nothing, so a caller may safely repeat its request."""
    job = await deliver.options(id=hook.id).enqueue(hook)
    return {"id": job.id, "created": job.created}


@api.get("/hooks/{id}")
async def status(id: str) -> dict[str, Any]:
    try:
        info = await deliver.job(id).info()
    except (JobNotFound, ValueError):
        raise HTTPException(404, "no such hook") from None
    return {
        "state": info.state,
        "attempts": info.attempts,
        "errors": [str(error) for error in info.errors],
        "receipt": info.result,
    }


@api.get("/health")
async def health() -> Response:
    return Response(status_code=200 if worker.healthy else 503)


@api.exception_handler(StoreError)
async def store_trouble(request: Request, error: StoreError) -> Response:
    return JSONResponse({"detail": "try again shortly"}, 503, headers={"Retry-After": "5"})
