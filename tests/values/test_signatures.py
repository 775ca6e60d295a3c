"""What may travel as an argument, for every kind of parameter."""

import asyncio
import math
import sys
import threading
from collections.abc import Coroutine
from dataclasses import dataclass
from datetime import datetime
from functools import reduce
from typing import Annotated, Any, NoReturn, NotRequired, Required, TypedDict, Unpack
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, Field, SecretStr

from asyncqueue import (
    App,
    ConfigurationError,
    Fail,
    InvalidArguments,
    JobFailed,
    PayloadTooLarge,
    Worker,
)
from asyncqueue.values.codec import Codec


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
        ((ORDER, "abc"), {}, "argument 'times' must be a valid integer, got a str"),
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


NEW_YORK = ZoneInfo("America/New_York")


class Visit(BaseModel):
    at: datetime


@pytest.mark.parametrize("fold", [0, 1])
async def test_a_time_in_the_hour_that_the_clocks_repeat_makes_the_trip(app, fold):
    moment = datetime(2026, 11, 1, 1, 30, tzinfo=NEW_YORK, fold=fold)

    @app.task
    async def book(visit: Visit, taken: set[datetime], seats: dict[datetime, int]) -> datetime:
        assert {at.timestamp() for at in [visit.at, *taken, *seats]} == {moment.timestamp()}
        return moment

    back = await run(app, await book.enqueue(Visit(at=moment), {moment}, {moment: 1}))
    assert back.isoformat() == moment.isoformat()


def test_a_time_whose_offset_would_be_rounded_is_refused(app):
    with pytest.raises(InvalidArguments, match="would not reach"):
        app.task(name="t")(meet).call(datetime(1800, 1, 1, tzinfo=NEW_YORK))


async def meet(at: datetime): ...


async def test_a_default_inside_an_annotation_applies(app):
    @app.task
    async def page(number: int, size: Annotated[int, Field(default=20, gt=0)] = 20) -> int:
        return number * size

    assert await run(app, await page.enqueue(2)) == 40


class Style(TypedDict, total=False):
    font: Required[bytes]
    size: float
    since: "NotRequired[datetime]"


async def test_unpacked_annotations_type_each_variadic_argument(app):
    @app.task
    async def draw(*point: *tuple[int, bytes], **style: Unpack[Style]) -> str:
        return repr((point, style))

    job = await draw.enqueue(1, b"\xff", font=b"\xfe")
    assert await run(app, job) == repr(((1, b"\xff"), {"font": b"\xfe"}))
    with pytest.raises(InvalidArguments, match="'font' is missing"):
        draw.call(1, b"")
    with pytest.raises(InvalidArguments, match="'colour' is not expected"):
        draw.call(1, b"", font=b"", colour=1)


async def test_a_handler_may_never_return_or_return_a_coroutine(app):
    @app.task
    async def refuse() -> NoReturn:
        raise Fail("no")

    @app.task
    def later(data: bytes) -> Coroutine[Any, Any, bytes]:
        return asyncio.sleep(0, data)

    assert await run(app, await later.enqueue(b"\xff")) == b"\xff"
    with pytest.raises(JobFailed, match="Fail: no"):
        await run(app, await refuse.enqueue())


@pytest.mark.parametrize("kind", ["deep", "long"])
def test_a_value_past_the_json_readers_limits_is_refused_by_name(kind):
    note = 10**5000 if kind == "long" else reduce(lambda inner, _: [inner], range(220), [])
    with pytest.raises(InvalidArguments, match="argument 'note' can't be encoded"):
        App("memory://").task(charge).call(ORDER, note=note)


@pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are evaluated at once")
async def test_an_unquoted_annotation_may_name_a_later_class(app):
    @app.cron("@daily")
    async def measure(box: Box | None = None) -> Box:  # noqa: F821
        return box

    @dataclass
    class Box:
        size: int

    assert await run(app, await measure.enqueue(Box(1))) == Box(1)


@pytest.mark.skipif(sys.version_info >= (3, 12), reason="pydantic reads typing.TypedDict")
def test_a_typed_dict_that_pydantic_cannot_read_is_refused_with_the_remedy(app):
    @app.task
    async def paint(style: Style): ...

    with pytest.raises(ConfigurationError, match="import TypedDict from typing_extensions"):
        paint.call({"font": b""})
