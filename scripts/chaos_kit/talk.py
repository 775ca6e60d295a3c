"""Jobs that write to a stream, and readers that follow it as the manual says."""

import asyncio
from contextlib import suppress

from asyncqueue import StoreUnavailable, Stream, current_job
from scripts.chaos_kit import records
from scripts.chaos_kit.workload import KEEP, app, note_start

GARBLED = "streams that a reader got with an item lost, doubled or out of order"
_WORDS = 20

words = Stream[str]("words")


@app.task(name="talk", queue="b", keep=KEEP)
async def talk(fails: int) -> str:
    retries = current_job().attempt <= fails
    token = note_start(retries=retries)
    for number, word in enumerate(words_of(token)):
        if retries and number == _WORDS // 2:
            raise ConnectionError("a planned failure")
        await words.write(word)
        await asyncio.sleep(0.05 * (number % 3))
    return token


def words_of(token):
    return [f"{token} {number}" for number in range(_WORDS)]


async def listen(job):
    text, cursor = [], None
    while True:
        with suppress(StoreUnavailable):
            async for event in words.read(job, after=cursor):
                if isinstance(event, Stream.Rewind):
                    del text[event.keep :]
                else:
                    text.append(event.value)
                cursor = event.cursor
            records.write(records.Heard(job.id, text))
            return


def check(found, ends):
    for heard in found[records.Heard]:
        end = ends.get(heard.job)
        if end and end.state == "completed" and heard.text != words_of(end.result):
            yield GARBLED, f"{heard}, of {end}"
