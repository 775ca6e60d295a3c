"""Adding, changing, copying and deleting jobs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from asyncqueue.logs import log
from asyncqueue.stores.contract.changes import Change
from asyncqueue.stores.contract.records import Added, IdTaken, NewJob
from asyncqueue.stores.contract.store import BATCH
from asyncqueue.stores.contract.transfer import JobCopy
from asyncqueue.stores.redis import decoding, encoding
from asyncqueue.stores.redis.catalog import ANY_JOB, Feature, features_of
from asyncqueue.stores.redis.scripts import GENERAL, Build
from asyncqueue.stores.redis.verbs.moves import MoveVerbs

_PLAIN = frozenset[str]()
_LATER = frozenset({"later"})
_KEYED = frozenset({"later", "keyed"})
_KEY_FEATURES: tuple[Feature, ...] = ("keys", "lines")
_WITH_JOURNAL = Build(None, frozenset({"journal"}))
_MOST_SWEEPS = 200


class JobVerbs(MoveVerbs):
    _has_warned_of_channels = False

    async def add(self, queue: str, jobs: Sequence[NewJob]) -> list[Added]:
        known, reply = self._catalog.known(queue), None
        if known is None or known.short_add.is_worth_trying():
            reply = await self._add_cheaply(queue, jobs)
            if known and reply is not False:
                known.short_add.record(served=reply is not None)
            if reply == 1:
                return [True]
        answers, wake_up_refused = reply or await self._catalog.write(
            "add",
            queue,
            encoding.pack_jobs(jobs),
            needs=features_of(jobs),
            parts=ANY_JOB,
            purpose=self._runner.durable,
        )
        if wake_up_refused and not self._has_warned_of_channels:
            self._has_warned_of_channels = True
            log.warning("this Redis user has no channel rights; workers will poll for its jobs")
        return [bool(each) if type(each) is int else _other_job(each) for each in answers]

    async def change(self, queue: str, change: Change) -> int:
        await self._runner.check_rights(queue)
        arguments = encoding.pack_change(change)
        build = _WITH_JOURNAL if change.journal else GENERAL
        return int(await self._runner.script("change", queue, arguments, build=build))

    async def prune(self, queue: str, limit: int = BATCH) -> int:
        await self._runner.check_rights(queue)
        deleted, more, is_moving = await self._runner.script("prune", queue, (limit,))
        # Each script is short, so other clients get their turns while a huge journal goes.
        for _ in range(_MOST_SWEEPS):
            if not more:
                break
            more = await self._runner.script("sweep", queue)
        if is_moving:
            await self._finish_moves(queue)
        return int(deleted)

    async def export(self, queue: str, ids: Sequence[str]) -> list[JobCopy | None]:
        found = await self._runner.read_all("export", queue, (), ids)
        return [each and decoding.copy(each) for each in found]

    async def restore(self, queue: str, copies: Sequence[JobCopy]) -> list[bool]:
        has_keys = any(copy.key or copy.job.key for copy in copies)
        uses: dict[Feature, bool] = {
            "keys": has_keys,
            "lines": has_keys or any(copy.job.sequence for copy in copies),
            "expiry": any(copy.job.expires_at is not None for copy in copies),
            "suspension": any(copy.suspension for copy in copies),
            "callbacks": any(copy.callbacks for copy in copies),
        }
        needs = [feature for feature, is_used in uses.items() if is_used]
        arguments = [part for copy in copies for part in encoding.pack_copy(copy)]
        here = await self._catalog.write(
            "restore", queue, arguments, needs=needs, purpose=self._runner.durable
        )
        return list(map(bool, here))

    async def _add_cheaply(self, queue: str, jobs: Sequence[NewJob]) -> Any:
        """The reply of a small script, which is None if it declined. False if none can do it."""
        purpose = self._runner.durable
        if len(jobs) == 1 and (arguments := encoding.pack_short_job(job := jobs[0])):
            return await self._catalog.write(
                "short/add",
                queue,
                arguments,
                needs=_KEY_FEATURES if job.key else (),
                parts=_KEYED if job.key else _LATER if job.delay else _PLAIN,
                purpose=purpose,
            )
        if any(encoding.has_options(job) or len(job.payload) > encoding.INLINE for job in jobs):
            return False
        return await self._catalog.write("add", queue, encoding.pack_jobs(jobs), purpose=purpose)


def _other_job(answer: bytes | list[bytes]) -> Added:
    return answer.decode() if isinstance(answer, bytes) else IdTaken(answer[0].decode())
