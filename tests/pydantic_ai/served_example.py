"""examples/agent.py on a port, with a short lease and a model that talks when the test says so."""

import sys
from functools import partial

import pydantic_ai.models.test
import uvicorn
from pydantic_ai.models.function import DeltaToolCall, FunctionModel

import asyncqueue
from asyncqueue.api.app import state_of
from tests.support import Ledger, eventually

ANSWER = ["Your ", "<kettle> ", "is ", "refunded."]
ledger = Ledger()


async def talk(messages, info):
    if messages[-1].parts[-1].part_kind == "user-prompt":
        if len(messages) > 1:
            yield f"I remember {len(messages) - 1} messages."
        else:
            yield "Let me look."
            yield {1: DeltaToolCall("find_order", '{"number": 7}', tool_call_id="a")}
            yield {2: DeltaToolCall("refund", '{"order": 7}', tool_call_id="b")}
        return
    for count, word in enumerate(ANSWER):
        await eventually(lambda count=count: ledger.count("next word") >= count)
        yield word


async def note_step(name, call):
    ledger.append("step", name=name.removeprefix("support__").rpartition(":")[2])
    return await call()


if __name__ == "__main__":
    pydantic_ai.models.test.TestModel = lambda **_: FunctionModel(stream_function=talk)
    asyncqueue.Worker = partial(asyncqueue.Worker, lease=2)
    from examples import agent

    state_of(agent.app).workflows.step_middleware = note_step
    uvicorn.run(agent.api, host="127.0.0.1", port=int(sys.argv[1]))
