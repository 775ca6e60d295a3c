"""A handler gets what a direct call would have got, or the enqueue is refused."""

import dataclasses
import itertools
import pickle
import random
import subprocess
import sys
import tracemalloc
from collections import Counter, OrderedDict, defaultdict, deque
from datetime import UTC, date, datetime, time, timedelta, timezone, tzinfo
from decimal import Decimal
from enum import Enum, IntEnum, StrEnum
from typing import Annotated, Any, NamedTuple
from uuid import UUID, uuid4
from zoneinfo import ZoneInfo

import pydantic
import pytest
from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    create_model,
    field_validator,
    model_validator,
)
from typing_extensions import TypedDict

from asyncqueue import App, InvalidArguments, InvalidResult, PayloadTooLarge, Worker
from asyncqueue.values.codec import Codec
from asyncqueue.values.data import encode_data
from asyncqueue.values.sets import with_stable_sets
from asyncqueue.workflows import Signal, step
from tests.support.jobs import WAIT

PARIS = ZoneInfo("Europe/Paris")
EVE_OF_SUMMER_TIME = datetime(2026, 3, 28, 9, tzinfo=PARIS)


class Patch(BaseModel):
    name: str | None = None
    email: str | None = None


def codec_for(hint):
    def handler(value: hint) -> hint: ...

    return Codec("handler", handler)


def trip(hint, value):
    codec = codec_for(hint)
    return codec.decode(codec.encode((value,), {}))[1]["value"]


async def test_unset_fields_and_zones_reach_a_handler_and_come_back(app):
    @app.task(name="plan")
    async def plan(patch: Patch, at: datetime) -> tuple[Patch, datetime]:
        assert patch.model_dump(exclude_unset=True) == {"name": "Ann"}
        return patch, at + timedelta(days=1)

    arguments = {"patch": Patch(name="Ann"), "at": EVE_OF_SUMMER_TIME}
    jobs = [await plan.enqueue(**arguments), await app.enqueue("plan", arguments)]
    async with Worker(app):
        for job in jobs:
            patch, at = await job.result(WAIT)
            assert (patch.model_fields_set, at.tzinfo) == ({"name"}, PARIS)
            assert at.isoformat() == "2026-03-29T09:00:00+02:00"
            assert (await job.info()).arguments == {
                "patch": {"name": "Ann", "email": None},
                "at": "2026-03-28T09:00:00+01:00",
            }


@pytest.mark.stores("memory")
async def test_they_also_pass_through_steps_signals_children_and_batches(app):
    moved = Signal[tuple[Patch, datetime]]("moved")

    @step
    def echo(pair: tuple[Patch, datetime]) -> tuple[Patch, datetime]:
        return pair

    @app.batch(size=2)
    async def many(pairs: list[tuple[Patch, datetime]]) -> list[tuple[Patch, datetime]]:
        return pairs

    @app.workflow
    async def flow() -> tuple[Patch, datetime]:
        child = await many.enqueue(await echo(await moved.wait()))
        return await child.result()

    job = await flow.enqueue()
    await moved.send(job, (Patch(name="Ann"), EVE_OF_SUMMER_TIME))
    async with Worker(app):
        patch, at = await job.result(WAIT)
    assert (patch.model_fields_set, at.tzinfo) == ({"name"}, PARIS)


def test_json_without_details_still_loads():
    payload = b'{"value":[{"name":"Ann","email":null},"2026-03-28T09:00:00+01:00"]}'
    _, kwargs = codec_for(tuple[Patch, datetime]).decode(payload)
    assert kwargs == {"value": (Patch(name="Ann"), EVE_OF_SUMMER_TIME)}


