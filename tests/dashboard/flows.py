"""Workflows in the situations that the dashboard has to explain."""

import asyncio

from pydantic import BaseModel

from asyncqueue import Fail, Retry, Stream
from asyncqueue.workflows import Signal, StepFailed, gather, step


class Decision(BaseModel):
    ok: bool
    note: str = ""


approved = Signal[Decision]("approved")
log = Stream[str]("log")


class Flows:
    """`ran` lists the steps that have run, and `release` lets the step `encode` end."""

    def __init__(self, app):
        self.ran, self.release, self.amount = [], asyncio.Event(), 5

        @step(name="do", retry=Retry(attempts=2, base=0))
        async def do(what: str) -> str:
            self.ran.append(what)
            if what == "flaky" and self.ran.count(what) == 1:
                raise ConnectionError("reset by peer")
            if what == "ship" and "refund" not in self.ran:
                raise Fail("no carrier")
            return what

        @step(name="encode")
        async def encode() -> None:
            self.ran.append("encode")
            await log.write("first pass")
            await self.release.wait()
            await log.write("<b>second pass</b>")

        @app.task(name="read_page", queue="pages")
        async def read_page(page: int) -> int:
            if page % 70 == 59:
                raise Fail(f"page {page} is torn")
            return page

        @app.workflow(name="ingest")
        async def ingest(pages: int) -> str:
            await do("flaky")
            try:
                await gather(map(read_page.call, range(pages)), return_exceptions=True)
                await encode()
                return (await approved.wait()).note
            except asyncio.CancelledError:
                await do("clean up")
                raise

        @app.workflow(name="fulfil")
        async def fulfil() -> None:
            await do("reserve")
            await do("charge")
            try:
                await do("ship")
            except StepFailed:
                await do("refund")
                raise

        @app.workflow(name="pay")
        async def pay() -> None:
            await do(f"pay {self.amount}")
            await approved.wait()

        self.ingest, self.fulfil, self.pay = ingest, fulfil, pay
