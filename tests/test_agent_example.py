"""examples/agent.py, as a process of its own and in real Chromium."""

from contextlib import ExitStack

import pytest
from playwright.async_api import async_playwright, expect

from tests.support import Ledger, Port, Proxy, Python, eventually, find_program
from tests.support.ledger import VARIABLE
from tests.support.waiting import DEADLINE

pytestmark = pytest.mark.slow
REQUEST = "model.request_stream"
expect.set_options(timeout=1000 * DEADLINE)


@pytest.fixture
async def page():
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=find_program("chromium"))
        page, errors = await browser.new_page(), []
        page.set_default_timeout(1000 * DEADLINE)
        page.on("pageerror", errors.append)
        yield page
        await browser.close()
    assert errors == []


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


async def serve(stack, *command, **options):
    server = stack.enter_context(Python("-m", *command, **options))

    def is_up():
        assert "Uvicorn running" in server.output, server.output
        return True

    await eventually(is_up)
    return server


async def say(page, text):
    await page.get_by_label("Message").fill(text)
    await page.get_by_role("button", name="Send").click()


async def test_an_answer_is_shown_once_through_a_cut_connection_and_a_killed_worker(
    page, stack, tmp_path
):
    ledger, port = Ledger(tmp_path / "ledger"), stack.enter_context(Port()).number
    command = "tests.pydantic_ai.served_example", port
    options = {"cwd": tmp_path, "env": {VARIABLE: ledger.path}}
    server = await serve(stack, *command, **options)
    proxy, log = stack.enter_context(Proxy(port)), page.get_by_role("log")
    await page.goto(f"http://{proxy.address}/")
    await say(page, "Refund 7")
    await page.get_by_role("button", name="Approve").click()
    before = 'Refund 7Let me look.Run refund with {"order":7}?ApproveDenyApproved.'
    await expect(log).to_have_text(before + "Your")

    proxy.cut()
    ledger.append("next word")
    await expect(log).to_have_text(before + "Your <kettle>")

    server.kill()
    await expect(page.get_by_role("status")).to_have_text("Reconnecting…")
    ledger.append("next word")
    ledger.append("next word")
    await serve(stack, *command, **options)
    answered = before + "Your <kettle> is refunded."
    await expect(log).to_have_text(answered)
    ran = [entry["name"] for entry in ledger.entries("step")]
    assert ran == [REQUEST, "find_order", "refund", REQUEST, REQUEST]

    await say(page, "Thanks")
    await expect(log).to_have_text(answered + "ThanksI remember 4 messages.")
    await page.reload()
    await expect(log).to_have_text(answered + "ThanksI remember 4 messages.")


async def test_the_example_runs_as_it_says_and_a_chat_can_be_cancelled(page, stack, tmp_path):
    port = stack.enter_context(Port()).number
    command = "uvicorn", "examples.agent:api", "--port", port
    await serve(stack, *command, cwd=tmp_path, env={"MODEL": ""})
    await page.goto(f"http://127.0.0.1:{port}/")
    await say(page, "Hello")
    await page.get_by_role("button", name="Deny").click()
    await expect(page.get_by_role("log")).to_contain_text("Denied.This is a test model's answer.")
    await page.get_by_role("button", name="End chat").click()
    await expect(page.get_by_role("status")).to_have_text("This chat has ended: cancelled.")
    assert (tmp_path / "asyncqueue.db").exists()