@pytest.mark.parametrize(
    ("hint", "value", "payload"),
    [
        (Any, {"a": [1, None]}, b'{"value":{"a":[1,null]}}'),
        (Patch, Patch(name="A", email="B"), b'{"value":{"name":"A","email":"B"}}'),
        (datetime, datetime(2026, 1, 1, tzinfo=UTC), b'{"value":"2026-01-01T00:00:00Z"}'),
    ],
)
def test_a_value_that_json_carries_whole_is_stored_as_json_alone(hint, value, payload):
    assert codec_for(hint).encode((value,), {}) == payload


def test_details_that_a_deploy_has_made_pointless_are_passed_over():
    payload = codec_for(tuple[Patch, datetime]).encode(((Patch(), EVE_OF_SUMMER_TIME),), {})
    assert codec_for(Any).decode(payload)[1]["value"] == [
        {"name": None, "email": None},
        "2026-03-28T09:00:00+01:00",
    ]


@pytest.mark.parametrize(
    "details", [b"{", b"[]", b'{"in":{"value":{"zone":"Mars/Olympus"}}}', b'{"in":{"value":3}}']
)
def test_damaged_details_fail_the_job_as_bad_arguments(details):
    with pytest.raises(InvalidArguments, match="can't be loaded"):
        codec_for(datetime).decode(b'{"value":"2026-03-28T09:00:00+01:00"}\x1e' + details)


class Sloppy(BaseModel):
    size: int = None
    colour: str = None


class OneOf(BaseModel):
    email: str | None = None
    phone: str | None = None

    @model_validator(mode="after")
    def only_one(self):
        assert len(self.model_fields_set) == 1
        return self


@pytest.mark.parametrize("model", [Sloppy(size=1), OneOf(email=None)])
def test_a_model_that_refuses_its_own_defaults_travels_without_them(model):
    assert seen(trip(type(model), model)) == seen(model)


def test_a_field_that_a_factory_filled_is_never_left_for_the_worker_to_make_again():
    class Dated(Sloppy):
        day: date = Field(default_factory=date.today)

    with pytest.raises(InvalidArguments, match=r"value\.size"):
        trip(Dated, Dated())


def test_a_zone_that_cannot_be_stored_is_refused_with_the_way_out():
    class Seasonal(tzinfo):
        def utcoffset(self, moment):
            return moment and timedelta(hours=1 + (3 < moment.month < 11))

    with pytest.raises(InvalidArguments, match=r"'value' .* astimezone\(ZoneInfo"):
        trip(datetime, datetime(2026, 1, 1, tzinfo=Seasonal()))


def test_a_validator_that_converts_the_zone_keeps_the_last_word():
    in_utc = Annotated[datetime, AfterValidator(lambda at: at.astimezone(UTC))]
    assert trip(in_utc, EVE_OF_SUMMER_TIME).tzinfo is UTC


def test_a_lost_field_is_noticed_though_the_class_does_not_compare_it():
    class Entity(BaseModel):
        id: int
        note: str = Field("", exclude=True)

        def __eq__(self, other):
            return self.id == other.id

    with pytest.raises(InvalidArguments, match="would not reach"):
        trip(Entity, Entity(id=1, note="lost"))


def test_a_model_given_as_a_dict_by_name_keeps_its_zone_under_an_alias():
    class Meeting(BaseModel):
        starts_at: datetime = Field(alias="startsAt")

    payload = encode_data("handler", {"value": {"startsAt": EVE_OF_SUMMER_TIME}})
    assert codec_for(Meeting).decode(payload)[1]["value"].starts_at.tzinfo == PARIS


@pytest.mark.parametrize(("hint", "kind"), [(set[datetime], list), (list[datetime], set)])
def test_zones_given_by_name_in_another_kind_of_collection_are_refused(hint, kind):
    given = {"value": kind([EVE_OF_SUMMER_TIME])}
    with pytest.raises(InvalidArguments, match="pass the annotated type"):
        codec_for(hint).validate(encode_data("handler", given), given)


