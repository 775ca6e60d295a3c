import asyncio
import contextlib
import html
import re
import socket

import httpx
import uvicorn

SAME_ORIGIN = {"sec-fetch-site": "same-origin"}


def client(site, base="http://localhost/", headers=SAME_ORIGIN):
    transport = httpx.ASGITransport(site)
    return httpx.AsyncClient(
        transport=transport, base_url=base, headers=headers, follow_redirects=True
    )


def anyone(request):
    return True


def text(response):
    """What a page says."""
    return " ".join(html.unescape(re.sub(r"<[^>]*>", "", response.text)).split())


def links(response, pattern=""):
    found = map(html.unescape, re.findall(r'(?:href|src|action)="([^"]*)"', response.text))
    return [link for link in found if pattern in link]


def form(page, marker):
    """The address and the hidden fields of the page's first form whose markup has `marker`."""
    forms = re.finditer(r'<form[^>]* action="([^"]*)".*?</form>', page.text, re.DOTALL)
    found = next((each for each in forms if marker in each[0]), None)
    assert found, f"no form with {marker} in: {text(page)}"
    fields = {}
    for name, value in re.findall(r'type="hidden" name="(\w+)" value="([^"]*)"', found[0]):
        fields.setdefault(name, []).append(html.unescape(value))
    return html.unescape(found[1]), fields


async def press(web, page, action, **more):
    """Send one of a page's forms, however old the page is by now."""
    address, fields = form(page, f'action="./{action}?')
    return await web.post(address, data={**fields, **more})


async def ask(web, page, question, **more):
    """Press the page's first button that leads to this question."""
    address, fields = form(page, f'name="confirm" value="{question}"')
    return await web.get(address, params={**fields, "confirm": question, **more})


async def confirm(web, action, **fields):
    """Ask for a bulk action. Returns the question, and a function that agrees to it."""
    page = await web.get("jobs", params={"queue": "default", "confirm": action, **fields})

    async def agree(**more):
        return text(await press(web, page, action, **more))

    return text(page), agree


async def shown(app, state, **fields):
    """The fields of a form on a page that has just listed jobs in `state`."""
    now = (await app.queue().info()).at
    return {"queue": "default", "state": state, "before": now.isoformat(), **fields}


@contextlib.asynccontextmanager
async def serving(site):
    """Run an ASGI app under uvicorn on this loop, and give its address."""
    server = uvicorn.Server(uvicorn.Config(site, log_config=None, timeout_graceful_shutdown=1))
    server.capture_signals = contextlib.nullcontext
    with socket.create_server(("127.0.0.1", 0)) as listener:
        running = asyncio.create_task(server.serve([listener]))
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            await running
