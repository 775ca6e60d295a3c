"""Workers whose jobs share a rate, and note when the limiter let them through."""

import time

from asyncqueue import Limit
from tests.support import Ledger, app_from_env

RATE = 400

app, ledger = app_from_env(), Ledger()
provider = app.limiter("provider", Limit(rate=f"{RATE}/s"))


@app.task(name="call")
async def call() -> None:
    async with provider.acquire():
        ledger.append("call", time=time.time())
