"""A chat with an agent, whose answers outlast a crash, a deploy and a lost connection.

    pip install ".[pydantic-ai]" fastapi uvicorn
    uvicorn examples.agent:api --timeout-graceful-shutdown 1

Open http://localhost:8000, and kill the server at will. It keeps its chats in ./asyncqueue.db,
and talks to pydantic-ai's test model. For a real one, install its provider's extra, and set its key
and MODEL, such as MODEL=anthropic:claude-sonnet-4-5.

There is no login: whoever has a chat's address can read it, and approve its refunds.
"""

import os
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Annotated, Literal

from fastapi import Body, Depends, FastAPI, Header, HTTPException
from fastapi.responses import FileResponse
from fastapi.sse import EventSourceResponse, ServerSentEvent
from pydantic import BaseModel, Field
from pydantic_ai import Agent, DeferredToolRequests, DeferredToolResults, RunContext
from pydantic_ai.capabilities import HandleDeferredToolCalls
from pydantic_ai.messages import ModelMessagesTypeAdapter
from pydantic_ai.models.test import TestModel

from asyncqueue import App, InvalidCursor, Job, JobNotFound, Stream, Worker, current_job
from asyncqueue.pydantic_ai import AsyncQueueDurability
from asyncqueue.workflows import Signal, restart

IDLE = 7 * 86_400
"""Seconds without a message, after which a chat ends."""


class Note(BaseModel):
    """What a chat shows between the pieces of the model's text."""

    kind: Literal["user", "question", "decision"]
    text: str
    call: str | None = None


class Decision(BaseModel):
    call: str = Field(max_length=200)
    approved: bool


app = App()
said = Signal[str]("said")
decided = Signal[Decision]("decided")
# One stream, so that its items have one order and a reader needs one cursor.
model_text = Stream[str]("transcript")
transcript = Stream[str | Note]("transcript")


async def ask_user(ctx: RunContext[None], requests: DeferredToolRequests) -> DeferredToolResults:
    """This is the workflow's own code, so the chat holds no worker while it waits."""
    results = DeferredToolResults()
    for call in requests.approvals:
        id, question = call.tool_call_id, f"Run {call.tool_name} with {call.args_as_json_str()}?"
        await transcript.write(Note(kind="question", text=question, call=id))
        while (decision := await decided.wait()).call != id:
            pass  # a late click must not approve another call
        results.approvals[id] = decision.approved
        verdict = "Approved." if decision.approved else "Denied."
        await transcript.write(Note(kind="decision", text=verdict, call=id))
    return results


agent = Agent(
    os.environ.get("MODEL") or TestModel(custom_output_text="This is a test model's answer."),
    name="support",
    instructions="You answer a shop's customers about their orders.",
    capabilities=[HandleDeferredToolCalls(ask_user), AsyncQueueDurability(stream=model_text)],
)


@agent.tool_plain
async def find_order(number: int) -> str:
    """Describe an order."""
    return f"Order {number}: one kettle, 25 euros, delivered."


@agent.tool_plain(requires_approval=True)
async def refund(order: int) -> str:
    """Refund an order."""
    # Give a payment provider this key, which is the same if a crash makes the call run again.
    return f"Order {order} is refunded, with reference {current_job().step_key}."


@app.workflow(name="chat", keep=IDLE)
async def chat(messages: str = "[]") -> None:
    try:
        prompt = await said.wait(IDLE)
    except TimeoutError:
        return
    await transcript.write(Note(kind="user", text=prompt))
    history = ModelMessagesTypeAdapter.validate_json(messages)
    result = await agent.run(prompt, message_history=history)
    await restart(result.all_messages_json().decode())  # so that no replay is longer than one turn


api = FastAPI(lifespan=Worker(app).lifespan)


async def find_chat(id: str) -> Job[None]:
    try:
        await (job := chat.job(id)).info()
    except (JobNotFound, ValueError):
        raise HTTPException(404, "there is no such chat") from None
    return job


Chat = Annotated[Job[None], Depends(find_chat)]


@api.get("/")
async def page() -> FileResponse:
    return FileResponse(Path(__file__).with_suffix(".html"))


@api.post("/chats")
async def begin() -> str:
    return (await chat.enqueue()).id


@api.post("/chats/{id}/messages", status_code=202)
async def say(job: Chat, text: Annotated[str, Body(embed=True, max_length=10_000)]) -> None:
    if not await said.send(job, text):
        raise HTTPException(409, "this chat has ended")


@api.post("/chats/{id}/decisions", status_code=202)
async def decide(job: Chat, decision: Decision) -> None:
    await decided.send(job, decision)


@api.post("/chats/{id}/cancel", status_code=202)
async def cancel(job: Chat) -> None:
    await job.cancel()


@api.get("/chats/{id}/events", response_class=EventSourceResponse)
async def events(
    job: Chat, last_event_id: Annotated[str | None, Header()] = None
) -> AsyncIterator[ServerSentEvent]:
    """A browser that loses its connection comes back with the id of the last event that it had."""
    yield ServerSentEvent(retry=500)
    try:
        async for event in transcript.read(job, after=last_event_id):
            if isinstance(event, Stream.Rewind):
                yield ServerSentEvent(event="rewind", data=event.keep, id=event.cursor)
            else:
                yield ServerSentEvent(data=event.value, id=event.cursor)
    except InvalidCursor:
        yield ServerSentEvent(
            event="rewind", data=0, id=""
        )  # the browser then reads from the start
    else:
        yield ServerSentEvent(event="end", data=(await job.info()).state)
