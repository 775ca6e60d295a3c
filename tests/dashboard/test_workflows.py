"""A workflow's page and its actions, on every store."""

import pytest

from asyncqueue import Fail, Worker
from asyncqueue.dashboard import create_dashboard
from asyncqueue.operations import signals
from asyncqueue.testing import Harness
from asyncqueue.workflows import Signal, restart, sleep, step
from tests.dashboard.flows import Decision, Flows, approved
from tests.dashboard.helpers import anyone, ask, client, links, press, text
from tests.support import eventually
from tests.support.jobs import WAIT, drain

PAGE = "job?queue=default&id=doc"


@pytest.fixture
def web(app):
    return client(create_dashboard(app, auth=anyone))


@pytest.fixture
def flows(app):
    return Flows(app)


async def page_saying(web, words):
    async def look():
        page = await web.get(PAGE)
        assert words in text(page)
        return page

    return await eventually(look, interval=0.1)


async def awaiting_approval(app, flows):
    flows.release.set()
    job = await flows.ingest.options(id="doc").enqueue(1)
    await drain(app)
    return job


async def test_the_page_shows_the_running_step_and_each_failed_child(app, web, flows):
    async with Worker(app, log_jobs=False):
        await flows.ingest.options(id="doc").enqueue(200)
        page = await page_saying(web, "3 encode Running")
        flows.release.set()
        await page_saying(web, "Waiting for the signal 'approved'.")
    assert '1 do 2 attempts {"what":"flaky"} Completed' in text(page) and "reset by peer" in text(
        page
    )
    assert "3 failed 197 completed" in text(page)
    assert '"error": "Fail: page 59 is torn"' in text(page)
    failed = [text(await web.get(link)) for link in links(page, "./job?queue=pages")]
    assert [
        f"page {n} is torn" in each for n, each in zip((59, 129, 199), failed, strict=True)
    ] == [True] * 3

    listed = await web.get(links(page, "state=failed")[0])
    assert links(listed, "./job?queue=pages") == links(page, "./job?queue=pages")
    link, seen = links(page, "state=completed")[0], set()
    while link:
        listed = await web.get(link)
        seen |= {*links(listed, "./job?queue=pages")}
        link = next(iter(links(listed, "offset=")), None)
    assert len(seen) == 197
    assert "Scheduled0and 1 suspended" in text(await web.get(""))


@pytest.mark.parametrize("has_code", [True, False])
async def test_a_signal_is_checked_against_its_type_and_sent_once(
    app, web, flows, has_code, monkeypatch
):
    if not has_code:
        monkeypatch.setattr(signals, "declared", lambda name, type: None)
    job = await awaiting_approval(app, flows)
    form = await ask(web, await web.get(PAGE), "signal")
    assert '{"ok": true | false, "note"?: string}' in text(form)
    for value, cause in [
        ("yes", "must be JSON"),
        ('{"note": "</textarea>"}', "ok"),
        ("[]", "value"),
    ]:
        refused = await press(web, form, "signal", value=value)
        assert refused.status_code == 400 and value in text(refused)
        assert cause in refused.text.partition('class="warning bad"')[2].partition("</p>")[0]

    for _ in range(2):
        sent = await press(web, form, "signal", value='{"ok": true, "note": "fine"}')
        assert "Sent the signal." in text(sent) and "1 unread signal" in text(sent)
    await drain(app)
    assert await job.result(0) == "fine"
    assert "Nothing changed" in text(await press(web, form, "signal", value='{"ok": false}'))


@pytest.mark.parametrize("force", [False, True])
async def test_a_workflow_is_cancelled_with_or_without_its_clean_up(app, web, flows, force):
    job = await awaiting_approval(app, flows)
    page = await web.get(PAGE)
    said = text(await press(web, page, "cancel-workflow", **({"force": 1} if force else {})))
    assert ("Cancelled 1 job." if force else "it is running its clean-up") in said
    await drain(app)
    assert ((await job.info()).state, "clean up" in flows.ran) == ("cancelled", not force)
    assert "Nothing changed" in text(await press(web, page, "cancel-workflow"))


