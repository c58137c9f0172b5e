"""The pool that the chaos tests run. Each tool acts on the receiver, and can be held on the way.

The writes are plain functions on purpose. No timeout stops their threads, so one that was frozen
just before sending does send when it thaws, which is the worst that a runner can do.
"""

import asyncio
import http.client
import json
import os
import re
import signal
import time

from tailrace import Agent, AgentRef, Ask, Budget, ToolContext, ToolRetry, Waiting, scatter, tool

TIMEOUT = float(os.environ["CHAOS_TOOL_TIMEOUT"])


def post(path, **body):
    connection = http.client.HTTPConnection(os.environ["CHAOS_RECEIVER"])
    try:
        connection.request("POST", path, json.dumps(body))
        return json.load(connection.getresponse())
    finally:
        connection.close()


def send(ctx, operation, effect):
    key, deadline = ctx.idempotency_key, ctx.deadline.timestamp()
    return post("/effect", operation=operation, effect=effect, key=key, deadline=deadline)


def receipt_for(ctx, operation, effect):
    if (receipt := send(ctx, operation, effect)) is None:
        raise ToolRetry("The receiver refused a call that was past its deadline.")
    return receipt


def look_up(ctx: ToolContext) -> str | None:
    return post("/lookup", key=ctx.idempotency_key)


def acting(effect, *, reconciled=False, keyed=False):
    name = effect + "_keyed" * keyed + "_reconciled" * reconciled
    options = {"key": lambda operation: operation} if keyed else {}

    @tool(name=name, effect=effect, timeout=TIMEOUT, retries=10, **options)
    def act(ctx: ToolContext, operation: str, hold: str = "", padding: int = 0) -> str:
        """Do the operation."""
        if hold == "before":
            post("/gate", name=operation)
        receipt = receipt_for(ctx, operation, effect)
        if hold == "after":
            post("/gate", name=operation)
        return receipt + " ." * (padding // 2)

    @act.authorize
    def allowed(operation: str, hold: str = "") -> bool:
        if hold == "authorize":
            post("/gate", name=operation)
        return True

    if reconciled:
        act.reconcile(look_up)
    return act


book = acting("write", reconciled=True)


@book.undo(timeout=TIMEOUT, retries=10)
def unbook(ctx: ToolContext, operation: str) -> str:
    return receipt_for(ctx, f"undo {operation}", "undo")


@tool(effect="irreversible", timeout=TIMEOUT, retries=10)
def pay(ctx: ToolContext, operation: str, patience: float = 3600) -> str:
    """Do the operation, if a person allows it."""
    return receipt_for(ctx, operation, "irreversible")


@pay.authorize
def ask_first(patience: float = 3600) -> Ask:
    return Ask("It costs money.", waiting=Waiting(close=patience))


unbook.reconcile(look_up)
pay.reconcile(look_up)


@tool(timeout=600)
async def slow_async(ctx: ToolContext, operation: str, seconds: float) -> str:
    """Take long."""
    receipt = await asyncio.to_thread(send, ctx, operation, "write")
    await asyncio.sleep(seconds)
    return receipt


@tool(effect="read", timeout=600)
async def slow_read(ctx: ToolContext, operation: str, seconds: float) -> str:
    """Take long, and change nothing."""
    receipt = await asyncio.to_thread(send, ctx, operation, "read")
    await asyncio.sleep(seconds)
    return receipt


@tool(timeout=600)
def slow_blocking(ctx: ToolContext, operation: str, seconds: float) -> str:
    """Take long, on a thread."""
    receipt = send(ctx, operation, "write")
    time.sleep(seconds)
    return receipt


@tool(timeout=600)
async def slow_on_the_loop(ctx: ToolContext, operation: str, seconds: float) -> str:
    """Take long, and let nothing else on the event loop run."""
    return slow_blocking(ctx, operation, seconds)


@tool(effect="read", timeout=600)
async def misbehave(how: str) -> str:
    """Take the runner down."""
    if how == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    elif how == "block":
        time.sleep(600)  # noqa: ASYNC251
    elif how == "hold the interpreter":
        re.match(r"(a+)+b", "a" * 64)
    return "Survived."


worker = Agent(
    "worker",
    budget=Budget(usd="100"),
    tools=[
        acting("read"),
        *(
            acting(effect, reconciled=reconciled)
            for effect in ("idempotent", "write", "irreversible")
            for reconciled in (False, True)
        ),
        acting("write", keyed=True, reconciled=True),
        slow_async,
        slow_read,
        slow_blocking,
        slow_on_the_loop,
        misbehave,
    ],
)
planner = Agent(
    "planner", budget=Budget(usd="100"), tools=[book, pay, scatter(AgentRef("planner"))]
)
talker = Agent("talker", budget=Budget(usd="100"))
