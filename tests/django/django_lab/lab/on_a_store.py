"""Run by `python -m lab.on_a_store`, outside Django's test runner, so on a real store."""

import asyncio
import os
import unittest
from contextlib import suppress
from datetime import timedelta

import django

django.setup()

from django.core.cache import cache  # noqa: E402
from django.core.management import call_command  # noqa: E402
from django.db import connection, connections, transaction  # noqa: E402
from django.utils import timezone  # noqa: E402
from shop.models import Order  # noqa: E402

from asyncqueue import ConfigurationError, JobFailed, PayloadTooLarge, Worker  # noqa: E402
from asyncqueue.django import app  # noqa: E402
from asyncqueue.django.framework import TaskResultDoesNotExist, signals  # noqa: E402
from lab import tasks  # noqa: E402

SAME_DATABASE = "ASYNCQUEUE_URL" not in os.environ
POSTGRES = connection.vendor == "postgresql"


def work(**options):
    asyncio.run(Worker(app, queues=["default", "mail"], log_jobs=False, **options).run(burst=True))


def exists(result):
    with suppress(TaskResultDoesNotExist):
        return bool(result.task.get_result(result.id))
    return False


class Case(unittest.TestCase):
    def setUp(self):
        work()  # whatever an earlier test left
        tasks.ran.clear()
        Order.objects.all().delete()


