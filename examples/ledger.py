"""A ledger that posts each account's entries in order, and each exactly once.

    pip install fastapi uvicorn "sqlalchemy[asyncio]" aiosqlite
    uvicorn examples.ledger:api

    curl localhost:8000/accounts/ann/entries --json '{"reference": "a1", "cents": 500}'
    curl localhost:8000/accounts/ann/entries --json '{"reference": "a2", "cents": -900}'
    curl localhost:8000/accounts/ann/entries --json '{"reference": "a3", "cents": -200}'
    curl localhost:8000/accounts/ann              # the overdraft holds up the entry behind it
    curl -X POST localhost:8000/accounts/ann/skip

For more workers, run `asyncqueue worker examples.ledger:app`, and kill them when you like. It keeps
entries and jobs in ./ledger.db. For a server, set DATABASE_URL to a URL such as
postgresql+asyncpg://user@localhost/bank or mysql+asyncmy://user@localhost/bank.
"""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated, Any

from fastapi import FastAPI, HTTPException, Path
from pydantic import BaseModel, Field
from sqlalchemy import BigInteger, String, select
from sqlalchemy.ext.asyncio import async_sessionmaker, create_async_engine
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from asyncqueue import App, Fail, Worker, current_job

DATABASE_URL = os.environ.get("DATABASE_URL", "sqlite+aiosqlite:///ledger.db")
NAME = r"^[a-z0-9-]{1,64}$"
Account = Annotated[str, Path(pattern=NAME)]

engine = create_async_engine(DATABASE_URL)
sessions = async_sessionmaker(engine)
app = App(DATABASE_URL)  # the same database, so that a job can complete in its own transaction


class Base(DeclarativeBase):
    pass


class Posting(Base):
    __tablename__ = "postings"

    id: Mapped[int] = mapped_column(primary_key=True)
    account: Mapped[str] = mapped_column(String(64), index=True)
    reference: Mapped[str] = mapped_column(String(64))
    balance: Mapped[int] = mapped_column(BigInteger)


class Entry(BaseModel):
    reference: str = Field(pattern=NAME)
    cents: int = Field(ge=-(10**12), le=10**12)


@app.task(name="post")
async def post(account: str, entry: Entry) -> int:
    # No row is locked: the sequence lets only one of an account's entries run at a time.
    latest = select(Posting.balance).filter_by(account=account).order_by(Posting.id.desc())
    async with sessions.begin() as db:
        balance = (await db.scalar(latest.limit(1)) or 0) + entry.cents
        if balance < 0:
            raise Fail(f"entry {entry.reference} would overdraw the account")
        db.add(Posting(account=account, reference=entry.reference, balance=balance))
        await current_job().complete(balance, tx=db)  # commits with the row, or not at all
    return balance


@asynccontextmanager
async def lifespan(api: FastAPI) -> AsyncIterator[None]:
    async with engine.begin() as connection:
        await connection.run_sync(Base.metadata.create_all)
    async with Worker(app):
        yield
    await engine.dispose()


api = FastAPI(lifespan=lifespan)


@api.post("/accounts/{account}/entries", status_code=202)
async def submit(account: Account, entry: Entry) -> dict[str, Any]:
    # The id makes it safe for a client to send an entry again.
    in_order = post.options(sequence=account, id=f"{account}/{entry.reference}")
    job = await in_order.enqueue(account, entry)
    return {"job": job.id, "new": job.created}


@api.get("/accounts/{account}")
async def show(account: Account) -> dict[str, Any]:
    async with sessions() as db:
        rows = await db.scalars(select(Posting).filter_by(account=account).order_by(Posting.id))
        postings = [[row.reference, row.balance] for row in rows]
    sequence = await app.queue().sequence(account)
    blocked_by = sequence.job if sequence and sequence.blocked else None
    return {"postings": postings, "blocked_by": blocked_by}


@api.post("/accounts/{account}/skip", status_code=204)
async def skip(account: Account) -> None:
    sequence = await app.queue().sequence(account)
    if sequence is None or not await post.job(sequence.job).skip():
        raise HTTPException(409, "no failed entry holds up this account")
