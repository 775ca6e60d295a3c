import asyncio
import json

import pytest

from asyncqueue import Retry, Worker

pytestmark = pytest.mark.stores("sqlite")

LINES = '{"name": "Zoë"}\n{"name": "a\u2028b\x85c"}\n'
NAMES = ["Zoë", "a\u2028b\x85c"]
TASKS = """
from asyncqueue import App
print("noise on import")
app = App(max_payload=100)

@app.task(queue="mail")
async def greet(name: str) -> None: ...
"""


async def stored(app, queue="default"):
    queue = app.queue(queue)
    return [await queue.job(job.id).info() async for job in queue.jobs()]


async def test_one_job_takes_every_option_and_an_id_only_once(app, cli):
    words = ["greet", '{"name": "Ann"}', "-q", "mail", "--id", "ann", "--priority", "-5"]
    words += ["--group", "eu", "--at", "2099-01-31T09:00+01:00"]
    assert cli("enqueue", *words).out == "ann\n"
    assert cli("enqueue", *words, "--json").json == {"id": "ann", "queue": "mail", "created": False}
    (job,) = await stored(app, "mail")
    assert (job.task, job.arguments, job.priority, job.group) == (
        "greet",
        {"name": "Ann"},
        -5,
        "eu",
    )
    assert job.run_at.isoformat() == "2099-01-31T08:00:00+00:00"


async def test_wait_prints_the_result_or_the_failure(app, cli):
    @app.task(name="divide", retry=Retry(attempts=1))
    async def divide(a: int, b: int) -> float:
        return a / b

    def wait(arguments):
        return asyncio.to_thread(cli, "enqueue", "divide", arguments, "--wait", check=False)

    async with Worker(app):
        assert (await wait('{"a": 1, "b": 2}')).json == 0.5
        failed = await wait('{"a": 1, "b": 0}')
    assert failed.code == 1 and "ZeroDivisionError" in failed.err


async def test_an_app_in_the_folder_supplies_the_queue_and_checks_the_job(app, cli, write):
    write("tasks.py", TASKS)
    assert cli("enqueue", "greet", '{"name": "Ann"}', "--json").json["queue"] == "mail"
    for words, cause in [
        (["greet", '{"name": 1}'], "argument 'name' must be a valid string"),
        (["greet", f'{{"name": "{"x" * 100}"}}'], "over the limit of 100"),
        (["tasks.gret"], "did you mean 'tasks.greet'?"),
    ]:
        outcome = cli("enqueue", *words, check=False)
        assert outcome.code == 1 and cause in outcome.err
    cli("enqueue", "elsewhere", "--unchecked")
    assert [job.task for job in await stored(app, "mail")] == ["tasks.greet"]
    assert [job.task for job in await stored(app)] == ["elsewhere"]


@pytest.mark.parametrize(
    "data",
    [
        pytest.param(LINES.rstrip("\n").encode(), id="no last newline"),
        pytest.param(LINES.replace("\n", "\r\n\r\n").encode("utf-8-sig"), id="Notepad"),
        pytest.param(LINES.replace("\n", "\r\n").encode("utf-16"), id="PowerShell"),
        pytest.param(LINES.encode("utf-16-be"), id="UTF-16 without a mark"),
        pytest.param(LINES.replace("\n", "\r").encode(), id="carriage returns"),
        pytest.param(LINES.replace("\n{", "\n\ufeff{").encode() + b"\x1a", id="joined by copy"),
        pytest.param(json.dumps([{"name": n} for n in NAMES], indent=2).encode(), id="an array"),
    ],
)
async def test_files_are_read_however_they_were_saved(app, cli, tmp_path, data):
    (tmp_path / "names.jsonl").write_bytes(data)
    assert cli("enqueue", "greet", "--file", "names.jsonl").out == "Enqueued 2 jobs.\n"
    assert [job.arguments["name"] for job in await stored(app)] == NAMES


