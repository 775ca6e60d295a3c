"""A blocked sequence needs attention, and can be retried or skipped."""

import pytest

from asyncqueue import Fail
from asyncqueue.dashboard import create_dashboard
from tests.dashboard.helpers import anyone, client, links, press, text
from tests.support.jobs import drain


@pytest.fixture
async def blocked(app):
    """A sequence of four jobs, whose second fails once. Gives the numbers of those that ran."""
    ran = []

    @app.task(name="post")
    async def post(n: int) -> None:
        ran.append(n)
        if n == 1 and ran.count(1) == 1:
            raise Fail("no such account")

    await app.enqueue_many(post.options(sequence="acct-7", id=f"p{n}").call(n) for n in range(4))
    await drain(app)
    return ran


@pytest.mark.parametrize(
    ("action", "report", "order"),
    [("retry", "1 job will run again.", [0, 1, 1, 2, 3]), ("skip", "Skipped 1 job.", [0, 1, 2, 3])],
)
async def test_the_overview_names_the_job_and_unblocks_it_once(app, blocked, action, report, order):
    web = client(create_dashboard(app, auth=anyone))
    overview = await web.get("")
    assert "default has a blocked sequence" in text(overview)
    assert (
        "Job p1 has failed (Fail: no such account), and holds up the sequence 'acct-7' "
        "with 2 jobs waiting." in text(overview)
    )
    job = await web.get("job?queue=default&id=p1")
    assert "It holds up the sequence acct-7, with 2 jobs waiting." in text(job)
    behind = text(await web.get(links(job, "sequence=acct-7")[0]))
    assert behind.count("Waiting for its turn in the sequence 'acct-7'") == 2

    assert report in text(await press(web, overview, action))
    await drain(app)
    assert blocked == order
    assert "Nothing changed" in text(await press(web, job, "skip"))
    assert "blocked sequence" not in text(await web.get(""))
