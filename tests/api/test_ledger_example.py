"""`examples/ledger.py`, run as a service."""

import sys
from contextlib import asynccontextmanager
from itertools import accumulate

import httpx
import pytest

from tests.stores.sql.helpers import DATABASES, Admin
from tests.support import Port, Process, eventually
from tests.support.programs import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.stores(*DATABASES)]


@pytest.fixture
def database_url(request, store_kind, store_url):
    server = None if store_kind == "sqlite" else request.getfixturevalue(f"{store_kind}_server")
    url = server.create_database() if server else store_url
    return Admin(store_kind, url, server).alchemy_url(blocking=False)


@asynccontextmanager
async def service(url):
    command = [sys.executable, "-m", "uvicorn", "examples.ledger:api", "--port"]
    with (
        Port() as port,
        Process([*command, port.number], env={"DATABASE_URL": url}, cwd=ROOT) as server,
    ):
        await eventually(lambda: "Uvicorn running" in server.output or not server.alive, timeout=90)
        assert server.alive, server.output
        address = f"http://127.0.0.1:{port.number}/accounts/"
        async with httpx.AsyncClient(base_url=address, timeout=30, trust_env=False) as client:
            yield client


async def test_entries_are_posted_once_and_in_order_and_an_overdraft_holds_up_the_rest(
    database_url,
):
    amounts = [500, -100, 30, -9000, -200, 7]
    posted = [(f"e{n}", cents) for n, cents in enumerate(amounts) if cents != -9000]
    balances = accumulate(cents for _, cents in posted)
    postings = [[name, balance] for (name, _), balance in zip(posted, balances, strict=True)]

    async with service(database_url) as client:

        async def account():
            return (await client.get("ann")).json()

        for new in (True, False):
            for n, cents in enumerate(amounts):
                sent = await client.post("ann/entries", json={"reference": f"e{n}", "cents": cents})
                assert sent.json()["new"] is new
        await eventually(account, {"postings": postings[:3], "blocked_by": "ann/e3"})

        assert (await client.post("ann/skip")).status_code == 204
        await eventually(account, {"postings": postings, "blocked_by": None})
        assert (await client.post("ann/skip")).status_code == 409
