"""Adding, changing, moving and deleting jobs."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

from asyncqueue.logs import log
from asyncqueue.stores.contract.journal import Handover
from asyncqueue.stores.contract.records import Added, NewJob
from asyncqueue.stores.contract.store import BATCH, Action
from asyncqueue.stores.contract.transfer import JobCopy
from asyncqueue.stores.redis import decoding, encoding
from asyncqueue.stores.redis.catalog import Feature
from asyncqueue.stores.redis.connection.pipeline import Argument
from asyncqueue.stores.redis.connection.router import Purpose
from asyncqueue.stores.redis.verbs.base import Verbs
from asyncqueue.values.model import State

ANY_INSERT = frozenset({"options", "reuse"})
"""The parts with which a script can add any job; see lua/lib/insert.lua."""
_PLAIN = frozenset[str]()
_WITH_OPTIONS = frozenset({"options"})
_LATER = frozenset({"later"})
_KEYED = frozenset({"later", "keyed"})
_MOST_SWEEPS = 200


def features_of(jobs: Iterable[NewJob]) -> set[Feature]:
    features: set[Feature] = set()
    for job in jobs:
        if job.key:
            features.add("keys")
        if job.expires_in is not None or job.expires_at is not None:
            features.add("expiry")
        if job.callback:
            features.add("followers")
    return features


class JobVerbs(Verbs):
    _has_warned_of_channels = False

    async def add(self, queue: str, jobs: Sequence[NewJob]) -> list[Added]:
        reply = await self._add_short(queue, jobs[0]) if len(jobs) == 1 else None
        if reply == 1:
            return [True]
        answers, wake_up_refused = reply or await self._add_any(queue, jobs)
        if wake_up_refused and not self._has_warned_of_channels:
            self._has_warned_of_channels = True
            log.warning("this Redis user has no channel rights; workers will poll for its jobs")
        return [each.decode() if isinstance(each, bytes) else bool(each) for each in answers]

    async def change(
        self,
        queue: str,
        action: Action,
        ids: Sequence[str],
        *,
        only: State | None = None,
        keep: int | None = None,
        request: str = "",
    ) -> int:
        await self._catalog.check_rights(queue)
        options = (action, encoding.CODES[only] if only else "", "" if keep is None else keep)
        return int(await self._runner.script("change", queue, (*options, request, *ids)))

    async def prune(self, queue: str, limit: int = BATCH) -> int:
        await self._catalog.check_rights(queue)
        deleted, more = await self._runner.script("prune", queue, (limit,))
        # Each script is short, so other clients get their turns while a huge journal goes.
        for _ in range(_MOST_SWEEPS):
            if not more:
                break
            more = await self._runner.script("sweep", queue)
        return int(deleted)

    async def hand_over(self, queue: str, handovers: Sequence[Handover]) -> list[bool]:
        arguments: list[Argument] = []
        for each in handovers:
            state = encoding.CODES[each.state]
            arguments += (each.id, state, each.attempts, each.enqueued_at, each.data)
        applied = await self._catalog.write("hand_over", queue, arguments, needs=["followers"])
        return list(map(bool, applied))

    async def export(self, queue: str, ids: Sequence[str]) -> list[JobCopy | None]:
        found = await self._runner.read_all("export", queue, (), ids)
        return [each and decoding.copy(each) for each in found]

    async def restore(self, queue: str, copies: Sequence[JobCopy]) -> list[bool]:
        uses: dict[Feature, bool] = {
            "keys": any(copy.key or copy.job.key for copy in copies),
            "expiry": any(copy.job.expires_at is not None for copy in copies),
            "suspension": any(copy.suspension for copy in copies),
            "followers": any(copy.callbacks for copy in copies),
        }
        needs = [feature for feature, is_used in uses.items() if is_used]
        arguments = [part for copy in copies for part in encoding.pack_copy(copy)]
        here = await self._catalog.write(
            "restore", queue, arguments, needs=needs, purpose=self._purpose
        )
        return list(map(bool, here))

    @property
    def _purpose(self) -> Purpose:
        return "replicated" if self._runner.replicas else "main"

    async def _add_short(self, queue: str, job: NewJob) -> Any:
        known, arguments = self._catalog.known(queue), encoding.pack_short_job(job)
        if known is None or arguments is None or not known.short_add.is_worth_trying():
            return None
        reply = await self._catalog.write(
            "short/add",
            queue,
            arguments,
            needs=["keys"] if job.key else (),
            parts=_KEYED if job.key else _LATER if job.delay else _PLAIN,
            purpose=self._purpose,
        )
        known.short_add.record(served=reply is not None)
        return reply

    async def _add_any(self, queue: str, jobs: Sequence[NewJob]) -> Any:
        unusual = [j for j in jobs if encoding.has_options(j) or len(j.payload) > encoding.INLINE]
        arguments, needs = encoding.pack_jobs(jobs), features_of(unusual)
        write = partial(
            self._catalog.write, "add", queue, arguments, needs=needs, purpose=self._purpose
        )
        return await write(parts=_WITH_OPTIONS if unusual else _PLAIN) or await write(
            parts=ANY_INSERT
        )
