"""Reading files of jobs, whatever their layout and size."""

import io
import json
import sys
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from asyncqueue import InvalidArguments
from asyncqueue.cli import jobfile

LIMIT = 100_000


class Endless(io.RawIOBase):
    """`start`, and then `rest` for ever."""

    def __init__(self, start, rest):
        self.pending, self.rest, self.given = start, rest, 0

    def readable(self):
        return True

    def readinto(self, buffer):
        if len(self.pending) < len(buffer):
            self.pending += self.rest * len(buffer)
        buffer[:], self.pending = self.pending[: len(buffer)], self.pending[len(buffer) :]
        self.given += len(buffer)
        return len(buffer)


def read(data):
    raw = io.BytesIO(data) if isinstance(data, bytes) else data
    entries = jobfile.JobFile(io.BufferedReader(raw), LIMIT)
    return [(entry.line, jobfile.parse(entry.text)) for entry in entries]


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(
    st.lists(
        st.dictionaries(st.text(max_size=3), st.text('a"]},\\\né') | st.floats(0, 1) | st.none())
    ),
    st.sampled_from([None, 2]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.integers(1, 9),
)
def test_an_array_and_lines_give_the_same_jobs_wherever_a_read_ends(jobs, indent, encoding, chunk):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jobfile, "_CHUNK", chunk)
        for text in (json.dumps(jobs, indent=indent), "\n".join(map(json.dumps, jobs))):
            found = read(f"  {text}".replace("\n", "\r\n").encode(encoding))
            assert [job for _, job in found] == jobs


@pytest.mark.parametrize(
    ("start", "rest", "cause"),
    [
        (b'{}\n{"a": "', b"x", "line 2: the job is longer than the limit of 100,000 bytes"),
        (b'{"a": [', b"[],", "longer than the limit"),
        (b'[{}, {"a": [', b"[],", "longer than the limit"),
        (b'[{"a": "', b"\\u00e9", "longer than the limit"),
        (b"[", b"[],", "expected a JSON object"),
    ],
)
def test_an_endless_job_is_refused_without_being_read(start, rest, cause):
    stream = Endless(start, rest)
    with pytest.raises(InvalidArguments, match=cause):
        read(stream)
    assert stream.given < 20 * LIMIT


def test_the_limit_is_on_one_job_and_allows_for_escapes():
    job = {"text": "é" * (LIMIT // 2 - 20)}
    assert read(json.dumps(job).encode()) == [(1, job)]
    assert read(json.dumps([job] * 5).encode()) == [(1, job)] * 5


@pytest.mark.parametrize("separators", [(",", ":"), (", ", ": ")])
@pytest.mark.parametrize("options", [{}, {"task": "t", "id": 7, "headers": {"a": "b" * 900}}])
def test_a_job_just_over_the_limit_is_refused_before_it_is_parsed(options, separators):
    def entries(size):
        arguments = {"rows": [[]] * (LIMIT // 3 - 100), "pad": ""}
        arguments["pad"] = "x" * (size - len(json.dumps(arguments, separators=(",", ":"))))
        job = {**options, "arguments": arguments} if options else arguments
        stream = io.BytesIO(json.dumps(job, separators=separators).encode() + b"\n")
        return list(jobfile.JobFile(io.BufferedReader(stream), LIMIT, list(options)))

    assert len(entries(LIMIT)) == 1
    with pytest.raises(InvalidArguments, match="longer than the limit"):
        entries(LIMIT + 2)


def test_a_long_line_of_empty_lists_is_refused_in_memory_near_the_limit():
    limit = 1 << 20
    stream = io.BufferedReader(io.BytesIO(b'{"rows":[' + b"[]," * (limit // 3) + b"[]]}\n"))
    tracemalloc.start()
    try:
        with pytest.raises(InvalidArguments, match="longer than the limit"):
            list(jobfile.JobFile(stream, limit, []))
        assert tracemalloc.get_traced_memory()[1] < 10 * limit  # parsed, it takes over 20 times
    finally:
        tracemalloc.stop()


def test_carriage_returns_are_blank_lines():
    assert read(b"{}" + b"\r" * 100_000 + b"{}") == [(1, {}), (100_001, {})]


# Python 3.14's parser reaches the end of this nesting, and finds the brackets unclosed.
TOO_DEEP = "nested too deeply" if sys.version_info < (3, 14) else "expecting value at column 50007"


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b'[\n{},\n{"a": "}\n]', "line 3: .* a quote is never closed"),
        (b"[{},\n]", "line 2: .*a comma follows"),
        (b"[{}\n{}]", "line 2: not valid JSON"),
        (b"[{}, {}", "the end of the file"),
        (b"[{}]\n[{}]", "line 2: text follows the array"),
        (b'[{"a": ' + b"[" * 50_000 + b"}]", TOO_DEEP),
        ("{}\n{}".encode("utf-16")[:-1], "not valid UTF-16"),
    ],
    ids=range(7),
)
def test_a_broken_file_is_refused_at_its_line(data, cause):
    with pytest.raises(InvalidArguments, match=cause):
        read(data)
