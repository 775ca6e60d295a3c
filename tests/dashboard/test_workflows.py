"""A workflow's page."""

import pytest

from asyncqueue import Fail, Worker
from asyncqueue.dashboard import create_dashboard
from asyncqueue.workflows import Signal, StepFailed, gather, step
from tests.dashboard.helpers import anyone, client, links, text
from tests.support import eventually

approved = Signal[bool]("approved")


@pytest.fixture
def web(app):
    return client(create_dashboard(app, auth=anyone))


async def test_the_page_shows_steps_children_and_what_is_awaited(app, web):
    @step(name="split")
    async def split(pages: int) -> list[int]:
        return list(range(pages))

    @app.task(name="read", queue="pages")
    async def read(page: int) -> int:
        return page

    @app.workflow(name="ingest")
    async def ingest() -> bool:
        await gather(read.call(page) for page in await split(2))
        return await approved.wait()

    async def waiting():
        page = await web.get("job?queue=default&id=doc")
        return "Waiting for the signal 'approved'." in text(page) and page

    async with Worker(app):
        await ingest.options(id="doc").enqueue()
        page = await eventually(waiting)
    assert "1 split Completed" in text(page)
    assert "2 read 2 jobs Completed" in text(page)
    assert "3 approved signal Waiting" in text(page)
    assert "Run now" not in text(page)
    children = links(page, "./job?queue=pages")
    assert len(children) == 2
    assert links(await web.get(children[0]), "./job?") == ["./job?queue=default&id=doc"]
    assert "Scheduled0and 1 suspended" in text(await web.get(""))


@pytest.mark.stores("memory")
async def test_a_workflow_is_retried_from_a_chosen_step(app, web):
    ran = []

    @step(name="do")
    async def do(what: str) -> None:
        ran.append(what)
        if what == "ship" and "refund" not in ran:
            raise Fail("no courier")

    @app.workflow(name="fulfil")
    async def fulfil() -> None:
        await do("reserve")
        await do("charge")
        try:
            await do("ship")
        except StepFailed:
            await do("refund")
            raise

    job = await fulfil.enqueue()
    await Worker(app).run(burst=True)
    page = text(await web.get("job", params={"id": job.id}))
    assert "no courier" in page and "Retry from step 2" in page

    form = {"queue": "default", "id": job.id, "state": "failed"}
    assert "steps ran after its failure" in text(await web.post("retry-workflow", data=form))
    await web.post("retry-workflow", data={**form, "step": 2})
    await Worker(app).run(burst=True)
    assert ran == ["reserve", "charge", "ship", "refund", "charge", "ship"]
