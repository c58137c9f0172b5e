"""Passing on a reply's text as it is written, but only what the guardrail says is settled."""

import asyncio
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from msgspec import structs

from tailrace.driver.answer import unfenced
from tailrace.driver.shift import Shift
from tailrace.engine.fold import envelope
from tailrace_schemas.checks import Check
from tailrace_schemas.conversation import Reply
from tailrace_schemas.events import TEXT_DELTA
from tailrace_schemas.facts import ModelReplied, TextDelta

_CONTEXT_CHARS = 512
_ASK_AT_ONCE_CHARS = 1024
_PLACEHOLDER_BEGUN = re.compile(r"<[A-Z_0-9]{0,12}\Z")


class _Gate:
    """One pass of the output guards over a text that comes in pieces."""

    def __init__(self, shift: Shift) -> None:
        self._shift = shift
        self._before = ""
        self.held = ""
        self.is_shut = False

    async def let_through(self, more: str) -> str:
        if not more:
            return ""
        state, text = self._shift.state, self.held + more
        is_json = state.started.output_schema is not None
        verdict = await self._shift.verdict(
            Check(
                state.tenant,
                state.agent,
                "output",
                text,
                is_json,
                partial=True,
                before=self._before,
            )
        )
        self.is_shut = verdict.action in ("block", "ask")
        settled, self.held = text[: verdict.settled], text[verdict.settled :]
        self._before = (self._before + settled)[-_CONTEXT_CHARS:]
        # A guardrail that knows nothing of streams redacts, but settles nothing.
        if self.is_shut or not settled:
            return ""
        return verdict.text if verdict.action == "redact" else settled


class TextStream:
    """For one request. The model never waits for it."""

    def __init__(self, shift: Shift) -> None:
        self._shift = shift
        self._request = 0
        # As for a whole answer, the guards see the text with its placeholders, and then without.
        self._masked, self._real = _Gate(shift), _Gate(shift)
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

    async def finish(self, guarded: ModelReplied) -> ModelReplied:
        """Send the rest, and give the fact from which a reader makes up for lost pieces."""
        if guarded.reply.stop in ("truncated", "refused"):
            return guarded
        shown = await self._with_real_values(guarded.reply)
        text = guarded.reply.text if shown is None else shown
        if text.startswith("".join(self._sent)):
            self._send(text[self._offset :])
        return structs.replace(guarded, shown=shown)

    async def _with_real_values(self, reply: Reply) -> str | None:
        """None if it has no placeholders, or the guards would not let their values out."""
        shift, state = self._shift, self._shift.state
        is_json = reply.stop == "end" and state.started.output_schema is not None
        if (text := shift.restored(reply.text, is_json)) == reply.text:
            return None
        whole = shift.restored(unfenced(reply.text), True) if is_json else text
        verdict = await shift.verdict(Check(state.tenant, state.agent, "output", whole, is_json))
        return {"allow": text, "redact": verdict.text}.get(verdict.action)

    def _feed(self, text: str) -> None:
        self._fresh.append(text)
        self._fresh_chars += len(text)
        # Text that is held back is asked about ever less often, which keeps the work linear.
        held = len(self._masked.held) + len(self._real.held)
        if held < _ASK_AT_ONCE_CHARS or self._fresh_chars > held / 4:
            self._more.set()

    async def _release(self) -> None:
        state, begun = self._shift.state, ""
        is_json = state.started.output_schema is not None
        while not (self._masked.is_shut or self._real.is_shut) and await self._more.wait():
            self._more.clear()
            fresh, self._fresh, self._fresh_chars = "".join(self._fresh), [], 0
            text = await self._masked.let_through(fresh)
            if state.placeholders:
                text, begun = _up_to_placeholder_begun(begun + text)
                text = await self._real.let_through(self._shift.restored(text, is_json))
            self._send(text)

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


def _up_to_placeholder_begun(text: str) -> tuple[str, str]:
    begun = _PLACEHOLDER_BEGUN.search(text)
    cut = begun.start() if begun else len(text)
    return text[:cut], text[cut:]
