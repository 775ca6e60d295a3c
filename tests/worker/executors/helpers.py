import psutil
import pytest

from asyncqueue import JobFailed

WAIT = 30


def living(pids):
    def lives(pid):
        try:
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return list(filter(lives, pids))


async def failure_of(job):
    with pytest.raises(JobFailed) as caught:
        await job.result(WAIT)
    return caught.value.error
