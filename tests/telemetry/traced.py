"""Agents whose tools make spans of their own, and put all that they know into them."""

import asyncio
import logging
from pathlib import Path

from opentelemetry import trace

from tailrace import Agent, second_opinions, tool

tracer = trace.get_tracer("shop")


@tool(effect="idempotent", trusted=True, timeout=60)
async def stock() -> str:
    with tracer.start_as_current_span("query"):
        logging.getLogger("shop").warning("counting", extra={"shelf": 7})
    while Path("hang").exists():  # noqa: ASYNC110, ASYNC240
        await asyncio.sleep(0.02)
    return "3 left"


@stock.authorize
def may_count() -> bool:
    return True


@tool(effect="read")
def blab(ctx, text: str) -> str:
    known = f"{text} {ctx.user} {ctx.secret('bank')}"
    link = trace.Link(trace.get_current_span().get_span_context(), {"about": known})
    with trace.get_tracer(known).start_as_current_span(f"blab {known}", links=[link]) as span:
        span.set_attributes({"text": known, known: 1, "list": [known], "bytes": known.encode()})
        span.set_attributes({"card": 4242424242424242, "db.password": "hunter2-hunter2", "n": 7})
        span.add_event(known, {"about": known})
        raise ValueError(known)


clerk = Agent("clerk", tools=[second_opinions("other"), stock, blab])
