"""A document pipeline as a workflow: upload, extract, index the parts, approve, publish.

    python examples/ingest.py README.md

It runs its own worker, and asks for your approval on standard input. Stop it with Ctrl-C at any
point and run it again with the same file: it carries on from where it was.
"""

import asyncio
import hashlib
import sys
from collections import Counter
from datetime import timedelta
from pathlib import Path

from pydantic import BaseModel

from asyncqueue import App, Worker
from asyncqueue.workflows import Signal, gather, step

LIBRARY = Path("library")

app = App(prefix="ingest")


class Decision(BaseModel):
    publish: bool


reviewed = Signal[Decision]("reviewed")


@step
def upload(source: Path, name: str) -> Path:
    LIBRARY.mkdir(exist_ok=True)
    stored = LIBRARY / f"{name}.upload"
    stored.write_bytes(source.read_bytes())
    return stored


# A parser of untrusted files may crash, hang or leak, so it gets a process that can be killed.
@app.task(isolate=True, timeout=60, max_memory="1GB")
def extract(stored: Path) -> list[str]:
    text = stored.read_text(encoding="utf-8-sig", errors="replace")
    return [paragraph for paragraph in text.split("\n\n") if paragraph.strip()]


@app.task(queue="index")
async def index(paragraph: str) -> dict[str, int]:
    return Counter(word for word in paragraph.lower().split() if word.isalpha())


@step
def publish(name: str, keywords: list[str]) -> Path:
    published = LIBRARY / f"{name}.keywords"
    published.write_text("\n".join(keywords), encoding="utf-8")
    return published


@step
def discard(stored: Path) -> None:
    stored.unlink(missing_ok=True)


@app.workflow
async def ingest(source: Path, name: str) -> Path | None:
    stored = await upload(source, name)
    paragraphs = await (await extract.enqueue(stored)).result()
    words: Counter[str] = Counter()
    for counts in await gather(map(index.call, paragraphs), limit=50):
        words.update(counts)
    try:
        decision = await reviewed.wait(timeout=timedelta(days=3))
    except TimeoutError:
        decision = Decision(publish=False)
    if not decision.publish:
        await discard(stored)
        return None
    return await publish(name, [word for word, _ in words.most_common(10)])


async def main(source: Path) -> None:
    name = hashlib.sha256(source.read_bytes()).hexdigest()[:12]
    job = await ingest.options(id=name).enqueue(source.absolute(), name)
    async with Worker(app, log_jobs=False):
        async for info in job.watch():
            if info.waiting_for and info.waiting_for.kind == "signal":
                break
    if not info.finished:
        # No worker is running now, and the workflow could wait like this for days.
        answer = input("Publish? [y/N] ")
        await reviewed.send(job, Decision(publish=answer.strip().lower() in ("y", "yes")))
    async with Worker(app, log_jobs=False):
        published = await job.result()
    for each in await job.steps():
        print(each.number, each.kind, each.name, each.state)
    print(f"published {published}" if published else "discarded")


if __name__ == "__main__":
    if len(sys.argv) != 2 or not Path(sys.argv[1]).is_file():
        sys.exit("usage: python examples/ingest.py FILE")
    asyncio.run(main(Path(sys.argv[1])))
