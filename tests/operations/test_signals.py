"""A typed signal, sent by a process that knows its type only from the workflow's history."""

from datetime import datetime
from typing import Literal

import pytest
from pydantic import BaseModel, Field, create_model

from asyncqueue import App, InvalidArguments
from asyncqueue.operations import signals
from asyncqueue.operations.workflows import read_workflow
from asyncqueue.workflows import Signal
from tests.support.jobs import drain


class Part(BaseModel):
    size: int = Field(gt=0)
    parts: list["Part"] = []


class Renamed(BaseModel):
    user_id: int = Field(alias="userId")


@pytest.mark.parametrize(
    ("kind", "shape", "right", "wrong"),
    [
        (Literal["yes", "no"], '"yes" | "no"', '"no"', '"maybe"'),
        (int | None, "integer | null", "null", "1.5"),
        (list[str], "[string, ...]", '["a"]', "[1]"),
        (datetime, "date-time", '"2030-01-31T09:00:00Z"', '"tomorrow"'),
        (Part, '{"size": integer, "parts"?: [{', '{"size": 1}', '{"size": 1, "parts": [{}]}'),
        (Renamed, '{"userId": integer}', '{"userId": 1}', "{}"),
    ],
)
async def test_what_is_accepted_is_what_the_workflow_takes(kind, shape, right, wrong, monkeypatch):
    monkeypatch.setattr(signals, "declared", lambda name, awaited: None)
    app = App("memory://")

    @app.workflow(name="flow")
    async def flow() -> None:
        await Signal[kind]("go").wait()

    job = await flow.enqueue()
    await drain(app)
    info = await job.info()
    awaited = signals.find_awaited(await read_workflow(app, info), "go")
    assert signals.shape(awaited.schema).startswith(shape)
    with pytest.raises(InvalidArguments, match="'go' was not sent"):
        await signals.send_typed(app, info, "go", wrong, awaited, None)
    assert await signals.send_typed(app, info, "go", right, awaited, None)
    await drain(app)
    assert (await job.info()).state == "completed"


@pytest.mark.parametrize("fields", [{}, {"reason": (str, ...)}], ids=["fewer", "other"])
async def test_another_type_of_the_same_name_neither_refuses_nor_changes_a_value(fields):
    app, name = App("memory://"), f"decided {len(fields)}"
    other = Signal[create_model("Decision", ok=(bool, ...), **fields)](name)
    own = create_model("Decision", ok=(bool, ...), note=(str, ""))

    @app.workflow(name="flow")
    async def flow() -> str:
        return (await Signal[own](name).wait()).note

    job = await flow.enqueue()
    await drain(app)
    info = await job.info()
    awaited = signals.find_awaited(await read_workflow(app, info), name)
    assert signals.declared(name, awaited) is not other
    assert await signals.send_typed(app, info, name, '{"ok": true, "note": "hi"}', awaited, None)
    await drain(app)
    assert await job.result(0) == "hi"
