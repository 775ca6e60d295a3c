"""The dashboard in real Chromium."""

import asyncio
import contextlib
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
from tests.dashboard.helpers import anyone, serving
from tests.support import Proxy, find_program

pytestmark = [pytest.mark.slow, pytest.mark.asyncio(loop_scope="module")]
expect.set_options(timeout=60_000)

MARKUP = "\"'><img src=x onerror=alert(1)></pre></title><script>alert(2)</script>{{7*7}}"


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
        context.set_default_timeout(60_000)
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


async def test_job_text_is_only_ever_text_and_fits_a_phone(browser, app):
    name, running = MARKUP + "W" * 150, asyncio.Event()

    @app.task(name=name, queue=name, retry=Retry(attempts=1))
    async def task(text: str, fail: bool) -> None:
        await current_job().progress(0.5, text)
        if fail:
            raise ValueError(text)
        running.set()
        await asyncio.Event().wait()

    await task.options(id=name, group=name).enqueue(name, True)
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
        await expect(page.locator("#reading")).to_contain_text("no jobs")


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
        await expect(page.get_by_role("status")).to_have_text(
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
        await expect(page.get_by_role("status")).to_have_text("Moved 2 jobs.")
        assert [job.task async for job in app.queue().jobs()] == ["shop.charge"]


async def test_exact_times_need_no_pointer(browser, app):
    job = await (await app.enqueue("t", delay=47 * 3600)).info()
    phone = {"viewport": {"width": 360, "height": 740}, "has_touch": True, "is_mobile": True}
    async with visit(browser, app, **phone) as page:
        await page.goto("jobs?queue=default&state=scheduled")
        await expect(page.locator(".jobs time")).to_contain_text("in 1d 23h")
        await expect(page.get_by_text(f"{job.run_at:%Y-%m-%d %H:%M:%S} UTC")).to_be_visible()
