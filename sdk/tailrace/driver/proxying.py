"""One tool call's use of the model proxy, which never outlasts the call."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING, Any

from tailrace.driver.shift import Shift
from tailrace.errors import ConfigError, TailraceError
from tailrace.tools import Tool

if TYPE_CHECKING:
    from tailrace.proxy import ModelAccess
    from tailrace.proxy.session import Session


class Proxying:
    def __init__(self, shift: Shift, call: int, tool: Tool[..., Any]) -> None:
        self.shift, self.call, self.tool = shift, call, tool
        self.ending: TailraceError | None = None
        """What ends the run, or this claim on it, once the call has ended."""
        self.is_stopped = False
        """The stop switch cut the call short."""
        self._sessions: list[Session] = []
        self._is_closed = False

    @asynccontextmanager
    async def open(self, aliases: Sequence[str]) -> AsyncIterator["ModelAccess"]:
        from tailrace.proxy.listener import listener  # Most runs never need an HTTP server.
        from tailrace.proxy.session import Session

        self._require_open()
        session = Session(self, aliases)
        door = self.shift.host.proxy or await listener(self.shift.hosted.settings)
        self._sessions.append(session)
        try:
            async with door.serving(session, self.tool.timeout) as access:
                self._require_open()  # A token can be long in coming.
                async with session.lasting():
                    yield access
        finally:
            self._sessions.remove(session)

    def _require_open(self) -> None:
        if self._is_closed:
            raise ConfigError("ctx.model_proxy was used after its tool call had ended.")

    def close(self) -> None:
        """A tool that ignores its timeout is abandoned, and must spend no more."""
        self._is_closed = True
        for session in self._sessions:
            session.close()
