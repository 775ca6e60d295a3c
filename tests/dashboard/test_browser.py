"""The dashboard in real Chromium."""

import asyncio
import contextlib
import os
from urllib.parse import urlencode

import pytest
import pytest_asyncio
from playwright.async_api import async_playwright, expect
from starlette.applications import Starlette
from starlette.responses import HTMLResponse
from starlette.routing import Mount

from asyncqueue import App, Cron, Fail, Retry, Worker, current_job
from asyncqueue.dashboard import create_dashboard
from asyncqueue.dashboard.server import standalone
from tests.dashboard.flows import Decision, Flows, approved
from tests.dashboard.helpers import anyone, serving
from tests.support import Proxy, eventually, find_program
from tests.support.jobs import drain
from tests.support.waiting import DEADLINE

pytestmark = [pytest.mark.slow, pytest.mark.asyncio(loop_scope="module")]
PATIENCE = 1000 * DEADLINE
expect.set_options(timeout=PATIENCE)

MARKUP = "\"'><img src=x onerror=alert(1)></pre></title><script>alert(2)</script>{{7*7}}"
CUT_OFF = """[...document.querySelectorAll("main *")]
    .filter((node) => !node.closest(".line, .tag, .progress, pre, aside"))
    .filter((node) => node.getBoundingClientRect().right > innerWidth)
    .map((node) => node.outerHTML.slice(0, 80))"""
"""The elements that a card would clip, other than those that end in an ellipsis or scroll."""


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def browser():
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=find_program("chromium"))
        yield browser
        await browser.close()


@pytest.fixture
def app():
    return App("memory://")


@contextlib.asynccontextmanager
async def visit(browser, app, *, site=None, errors=(), **options):
    """A page on the overview. Any script error, blocked load or outside request fails the test."""
    path = "/" if site else "/admin/queue/"
    site = site or Starlette(routes=[Mount(path, create_dashboard(app, auth=anyone))])
    async with app, serving(site) as address:
        context = await browser.new_context(base_url=address + path, **options)
        context.set_default_timeout(PATIENCE)
        page, problems = await context.new_page(), []
        page.on("pageerror", lambda error: problems.append(str(error)))
        page.on("console", lambda line: problems.append(line.text))
        page.on("request", lambda r: r.url.startswith(address + path) or problems.append(r.url))
        try:
            await page.goto("./")
            yield page
        finally:
            await context.close()
    assert [p for p in problems if not any(known in p for known in errors)] == []


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


async def test_a_thousand_failures_are_traced_to_their_cause_and_replayed(
    browser, redis_server, prefix
):
    app, settings = App(redis_server.url, prefix=prefix), {}

    @app.task(name="charge", queue="billing", retry=Retry(attempts=1))
    async def charge(order: int) -> str:
        return settings["API_KEY"]

    await app.enqueue_many(charge.call(n) for n in range(1000))
    await Worker(app, log_jobs=False).run(burst=True)
    async with visit(browser, app) as page:
        await expect(page.get_by_label("Needs attention")).to_contain_text("KeyError 'API_KEY'")
        await page.get_by_role("link", name="billing has 1,000 failed jobs").click()
        await page.locator(".cause").get_by_role("link", name="KeyError").click()
        await expect(page.get_by_text('return settings["API_KEY"]')).to_be_visible()
        await page.get_by_role("link", name="billing / failed").click()

        await button(page, "Retry all").click()
        await button(page, "Go back").click()
        assert (await app.queue("billing").counts())["failed"] == 1000

        settings["API_KEY"] = "set"
        await button(page, "Retry all").click()
        await button(page.get_by_role("dialog"), "Retry all").click()
        await expect(page.get_by_role("status")).to_have_text("1,000 jobs will run again.")
        await page.mouse.move(0, 0)
        await Worker(app, log_jobs=False).run(burst=True)
        await expect(page.locator(".totals .completed b")).to_have_text("1,000")
        assert "did=" not in page.url


