"""The format of the tables, which every verb that writes checks."""

from __future__ import annotations

from asyncqueue.errors import IncompatibleStore
from asyncqueue.stores.contract.store import FORMAT


def refuse_newer(version: int | None) -> None:
    if version is not None and version > FORMAT:
        raise IncompatibleStore(
            f"the database's asyncqueue schema has format {version}, and this release knows "
            f"formats up to {FORMAT}; upgrade asyncqueue"
        )
