"""`<prefix>_enqueue`, as a trigger or a program in another language calls it."""

import contextlib
import json
import random
from datetime import UTC, datetime, timedelta

import psycopg
import pytest

from asyncqueue import App, JobFailed, Worker
from asyncqueue.stores.contract.records import Notification
from asyncqueue.stores.sql.schema.tables import key_of
from tests.stores.contract.driver import Claimer, add, find, listed
from tests.stores.sql.helpers import hearing, with_procedures
from tests.support import eventually

pytestmark = pytest.mark.stores("postgres")


@pytest.fixture
async def enqueue(store, admin, prefix):
    await store.migrate()

    def enqueue(task="t", args="{}", *, tx=None, queue="q", **options):
        given = {"queue": queue, **options}
        named = "".join(f", {name} => %s" for name in given)
        sql = f"SELECT {prefix}_enqueue(%s, %s::jsonb{named})"
        values = [task, args, *given.values()]
        return (tx.execute(sql, values).fetchall() if tx else admin.server.sql(sql, values))[0][0]

    return enqueue


async def test_a_trigger_enqueues_a_job_that_runs(enqueue, admin, prefix):
    app = App(with_procedures(admin.url, "on"), prefix=prefix)

    @app.task(name="billing.post")
    async def post(entry: dict[str, int]) -> int:
        return entry["cents"]

    admin.sql(
        f"CREATE TABLE {prefix}_ledger (cents int); "
        f"CREATE FUNCTION {prefix}_post() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN "
        f"PERFORM {prefix}_enqueue('billing.post', jsonb_build_object('entry', NEW), "
        "id => 'entry ' || NEW.cents, sequence => 'acct-7'); RETURN NULL; END $$; "
        f"CREATE TRIGGER post AFTER INSERT ON {prefix}_ledger "
        f"FOR EACH ROW EXECUTE FUNCTION {prefix}_post(); INSERT INTO {prefix}_ledger VALUES (5)"
    )
    malformed = [
        enqueue("billing.post", args, queue=None)
        for args in (
            "{}",
            '{"entry": "five"}',
            '{"entry": {"cents": 1e100000}}',
            '{"entry": ' + "[" * 2000 + "]" * 2000 + "}",
            '{"entry": {"cents": 1}, "unknown": 1}',
        )
    ]
    async with app, Worker(app, log_jobs=False):
        assert await post.job("entry 5").result(30) == 5
        for id in malformed:
            with pytest.raises(JobFailed):
                await post.job(id).result(30)
        assert await post.job(enqueue(post.name, '{"entry": {"cents": 6}}', queue=None)).result(30)


async def test_the_job_is_part_of_the_callers_transaction_and_wakes_a_worker(enqueue, store, admin):
    heard = await hearing(store)
    with contextlib.closing(admin.connect()) as tx:
        enqueue(tx=tx)
        tx.rollback()
        kept = enqueue(tx=tx)
        assert await Claimer(store).take() == []
        tx.commit()
    await eventually(lambda: Notification.ADDED in heard)
    assert await listed(store) == [kept]


async def test_the_options_mean_what_they_do_in_python(enqueue, store):
    at = datetime.now(UTC).replace(microsecond=1) + timedelta(days=1)
    stored = await find(store, enqueue("é", '{"n": 1}', group_name="g", priority=-7, run_at=at))
    assert (stored.task, json.loads(stored.payload), stored.group) == ("é", {"n": 1}, "g")
    assert (stored.state, stored.priority) == ("scheduled", -7)
    assert stored.ready_at == int(at.timestamp()) * 1000 + 1

    first, second = (enqueue(args=f'{{"version": {n}}}', key="doc") for n in (1, 2))
    merged = await find(store, second)
    assert (merged.id, json.loads(merged.payload)) == (first, {"version": 2})


async def test_a_sequence_follows_the_order_of_the_commits(enqueue, store, admin):
    with contextlib.closing(admin.connect()) as slow:
        late = enqueue(tx=slow, sequence="s")
        early = enqueue(sequence="s")
        slow.commit()
    claimer = Claimer(store)
    assert await claimer.take(5) == [early]
    await claimer.settle([early])
    assert await claimer.take(5) == [late]


async def test_an_id_belongs_to_one_task_and_is_never_silently_dropped(enqueue, store):
    assert [enqueue(id="a"), enqueue(id="a")] == await listed(store) * 2
    with pytest.raises(psycopg.errors.UniqueViolation, match="belongs to a job of the task 't'"):
        enqueue("other", id="a")
    claimer = Claimer(store)
    await claimer.settle(await claimer.take(), keep=0)
    with pytest.raises(psycopg.errors.SerializationFailure, match="try again"):
        enqueue(id="a")
    await store.prune("q")
    assert [enqueue(id="a")] == await listed(store)


async def test_what_python_would_refuse_is_refused(enqueue, store):
    for problem, call in [
        ("task must be", {"task": None}),
        ("task must be", {"task": "a\nb"}),
        ("queue must be", {"queue": ""}),
        ("id must be", {"id": "x" * 256}),
        ("group_name must be", {"group_name": "a\u200bb"}),
        ("JSON object", {"args": '["s3cret"]'}),
        ("JSON object", {"args": None}),
        ("over the limit", {"args": json.dumps({"a": "s3cret" * 3_000_000})}),
        ("either id or key", {"id": "a", "key": "k"}),
        ("either sequence or key", {"sequence": "s", "key": "k"}),
        ("priority must be", {"priority": 101}),
        ("year 9999", {"run_at": "infinity"}),
    ]:
        with pytest.raises(psycopg.errors.InvalidParameterValue, match=problem) as refusal:
            enqueue(**call)
        assert "s3cret" not in str(refusal.value)
    assert await store.queues() == []


async def test_it_runs_with_the_callers_rights(enqueue, admin, prefix):
    admin.sql(f"CREATE ROLE {prefix}")
    with contextlib.closing(admin.connect()) as tx:
        tx.execute(f"SET ROLE {prefix}")
        with pytest.raises(psycopg.errors.InsufficientPrivilege):
            enqueue(tx=tx)
    admin.sql(
        f"GRANT SELECT ON {prefix}_format, {prefix}_queuestate, {prefix}_workers TO {prefix}; "
        f"GRANT SELECT (seq, id, queue_key, task, keep_until), INSERT, UPDATE (seq) "
        f"ON {prefix}_jobs TO {prefix}; GRANT INSERT ON {prefix}_changes TO {prefix}"
    )
    with contextlib.closing(admin.connect()) as tx:
        tx.execute(f"SET ROLE {prefix}")
        for _ in range(2):
            assert enqueue(tx=tx, id="a", sequence="s") == "a"
            tx.commit()


async def test_a_queue_that_was_never_used_gets_the_key_that_python_gives_it(
    enqueue, admin, prefix
):
    pick = random.Random(0)
    names = ["".join(pick.choices("aé😀 '", k=n)) for n in (1, 7, 60, 255)]
    names += ["x" * n for n in (127, 128, 129)]
    keys = admin.server.sql(f"SELECT {prefix}_queuekey(unnest(%s::text[]))", [names])
    assert [key for (key,) in keys] == [key_of(name) for name in names]


async def test_a_queue_in_use_keeps_its_order(enqueue, store):
    await add(store, "first")
    await Claimer(store).exchange()
    assert ["first", enqueue()] == await listed(store)
