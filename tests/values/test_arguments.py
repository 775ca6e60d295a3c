"""Signatures and values as applications have them: decorated, aliased, secret, sent by name."""

import functools
import math
import threading
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Annotated, Any, Literal
from uuid import UUID

import pytest
from pydantic import BaseModel, Discriminator, Field, SecretStr, Tag, model_validator

from asyncqueue import App, ConfigurationError, InvalidArguments, Worker
from asyncqueue.values.codec import Codec


@pytest.fixture
def app():
    return App("memory://")


async def run(app, job):
    await Worker(app, log_jobs=False).run(burst=True)
    return await job.result(0)


def with_session(function):
    @functools.wraps(function)
    async def wrapper(*args, **kwargs):
        return await function(*args, session=threading.Event(), **kwargs)

    return wrapper


async def test_a_decorator_may_supply_a_parameter_that_has_a_default(app):
    @app.task
    @with_session
    async def plain(n: int, session: threading.Event = None, m: int = 0) -> int:  # noqa: RUF013
        return session and n + m

    @app.task
    @with_session
    async def variadic(n: int, session: threading.Event | None = None, **more: int) -> int:
        return session and n + more["m"]

    for task in (plain, variadic):
        assert await run(app, await task.enqueue(1, m=2)) == 3
        with pytest.raises(
            InvalidArguments, match=r"'session' has a type .* leave it to its default"
        ):
            task.call(1, session=threading.Event())
        with pytest.raises(InvalidArguments, match="'session' has a type"):
            app.call(task.name, {"n": 1, "session": None})


@pytest.mark.parametrize("hint", [threading.Event, list[threading.Event]])
def test_without_a_default_the_error_says_to_give_one(app, hint):
    @app.task
    @with_session
    async def handler(n: int, session: hint): ...

    with pytest.raises(ConfigurationError, match=r"parameter 'session' .* give it a default"):
        handler.call(1)


class Login(BaseModel):
    token: SecretStr


class Partial(BaseModel):
    note: str = Field("", exclude=True)


@dataclass
class Wrapper:
    inner: Any


class Reading(BaseModel):
    value: float | None


LOGIN = Login(token=SecretStr("hunter2"))


@pytest.mark.parametrize("known", [True, False])
@pytest.mark.parametrize(
    "value",
    [
        LOGIN,
        LOGIN.token,
        {"deep": [Wrapper(LOGIN)]},
        Partial(note="lost"),
        Reading(value=math.nan),
        {1: "a", "1": "b"},
    ],
)
def test_a_call_by_name_refuses_what_json_would_change(app, known, value):
    if known:
        app.task(lambda value: None, name="t")
    with pytest.raises(InvalidArguments, match="argument 'value'") as refusal:
        app.call("t", {"value": value})
    assert "hunter2" not in str(refusal.value)


class Base(BaseModel):
    n: int


class Derived(Base):
    more: int


@pytest.mark.parametrize(
    ("hint", "value"),
    [(str, b"abc"), (Any, [b"abc"]), (Base, Derived(n=1, more=2)), (Wrapper, {"inner": b"abc"})],
)
def test_a_call_by_name_refuses_what_the_annotation_would_misread(app, hint, value):
    def handler(value: hint): ...

    app.task(handler, name="t")
    with pytest.raises(InvalidArguments, match="'value' would not reach the handler unchanged"):
        app.call("t", {"value": value})


async def test_a_call_by_name_still_takes_values_that_have_a_json_form(app):
    given = {"at": datetime(2026, 1, 1, tzinfo=UTC), "id": UUID(int=1), "data": b"\xff"}
    given["models"] = [Base(n=1)]

    @app.task(name="t")
    async def handler(at: datetime, id: UUID, data: bytes, models: list[Base]) -> bool:
        return [at, id, data, models] == list(given.values())

    assert await run(app, await app.enqueue("t", given))


class Swapped(BaseModel):
    id: int = Field(alias="_id")
    legacy: int = Field(alias="id")


class WritesOnly(BaseModel):
    n: int = Field(serialization_alias="N")


class OwnInit(BaseModel):
    n: int = Field(0, alias="N")

    def __init__(self, **values):
        super().__init__(**values)


class Inspects(BaseModel):
    n: int = Field(alias="N")

    @model_validator(mode="before")
    @classmethod
    def check(cls, values):
        return {"N": values["N"]}


class Cat(BaseModel):
    kind: Literal["cat"] = Field(alias="Kind")


class Pet(BaseModel):
    pet: Annotated[
        Annotated[Cat, Tag("cat")] | Annotated[Base, Tag("other")],
        Discriminator(lambda pet: pet.get("Kind") if isinstance(pet, dict) else pet.kind),
    ]


@pytest.mark.parametrize(
    "model",
    [Swapped(_id=1, id=2), WritesOnly(n=1), OwnInit(N=1), Inspects(N=1), Pet(pet=Cat(Kind="cat"))],
)
async def test_models_with_aliases_travel_on_both_routes(app, model):
    @app.task(name="echo")
    async def echo(value: type(model)) -> type(model):
        return value

    assert await run(app, await echo.enqueue(model)) == model
    assert await run(app, await app.enqueue("echo", {"value": model})) == model


def test_a_model_of_the_right_type_gets_advice_that_fits(app):
    def handler(login: Login): ...

    with pytest.raises(InvalidArguments, match="which a secret, an excluded or private field"):
        app.task(handler).call(LOGIN)


async def repeat(lock: threading.Event, data: "bytes", times: int = 1) -> bytes:
    return data * times


@dataclass
class Repeater:
    times: int

    async def __call__(self, data: "bytes") -> bytes:
        return data * self.times


@functools.lru_cache
def cached(data: "bytes") -> bytes:
    return data * 2


@pytest.mark.parametrize(
    "callable_",
    [
        functools.partial(repeat, threading.Event(), times=2),
        Repeater(2),
        functools.partial(Repeater(2)),
        Repeater(2).__call__,
        cached,
    ],
)
async def test_any_callable_with_a_signature_may_be_a_task(app, callable_):
    task = app.task(callable_)
    assert task.name.startswith(__name__)
    assert await run(app, await task.enqueue(b"\xff")) == b"\xff\xff"


def test_a_batch_handlers_codec_is_that_of_one_item():
    def embed(chunks: list[Base]) -> list[bytes | ValueError] | None: ...

    codec = Codec("embed", embed, batch=True)
    assert codec.decode_item(codec.encode((Base(n=1),), {})) == Base(n=1)
    assert [codec.decode_result(codec.encode_result(r)) for r in (b"\xff", None)] == [b"\xff", None]


def no_list(item: int): ...
def no_list_back(items: list[int]) -> int: ...
def two_arguments(items: list[int], size: int): ...


@pytest.mark.parametrize("handler", [no_list, no_list_back, two_arguments, lambda: None])
def test_a_batch_handler_of_another_shape_is_refused(handler):
    with pytest.raises(ConfigurationError, match="batch handler"):
        Codec("batch", handler, batch=True).check()
