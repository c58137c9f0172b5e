"""Following a run's server-sent events, across lost connections."""

from collections.abc import AsyncGenerator
from typing import Any

import msgspec

from tailrace.client.answers import decode
from tailrace.client.sse import SseParser
from tailrace.client.transport import Patience, Transport
from tailrace.errors import Unavailable
from tailrace_schemas.events import FACT_TYPES, RESULT_TYPES, TEXT_DELTA, Event, opened
from tailrace_schemas.facts import TextDelta


async def events_at(
    transport: Transport, path: str, patience: Patience, *, follow: bool, text: bool
) -> AsyncGenerator[Event[Any]]:
    query = {"follow": str(follow).lower()}
    resume: dict[str, str] = {}
    while True:
        parser = SseParser()
        try:
            async with transport.open("GET", path, query, resume) as response:
                async for chunk in response.content.iter_any():
                    patience.renew()
                    for data in parser.feed(chunk):
                        event = decode(data, Event[msgspec.Raw])
                        if event.type == TEXT_DELTA:
                            if text:
                                yield decode(data, Event[TextDelta])
                            continue
                        resume = {"Last-Event-ID": str(event.ordinal)}
                        if event.type in FACT_TYPES:  # A newer gateway may know more types.
                            yield opened(event)
                        if event.type in RESULT_TYPES.values():
                            return
            if not follow:
                return
            raise Unavailable(f"The gateway ended {path} before the run's result.")
        except Unavailable as error:
            await patience.wait_out(error)
