"""Spread a pytest suite over workers, a file to a job, and give flaky files another chance.

    python examples/spread_tests.py tests --workers 4

A file that fails goes back into the queue a few places from the front: it runs again soon rather
than after the whole suite, and on another worker if one is live, in case the first one's machine
was to blame. To add machines, give each the same checkout and ASYNCQUEUE_URL, and run:

    asyncqueue worker examples/spread_tests.py --concurrency 1
"""

import argparse
import asyncio
import subprocess
import sys
from pathlib import Path

from asyncqueue import App, Job, JobFailed, Requeue

app = App(prefix="spread-tests")

NO_TESTS_COLLECTED = 5


class TestsFailed(Exception):
    pass


@app.task(
    name="run_file",
    queue="tests",
    retry=Requeue(attempts=3, offset=2),
    timeout=600,
    keep_failed=3600,
)
async def run_file(path: str) -> str:
    """Run one file's tests, and return pytest's summary."""
    command = [sys.executable, "-m", "pytest", "-q", "--", path]
    pytest = await asyncio.create_subprocess_exec(
        *command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )
    try:
        output = (await pytest.communicate())[0].decode(errors="replace").strip()
    finally:
        if pytest.returncode is None:  # a timeout or a shutdown cancelled this handler
            pytest.kill()
            await pytest.wait()
    if pytest.returncode not in (0, NO_TESTS_COLLECTED):
        raise TestsFailed(output[-2000:])
    return output.splitlines()[-1]


async def report(path: Path, job: Job[str]) -> bool:
    try:
        summary = await job.result()
    except JobFailed as failure:
        print(f"FAILED {path}\n{failure.error}")
        return False
    attempts = (await job.info()).attempts
    print(f"passed {path}: {summary}" if attempts == 1 else f"flaky  {path}: attempt {attempts}")
    return True


async def spread(paths: list[Path]) -> bool:
    jobs = await app.enqueue_many(run_file.call(str(path)) for path in paths)
    try:
        return all(await asyncio.gather(*map(report, paths, jobs)))
    finally:
        for job in jobs:  # or an interrupted run would leave its files to the next one
            await job.delete()


def main() -> None:
    parser = argparse.ArgumentParser(description="Spread a pytest suite over workers.")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--workers", type=int, default=2, help="how many to start on this machine")
    options = parser.parse_args()
    paths = sorted(options.folder.rglob("test_*.py"))
    if not paths:
        parser.error(f"there is no test_*.py under {options.folder}")
    command = [sys.executable, "-m", "asyncqueue", "worker", __file__, "--concurrency", "1"]
    command += ["--log-level", "critical"]
    workers = [subprocess.Popen(command) for _ in range(options.workers)]
    try:
        passed = asyncio.run(spread(paths))
    finally:
        for worker in workers:
            worker.terminate()
        for worker in workers:
            worker.wait()
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