def test_defaults_can_be_filled_in_for_a_selector():
    def handler(n: int, channel: str = "email", day: date = date(2026, 1, 2), odd=object()): ...

    codec = Codec("handler", handler)
    assert codec.with_defaults(b'{"n":1}') == {"n": 1, "channel": "email", "day": "2026-01-02"}
    assert codec.with_defaults(b"{}") is None


# Generated types and values.


class Colour(Enum):
    RED = "red"


class Status(StrEnum):
    PAID = "paid"


class Level(IntEnum):
    HIGH = 2


ZONES = [
    *(None, UTC, timezone(timedelta(hours=-3.5)), timezone(timedelta(hours=1), "CET")),
    *map(ZoneInfo, ["UTC", "Europe/Paris", "Europe/Berlin", "Australia/Lord_Howe"]),
]
# Among them are an hour that Paris skips, and one that it repeats.
MOMENTS = [*map(datetime.fromisoformat, ["2026-03-28T09", "2026-03-29T02:30", "2026-10-25T02:30"])]
UNTYPED = [1, 1.5, "a", None, [1, {"a": []}], Status.PAID, [Level.HIGH], Counter("aab")]
REFUSED_UNTYPED = [(1, 2), {1}, {1: 2}, Colour.RED, EVE_OF_SUMMER_TIME, Patch(), Decimal(1)]


