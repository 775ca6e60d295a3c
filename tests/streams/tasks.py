"""Isolated tasks, which a child process imports."""

import os

from asyncqueue import App, Retry, Stream, current_job

app = App("memory://")
tokens = Stream[str]("tokens")


@app.task(isolate=True, retry=Retry(attempts=2, base=0))
def dies_once(then: str) -> None:
    if current_job().attempt == 1:
        tokens.write_sync("lost")
        tokens.flush_sync()
        os._exit(1)
    for each in then:
        tokens.write_sync(each)


@app.task(isolate=True)
async def awaits(text: str) -> None:
    for each in text:
        await tokens.write(each)
