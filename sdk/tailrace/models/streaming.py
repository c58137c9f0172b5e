"""Reads one stream to its end, passing its text on."""

import asyncio
import re
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing, suppress

from tailrace.models.dialect import Assembler, Unfinished
from tailrace.models.failures import UNREADABLE, Complaint, read_complaint
from tailrace.models.framing import Framing
from tailrace.ports import CallFailed

_TAIL_BYTES = 16 << 10
_DRAIN_SECONDS = 0.1
_BLANK_LINE = re.compile(rb"\r?\n\r?\n")


class BrokenStream(Exception):
    def __init__(self, complaint: Complaint) -> None:
        self.complaint = complaint


class StreamReader:
    def __init__(self, assembler: Assembler, on_text: Callable[[str], None]) -> None:
        self._assembler = assembler
        self._on_text = on_text
        self._passed: list[str] = []
        self._tail = bytearray()

    async def read(self, chunks: AsyncIterator[bytes], framing: Framing) -> bytes:
        """The body that the events add up to, or BrokenStream."""
        event = None
        async with aclosing(framing(self._watched(chunks))) as events:
            while True:
                try:
                    if self._assembler.complete or (event := await anext(events, None)) is None:
                        body = self._assembler.body()
                        break
                    text = self._assembler.feed(event)
                except (Unfinished, *UNREADABLE) as error:
                    raise BrokenStream(self._complaint(event, error)) from None
                if text:
                    self._passed.append(text)
                    self._on_text(text)
            # Only a response that was read to its end leaves its connection for the next call.
            with suppress(TimeoutError, CallFailed, Unfinished, *UNREADABLE):
                async with asyncio.timeout(_DRAIN_SECONDS):
                    await anext(events, None)
        return body

    def pass_rest(self, text: str) -> None:
        """Pass on whatever of the reply's text did not come in pieces."""
        passed = "".join(self._passed)
        if len(text) > len(passed) and text.startswith(passed):
            self._on_text(text[len(passed) :])

    async def _watched(self, chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
        async for chunk in chunks:
            self._tail += chunk
            del self._tail[:-_TAIL_BYTES]
            yield chunk

    def _complaint(self, event: str | None, error: Exception) -> Complaint:
        # Gemini ends a failed stream with bare JSON, outside any event.
        last = _BLANK_LINE.split(self._tail.rstrip())[-1]
        said = read_complaint(bytes(last) if event is None else event.encode())
        return said or Complaint(f"The stream is no reply. {error}")
