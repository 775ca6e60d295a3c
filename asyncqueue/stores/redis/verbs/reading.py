"""Reading jobs, by id and by page."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from asyncqueue.errors import ConfigurationError
from asyncqueue.stores.contract.records import StoredJob
from asyncqueue.stores.contract.store import BATCH
from asyncqueue.stores.redis import decoding
from asyncqueue.stores.redis.decoding import Found
from asyncqueue.stores.redis.verbs.base import Verbs
from asyncqueue.values import checks
from asyncqueue.values.model import State


class _Place(NamedTuple):
    """An entry of a state's index. A cursor is the place of the last entry that was read."""

    member: bytes
    score: int = 0

    @classmethod
    def of(cls, cursor: str) -> _Place:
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
        cursor: str | None = None,
        limit: int = BATCH,
        reverse: bool = False,
    ) -> tuple[list[StoredJob], str | None]:
        after = _Place.of(cursor) if cursor else None
        by_lane = state == "waiting" and group is not None
        most = limit if task is None and (group is None or by_lane) else BATCH
        if by_lane:
            arguments = (group or "", most + 1, int(reverse), after.member if after else b"")
            places = list(map(_Place, await self._runner.script("scan_group", queue, arguments)))
        else:
            places = await self._places(queue, state, after, most + 1, reverse)

        ids = [decoding.id_in(state, place.member) for place in places[:most]]
        found = await self._runner.read_all("find", queue, ("head",), ids)
        jobs: list[StoredJob] = []
        read = 0
        for id, parts, place in zip(ids, found, places, strict=False):
            if len(jobs) == limit:
                break
            read += 1
            job = parts and decoding.stored(Found(*parts), bodies=False)
            if job is None and await self._is_indexed(queue, state, place):
                job = decoding.unreadable(id, state)
            if job is None or (job.id, job.state) != (id, state):
                continue
            if task in (None, job.task) and group in (None, job.group):
                jobs.append(job)
        return jobs, None if read == len(places) else places[read - 1].cursor

    async def _places(
        self, queue: str, state: State, after: _Place | None, count: int, reverse: bool
    ) -> list[_Place]:
        if state == "active":
            # Scores are lock expiries, which move. There are only as many entries as busy slots.
            places = list(map(_Place, await self._runner.command("ZRANGE", queue, "active", 0, -1)))
            rest = (p for p in places if not after or (p < after if reverse else p > after))
            return sorted(rest, reverse=reverse)[:count]
        start = (after.score, after.member) if after else ("", "")
        flat = await self._runner.script("scan", queue, (state, count, int(reverse), *start))
        return [_Place(member, int(float(score))) for member, score in decoding.pairs(flat)]

    async def _is_indexed(self, queue: str, state: State, place: _Place) -> bool:
        """Tells a job whose record is lost from one that was deleted a moment ago."""
        return await self._runner.command("ZSCORE", queue, state, place.member) is not None