class Results(Case):
    def test_a_result_follows_its_job(self):
        result = tasks.echo.using(priority=7, queue_name="mail").enqueue((1, 2), key={3: None})
        assert result.status == "READY" and result.enqueued_at and len(result.id) <= 64
        work()
        result.refresh()
        assert result.status == "SUCCESSFUL"
        assert result.return_value == [[[1, 2]], {"key": {"3": None}}]
        assert result.enqueued_at <= result.started_at <= result.finished_at
        assert abs(result.finished_at - timezone.now()) < timedelta(minutes=5)
        again = asyncio.run(tasks.echo.aget_result(result.id))
        assert (again.task.priority, again.task.queue_name, again.attempts) == (7, "mail", 1)
        assert again.task.run_after is None
        assert (again.args, again.kwargs) == (result.args, result.kwargs)

    def test_higher_priorities_run_first_and_deferred_tasks_wait(self):
        at = timezone.now().replace(microsecond=0) + timedelta(hours=1)
        later = tasks.echo.using(run_after=at).enqueue("later")
        for priority in (-100, 100, 0):
            tasks.echo.using(priority=priority).enqueue(priority)
        work(concurrency=1)
        assert tasks.ran == [(100,), (0,), (-100,)]
        assert tasks.echo.get_result(later.id).task.run_after == at
        asyncio.run(app.queue().job(later.id).cancel())
        later.refresh()
        assert later.status == "FAILED"
        assert later.errors[-1].exception_class.__name__ == "JobCancelled"

    def test_errors_name_their_classes_and_signals_tell_of_final_outcomes(self):
        heard = []

        def hear(signal, task_result, **_):
            heard.append((signal, task_result.task.name, task_result.status))

        for signal in (signals.task_enqueued, signals.task_started, signals.task_finished):
            signal.connect(hear)
        flaky, broken = asyncio.run(tasks.flaky.aenqueue()), tasks.broken.enqueue()
        work()
        flaky.refresh(), broken.refresh()
        assert flaky.return_value == [2, flaky.id, "from the lifespan"]
        assert [error.exception_class for error in flaky.errors] == [tasks.OutOfStock]
        assert [error.exception_class for error in broken.errors] == [ValueError] * 2
        assert "ValueError: no" in broken.errors[0].traceback
        for name, end in (("flaky", "SUCCESSFUL"), ("broken", "FAILED")):
            assert [(signal, status) for signal, task, status in heard if task == name] == [
                (signals.task_enqueued, "READY"),
                *[(signals.task_started, "RUNNING")] * 2,
                (signals.task_finished, end),
            ]

    def test_what_json_cannot_hold_is_refused_and_never_run_twice(self):
        with self.assertRaises(TypeError):
            tasks.echo.enqueue(timezone.now())
        result = tasks.unstorable.enqueue()
        work()
        result.refresh()
        assert (result.status, tasks.ran) == ("FAILED", ["unstorable"])
        assert result.errors[0].exception_class.__name__ == "TypeError"

    def test_a_failure_that_the_task_never_sees_is_announced_once_and_never_as_a_success(self):
        heard = []

        def hear(task_result, **_):
            heard.append((task_result.id, task_result.status, task_result.errors[-1:]))

        signals.task_finished.connect(hear)
        app.tasks["lab.tasks.overrun"].timeout = 0.3
        late, large = tasks.overrun.enqueue(), tasks.verbose.enqueue()

        async def until_both_threads_have_ended():
            async with Worker(app, log_jobs=False), asyncio.timeout(30):
                while len(heard) < 2 or len(tasks.ran) < 2:
                    await asyncio.sleep(0.02)

        asyncio.run(until_both_threads_have_ended())
        assert sorted(
            (id, status, [error.exception_class.__name__ for error in errors])
            for id, status, errors in heard
        ) == sorted(
            [(late.id, "FAILED", ["TimeoutError"]), (large.id, "FAILED", ["InvalidResult"])]
        )

    def test_a_retry_waits_for_the_query_that_a_timeout_left_running(self):
        async def run():
            async with Worker(app, log_jobs=False):
                with suppress(JobFailed):  # on a busy machine, the retry may time out too
                    await (await tasks.slow_query.enqueue()).result(30)

        asyncio.run(run())
        assert tasks.ran[:2] == ["began", "ended"]

    def test_a_fetched_result_equals_the_one_that_enqueue_returned(self):
        result = tasks.echo.enqueue(1, two=2)
        assert tasks.echo.get_result(result.id) == result
        work()

    def test_the_projects_defaults_apply_to_the_apps_own_decorator_too(self):
        job = tasks.typed_and_broken.enqueue_sync()
        work()
        info = asyncio.run(job.info())
        assert (info.state, info.attempts) == ("failed", 2)

    def test_a_workflow_enqueues_a_task_once_however_often_it_replays(self):
        async def run():
            async with Worker(app, log_jobs=False):
                with self.assertRaisesRegex(JobFailed, "aenqueue"):
                    await (await tasks.welcome_blocking.enqueue()).result(30)
                id, argument = await (await tasks.welcome.enqueue()).result(30)
                await app.queue().job(id).result(30)
                assert (await tasks.echo.aget_result(id)).args == [argument]

        announced = []

        def hear(task_result, **_):
            announced.append(task_result.enqueued_at)

        signals.task_enqueued.connect(hear)
        asyncio.run(run())
        assert tasks.ran == [("once",)]
        assert len(announced) == 1 and announced[0]

    def test_an_id_that_is_unknown_or_another_kind_of_jobs_has_no_result(self):
        for id in ("nosuch", "", "x" * 300, None, tasks.count.enqueue_sync().id):
            with self.assertRaises(TaskResultDoesNotExist):
                tasks.echo.get_result(id)

    @unittest.skipIf(django.VERSION[:2] == (6, 0), "its decorator takes no further keywords")
    def test_a_task_has_its_own_options_and_the_backends(self):
        task = app.tasks["lab.tasks.broken"]
        assert (task.timeout, task.retry.attempts) == (60, 2)

    def test_another_backends_task_can_be_sent_here(self):
        assert "lab.tasks.elsewhere" in app.tasks
        result = tasks.elsewhere.using(backend="default").enqueue()
        work()
        result.refresh()
        assert result.return_value == "here after all"


