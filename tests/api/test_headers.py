"""Headers, and the hooks that set them."""

from contextvars import ContextVar

import pytest

from asyncqueue import ConfigurationError, current_job
from tests.support.jobs import counts, drain, recorder

request_id = ContextVar("request_id", default=None)


async def test_headers_follow_a_job_into_the_jobs_that_it_enqueues(app):
    seen = {}

    @app.on_enqueue
    def stamp(headers):
        if request_id.get():
            headers["request_id"] = request_id.get()

    @app.task
    def leaf(name: str) -> None:
        seen[name] = dict(current_job().headers)

    @app.task
    def middle() -> None:
        leaf.options(headers={"user": "8"}).enqueue_sync("grandchild")

    @app.task
    async def root() -> None:
        await leaf.enqueue("child")
        await app.enqueue_many([middle.call()])

    token = request_id.set("r1")
    job = await root.options(headers={"user": "7"}).options(headers={"é": "\n"}).enqueue()
    request_id.reset(token)
    await leaf.enqueue("unrelated")
    await drain(app)

    sent = {"request_id": "r1", "user": "7", "é": "\n"}
    assert (await job.info()).headers == sent
    assert seen == {"unrelated": {}, "child": sent, "grandchild": {**sent, "user": "8"}}


@pytest.mark.stores("memory")
@pytest.mark.parametrize(
    ("headers", "complaint"),
    [
        ({"user": 7}, "must be text"),
        ({"": "a"}, "name"),
        ({"a": "x" * 20_000}, "over the limit"),
        ({"a": "\ud800"}, "Unicode"),
    ],
)
async def test_unusable_headers_are_refused_from_options_and_hooks_alike(app, headers, complaint):
    record, _ = recorder(app)
    with pytest.raises(ConfigurationError, match=complaint):
        record.options(headers=headers)
    app.on_enqueue(lambda given: given.update(headers))
    with pytest.raises(ConfigurationError, match=complaint):
        await record.enqueue(1)
    assert await app.queue().counts() == counts()
