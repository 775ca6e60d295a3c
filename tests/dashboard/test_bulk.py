"""One filter chooses the jobs that a page lists, counts and acts on."""

import pytest

from asyncqueue import App, Fail, Worker
from asyncqueue.dashboard import create_dashboard
from tests.dashboard.helpers import anyone, client, confirm, links, press, shown, text
from tests.support import eventually
from tests.support.jobs import Gate, reaches


@pytest.fixture
def web(make_app, app, store_kind):
    """A dashboard without the tasks' code, as with --url. Only one app can reach a memory store."""
    return client(create_dashboard(app if store_kind == "memory" else make_app(), auth=anyone))


async def ids_in(app, state, queue="default"):
    return [job.id async for job in app.queue(queue).jobs(state)]


async def a_moment(app):
    """Wait for the store's clock to move on, as it does while someone reads a question."""

    async def now():
        return (await app.queue().info()).at

    async def has_moved():
        return await now() > start

    start = await now()
    await eventually(has_moved)


async def test_a_tenant_is_named_and_its_unfinished_jobs_are_cancelled(app, web):
    calls = [app.call("t", group="acme" if n % 4 else "small") for n in range(12)]
    await app.enqueue_many([*calls, app.call("t", group="acme", delay=600)])

    page = text(await web.get("jobs?queue=default&state=waiting"))
    assert "Largest backlogs by group 9 acme 9 waiting" in page
    states = ["scheduled", "active", "waiting"]
    question, agree = await confirm(web, "cancel-all", state=states, group="acme")
    assert "Cancel 10 unfinished jobs of group 'acme' in default?" in question
    await a_moment(app)
    await app.enqueue("t", group="acme", id="later")
    assert "Cancelled 10 jobs." in await agree()
    assert [job.id async for job in app.queue().jobs("waiting", group="acme")] == ["later"]

    _, agree = await confirm(web, "retry-failed", state="cancelled", group="acme")
    assert "10 jobs will run again." in await agree()


async def test_the_filter_suggests_counts_and_takes_short_names(app, web):
    @app.task(name="shop.charge")
    async def charge(order: int) -> None:
        raise Fail("declined" if order % 2 else "timed out")

    await app.enqueue_many(charge.options(id=str(n)).call(n) for n in range(6))
    await Worker(app).run(burst=True)

    async def listed(**filters):
        page = await web.get("jobs", params={"queue": "default", "state": "failed", **filters})
        assert '<option value="shop.charge">' in page.text
        return text(page), len(links(page, "./job?"))

    page, rows = await listed(task="charge ", error="DECLINED")
    assert "3 failed jobs of shop.charge with 'DECLINED' in the error" in page and rows == 3
    page, rows = await listed(where="order=4")
    assert "1 failed job with order=4" in page and rows == 1

    _, agree = await confirm(web, "retry-failed", state="failed", task="charge", error="timed")
    assert "3 jobs will run again." in await agree()
    _, agree = await confirm(web, "purge", state="failed", where='{"order": 3}')
    assert "Deleted 1 job." in await agree()
    assert sorted(await ids_in(app, "failed")) == ["1", "5"]


async def test_a_job_that_joins_a_list_after_the_question_is_left_alone(app, web):
    replayed = await app.enqueue("t", id="replayed", priority=9)
    await replayed.cancel()
    await app.enqueue("t", id="counted")
    _, agree = await confirm(web, "purge", state="waiting")
    await a_moment(app)
    await replayed.retry()
    await agree()
    assert await ids_in(app, "waiting") == ["replayed"]


async def test_every_action_checks_the_state_that_the_page_showed(app, web):
    cancelled = await app.enqueue("t", id="x", delay=600)
    promoted = await app.enqueue("t", id="y", delay=600)
    page = await shown(app, "scheduled")
    await cancelled.cancel()
    await promoted.retry()
    for action, id in [("retry", "x"), ("cancel", "y"), ("delete", "x")]:
        answer = await web.post(action, data={**page, "id": id})
        assert "Nothing changed: 1 job had changed in the meantime." in text(answer)
        assert 'id="refusal" role="alert"' in answer.text
    assert (await ids_in(app, "cancelled"), await ids_in(app, "waiting")) == (["x"], ["y"])


async def test_a_job_that_has_left_its_state_and_come_back_is_not_the_one_that_was_shown(app, web):
    job = await app.enqueue("t", id="x")
    await job.cancel()
    page = await web.get("job?queue=default&id=x")
    await a_moment(app)
    await job.retry()
    await job.cancel()
    assert "Nothing changed" in text(await press(web, page, "delete"))