async def test_lines_may_be_whole_jobs_whose_options_beat_the_flags(app, cli):
    data = b'{"task": "a", "id": "x", "priority": 9, "at": "2001-01-01T00:00Z"}\n' * 2
    data += b'{"task": "b", "arguments": {"n": 1}}\n' * 1200
    outcome = cli("enqueue", "--priority", "1", "--delay", "600", "--json", input=data)
    assert outcome.json == {"enqueued": 1201, "existing": 1}
    own = await app.queue().job("x").info()
    assert (own.state, own.priority) == ("waiting", 9)
    assert [job.priority async for job in app.queue().jobs("scheduled")] == [1] * 1200


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"task": "a",}', "not valid JSON"),
        (b"[1]", "expected a JSON object"),
        (b"{", "whole on its line"),
        (b'{"task": "a", "arguments": {"n": 1e999}}', "not a finite number"),
        (b'{"task": "a", "task": "b"}', "occurs twice"),
        (b'{"task": "a", "arguments": [1]}', "must map parameter names"),
        (b'{"task": "a", "arguments": {"n": "\\ud800"}}', "argument 'n'"),
        (b'{"task": "a", "priorty": 1}', "did you mean 'priority'?"),
        (b'{"task": "a", "priority": 101}', "from -100 to 100"),
        (b'{"task": "a", "at": "2030-01-01 09:00"}', "with a zone"),
        (b'{"n": 1}', 'no "task"'),
        ('{"task": "é"}'.encode("cp1252"), "save the file as UTF-8"),
    ],
)
async def test_a_bad_line_is_named_before_anything_is_written(app, cli, line, cause):
    data = b'{"task": "a"}\r\n' * 600 + b"\r\n" + line
    error = cli("enqueue", "-", input=data, check=False).error
    assert "line 602: " in error and cause in error
    assert await stored(app) == []


async def test_input_is_never_silently_ignored(app, cli):
    assert "--file -" in cli("enqueue", "greet", input=LINES.encode(), check=False).error
    assert "for one job" in cli("enqueue", "a", "-f", "-", "--id", "x", check=False).error
    assert "cannot read no.jsonl" in cli("enqueue", "-f", "no.jsonl", check=False).error
    assert await stored(app) == []


async def test_numbers_are_taken_as_exports_write_them(app, cli):
    lines = [
        {"task": "a", "id": 7, "group": 42, "priority": 3.0},
        {"task": "a", "id": "8", "priority": "-2", "delay": "10m", "timeout": "30"},
    ]
    cli("enqueue", "-", input=json.dumps(lines).encode())
    assert [(job.id, job.group, job.priority, job.state) for job in await stored(app)] == [
        ("8", None, -2, "scheduled"),
        ("7", "42", 3, "waiting"),
    ]
    bad = b'[{"task": "a"}, {"task": "a", "priority": 2.5}]'
    assert "item 2: priority must be a whole" in cli("enqueue", "-", input=bad, check=False).error


async def test_keys_expiry_and_headers_come_from_flags_and_from_lines(app, cli):
    flags = ["--key", "doc-7", "--debounce", "10m", "--max-wait", "1h", "--header", "user=ann"]
    first = cli("enqueue", "index", '{"n": 1}', *flags, "--expires", "2099-01-01T00:00Z")
    assert cli("enqueue", "index", '{"n": 2}', *flags).out == first.out
    line = b'{"task": "poll", "key": "feed", "throttle": 60, "expires": 300, "headers": {"a": "1"}}'
    cli("enqueue", "-", *flags, input=line)

    index, poll = await stored(app)
    assert (index.key, index.arguments, index.headers) == ("doc-7", {"n": 2}, {"user": "ann"})
    assert (poll.key, poll.state, poll.headers) == ("feed", "waiting", {"user": "ann", "a": "1"})
    assert (poll.expires_at - poll.enqueued_at).total_seconds() == 300
    assert "needs a key" in cli("enqueue", "index", "--debounce", "5", check=False).error
