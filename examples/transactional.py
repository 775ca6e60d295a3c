"""A shop whose receipt job exists exactly when its order does.

    pip install fastapi uvicorn "sqlalchemy[asyncio]" aiosqlite
    uvicorn examples.transactional:api

    curl localhost:8000/orders -H 'content-type: application/json' -d '{"email": "a@example.com"}'
    curl localhost:8000/orders/1

It keeps orders and jobs in ./shop.db. For a server, set DATABASE_URL to a URL such as
postgresql+asyncpg://user@localhost/shop or mysql+asyncmy://user@localhost/shop.
"""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from fastapi import FastAPI, HTTPException
from pydantic import BaseModel, Field
from sqlalchemy import String, update
from sqlalchemy.ext.asyncio import async_sessionmaker, create_async_engine
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from asyncqueue import App, Worker

DATABASE_URL = os.environ.get("DATABASE_URL", "sqlite+aiosqlite:///shop.db")

engine = create_async_engine(DATABASE_URL)
sessions = async_sessionmaker(engine, expire_on_commit=False)
app = App(DATABASE_URL)  # the same URL, so jobs live beside the orders


class Base(DeclarativeBase):
    pass


class Order(Base):
    __tablename__ = "orders"

    id: Mapped[int] = mapped_column(primary_key=True)
    email: Mapped[str] = mapped_column(String(255))
    receipt_sent: Mapped[bool] = mapped_column(default=False)


class NewOrder(BaseModel):
    email: str = Field(max_length=255)
    card: str = "valid"


@app.task(name="send_receipt")
async def send_receipt(order_id: int) -> None:
    # The order is always there: no worker could see this job before the commit.
    async with sessions.begin() as session:
        await session.execute(update(Order).where(Order.id == order_id).values(receipt_sent=True))


@asynccontextmanager
async def lifespan(api: FastAPI) -> AsyncIterator[None]:
    async with engine.begin() as connection:
        await connection.run_sync(Base.metadata.create_all)
    async with Worker(app):
        yield
    await engine.dispose()


api = FastAPI(lifespan=lifespan)


@api.post("/orders", status_code=201)
async def place(new: NewOrder) -> dict[str, Any]:
    async with sessions.begin() as session:
        order = Order(email=new.email)
        session.add(order)
        await session.flush()
        await send_receipt.options(tx=session).enqueue(order.id)
        if new.card != "valid":
            raise HTTPException(402, "card declined")  # rolls back the order and its job
    return {"id": order.id}


@api.get("/orders/{id}")
async def show(id: int) -> dict[str, Any]:
    async with sessions() as session:
        order = await session.get(Order, id)
    if order is None:
        raise HTTPException(404, "no such order")
    return {"email": order.email, "receipt_sent": order.receipt_sent}