async def test_updates_keep_what_is_typed_and_wait_for_a_selection(browser, app):
    jobs = await app.enqueue_many(app.call("t", id=f"j{n}") for n in range(3))
    async with visit(browser, app) as page:
        await page.goto("jobs")
        await page.get_by_label("Filter by task").fill("half-typ")
        await jobs[0].delete()
        await expect(page.locator(".jobs li")).to_have_count(2)
        await expect(page.get_by_label("Filter by task")).to_have_value("half-typ")
        await expect(page.get_by_label("Filter by task")).to_be_focused()

        await page.get_by_label("Select j2").check()
        await page.mouse.move(0, 0)
        await jobs[1].delete()
        await app.enqueue("t", id="newcomer")
        await expect(page.locator("#updates")).to_have_text("Frozen")
        await asyncio.sleep(2.5)  # an update would now have put the newcomer in the ticked row
        await button(page, "Cancel selected").click()
        await button(page.get_by_role("dialog"), "Cancel selected").click()
        await expect(page.get_by_role("status")).to_have_text("Cancelled 1 job.")
        assert [job.id async for job in app.queue().jobs("cancelled")] == ["j2"]


async def test_a_refusal_stays_through_updates_until_it_is_dismissed(browser, app):
    job = await app.enqueue("t", id="a")
    async with visit(browser, app) as page:
        await page.goto("jobs")
        await page.get_by_label("Select a", exact=True).check()
        await job.cancel()
        await button(page, "Cancel selected").click()
        await button(page.get_by_role("dialog"), "Cancel selected").click()
        await expect(page.locator("#refusal")).to_contain_text("changed in the meantime")

        await page.mouse.move(0, 0)
        await app.enqueue("t", id="newcomer")
        await expect(page.get_by_label("Select newcomer")).to_be_visible()
        await expect(page.locator("#refusal")).to_be_visible()
        await page.get_by_role("link", name="Dismiss").click()
        await expect(page.locator("#refusal")).to_have_count(0)


async def test_job_text_is_only_ever_text_and_fits_a_phone(browser, app):
    name, running = MARKUP + "W" * 150, asyncio.Event()

    @app.task(name=name, queue=name, retry=Retry(attempts=1))
    async def task(text: str, fail: bool) -> None:
        await current_job().progress(0.5, text)
        if fail:
            raise ValueError(text)
        running.set()
        await asyncio.Event().wait()

    await task.options(id=name, group=name, headers={"W" * 60: name}).enqueue(name, True)
    await Worker(app).run(burst=True)
    await task.enqueue(name, False)
    await task.options(group=name).enqueue(name, False)
    await app.schedule(name, Cron("@yearly"), task.call(name, True))
    queue = urlencode({"queue": name})
    pages = ["./", f"jobs?{queue}", f"jobs?{queue}&state=active", "workers", "schedules"]
    pages += ["tasks", f"task?{queue}&{urlencode({'name': name})}", f"jobs?{queue}&state=waiting"]
    phone = {"viewport": {"width": 360, "height": 740}, "has_touch": True}
    async with Worker(app, concurrency=1, grace=0), visit(browser, app, **phone) as page:
        await running.wait()

        async def check():
            assert MARKUP[:30] in await page.locator("main").text_content()
            assert await page.locator("img, script").count() == 2  # the logo, and our script
            assert await page.evaluate("document.documentElement.scrollWidth") == 360, page.url
            assert await page.evaluate(CUT_OFF) == [], page.url

        for link in pages:
            await page.goto(link)
            await check()
        await page.get_by_label("Find a job by id").fill(name)
        await page.keyboard.press("Enter")
        await page.wait_for_url("**/job?queue=*")
        await check()


async def test_the_theme_follows_the_system_until_one_is_chosen(browser, app):
    dark, light = "rgb(13, 15, 22)", "rgb(245, 246, 249)"
    async with visit(browser, app, color_scheme="dark") as page:
        await expect(page.locator("body")).to_have_css("background-color", dark)
        await button(page, "Switch between light and dark").click()
        await page.reload()
        await expect(page.locator("body")).to_have_css("background-color", light)
        await page.locator(".chart rect").last.hover()
        await expect(page.locator("#reading")).to_contain_text("UTC · no jobs")


async def test_a_page_says_when_it_is_out_of_date_and_recovers(browser, redis_server, prefix):
    with Proxy(redis_server) as proxy:
        app = App(proxy.url, prefix=prefix, store_timeout=0.2)
        async with visit(browser, app, errors=["503"]) as page:
            await expect(page.locator(".totals")).to_be_visible()
            proxy.refuse()
            proxy.cut()
            await expect(page.get_by_role("alert")).to_contain_text("This page is out of date")
            proxy.restore()
            await expect(page.locator("#updates")).to_have_text("Live")
            await expect(page.get_by_role("alert")).to_be_hidden()