class Generator:
    """Each method gives a type, and a function that makes values of it."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.may_be_refused = False

    def leaf(self):
        pick = self.random.choice

        def moment():
            return pick(MOMENTS).replace(tzinfo=pick(ZONES), fold=pick([0, 1]))

        samples = {
            int: [0, -1, 2**70],
            float: [0.1, -0.0, 1e300],
            str: ["", "é\x1e\0", "2026-01-01"],
            bytes: [b"", b"abc"],
            bool: [True, False],
            Decimal: [Decimal("1.10"), Decimal("1E+3")],
            UUID: [UUID(int=7)],
            date: [date(2026, 2, 28)],
            timedelta: [timedelta(days=-1, microseconds=1)],
            time: [time(9), time(9, tzinfo=PARIS), time(9, fold=1, tzinfo=UTC)],
            Colour: [Colour.RED],
            Status: [Status.PAID],
        }
        if self.random.random() < 0.4:
            return datetime, moment
        hint = pick(list(samples))
        return hint, lambda: pick(samples[hint])

    def untyped(self):
        def make():
            if self.random.random() < 0.1:
                self.may_be_refused = True
                return self.random.choice(REFUSED_UNTYPED)
            return self.random.choice(UNTYPED)

        return Any, make

    def hashable(self, depth):
        if depth and self.random.random() < 0.5:
            hint, make = self.hashable(depth - 1)
            return self.random.choice(
                [
                    (frozenset[hint], lambda: frozenset(self.some(make))),
                    (tuple[hint, ...], lambda: tuple(self.some(make))),
                    self.model({"a": (hint, make), "b": self.leaf()}, frozen=True),
                ]
            )
        return self.leaf()

    def model(self, fields, frozen=False):
        declared, keys, optional = {}, {}, set()
        for name, (hint, make) in fields.items():
            keys[name] = self.random.choice([name, name.upper()])
            default = self.random.choice([{}, {"default": make()}, {"default_factory": make}])
            declared[name] = hint, Field(alias=keys[name], **default)
            optional |= {name} if default else set()
        if not frozen:
            declared["id"] = UUID, Field(default_factory=uuid4)
        model = create_model("Model", __config__=ConfigDict(frozen=frozen), **declared)

        def build():
            given = [n for n in fields if n not in optional or self.random.random() < 0.5]
            return model(**{keys[name]: fields[name][1]() for name in given})

        return model, build

    def record(self, depth):
        fields = {name: self.any(depth) for name in "ab"}
        hints = {name: hint for name, (hint, _) in fields.items()}
        kind = self.random.choice(
            [
                dataclasses.make_dataclass("Data", hints.items(), frozen=True),
                NamedTuple("Named", hints.items()),
                TypedDict("Typed", hints),
                None,
                None,
            ]
        )
        if kind is None:
            return self.model(fields)
        return kind, lambda: kind(**{name: make() for name, (_, make) in fields.items()})

    def any(self, depth):
        if depth == 0:
            return self.untyped() if self.random.random() < 0.15 else self.leaf()
        choice = self.random.randrange(10)
        if choice < 3:
            return self.record(depth - 1)
        if choice == 3:
            hint, make = self.hashable(depth - 1)
            return set[hint], lambda: set(self.some(make))
        hint, make = self.any(self.random.randrange(depth))
        if choice < 6:
            keys = [(str, "ab"), (int, [1, 2]), (Status, [*Status])]
            key, names = self.random.choice([*keys, (datetime, [EVE_OF_SUMMER_TIME])])
            kind = self.random.choice([dict, OrderedDict, lambda items: defaultdict(list, items)])
            return dict[key, hint], lambda: kind({name: make() for name in names})
        return [
            (list[hint], lambda: self.some(make)),
            (tuple[hint, int], lambda: (make(), 1)),
            (deque[hint], lambda: deque(self.some(make), self.random.choice([None, 5]))),
            (hint | None, lambda: self.random.choice([None, make()])),
        ][choice - 6]

    def some(self, make):
        return [make() for _ in range(self.random.randrange(4))]


def seen(value):
    """All that a handler can tell about a value, as data that compares exactly."""
    if isinstance(value, datetime | time):
        later = isinstance(value, datetime) and (value + timedelta(days=200)).isoformat()
        zone = getattr(value.tzinfo, "key", None)
        return [type(value), value.isoformat(), value.fold, value.tzname(), zone, later]
    if isinstance(value, BaseModel):
        return [type(value), sorted(value.model_fields_set), seen(dict(value))]
    if dataclasses.is_dataclass(value):
        return [type(value), seen(vars(value))]
    if isinstance(value, dict):
        return [type(value), getattr(value, "default_factory", None), seen(list(value.items()))]
    if isinstance(value, set | frozenset):
        return [type(value), sorted(map(seen, value), key=repr)]
    if isinstance(value, list | tuple | deque):
        return [type(value), getattr(value, "maxlen", None), list(map(seen, value))]
    return [type(value), repr(value)]


async def test_generated_values_arrive_as_in_a_direct_call_or_are_refused_at_the_enqueue():
    app, arrived, sent = App("memory://"), {}, {}
    for seed in range(250):
        generator = Generator(seed)
        hint, make = generator.any(3)

        async def echo(case: str, value: hint) -> hint:
            arrived[case] = seen(value)
            return value

        task = app.task(echo, name=str(seed))
        for case in (f"{seed}a", f"{seed}b"):
            value = make()
            try:
                sent[case] = seen(value), await task.enqueue(case, value)
            except InvalidArguments as refusal:
                # pydantic 2.12 can't encode a deque in a named tuple, and 2.14 can.
                is_known = pydantic.VERSION < "2.14" and "deque" in str(refusal)
                assert generator.may_be_refused or is_known, f"{case}: {refusal}"
    await Worker(app, log_jobs=False).run(burst=True)
    assert 450 < len(sent) < 500
    for case, (expected, job) in sent.items():
        assert seen(await job.result(0)) == arrived[case] == expected, case


@pytest.mark.parametrize(
    ("hint", "value"),
    [
        (list[int], [1, "2"]),
        (dict[str, int], {"a": None}),
        (list[list[int]], [["1"]]),
        (int | None, "1"),
        (dict[str, Any], {1: 2}),
        (list[Any], [(1, 2)]),
    ],
)
def test_a_simple_annotation_is_checked_like_any_other(hint, value):
    with pytest.raises(InvalidArguments):
        trip(hint, value)
    with pytest.raises(InvalidResult):
        codec_for(hint).encode_result(value)


# Sizes.


def doubling(depth):
    nested = [1]
    for _ in range(depth):
        nested = [nested, nested]
    return nested


class Box(BaseModel):
    inside: Any


@pytest.mark.parametrize(
    ("hint", "make"),
    [
        (list[dict[str, int]], lambda: [{"key": n} for n in range(300_000)]),
        (Any, lambda: doubling(33)),
        (int, lambda: doubling(33)),
        (Box, lambda: Box(inside=doubling(33))),
        (list[str], lambda: ["x" * 100_000] * 100_000),
    ],
)
def test_a_value_far_over_the_limit_is_refused_in_little_memory(hint, make):
    codec, value, limit = codec_for(hint), make(), 1_000_000
    codec.check()
    tracemalloc.start()
    try:
        with pytest.raises(PayloadTooLarge, match="over the limit of 1,000,000"):
            codec.encode((value,), {}, limit)
        with pytest.raises(PayloadTooLarge):
            encode_data("handler", {"value": value}, limit)
        with pytest.raises(InvalidResult, match="over the limit"):
            codec.encode_result(value, limit)
        assert tracemalloc.get_traced_memory()[1] < 2 * limit
    finally:
        tracemalloc.stop()


def test_an_endless_iterator_is_refused():
    with pytest.raises(InvalidArguments, match=r"'value' .* make a list"):
        trip(Any, itertools.count())


# Privacy.

SECRET = "hunter2"


class Cat(BaseModel):
    kind: Annotated[str, Field(pattern="^cat$")]


class Account(BaseModel):
    pin: str = ""

    @field_validator("pin")
    @classmethod
    def numeric(cls, pin):
        return str(int(pin))


@pytest.mark.parametrize(
    ("hint", "value", "says"),
    [
        (int, SECRET, "argument 'value' must be a valid integer, got a str"),
        (int | list[int], SECRET, "argument 'value' must be"),
        (UUID, SECRET, "must be a valid UUID, got"),
        (ZoneInfo, SECRET, "invalid timezone"),
        (Any, [(SECRET,)], "a tuple would arrive as a list"),
        (Any, {"a": SECRET + "\ud800"}, "can't be encoded"),
        (dict[str, int], {SECRET: "x"}, "argument 'value.*' must be"),
        (dict[int, int], {SECRET: 1}, "argument 'value.*' must be"),
        (list[Cat], [{"kind": SECRET}], "argument 'value.0.kind'"),
        (Account, {"pin": SECRET}, "invalid literal for int() with base 10: '...'"),
    ],
)
def test_a_refusal_gives_the_name_and_the_type_but_not_the_value(hint, value, says):
    with pytest.raises(InvalidArguments) as refusal:
        trip(hint, value)
    with pytest.raises(InvalidResult) as bad_result:
        codec_for(hint).encode_result(value)
    assert says in str(refusal.value)
    assert SECRET not in f"{refusal.value} {bad_result.value}"


# The order of sets.

PRINT_SETS = """
from asyncqueue.values.sets import with_stable_sets
tags, = with_stable_sets({"a": [{"pear", "fig", "kiwi", "plum", 3, None}]})["a"]
print(list(tags), list(tags - {"fig"} | {"lime"}), tags, tags.pop())
"""


def test_a_stable_set_has_one_order_under_any_hash_seed():
    outputs = {
        subprocess.check_output([sys.executable, "-c", PRINT_SETS], env={"PYTHONHASHSEED": seed})
        for seed in "12"
    }
    assert len(outputs) == 1
    assert outputs.pop().startswith(b"[3, 'fig', 'kiwi', 'pear', 'plum', None]")


def test_a_stable_set_travels_as_a_set():
    tags = with_stable_sets({"b", "a"})
    assert codec_for(set[str]).encode((tags,), {}) == b'{"value":["a","b"]}'
    assert pickle.loads(pickle.dumps(tags)) == {"a", "b"}
