"""The store on PostgreSQL."""

from __future__ import annotations

from asyncqueue.stores.contract.records import Exchange, ExchangeResult
from asyncqueue.stores.sql.dialects.base import Connection
from asyncqueue.stores.sql.engines.connection import ServerConnection
from asyncqueue.stores.sql.schema.tables import key_of
from asyncqueue.stores.sql.store import SqlStore


class ProcedureStore(SqlStore):
    async def _exchange_in(self, db: Connection, queue: str, request: Exchange) -> ExchangeResult:
        assert isinstance(db, ServerConnection)
        answer = await super()._exchange_in(db, queue, request)
        spare_slots = len(answer.jobs) < request.count
        db.note_turn(key_of(queue), request.worker, spare_slots=spare_slots, more=answer.more)
        return answer
