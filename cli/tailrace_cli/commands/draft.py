"""What a run is doing, and the end of what its model is writing, redrawn below the trace."""

from typing import Any

from rich.console import Console, ConsoleOptions, RenderResult

from tailrace.streaming import Text, TextReader
from tailrace_cli.commands.terminal import one_line, plain
from tailrace_schemas.events import Event
from tailrace_schemas.facts import TextDelta

_KEPT_CHARACTERS = 8000
_SPARE_LINES = 3


class Draft:
    def __init__(self, activity: str) -> None:
        self.activity = activity
        self._reader = TextReader()
        self._text = ""

    def read(self, event: Event[Any]) -> None:
        pieces = self._reader.read(event)
        if isinstance(event.data, TextDelta):
            more = "".join(piece.text for piece in pieces if isinstance(piece, Text))
            self._text = (self._text + more)[-_KEPT_CHARACTERS:]
        else:  # It was discarded, or else is whole, and for the trace or the output to show.
            self._text = ""

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        yield one_line(self.activity, "dim")
        if self._text:  # Lines that scrolled off the screen could not be taken back.
            lines = plain(self._text).wrap(console, options.max_width)
            yield from lines[-max(1, console.height - _SPARE_LINES) :]
