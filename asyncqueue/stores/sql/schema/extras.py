"""What a job carries if it uses a key, an expiry, followers or a journal."""

from __future__ import annotations

from dataclasses import dataclass, field, fields
from operator import attrgetter

from pydantic_core import from_json, to_json

from asyncqueue.stores.contract.records import Key, Suspension
from asyncqueue.stores.sql.schema.encoding import blob


@dataclass(slots=True)
class Extras:
    """The `extras` column of a job: the fields that are set, as JSON; or NULL if none is."""

    key: Key | None = None
    unresolved: bool = False
    """The job is in the inbox, and whether another absorbs it is still to be decided."""
    from_caller: bool = False
    """The unresolved job was added in a caller's transaction."""
    behind_key: bool = False
    owns_key: bool = False
    """The job has started, so it is its key's running job."""
    retrying: bool = False
    """The keyed job is waiting out a retry, which a newer job supersedes."""
    keep_if_superseded: int | None = None
    first_meta: str | None = None
    """A digest of the job's own `meta`, once a job that it absorbed has replaced that."""
    expires_at: int | None = None
    callbacks: list[bytes] = field(default_factory=list)
    has_journal: bool = False
    suspension: Suspension | None = None

    def has_expired(self, now: int) -> bool:
        return self.expires_at is not None and self.expires_at <= now

    @classmethod
    def unpack(cls, data: object) -> Extras:
        values = from_json(blob(data))
        if key := values.get("key"):
            values["key"] = Key(*key)
        if callbacks := values.pop("followers", None):
            values["callbacks"] = [each.encode() for each in callbacks]
        if suspension := values.get("suspension"):
            wants, until, reason = suspension
            values["suspension"] = Suspension(wants, until, reason.encode())
        return cls(**values)

    def pack(self) -> bytes | None:
        values = {
            name: value
            for name, value in zip(_FIELDS, _values(self), strict=True)
            if value is not None and value is not False
        }
        if key := self.key:
            values["key"] = [key.name, key.debounce, key.max_wait, key.throttle]
        if values.pop("callbacks"):
            values["followers"] = [each.decode() for each in self.callbacks]
        if wait := self.suspension:
            values["suspension"] = [dict(wait.wants), wait.until, wait.reason.decode()]
        return to_json(values) if values else None


_FIELDS = [each.name for each in fields(Extras)]
_values = attrgetter(*_FIELDS)
