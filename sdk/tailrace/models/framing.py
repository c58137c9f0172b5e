"""From a stream's bytes to its events' JSON, in time that is linear in the bytes."""

from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import aclosing
from typing import Any, cast

import httpx2
import msgspec

from tailrace.models.dialect import Unfinished

MAX_EVENT_BYTES = 16 << 20

type Framing = Callable[[AsyncIterator[bytes]], AsyncGenerator[str]]

_HEADERS = httpx2.Headers({"content-type": "text/event-stream; charset=utf-8-sig"})
_REQUEST = httpx2.Request("POST", "/")
_LENGTH_BYTES = 4


async def server_sent_events(chunks: AsyncIterator[bytes]) -> AsyncGenerator[str]:
    async def ended() -> AsyncIterator[bytes]:
        async for chunk in chunks:
            yield chunk
        # Some servers omit the last blank line. An event that was cut is still no valid JSON.
        yield b"\n\n"

    response = httpx2.Response(200, headers=_HEADERS, content=ended(), request=_REQUEST)
    source = aiter(httpx2.EventSource(response, MAX_EVENT_BYTES))
    try:
        async with aclosing(cast("AsyncGenerator[httpx2.ServerSentEvent]", source)) as events:
            async for event in events:
                if event.data:
                    yield event.data
    except httpx2.SSEError as error:
        raise Unfinished(str(error)) from None


class _AwsPayload(msgspec.Struct):
    data: bytes = msgspec.field(name="bytes", default=b"")
    message: str = ""


async def aws_events(chunks: AsyncIterator[bytes]) -> AsyncGenerator[str]:
    """Bedrock's binary frames. An exception in them becomes an error event."""
    pending = bytearray()
    async for chunk in chunks:
        pending += chunk
        # botocore copies its whole buffer at each step, so it is given one frame at a time.
        while len(pending) >= _LENGTH_BYTES:
            length = int.from_bytes(pending[:_LENGTH_BYTES])
            if length > MAX_EVENT_BYTES:
                raise Unfinished(f"An event is over {MAX_EVENT_BYTES >> 20} MiB.")
            if len(pending) < length:
                break
            event = _aws_event(bytes(pending[:length]))
            del pending[:length]
            if event:
                yield event


def _aws_event(frame: bytes) -> str:
    from botocore.eventstream import EventStreamBuffer, ParserError

    buffer = EventStreamBuffer()
    buffer.add_data(frame)
    try:
        message: Any = next(buffer)
    except (ParserError, StopIteration):
        raise Unfinished("An event is corrupt.") from None
    headers = message.headers
    payload = msgspec.json.decode(message.payload or b"{}", type=_AwsPayload)
    if headers.get(":message-type") == "event":
        return payload.data.decode()
    error = {
        "type": headers.get(":exception-type") or headers.get(":error-code"),
        "message": payload.message or headers.get(":error-message"),
    }
    return msgspec.json.encode({"type": "error", "error": error}).decode()