async def test_a_token_works_without_scripts_and_not_from_another_sites_form(browser, app):
    site = standalone(app, token="secret")
    login = {"http_credentials": {"username": "", "password": "secret"}}
    await app.enqueue("t")
    async with visit(browser, app, site=site, java_script_enabled=False, **login) as page:
        await button(page, "Pause").click()
        await expect(page.get_by_role("status")).to_contain_text("Paused")
        form = HTMLResponse(
            f'<form method="post" action="{page.url.partition("?")[0]}resume">'
            '<button name="queue" value="default">Go</button></form>'
        )
        async with serving(Starlette(routes=[Mount("/", form)])) as elsewhere:
            other = await page.context.new_page()
            await other.goto(elsewhere)
            await button(other, "Go").click()
            await expect(other.locator("body")).to_contain_text("dashboard's own pages")
        assert (await app.queue().info()).paused


async def dead_letters(app, *ids):
    if "doomed" not in app.tasks:

        @app.task(name="doomed")
        async def doomed() -> None:
            raise Fail

    await app.enqueue_many(app.call("doomed", id=id) for id in ids)
    await Worker(app, log_jobs=False).run(burst=True)


async def ids_in(app, state):
    return sorted([job.id async for job in app.queue().jobs(state)])


async def test_going_back_never_moves_a_tick_to_another_job(browser, app):
    await dead_letters(app, "a", "b", "c")
    async with visit(browser, app) as page:
        await page.goto("jobs?queue=default&state=failed")
        boxes = page.locator(".jobs [type=checkbox]")
        await boxes.nth(0).check()
        await boxes.nth(1).check()
        await page.locator(".jobs .row").nth(2).click()
        await page.wait_for_url("**/job?*")
        await dead_letters(app, "new-1", "new-2")
        await page.go_back()
        await expect(boxes).to_have_count(5)
        assert await page.locator(".jobs :checked").count() == 0
        await expect(button(page, "Delete selected")).to_be_hidden()

        await page.get_by_label("Select b", exact=True).check()
        await page.get_by_label("Select c", exact=True).check()
        await button(page, "Delete selected").click()
        await expect(page.get_by_role("dialog")).to_contain_text("Delete the 2 selected jobs?")
        await button(page.get_by_role("dialog"), "Delete selected").click()
        await expect(page.get_by_role("status")).to_have_text("Deleted 2 jobs.")
        assert await ids_in(app, "failed") == ["a", "new-1", "new-2"]


@pytest.mark.parametrize("scripts", [True, False], ids=["in a dialog", "without scripts"])
async def test_a_bulk_action_touches_only_the_jobs_that_it_counted(browser, app, scripts):
    await app.enqueue_many(app.call("t", id=f"old-{n}") for n in range(3))
    async with visit(browser, app, java_script_enabled=scripts) as page:
        await page.goto("jobs?queue=default&state=waiting")
        await button(page, "Delete all").click()
        question = page.locator("#confirmation")
        await expect(question).to_contain_text("Delete 3 waiting jobs from default?")
        await app.enqueue_many(app.call("t", id=f"new-{n:02}", priority=9) for n in range(50))
        await button(question, "Delete all").click()
        await expect(page.get_by_role("status")).to_have_text("Deleted 3 jobs.")
        assert await ids_in(app, "waiting") == [f"new-{n:02}" for n in range(50)]


async def test_a_job_that_was_cancelled_elsewhere_is_not_run(browser, app):
    gone, _ = await app.enqueue_many(app.call("t", id=id, delay=600) for id in ("gone", "kept"))
    async with visit(browser, app) as page:
        await page.goto("jobs?queue=default&state=scheduled")
        await page.get_by_label("Select every job on this page").check()
        await gone.cancel()
        await button(page, "Run selected now").click()
        await expect(page.get_by_role("alert")).to_contain_text(
            "1 job will run again. 1 job had changed in the meantime."
        )
        assert (await ids_in(app, "cancelled"), await ids_in(app, "waiting")) == (
            ["gone"],
            ["kept"],
        )


