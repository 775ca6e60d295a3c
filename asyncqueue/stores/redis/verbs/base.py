"""What the verbs of every subject have at hand."""

from __future__ import annotations

from abc import ABC

from asyncqueue.stores.contract.store import Store
from asyncqueue.stores.redis.catalog import Catalog
from asyncqueue.stores.redis.runner import Runner


class Verbs(Store, ABC):
    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._catalog = Catalog(runner)