async def test_cancel_all_spares_the_jobs_that_became_active_after_the_question(app, web):
    gate = Gate(app)
    first, second = await app.enqueue_many(gate.task.call(n) for n in range(2))
    async with Worker(app, concurrency=1, grace=0):
        await gate.holds(1)
        question, agree = await confirm(web, "cancel-all", state="active")
        assert "Cancel 1 active job" in question
        await a_moment(app)
        await first.cancel()
        await reaches(second, "active")
        assert "Nothing changed: 1 job had changed in the meantime." in await agree()
        assert (await second.info()).state == "active"


async def test_delete_all_spares_the_jobs_that_were_moved_in_after_the_question(app, web):
    await app.enqueue("t", id="moved-in", queue="other", delay=60)
    await app.enqueue("t", id="counted", delay=600)
    _, agree = await confirm(web, "purge", state="scheduled")
    await a_moment(app)
    await app.queue("other").move("default")
    assert "Deleted 1 job." in await agree()
    assert await ids_in(app, "scheduled") == ["moved-in"]


async def test_scheduled_jobs_can_all_be_run_now(app, web):
    await app.enqueue_many([app.call("t", delay=600)] * 2)
    assert "Run all now" in text(await web.get("jobs?queue=default&state=scheduled"))
    question, agree = await confirm(web, "retry-failed", state="scheduled")
    assert "Run 2 scheduled jobs in default now?" in question
    await agree()
    assert len(await ids_in(app, "waiting")) == 2


async def test_a_move_says_what_stayed_and_an_emptied_queue_can_be_removed(app, web):
    *_, gone = await app.enqueue_many(app.call("t", id=id) for id in "abcd")
    await app.enqueue("t", id="b", queue="slow")
    question = await web.get("jobs?queue=default&state=waiting&confirm=move")
    await gone.delete()
    assert "did you mean 'slow'?" in text(await press(web, question, "move", to="sloww"))
    warned = await press(web, question, "move", to="slow ")
    assert "No worker serves queue 'slow'" in text(warned)
    assert await ids_in(app, "waiting") == ["a", "b", "c"]

    said = text(await press(web, warned, "move", to="slow"))
    assert "Moved 2 jobs. 1 job stayed" in said and "1 job had changed in the meantime." in said
    followed = await web.get("job?queue=default&id=a")
    assert "This one is in slow" in text(followed)
    assert await ids_in(app, "waiting", "slow") == ["b", "a", "c"]

    assert "still has 1 waiting job" in text(await web.post("remove", data={"queue": "default"}))
    await app.queue().job("b").delete()
    assert "Removed the queue." in text(await web.post("remove", data={"queue": "default"}))
    assert [queue.name for queue in await app.queues()] == ["slow"]


async def test_a_job_that_completes_before_a_move_is_not_said_to_have_stayed(app, web):
    @app.task(name="t")
    async def task() -> None:
        await app.queue().pause()

    await app.enqueue_many(task.options(id=id).call() for id in "ab")
    question = await web.get("jobs?queue=default&state=waiting&confirm=move")
    await Worker(app, concurrency=1).run(burst=True)

    warned = await press(web, question, "move", to="slow")
    said = text(await press(web, warned, "move", to="slow"))
    assert "Moved 1 job. 1 job had changed in the meantime." in said and "stayed" not in said


async def test_a_job_that_crashed_its_workers_is_named_and_left_out_of_a_replay():
    class WorkerCrashed(Fail):
        """An error of the type that workers record for a crash."""

    app = App("memory://")
    web = client(create_dashboard(app, auth=anyone))

    @app.task(name="extract")
    async def extract(crash: bool) -> None:
        raise WorkerCrashed if crash else Fail

    await extract.options(id="bad").enqueue(True)
    await Worker(app).run(burst=True)
    overview = text(await web.get(""))
    assert "Job bad (extract) crashed the workers that ran it" in overview
    assert "Retry all" not in overview

    await extract.enqueue(False)
    await Worker(app).run(burst=True)
    question, agree = await confirm(web, "retry-failed", state="failed")
    assert "Retry 1 failed job in default? This leaves out 1 job that crashed" in question
    await agree()
    assert await ids_in(app, "failed") == ["bad"]
    _, agree = await confirm(web, "retry-failed", state="failed", error="WorkerCrashed")
    assert "1 job will run again." in await agree()