async def test_a_resting_pointer_holds_nothing_until_it_moves(browser, app):
    job = await app.enqueue("t")
    await app.queue().pause()
    async with visit(browser, app) as page:
        await page.goto("jobs?queue=default&state=waiting")
        await button(page, "Resume").click()
        await expect(page.get_by_role("status")).to_have_text("Resumed.")
        # A headless browser forgets where the pointer is when a page loads, and a real one doesn't.
        devtools = await page.context.new_cdp_session(page)
        root = (await devtools.send("DOM.getDocument"))["root"]["nodeId"]
        node = await devtools.send(
            "DOM.querySelector", {"nodeId": root, "selector": "#pause button"}
        )
        await devtools.send("CSS.enable")
        await devtools.send("CSS.forcePseudoState", {**node, "forcedPseudoClasses": ["hover"]})
        assert await page.evaluate("document.querySelector('main button:hover') !== null")
        await job.delete()
        await expect(page.locator(".totals .waiting b")).to_have_text("0")
        await button(page, "Pause").hover(position={"x": 5, "y": 5})
        await expect(page.locator("#updates")).to_have_text("Frozen")


async def test_what_is_typed_in_the_filter_limits_a_bulk_action(browser, app):
    await app.enqueue_many(app.call(f"shop.{task}") for task in ("send", "send", "charge"))
    async with visit(browser, app) as page:
        await page.goto("jobs?queue=default&state=waiting")
        await page.get_by_label("Filter by task").fill("send")
        await button(page, "Move all").click()
        dialog = page.get_by_role("dialog")
        await expect(dialog).to_contain_text("Move 2 waiting jobs of shop.send from default?")
        await dialog.get_by_label("The queue to move them to").fill("slow")
        await page.keyboard.press("Enter")
        await expect(page.get_by_role("alert")).to_contain_text("no worker serves it")
        await button(page, "Move anyway").click()
        await expect(page.get_by_role("status")).to_have_text("Moved 2 jobs.")
        assert [job.task async for job in app.queue().jobs()] == ["shop.charge"]


async def test_exact_times_need_no_pointer(browser, app):
    job = await (await app.enqueue("t", delay=47 * 3600)).info()
    phone = {"viewport": {"width": 360, "height": 740}, "has_touch": True, "is_mobile": True}
    async with visit(browser, app, **phone) as page:
        await page.goto("jobs?queue=default&state=scheduled")
        await expect(page.locator(".jobs time")).to_contain_text("in 1d 23h")
        await expect(page.get_by_text(f"{job.run_at:%Y-%m-%d %H:%M:%S} UTC")).to_be_visible()


class Visitor:
    """Someone who taps on a phone, or who uses only the keyboard at a desktop.

    With ASYNCQUEUE_TEST_SCREENSHOTS set to a folder, each `look` leaves a picture there.
    """

    def __init__(self, kind):
        self.kind, self.page = kind, None
        phone = kind == "phone"
        size = {"width": 360, "height": 740} if phone else {"width": 1280, "height": 800}
        self.options = {"viewport": size, "has_touch": phone}

    async def press(self, target):
        await expect(target).to_be_visible()
        if self.kind == "phone":
            await target.tap()
            return
        await self.reach(target)
        radio = await target.get_attribute("type") == "radio"
        await self.page.keyboard.press("Space" if radio else "Enter")

    async def reach(self, target):
        element = await target.element_handle()
        for _ in range(80):
            if await element.evaluate("node => node === document.activeElement"):
                return
            radio = await self.page.evaluate("document.activeElement.type === 'radio'")
            choosing = radio and await element.get_attribute("type") == "radio"
            await self.page.keyboard.press("ArrowDown" if choosing else "Tab")
        raise AssertionError(f"the keyboard doesn't reach {target}")

    async def agree(self, name, in_dialog=None):
        await self.press(button(self.page.locator("main"), name).first)
        await self.press(button(self.page.get_by_role("dialog"), in_dialog or name))

    async def look(self, name):
        width = await self.page.evaluate("document.documentElement.scrollWidth")
        assert width <= self.options["viewport"]["width"], name
        assert await self.page.evaluate(CUT_OFF) == [], name
        if folder := os.environ.get("ASYNCQUEUE_TEST_SCREENSHOTS"):
            await self.page.screenshot(path=f"{folder}/{name}-{self.kind}.png", full_page=True)


@pytest.fixture(params=["desktop", "phone"])
def visitor(request):
    return Visitor(request.param)


