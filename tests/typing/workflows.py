"""The types of steps, signals and children are known."""

from datetime import datetime
from typing import assert_type

from asyncqueue import App, Job, JobCancelled, JobFailed, JobNotFound, Retry
from asyncqueue.workflows import Signal, gather, now, patched, restart, sleep, step

app = App()
approved = Signal[bool]("approved")


@step
async def charge(order: int) -> str:
    return "receipt"


@step(retry=Retry(attempts=3), timeout=30)
def refund(receipt: str) -> float:
    return 0.0


@step(name="ship")
async def ship(order: int) -> bytes:
    return b""


class Mailer:
    @step
    async def send(self, text: str) -> int:
        return 1


@app.workflow
async def notify(mailer_name: str) -> int:
    assert_type(await Mailer().send("hi"), int)
    await Mailer().send(7)  # type: ignore[arg-type]
    assert_type(now(), datetime)
    assert_type(patched("again"), bool)
    await restart(mailer_name)


@app.task
async def pack(item: str) -> int:
    return 1


@app.workflow(queue="orders")
async def fulfil(order: int) -> list[int]:
    assert_type(await charge(order), str)
    assert_type(await charge.options(id="once")(order), str)
    assert_type(await refund("receipt"), float)
    assert_type(await ship(order), bytes)
    assert_type(await approved.wait(timeout=3), bool)
    assert_type(await (await pack.enqueue("tea")).result(), int)
    assert_type(
        await gather([pack.call("tea")], return_exceptions=True),
        list[int | JobFailed | JobCancelled | JobNotFound],
    )
    await charge("seven")  # type: ignore[arg-type]
    await refund()  # type: ignore[call-arg]
    await sleep("1s")  # type: ignore[arg-type]
    return assert_type(await gather(pack.call(item) for item in "ab"), list[int])


async def main() -> None:
    job = assert_type(await fulfil.enqueue(7), Job[list[int]])
    assert_type(await approved.send(job, True), bool)
    await approved.send(fulfil.options(id="order-7").call(7), True)
    await approved.send(job, "yes")  # type: ignore[arg-type]
