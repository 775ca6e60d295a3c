"""Who gets in, from where, and under which path."""

import sys

import httpx
import pytest
from fastapi import FastAPI, HTTPException
from starlette.responses import RedirectResponse

from asyncqueue import App, ConfigurationError
from asyncqueue.dashboard import create_dashboard
from asyncqueue.dashboard.actions import ACTIONS
from asyncqueue.dashboard.server import serve, standalone
from tests.dashboard.helpers import anyone, client, links, serving, text
from tests.support import Process

PAGES = ["", "jobs", "job?id=x", "tasks", "workers", "schedules", "static/base.css"]


@pytest.fixture
def app():
    return App("memory://")


async def pause(web, app, **options):
    answer = await web.post("pause", data={"queue": "q"}, **options)
    return answer.status_code, (await app.queue("q").info()).paused


def test_auth_is_required(app):
    with pytest.raises(TypeError, match="auth"):
        create_dashboard(app)
    with pytest.raises(ConfigurationError, match="no default"):
        create_dashboard(app, auth=None)


async def later(request):
    return request.headers.get("user") == "admin"


@pytest.mark.parametrize(
    "auth", [later, lambda request: later(request), lambda request: "user" in request.headers]
)
async def test_auth_decides_on_every_route(app, auth):
    await app.enqueue("t", id="x")
    web = client(create_dashboard(app, auth=auth))
    for page in PAGES:
        assert (await web.get(page)).status_code == 403
        assert (await web.get(page, headers={"user": "admin"})).status_code == 200
    assert await pause(web, app) == (403, False)
    assert await pause(web, app, headers={"user": "admin"}) == (200, True)


@pytest.mark.parametrize("verdict", [None, "no", RedirectResponse("/login")])
async def test_only_true_lets_a_request_in(app, verdict):
    assert (await client(create_dashboard(app, auth=lambda _: verdict)).get("")).status_code == 403


async def test_auth_may_send_people_to_a_login(app):
    def auth(request):
        raise HTTPException(303, headers={"location": "/login"})

    answer = await client(create_dashboard(app, auth=auth)).get("", follow_redirects=False)
    assert (answer.status_code, answer.headers["location"]) == (303, "/login")


async def test_read_only_offers_and_accepts_no_change(app):
    job = await app.enqueue("t", id="x", delay=60)
    web = client(create_dashboard(app, auth=anyone, read_only=True))
    for page in PAGES:
        answer = await web.get(page)
        assert answer.status_code == 200
        assert 'method="post"' not in answer.text
    for action in ACTIONS:
        form = {"queue": "default", "id": "x", "state": "scheduled"}
        assert (await web.post(action, data=form)).status_code == 403
    assert (await job.info()).state == "scheduled"


@pytest.mark.parametrize(
    ("headers", "accepted"),
    [
        ({"sec-fetch-site": "same-origin", "origin": "https://public.test"}, True),
        ({"origin": "http://localhost"}, True),
        ({"origin": "http://public.test", "x-forwarded-host": "public.test, inner"}, True),
        ({"sec-fetch-site": "cross-site", "origin": "http://localhost"}, False),
        ({"sec-fetch-site": "same-site"}, False),
        ({"origin": "http://localhost:8001"}, False),
        ({"origin": "http://other.test"}, False),
        ({"origin": "null"}, False),
        ({"origin": "http://["}, False),
        ({}, False),
    ],
)
async def test_changes_come_only_from_the_dashboards_own_pages(app, headers, accepted):
    web = client(create_dashboard(app, auth=anyone), headers=headers)
    assert await pause(web, app) == ((200, True) if accepted else (403, False))


@pytest.mark.parametrize("back", ["//other.test", "http://other.test/", "./../x", "./\r\nx: y"])
async def test_a_change_leads_back_only_into_the_dashboard(app, back):
    web = client(create_dashboard(app, auth=anyone))
    answer = await web.post(
        "pause", params={"back": back}, data={"queue": "q"}, follow_redirects=False
    )
    assert answer.headers["location"] == "./?did=pause&n=1"


