"""Checked by mypy --strict, never run. Each `type: ignore` is an error that must be reported."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import assert_type

from pydantic import BaseModel

from tailrace import Agent, Ask, Budget, Result, ToolContext, tool
from tailrace.models.scripted import ScriptedModel


class Ticket(BaseModel): ...


class Resolution(BaseModel): ...


class Order(BaseModel): ...


class Shop:
    async def order(self, user: str | None, order_id: str) -> Order:
        return Order()


@asynccontextmanager
async def open_shop() -> AsyncIterator[Shop]:
    yield Shop()


@tool(effect="read")
async def find_order(ctx: ToolContext[Shop], order_id: str) -> Order:
    return await ctx.deps.order(ctx.user, order_id)


@tool(effect="irreversible", key=lambda order_id: order_id, timeout=10)
async def refund(ctx: ToolContext[Shop], order_id: str) -> str:
    return ctx.secret("payments") + ctx.idempotency_key


@refund.authorize
async def may_refund(ctx: ToolContext[Shop], order_id: str) -> bool | Ask:
    return Ask("why")


@refund.reconcile
async def find_refund(ctx: ToolContext[Shop], order_id: str) -> str | None:
    return None


@tool
def add(a: int, b: int = 1) -> int:
    return a + b


support = Agent(
    "support",
    model="smart",
    instructions="...",
    tools=[find_order, refund, add],
    input=Ticket,
    output=Resolution,
    lifespan=open_shop,
    budget=Budget(usd="0.50"),
)


async def use(ctx: ToolContext[Shop]) -> None:
    result = await support.run(Ticket(), tenant="acme", deps=Shop(), model=ScriptedModel([]))
    assert_type(result, Result[Resolution])
    assert_type(Agent("plain").run_sync("text").output, str)
    assert_type(Agent("many", output=list[Order]).run_sync("text").output, list[Order])
    assert_type(await find_order(ctx, order_id="A1"), Order)
    assert_type(await may_refund(ctx, "A1"), bool | Ask)
    assert_type(add(1), int)

    await support.run("text")  # type: ignore[arg-type]
    await support.run(Ticket(), tennant="acme")  # type: ignore[call-arg]
    await find_order(ctx, 1)  # type: ignore[arg-type]
    tool(effect="delete")  # type: ignore[call-overload]
