"""Agents whose tools make spans of their own, and put all that they know into them."""

import asyncio
import logging
from pathlib import Path

import aiohttp
from opentelemetry import trace

from tailrace import Agent, Ask, Memory, ask_person, second_opinions, tool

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


@tool(effect="write", trusted=True)
def book(guest: str, nights: int = 1) -> str:
    return f"Booked for {guest}."


@book.authorize
def may_book(guest: str, nights: int) -> bool | Ask:
    return nights == 1 or Ask(f"{guest} stays long.")


@book.undo
def cancel_booking(guest: str) -> str:
    with tracer.start_as_current_span("unbook"):
        return f"Cancelled for {guest}."


@tool(effect="idempotent", trusted=True)
async def draft(ctx, text: str) -> str:
    async with ctx.model_proxy("other") as access, aiohttp.ClientSession() as http:
        body = {"model": "other", "messages": [{"role": "user", "content": text}]}
        headers = {"Authorization": f"Bearer {access.token}"}
        url = f"{access.openai_url}/chat/completions"
        async with http.post(url, json=body, headers=headers) as answer:
            return (await answer.json())["choices"][0]["message"]["content"]


host = Agent("host", tools=[book, draft, ask_person()])
librarian = Agent("librarian", memory=Memory(collections=["manuals"]))
