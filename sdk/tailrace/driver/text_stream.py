"""Passing on a reply's text as it is written, but only what the guardrail says is settled."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from msgspec import structs

from tailrace.driver.shift import Shift
from tailrace.engine.fold import envelope
from tailrace_schemas.checks import Check
from tailrace_schemas.conversation import Reply
from tailrace_schemas.events import TEXT_DELTA
from tailrace_schemas.facts import TextDelta

_CONTEXT_CHARS = 512
_ASK_AT_ONCE_CHARS = 1024


class TextStream:
    """For one request. The model never waits for it."""

    def __init__(self, shift: Shift) -> None:
        self._shift = shift
        self._request = 0
        self._before = ""
        self._held = ""
        self._fresh: list[str] = []
        self._fresh_chars = 0
        self._sent: list[str] = []
        self._offset = 0
        self._more = asyncio.Event()

    @contextmanager
    def open(self) -> Iterator[Callable[[str], None]]:
        """What to give the text of the request that was just recorded."""
        self._request = self._shift.state.ordinal
        releasing = asyncio.create_task(self._release())
        try:
            yield self._feed
        finally:
            releasing.cancel()

    def finish(self, guarded: Reply) -> None:
        usable = guarded.stop not in ("truncated", "refused")
        if usable and guarded.text.startswith("".join(self._sent)):
            self._send(guarded.text[self._offset :])

    def _feed(self, text: str) -> None:
        self._fresh.append(text)
        self._fresh_chars += len(text)
        # Text that is held back is asked about ever less often, which keeps the work linear.
        if len(self._held) < _ASK_AT_ONCE_CHARS or self._fresh_chars > len(self._held) / 4:
            self._more.set()

    async def _release(self) -> None:
        state = self._shift.state
        is_json = state.started.output_schema is not None
        blank = Check(state.tenant, state.agent, "output", "", is_json, partial=True)
        while await self._more.wait():
            self._more.clear()
            text = self._held + "".join(self._fresh)
            self._fresh, self._fresh_chars = [], 0
            verdict = await self._shift.verdict(
                structs.replace(blank, text=text, before=self._before)
            )
            if verdict.action in ("block", "ask"):
                return
            settled, self._held = text[: verdict.settled], text[verdict.settled :]
            self._before = (self._before + settled)[-_CONTEXT_CHARS:]
            if settled:  # A guardrail that knows nothing of streams redacts, but settles nothing.
                self._send(verdict.text if verdict.action == "redact" else settled)

    def _send(self, text: str) -> None:
        if not text:
            return
        shift, delta = self._shift, TextDelta(self._offset, text)
        event = envelope(shift.state, TEXT_DELTA, delta, shift.recorder.writer, shift.now())
        run = shift.state.run
        shift.host.on_text(
            structs.replace(
                event, id=f"{run}.{self._request}.{self._offset}", ordinal=self._request
            )
        )
        self._sent.append(text)
        self._offset += len(text)
