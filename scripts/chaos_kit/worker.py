"""A worker process of the run, with every task of the workload."""

import os

from asyncqueue import cli
from asyncqueue.api.app import state_of
from scripts.chaos_kit import flows, ledger, talk  # noqa: F401 (they declare tasks)
from scripts.chaos_kit.workload import app, take_detours


def break_token_check():
    """Behave as if the store let anyone renew a lock and settle a job, to see the audit fail."""
    store = type(state_of(app).client.backend.open())
    exchange, extend = store.exchange, store.extend

    async def accept_all(self, *args):
        result = await exchange(self, *args)
        result.rejected = type(result.rejected)()
        return result

    async def lose_none(self, *args):
        return type(await extend(self, *args))()

    store.exchange, store.extend = accept_all, lose_none


def main():
    take_detours()
    if os.environ.get("ASYNCQUEUE_TEST_BREAK_TOKEN_CHECK"):

        async def lifespan():
            break_token_check()
            yield

        state_of(app).lifespan = lifespan
    cli.main()
