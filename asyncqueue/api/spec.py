"""What an enqueue takes, and what it answers."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from asyncqueue.api.options import Options
from asyncqueue.stores.contract.records import Key, NewJob
from asyncqueue.values import meta


@dataclass(slots=True)
class JobSpec:
    """A task's name, encoded arguments and options: all that it takes to make a job."""

    task: str
    payload: bytes
    options: Options
    decode: Callable[[bytes], Any]
    """Turns the stored result into what `job.result()` returns."""

    def new_job(self, extra: meta.Meta, unique: str = "") -> NewJob:
        """A job with `extra` among its metadata. `unique` is a new id, if the caller has one. It
        becomes the job's id, or its nonce if the id was chosen."""
        options, facts, unique = self.options, extra.copy(), unique or meta.new_id()
        if options.id is not None:
            facts["nonce"] = unique
        if options.timeout is not None:
            facts["timeout"] = options.timeout
        if options.keep is not None:
            facts["keep"] = options.keep
        if options.headers:
            facts["headers"] = {**facts.get("headers", {}), **options.headers}
        if options.workflow:
            facts["workflow"] = True
        job = NewJob(
            options.id or unique,
            self.task,
            self.payload,
            meta.dump(facts),
            options.priority,
            options.group,
            options.delay,
            options.at,
        )
        job.expires_in, job.expires_at = options.expires_in, options.expires_at
        job.sequence = options.sequence
        if options.key is not None:
            job.key = Key(options.key, options.debounce, options.max_wait, options.throttle)
        return job


@dataclass(slots=True)
class JobAddress:
    """Where a job is. Reading the job updates this if it has been moved, or merged into another."""

    queue: str
    id: str
    task: str | None = None
    """If given, a job of another task is never taken for this one."""
    meta: bytes | None = None
    """The job's metadata as last seen, whose nonce identifies the job in another queue. With None,
    no other queue is searched."""
    created: bool = False
    """Whether an enqueue made the job; not if a job had the id, or was pending under the key."""
