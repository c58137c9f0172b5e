"""A run as the A2A and AG-UI doors see it: its events, and whom it waits for."""

import asyncio
from collections.abc import AsyncGenerator, Iterable
from typing import Any, cast

import msgspec
from starlette.responses import StreamingResponse

from tailrace.client.sse import SseParser
from tailrace.errors import AccessDenied, Unavailable
from tailrace.tasks import backoff
from tailrace_gateway.approvals import is_of
from tailrace_gateway.restating import ask, respond
from tailrace_gateway.routing import Call
from tailrace_schemas.approvals import Approval, ApprovalList
from tailrace_schemas.events import TEXT_DELTA, Event, opened
from tailrace_schemas.facts import RunAccepted, RunReleased, RunResult, TextDelta

_EVENTS = "/v1/runs/{id}/events"
_LONGEST_PAUSE = 2.0
_decode = msgspec.json.Decoder(Event[msgspec.Raw]).decode


class Story:
    def __init__(self, events: list[Event[Any]]) -> None:
        self.past = events
        """Its events when it was first read."""
        self.first: Event[RunAccepted] = events[0]
        self.last = events[-1]
        self.run = self.first.run
        self.asked_below: list[Approval] = []

    @property
    def result(self) -> RunResult | None:
        return self.last.data if isinstance(self.last.data, RunResult) else None

    @property
    def awaits_children(self) -> bool:
        return isinstance(self.last.data, RunReleased) and self.last.data.reason == "children"

    @property
    def asked(self) -> list[Approval]:
        """What it, or any run below it, is waiting for a person to decide."""
        fact = self.last.data
        if isinstance(fact, Approval) and fact.status == "pending" and is_of(fact, self.run):
            return [fact]
        return self.asked_below if self.awaits_children else []

    def take(self, events: Iterable[Event[Any]]) -> None:
        for event in events:
            if event.type != TEXT_DELTA:
                self.last, self.asked_below = event, []


async def story_of(call: Call, run: str) -> Story:
    so_far = await respond(call, "GET", _EVENTS, run, query={"follow": "false"})
    story = Story(_events_in(bytes(so_far.body), SseParser()))
    await _look_below(call, story)
    return story


async def following(call: Call, story: Story) -> AsyncGenerator[list[Event[Any]]]:
    """Keep the story current until it ends, and give what is new: nothing, every few seconds."""
    if story.result is not None:
        return
    after = {"last-event-id": str(story.last.ordinal)}
    response = cast(
        "StreamingResponse", await respond(call, "GET", _EVENTS, story.run, headers=after)
    )
    chunks, parser = cast("AsyncGenerator[bytes]", response.body_iterator), SseParser()

    async def next_chunk() -> bytes | None:
        return await anext(chunks, None)

    reading, looks = asyncio.create_task(next_chunk()), 0
    try:
        while story.result is None:
            # A child's question is in the child's journal, so no event of this run tells of it.
            pause = backoff(looks + 1, first=0.1, cap=_LONGEST_PAUSE)
            await asyncio.wait([reading], timeout=pause if story.awaits_children else None)
            if not reading.done():
                looks += 1
                await _look_below(call, story)
                yield []
            elif (chunk := reading.result()) is None:
                raise Unavailable("The stream was cut, and the run goes on. Attach to it again.")
            else:
                story.take(events := _events_in(chunk, parser))
                reading, looks = asyncio.create_task(next_chunk()), 0 if events else looks
                yield events
    finally:
        # Not awaited: a server cancels every wait of a response whose reader has gone.
        call.gateway.spawned.start(_close(reading, chunks))


async def _close(reading: asyncio.Task[Any], chunks: AsyncGenerator[bytes]) -> None:
    reading.cancel()
    await asyncio.gather(reading, return_exceptions=True)
    await chunks.aclose()


async def _look_below(call: Call, story: Story) -> None:
    if story.awaits_children:
        try:
            found = await ask(call, ApprovalList, "/v1/approvals", run=story.run)
        except (AccessDenied, Unavailable):
            return  # To this caller, or for now, the run is simply still working.
        story.asked_below = found.approvals


def _events_in(chunk: bytes, parser: SseParser) -> list[Event[Any]]:
    return [_opened(_decode(data)) for data in parser.feed(chunk)]


def _opened(event: Event[Any]) -> Event[Any]:
    if event.type == TEXT_DELTA:
        return msgspec.structs.replace(event, data=msgspec.json.decode(event.data, type=TextDelta))
    return opened(event)


def wording_of(asked: Approval) -> str:
    if asked.kind == "question":
        return str(asked.arguments.get("question", ""))
    return f"Approve this call of {asked.tool}? {asked.why}".strip()


def details_of(asked: Approval) -> dict[str, Any]:
    """What a person needs to decide, as JSON."""
    shown = "id", "kind", "agent", "tool", "arguments", "why", "untrusted_source", "scope"
    details = {field: getattr(asked, field) for field in shown}
    return details | {"by_user": asked.by_user, "expires_at": asked.expires_at.isoformat()}