class Transactions(Case):
    def test_a_job_exists_only_if_every_open_transaction_commits(self):
        for aliases in (["default"], ["other"], ["default", "other"], ["other", "default"]):
            for undone in (None, *aliases):
                result = self.enqueue_within(aliases, undone)
                assert exists(result) == (undone is None), (aliases, undone)

    def enqueue_within(self, aliases, undone):
        if not aliases:
            return tasks.echo.enqueue()
        with transaction.atomic(aliases[0]):
            result = self.enqueue_within(aliases[1:], undone)
            assert not exists(result)
            transaction.set_rollback(aliases[0] == undone, aliases[0])
        return result

    def test_a_savepoint_takes_its_jobs_with_it(self):
        with transaction.atomic():
            kept = tasks.echo.enqueue()
            undone = self.enqueue_within(["default"], "default")
            assert bool(connection.run_on_commit) != SAME_DATABASE  # joined, or else waiting
        assert (exists(kept), exists(undone)) == (True, False)

    def test_arguments_that_are_too_large_are_refused_before_the_commit(self):
        with transaction.atomic("other"), self.assertRaises(PayloadTooLarge):
            tasks.echo.enqueue("x" * 10_000)

    @unittest.skipUnless(SAME_DATABASE, "jobs are on another store")
    def test_tx_takes_djangos_connection(self):
        for tx in (connection, connections["default"]):
            connection.close()
            outside = tasks.count.options(tx=tx).enqueue_sync()
            work()
            with transaction.atomic():
                undone = tasks.echo.enqueue()
                app.enqueue_sync("lab.tasks.echo", id=f"by-name-{undone.id}", tx=tx)
                transaction.set_rollback(True)
            with transaction.atomic():
                Order.objects.create(email="a@example.com", total=1)
                jobs = app.enqueue_many_sync([tasks.count.options(tx=tx).call()] * 2)
            work()
            assert [job.result_sync(0) for job in jobs] == [outside.result_sync(0) + 1] * 2
            with self.assertRaises(TaskResultDoesNotExist):
                tasks.echo.get_result(f"by-name-{undone.id}")

    @unittest.skipUnless(SAME_DATABASE, "jobs are on another store")
    def test_a_task_completes_with_its_own_transaction_or_not_at_all(self):
        for commit, ending in ((True, ("SUCCESSFUL", 1)), (False, ("FAILED", 2))):
            result = tasks.order_once.enqueue(commit)
            work()
            result.refresh()
            assert (result.status, result.attempts) == ending
        assert Order.objects.count() == 1

    def test_an_unusable_tx_is_a_configuration_error(self):
        for tx in (
            connections["other"],
            connections,
            cache,
            transaction.atomic(),
            [],
            {},
            "default",
        ):
            with self.assertRaises(ConfigurationError):
                tasks.count.options(tx=tx).enqueue_sync()
        with self.assertRaises(ConfigurationError):
            asyncio.run(tasks.count.options(tx=connection).enqueue())

    def test_a_plain_dependency_and_the_async_orm_share_a_transaction(self):
        undone, kept = (tasks.order_atomically.enqueue_sync(fail) for fail in (True, False))
        tasks.order_and_fail.enqueue()
        work()
        kept.result_sync(0)
        with self.assertRaisesRegex(JobFailed, "OutOfStock"):
            undone.result_sync(0)
        assert Order.objects.count() == 1


@unittest.skipUnless(POSTGRES, "needs a server that lists and ends connections")
class Connections(Case):
    def test_more_jobs_than_the_pool_has_connections_complete_and_leave_none_open(self):
        jobs = [task.enqueue_sync() for task in (tasks.count, tasks.acount) * 7]
        work()
        assert [job.result_sync(0) for job in jobs] == [0] * 14
        assert [asyncio.run(job.info()).attempts for job in jobs] == [1] * 14
        connection.close()
        stats = connection.pool.get_stats()
        assert stats["pool_available"] == stats["pool_size"] == 4

    def test_a_connection_that_the_server_ends_costs_one_attempt(self):
        job = tasks.cut_off.enqueue_sync()
        work()
        later = tasks.acount.enqueue_sync()
        work()
        assert [asyncio.run(each.info()).attempts for each in (job, later)] == [2, 1]
        assert job.result_sync(0) == later.result_sync(0) == 0


if __name__ == "__main__":
    call_command("migrate", "shop", verbosity=0)
    unittest.main()