async def test_a_change_that_comes_back_from_a_login_as_a_get_leads_to_its_page(app):
    web = client(create_dashboard(app, auth=anyone))
    answer = await web.get("pause?back=./workers&queue=q")
    assert answer.url.path == "/workers"
    assert 'id="refusal" role="alert"' in answer.text and "Nothing changed" in text(answer)
    assert not (await app.queue("q").info()).paused


def mounted(site):
    host = FastAPI()
    host.mount("/ops/my jobs", site)
    return host


def behind_a_proxy(site):
    async def strip(scope, receive, send):
        assert scope["path"].startswith("/ops/my jobs")
        await site({**scope, "path": scope["path"].removeprefix("/ops/my jobs")}, receive, send)

    return strip


def with_a_root_path(site):
    return lambda scope, *channel: site({**scope, "root_path": "/ops/my jobs"}, *channel)


@pytest.mark.parametrize("place", [mounted, behind_a_proxy, with_a_root_path])
async def test_every_link_works_under_a_path(app, place):
    await app.enqueue("t", id="x")
    web = client(place(create_dashboard(app, auth=anyone)))
    root = "http://localhost/ops/my%20jobs"
    start = await web.get(f"{root}/" if place is behind_a_proxy else root)
    pending, seen = [start], set()
    while pending:
        page = pending.pop()
        assert page.status_code == 200, page.url
        assert str(page.url).startswith(f"{root}/")
        for link in set(links(page)) - seen - {"./job"}:
            seen.add(link)
            pending.append(await web.get(page.url.join(link)))
    assert {"./job?queue=default&id=x", "./static/dashboard.js"} <= seen
    answer = await web.post(f"{root}/pause?back=./workers", data={"queue": "q"})
    assert answer.url == f"{root}/workers?did=pause&n=1"


async def test_a_link_with_the_token_signs_in_and_leaves_the_address_bar(app):
    web = client(standalone(app, token="secret"))
    for link in ("", "?token=", "?token=wrong", "static/base.css"):
        assert (await web.get(link)).status_code == 401
    answer = await web.get("tasks?range=day&token=secret")
    assert (answer.status_code, answer.url) == (200, "http://localhost/tasks?range=day")
    cookie = answer.history[0].headers["set-cookie"]
    assert "HttpOnly" in cookie and "secret" not in cookie
    assert await pause(web, app) == (200, True)

    other = client(standalone(app, token="another"))
    other.cookies = web.cookies
    assert (await other.get("")).status_code == 401


async def test_the_token_is_a_password_or_a_bearer_token(app):
    web = client(standalone(app, token="sé:cret"), base="http://jobs.test/")
    for wrong in ("", "Bearer", "Bearer x", "Basic !", "Basic Og==", b"Basic \xff"):
        answer = await web.get("", headers={"authorization": wrong})
        assert answer.status_code == 401
        assert answer.headers["www-authenticate"].startswith("Basic")
    assert (await web.get("", auth=("me", "sé:cret"))).status_code == 200
    bearer = {"authorization": "Bearer sé:cret".encode()}
    assert (await web.get("", headers=bearer)).status_code == 200


async def test_a_port_in_use_is_named(app):
    async with serving(FastAPI()) as address:
        with pytest.raises(ConfigurationError, match="already in use"):
            serve(app, port=httpx.URL(address).port)


@pytest.mark.slow
async def test_the_command_admits_only_those_who_have_its_printed_link(tmp_path):
    url = f"sqlite:///{tmp_path}/jobs.db"
    async with App(url) as app:
        await app.enqueue("t", queue="mail")
    command = [sys.executable, "-m", "asyncqueue", "dashboard", "--url", url, "--port", 0]
    with Process(command, cwd=tmp_path) as server:
        address = (await server.logged("dashboard started"))["url"]
        assert address.startswith("http://127.0.0.1:")
        async with httpx.AsyncClient(trust_env=False, timeout=30, follow_redirects=True) as web:
            assert (await web.get(address.partition("?")[0])).status_code == 401
            assert "mail has 1 waiting job" in text(await web.get(address))
        assert await server.stop() == 0