async def test_a_retry_after_a_refund_offers_steps_previews_and_happens_once(app, web, flows):
    job = await flows.fulfil.options(id="doc").enqueue()
    await drain(app)
    page = await web.get(PAGE)
    assert "no carrier" in text(page) and "--from-step" not in text(page)
    choice = await ask(web, page, "retry")
    assert "Which step should it go back to?" in text(choice) and "refund" not in text(choice)
    preview = await ask(web, choice, "retry", step=2)
    assert text(preview).count("runs again") == 3 and "reserve" not in text(preview)

    assert "will resume" in text(await press(web, preview, "retry-workflow"))
    await drain(app)
    assert flows.ran == ["reserve", "charge", "ship", "refund", "charge", "ship"]

    steps = await job.steps()
    assert "Nothing changed" in text(await press(web, preview, "retry-workflow"))
    assert "has changed since" in text(await ask(web, page, "retry", step=1))
    assert (await job.steps(), (await job.info()).state) == (steps, "completed")


@pytest.mark.stores("memory", "redis")
async def test_an_old_page_cannot_rewind_a_workflow_that_has_failed_again(app, web):
    ran = []

    @step(name="do")
    async def do(n: int) -> None:
        ran.append(n)
        if n:
            raise Fail

    @app.workflow(name="flow")
    async def flow() -> None:
        await do(0)
        await do(1)

    await flow.options(id="doc").enqueue()
    await drain(app)
    page = await web.get(PAGE)
    preview = await ask(web, page, "retry")
    assert "will resume" in text(await press(web, page, "retry-workflow"))
    await drain(app)
    for old in (page, preview):
        assert "Nothing changed" in text(await press(web, old, "retry-workflow"))
    await drain(app)
    assert ran == [0, 1, 1]


@pytest.mark.stores("memory", "redis")
async def test_a_divergence_shows_both_calls_and_the_unread_signal(app, web, flows):
    job = await flows.pay.options(id="doc").enqueue()
    await drain(app)
    flows.amount = 7
    await approved.send(job, Decision(ok=True))
    await drain(app)
    recorded, _, made = text(await web.get(PAGE)).partition("The code now calls")
    assert "pay 5" in recorded and "pay 7" in made.partition("Nothing was run")[0]
    assert "1 unread signal named approved, which it ended without taking" in made


@pytest.mark.stores("memory")
async def test_a_long_history_comes_in_pages_and_names_its_restart(app, web):
    @step(name="tick")
    async def tick(n: int) -> None: ...

    @app.workflow(name="loop")
    async def loop(again: bool) -> None:
        if again:
            await restart(False)
        for n in range(230):
            await tick(n)
        await Signal[bool]("stop").wait()

    job = await loop.options(id="doc").enqueue(True)
    await drain(app)
    page = await web.get(PAGE)
    assert "Restart 1 began this history" in text(page)
    pages = [page]
    for _ in range(2):
        pages.append(await web.get(links(pages[-1], "until=")[0]))
    assert [each.text.count('class="step ') for each in pages] == [100, 100, 31]
    assert (await web.get(links(page, "steps=waiting")[0])).text.count('class="step ') == 1

    form = await ask(web, page, "signal")
    assert "<option>true</option>" in form.text
    await press(web, form, "signal", value="true")
    async with Worker(app):
        await job.result(WAIT)


@pytest.mark.stores("memory")
async def test_bad_requests_about_a_workflow_are_explained(app, web, flows):
    await awaiting_approval(app, flows)
    await app.enqueue("plain", id="plain")
    for link, words in [
        ("children?queue=default&id=doc&step=1", "the steps that have are: 2"),
        ("children?queue=default&id=doc&step=2&state=lost", "Unknown state"),
        ("children?queue=default&id=plain&step=1", "has no children"),
        (f"{PAGE}&confirm=retry&step=99", "There is no step 99"),
        ("job?queue=default&id=plain&confirm=retry", "has no steps"),
    ]:
        page = await web.get(link)
        assert (page.status_code, words in text(page)) == (400, True), link


@pytest.mark.stores("memory")
async def test_a_finished_workflows_page_covers_its_whole_time(app, web):
    @step
    async def work() -> None: ...

    @app.workflow
    async def slow() -> None:
        await work()
        await sleep(2 * 3600)
        await work()

    with Harness(app) as harness:
        await slow.options(id="doc").enqueue()
        await harness.drain()
        page = await web.get(PAGE)
    assert "Ran for2h" in text(page) and "+2h" in text(page)
    assert page.text.count('class="step completed"') == 3
