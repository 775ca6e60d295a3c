"""What may travel as an argument, for every kind of parameter."""

import math
import threading
from dataclasses import dataclass

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, Field, SecretStr

from asyncqueue import App, ConfigurationError, InvalidArguments, PayloadTooLarge, Worker
from asyncqueue.codec import Codec


class Order(BaseModel):
    total: int = Field(alias="orderTotal")


class RushOrder(Order):
    by: str


@dataclass
class Blob:
    data: bytes
    later: "Later | None" = None


@dataclass
class Later:
    size: float


@pytest.fixture
def app():
    return App("memory://", max_payload=1000)


async def run(app, job):
    await Worker(app).run(burst=True)
    return await job.result(0)


async def test_every_kind_of_parameter_arrives(app):
    @app.task
    async def every(a: int, /, b: int = 2, *rest: float, self: str = "", **more: bytes) -> str:
        return repr((a, b, rest, self, more))

    assert await run(app, await every.enqueue(1)) == "(1, 2, (), '', {})"
    job = await every.enqueue(1, 3, 4.5, self="s", extra=b"\xff")
    assert await run(app, job) == repr((1, 3, (4.5,), "s", {"extra": b"\xff"}))


async def test_dataclasses_forward_references_and_nan_make_the_trip(app):
    @app.task
    async def echo(blob: "Blob") -> "Blob":
        return blob

    back = await run(app, await echo.enqueue(Blob(b"\xff", Later(math.nan))))
    assert back.data == b"\xff"
    assert math.isnan(back.later.size)


async def test_a_model_with_aliases_works_typed_and_by_name(app):
    @app.task(name="total")
    async def total(order: Order) -> int:
        return order.total

    assert await run(app, await total.enqueue(Order(orderTotal=3))) == 3
    assert await run(app, await app.enqueue("total", {"order": {"orderTotal": 4}})) == 4


async def charge(order: Order, times: int = 1, key: SecretStr | None = None, note=None): ...


ORDER = Order(orderTotal=1)


@pytest.mark.parametrize(
    ("args", "kwargs", "message"),
    [
        ((), {}, "argument 'order' is missing"),
        ((ORDER, "abc"), {}, "argument 'times' must be a valid integer, got 'abc'"),
        ((ORDER, "2"), {}, "argument 'times' would not reach the handler unchanged"),
        ((ORDER,), {"tmes": 2}, "argument 'tmes' is not expected"),
        ((ORDER,), {"order": ORDER}, "multiple values for argument 'order'"),
        ((ORDER, 1, None, None, 5), {}, "too many positional arguments"),
        (({"total": "x"},), {}, "argument 'order.total' must be a valid integer"),
        ((RushOrder(orderTotal=1, by="noon"),), {}, "argument 'order' would not reach"),
        ((ORDER,), {"key": SecretStr("hunter2")}, "argument 'key' would not reach"),
        ((ORDER,), {"note": (1, 2)}, "argument 'note' would not reach"),
        ((ORDER,), {"note": object()}, "argument 'note' can't be encoded"),
        ((ORDER,), {"note": "\ud800"}, "argument 'note' can't be encoded"),
    ],
)
def test_arguments_that_do_not_fit_are_refused_by_name(app, args, kwargs, message):
    with pytest.raises(InvalidArguments, match=rf"^charge\(\): .*{message}"):
        app.task(name="charge")(charge).call(*args, **kwargs)


async def test_one_oversized_call_keeps_the_whole_batch_out(app):
    task = app.task(charge)
    with pytest.raises(PayloadTooLarge, match="over the limit of 1,000"):
        await app.enqueue_many([task.call(ORDER), task.call(ORDER, note="x" * 1000)])
    assert not any((await app.queue().counts()).values())


async def test_a_type_that_cannot_travel_stops_the_worker_from_starting(app):
    @app.task(name="wait")
    async def wait(event: threading.Event): ...

    with pytest.raises(ConfigurationError, match=r"wait\(\).*can't travel as JSON"):
        await Worker(app).start()


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=8,
)
ANYTHING = Codec("anything", lambda value: value)


@settings(derandomize=True, deadline=None, max_examples=150)
@given(JSON)
def test_any_json_value_comes_back_exactly(value):
    _, kwargs = ANYTHING.decode(ANYTHING.encode((value,), {}))
    assert repr(kwargs["value"]) == repr(value)
    assert repr(ANYTHING.decode_result(ANYTHING.encode_result(value))) == repr(value)
