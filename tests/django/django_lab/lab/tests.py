"""Run by `manage.py test`."""

import io
import json
import os

from django.core.management import CommandError, call_command
from django.db import connection, transaction
from django.test import TestCase, TransactionTestCase
from shop.models import Order

from asyncqueue.django import app
from asyncqueue.testing import Harness
from lab import tasks


class SeesRows:
    def setUp(self):
        self.jobs = self.enterContext(Harness(app))
        Order.objects.create(email="a@example.com", total=1)

    def test_from_a_plain_test(self):
        jobs = [task.enqueue_sync() for task in (tasks.count, tasks.acount) * 3]
        self.jobs.drain_sync()
        assert [job.result_sync(0) for job in jobs] == [1] * 6
        assert Order.objects.count() == 1  # the test's connection is still open

    async def test_from_an_async_test(self):
        jobs = [await task.enqueue() for task in (tasks.count, tasks.acount)]
        result = await tasks.flaky.aenqueue()
        await self.jobs.drain()
        assert [await job.result(0) for job in jobs] == [1, 1]
        await result.arefresh()
        assert result.status == "SUCCESSFUL"


class InATransaction(SeesRows, TestCase):
    def test_an_isolated_task_stays_in_this_process_and_so_in_the_tests_database(self):
        job = tasks.isolated.enqueue_sync()
        self.jobs.drain_sync()
        assert job.result_sync(0) == (os.getpid(), 1)


class WithCommits(SeesRows, TransactionTestCase):
    pass


class WithTransactions(TestCase):
    def test_a_job_that_is_rolled_back_is_never_enqueued(self):
        with Harness(app, transactions=True) as jobs, self.captureOnCommitCallbacks(execute=True):
            kept = tasks.echo.enqueue()
            with transaction.atomic():
                tasks.echo.enqueue()
                transaction.set_rollback(True)
        assert [job.id for job in jobs.enqueued()] == [kept.id]


class WithoutAHarness(TestCase):
    def test_jobs_stay_in_memory(self):
        result = tasks.echo.enqueue()
        tasks.count.options(tx=connection).enqueue_sync()
        result.refresh()
        assert result.status == "READY"
        assert not [name for name in connection.introspection.table_names() if "asyncq" in name]

    def test_call_command(self):
        result, output = tasks.echo.enqueue(), io.StringIO()
        call_command("asyncqueue", "show", result.id, "--json", stdout=output)
        assert json.loads(output.getvalue())["task"] == "lab.tasks.echo"
        with self.assertRaises(CommandError):
            call_command("asyncqueue", "nosuch")