async def test_a_running_workflow_is_followed_explored_and_signalled(browser, app, visitor):
    flows = Flows(app)
    job = await flows.ingest.options(id="doc").enqueue(200)
    visiting = visit(browser, app, errors=["400"], **visitor.options)
    async with Worker(app, log_jobs=False, grace=0), visiting as page:
        visitor.page = page
        await eventually(lambda: "encode" in flows.ran)
        await page.goto("job?queue=default&id=doc")
        await expect(page.locator(".step.running")).to_contain_text("encode")
        await expect(page.get_by_label("Stream log")).to_contain_text("first pass")
        await visitor.look("running")
        await visitor.press(page.get_by_role("link", name="3 failed"))
        await expect(page.locator(".children li")).to_have_count(3)
        await visitor.look("children")
        await visitor.press(page.get_by_role("link", name="page 129 is torn"))
        await expect(page.get_by_role("heading", name="read_page Failed")).to_be_visible()

        await visitor.press(page.get_by_role("link", name="doc", exact=True))
        await button(page, "Cancel").focus()
        flows.release.set()
        await expect(page.locator(".step.waiting")).to_contain_text("approved")
        await expect(page.get_by_label("Stream log")).to_contain_text("<b>second pass</b>")
        await expect(button(page, "Cancel")).to_be_focused()
        await visitor.look("waiting")

        await visitor.press(button(page, "Send approved"))
        await expect(page.get_by_role("textbox", name="Value")).to_be_focused()
        await page.keyboard.type('{"ok": "perhaps"}')
        await visitor.look("signal")
        await visitor.press(button(page, "Send"))
        await expect(page.get_by_role("alert")).to_contain_text("boolean")
        await page.get_by_role("textbox", name="Value").fill(
            Decision(ok=True, note=MARKUP).model_dump_json()
        )
        await visitor.press(button(page, "Send"))
        await expect(page.get_by_role("status")).to_have_text("Sent the signal.")
        assert await job.result(30) == MARKUP


async def test_stopped_workflows_and_a_blocked_sequence_are_put_right(browser, app, visitor):
    flows = Flows(app)
    flows.release.set()
    await dead_letters(app)
    await flows.fulfil.options(id="refunded").enqueue()
    diverged = await flows.pay.options(id="diverged").enqueue()
    await app.enqueue_many(flows.ingest.options(id=id).call(1) for id in ("gentle", "forced"))
    await app.enqueue_many(app.call("doomed", id=f"entry-{n}", sequence=MARKUP) for n in range(3))
    await drain(app)
    flows.amount = 7
    await approved.send(diverged, Decision(ok=True))
    await drain(app)
    flows.ran[:] = ["refund"]
    async with visit(browser, app, **visitor.options) as page:
        visitor.page, status = page, page.get_by_role("status")
        blocked = page.locator(".alert", has_text="blocked sequence")
        await expect(blocked).to_contain_text(f"{MARKUP[2:]}' with 2 jobs waiting")
        await visitor.look("blocked")
        await visitor.agree("Skip")
        await expect(status).to_have_text("Skipped 1 job.")
        await drain(app)
        await page.reload()
        await expect(blocked).to_contain_text("entry-1")
        await visitor.press(button(blocked, "Retry"))
        await expect(status).to_have_text("1 job will run again.")

        await page.goto("job?queue=default&id=diverged")
        await expect(page.locator("#divergence pre")).to_contain_text(["pay 5", "pay 7"])
        await visitor.look("diverged")

        await page.goto("job?queue=default&id=refunded")
        await visitor.look("failed")
        await visitor.press(button(page, "Retry from a step"))
        await visitor.press(page.get_by_role("radio", name="charge"))
        await visitor.look("choice")
        await visitor.press(button(page, "Preview"))
        await expect(page.get_by_label("What will run again").locator("li")).to_have_count(3)
        await visitor.look("preview")
        await visitor.press(button(page.get_by_role("dialog"), "Retry from step 2"))
        await expect(status).to_have_text("The workflow will resume.")
        await drain(app)

        await page.goto("job?queue=default&id=forced")
        await visitor.agree("Cancel without clean-up")
        await expect(status).to_have_text("Cancelled 1 job.")
        await page.goto("job?queue=default&id=gentle")
        await visitor.agree("Cancel")
        await expect(page.locator("#cancelling")).to_be_visible()
        await visitor.press(button(page.locator("main"), "Cancel without clean-up"))
        await drain(app)  # it ends while the question is open
        assert flows.ran == ["refund", "charge", "ship", "clean up"]
        await visitor.press(button(page.get_by_role("dialog"), "Cancel without clean-up"))
        await expect(page.get_by_role("alert")).to_contain_text("Nothing changed")
        await visitor.look("refused")
