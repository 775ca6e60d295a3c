"""Reading jobs, by id and by page."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from asyncqueue.errors import ConfigurationError
from asyncqueue.stores.contract.records import StoredJob
from asyncqueue.stores.contract.store import BATCH
from asyncqueue.stores.redis import decoding
from asyncqueue.stores.redis.connection.pipeline import Command
from asyncqueue.stores.redis.decoding import Found
from asyncqueue.stores.redis.verbs.base import Verbs
from asyncqueue.values import checks
from asyncqueue.values.model import FINISHED, State


class _Entry(NamedTuple):
    """An entry of a state's index. A cursor names the last one that was read."""

    member: bytes
    score: int = 0

    @classmethod
    def of(cls, cursor: str) -> _Entry:
        score, _, member = cursor.partition(".")
        try:
            return cls(bytes.fromhex(member), int(score))
        except ValueError:
            raise ConfigurationError(f"{checks.brief(cursor)} is not a page's cursor") from None

    @property
    def cursor(self) -> str:
        return f"{self.score}.{self.member.hex()}"


class ReadingVerbs(Verbs):
    async def find(
        self,
        queue: str,
        ids: Sequence[str],
        *,
        bodies: bool,
        results: bool = False,
        watch: bool = False,
    ) -> list[StoredJob | None]:
        depth = "bodies" if bodies else "result" if results else "head"
        if watch:
            found = await self._runner.read_all("watch", queue, (depth, int(results)), ids)
        else:
            found = await self._runner.read_all("find", queue, (depth,), ids)
        # An unreadable record stays pending until a claim reaches it and turns it into a failure.
        return [
            parts
            and (
                decoding.stored(Found(*parts), bodies=bodies) or decoding.unreadable(id, "waiting")
            )
            for id, parts in zip(ids, found, strict=True)
        ]

    async def scan(
        self,
        queue: str,
        state: State,
        *,
        task: str | None = None,
        group: str | None = None,
        sequence: str | None = None,
        cursor: str | None = None,
        limit: int = BATCH,
        reverse: bool = False,
    ) -> tuple[list[StoredJob], str | None]:
        after = _Entry.of(cursor) if cursor else None
        by_line = sequence is not None and state not in FINISHED
        by_lane = state == "waiting" and group is not None and not by_line
        is_exact = task is None and sequence is None and (group is None or by_lane)
        most = limit if is_exact else BATCH
        if by_line:
            entries = await self._line(queue, sequence or "", state, after, most + 1, reverse)
        elif by_lane:
            arguments = (group or "", most + 1, int(reverse), after.member if after else b"")
            entries = list(map(_Entry, await self._runner.script("scan_group", queue, arguments)))
        else:
            entries = await self._entries(queue, state, after, most + 1, reverse)

        # An entry of a line ends as one of a lane does.
        ids = [decoding.id_in("waiting" if by_line else state, e.member) for e in entries[:most]]
        found = await self._runner.read_all("find", queue, ("head",), ids)
        jobs: list[StoredJob] = []
        read = 0
        for id, parts, entry in zip(ids, found, entries, strict=False):
            if len(jobs) == limit:
                break
            read += 1
            job = parts and decoding.stored(Found(*parts), bodies=False)
            if job is None and not by_line and await self._is_indexed(queue, state, entry):
                job = decoding.unreadable(id, state)
            if job is None or (job.id, job.state) != (id, state):
                continue
            if (
                task in (None, job.task)
                and group in (None, job.group)
                and sequence in (None, job.sequence)
            ):
                jobs.append(job)
        return jobs, None if read == len(entries) else entries[read - 1].cursor

    async def _entries(
        self, queue: str, state: State, after: _Entry | None, count: int, reverse: bool
    ) -> list[_Entry]:
        if state == "active":
            # Scores are lock expiries, which move. There are only as many entries as busy slots.
            locks = map(_Entry, await self._runner.command("ZRANGE", queue, "active", 0, -1))
            rest = (e for e in locks if not after or (e < after if reverse else e > after))
            return sorted(rest, reverse=reverse)[:count]
        start = (after.score, after.member) if after else ("", "")
        flat = await self._runner.script("scan", queue, (state, count, int(reverse), *start))
        return [_Entry(member, int(float(score))) for member, score in decoding.pairs(flat)]

    async def _line(
        self, queue: str, name: str, state: State, after: _Entry | None, count: int, reverse: bool
    ) -> list[_Entry]:
        """The entries of a sequence that may be in a state; see lua/lib/lines.lua."""
        line = b"\0\0" + name.encode()
        low, high = b"[%b\0" % line, b"(%b\1" % line
        if state != "scheduled":  # only the first job can be waiting or active
            count, reverse = 1, False
        start, end = (high, low) if reverse else (low, high)
        if after and after.member.startswith(line + b"\0"):
            start = b"(" + after.member
        options: Command = ("BYLEX", *["REV"] * reverse, "LIMIT", 0, count)
        found = await self._runner.command("ZRANGE", queue, "lines", start, end, *options)
        return list(map(_Entry, found))

    async def _is_indexed(self, queue: str, state: State, entry: _Entry) -> bool:
        """Tells a job whose record is lost from one that was deleted a moment ago."""
        if state == "active":
            id = decoding.id_in(state, entry.member)
            if await self._runner.command("HGET", queue, "revoked", id):
                return False
        return await self._runner.command("ZSCORE", queue, state, entry.member) is not None
