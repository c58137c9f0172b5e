"""Passing on a reply's text as it is written, but only what the guardrail says is settled."""

import asyncio
from typing import TYPE_CHECKING

from msgspec import structs

from tailrace.engine.fold import envelope
from tailrace_schemas.checks import Check
from tailrace_schemas.conversation import Reply
from tailrace_schemas.events import TEXT_DELTA
from tailrace_schemas.facts import TextDelta

if TYPE_CHECKING:
    from tailrace.driver.session import Session

_CONTEXT_CHARS = 512
_ASK_AT_ONCE_CHARS = 1024


class TextStream:
    """For the request that was just recorded. The model never waits for it."""

    def __init__(self, session: "Session") -> None:
        self._session = session
        self._request = session.state.ordinal
        self._before = ""
        self._pending = ""
        self._held = 0
        self._sent: list[str] = []
        self._offset = 0
        self._more = asyncio.Event()
        self._task = asyncio.create_task(self._release())

    def feed(self, text: str) -> None:
        self._pending += text
        # Text that is held back is asked about ever less often, which keeps the work linear.
        if self._held < _ASK_AT_ONCE_CHARS or len(self._pending) > self._held * 1.25:
            self._more.set()

    def stop(self) -> None:
        self._task.cancel()

    def finish(self, guarded: Reply) -> None:
        usable = guarded.stop not in ("truncated", "refused")
        if usable and guarded.text.startswith("".join(self._sent)):
            self._send(guarded.text[self._offset :])

    async def _release(self) -> None:
        state = self._session.state
        is_json = state.started.output_schema is not None
        while await self._more.wait():
            self._more.clear()
            text = self._pending
            verdict = await self._session.verdict(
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
            if verdict.action in ("block", "ask"):
                return
            settled, self._pending = text[: verdict.settled], self._pending[verdict.settled :]
            self._before, self._held = (
                (self._before + settled)[-_CONTEXT_CHARS:],
                len(text) - len(settled),
            )
            self._send(verdict.text if verdict.action == "redact" else settled)

    def _send(self, text: str) -> None:
        if not text:
            return
        session, delta = self._session, TextDelta(self._offset, text)
        event = envelope(session.state, TEXT_DELTA, delta, session.recorder.writer, session.now())
        run = session.state.run
        session.host.on_text(
            structs.replace(
                event, id=f"{run}.{self._request}.{self._offset}", ordinal=self._request
            )
        )
        self._sent.append(text)
        self._offset += len(text)
