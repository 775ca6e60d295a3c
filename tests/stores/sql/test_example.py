import sys

import httpx
import pytest

from asyncqueue import App
from tests.stores.sql.helpers import DATABASES
from tests.support import Port, Process, eventually
from tests.support.programs import ROOT


@pytest.mark.slow
@pytest.mark.stores(*DATABASES)
async def test_the_shop_sends_a_receipt_for_exactly_the_orders_that_commit(admin):
    if admin.server:
        admin.url = admin.server.create_database()
    url = admin.alchemy_url(blocking=False)
    command = [sys.executable, "-m", "uvicorn", "examples.transactional:api", "--port"]
    with (
        Port() as port,
        Process([*command, port.number], env={"DATABASE_URL": url}, cwd=ROOT) as server,
    ):
        await eventually(lambda: "Uvicorn running" in server.output or not server.alive, timeout=90)
        assert server.alive, server.output
        address = f"http://127.0.0.1:{port.number}"
        async with httpx.AsyncClient(base_url=address, timeout=30, trust_env=False) as client:
            declined = await client.post("/orders", json={"email": "a@example.com", "card": "bad"})
            placed = await client.post("/orders", json={"email": "b@example.com"})
            assert (declined.status_code, placed.status_code) == (402, 201)

            async def order():
                return (await client.get(f"/orders/{placed.json()['id']}")).json()

            await eventually(order, {"email": "b@example.com", "receipt_sent": True})
        await server.stop()
    async with App(url) as app:
        counts = await app.queue("default").counts()
    assert counts["completed"] == sum(counts.values()) == 1
