"""A job's streams on its page."""

import pytest

from asyncqueue import Retry, Stream, current_job
from asyncqueue.dashboard import create_dashboard
from tests.dashboard.helpers import anyone, client, links, text
from tests.support.jobs import drain


async def test_the_page_shows_what_stands_after_a_retry(app):
    @app.task(name="answer", retry=Retry(base=0))
    async def answer() -> None:
        if current_job().attempt == 1:
            await Stream[str]("tokens").write("withdrawn")
            raise ConnectionError
        for token in ("Hel", "lo", " <b>"):
            await Stream[str]("tokens").write(token)
        for line in ("read", "done"):
            await Stream[str]("log").write(line)
        await Stream[dict[str, int]]("state").write({"page": 7})

    job = await answer.enqueue()
    await drain(app)
    page = await client(create_dashboard(app, auth=anyone)).get(f"job?id={job.id}")
    assert 'tokens stream Hello <b> log stream read done state stream {"page": 7}' in text(page)


@pytest.mark.stores("memory")
async def test_long_and_many_streams_make_a_small_page(app):
    @app.task(name="chatty")
    async def chatty() -> None:
        for n in range(2000):
            await Stream[str]("first").write(f"line {n} " + "x" * 200)
        for n in range(5):
            await Stream[int](f"s{n}").write(n)

    job = await chatty.enqueue()
    await drain(app)
    web = client(create_dashboard(app, auth=anyone))
    (link,) = links(await web.get(f"job?id={job.id}"), "stream=")
    page = await web.get(link)
    assert "the end of the stream" in text(page) and "line 1999" in text(page)
    assert len(page.content) < 40_000
