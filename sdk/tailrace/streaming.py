"""Reading a run's text as it is written, from its events. Lost pieces are made up from replies."""

from dataclasses import dataclass
from typing import Any

from tailrace_schemas import facts
from tailrace_schemas.events import Event


@dataclass(frozen=True, slots=True)
class Text:
    """More of what the model says in one step."""

    step: int
    text: str


@dataclass(frozen=True, slots=True)
class Discard:
    """Forget the text of this step: the call is being made again, or its answer was refused."""

    step: int


class TextReader:
    def __init__(self) -> None:
        self._step = 0
        self._request: int | None = None
        self._said: list[str] = []
        self._length = 0
        self._is_answer = False

    def read(self, event: Event[Any]) -> list[Text | Discard]:
        """Give it a run's events in order, with its text deltas among them."""
        match event.data:
            case facts.ModelRequested(step=step, aside=aside):
                self._step, self._request = step, None if aside else event.ordinal
                self._said, self._length = [], 0
            case facts.TextDelta(offset, text) if event.ordinal == self._request:
                if offset == self._length:
                    return self._more(text)
            case facts.ModelReplied(reply=reply, shown=shown) if self._request is not None:
                self._request, self._is_answer = None, reply.stop == "end"
                if reply.stop in ("truncated", "refused"):
                    return self._discard()
                text = reply.text if shown is None else shown
                # A guard may have changed its mind about text that it had let through.
                stale = [] if text.startswith("".join(self._said)) else self._discard()
                return stale + self._more(text[self._length :])
            case facts.ModelFailed() | facts.OutputRejected():
                self._request = None
                return self._discard()
            case facts.RunResult(error=error) if error is not None and self._is_answer:
                return self._discard()
        return []

    def _more(self, text: str) -> list[Text | Discard]:
        self._said.append(text)
        self._length += len(text)
        return [Text(self._step, text)] if text else []

    def _discard(self) -> list[Text | Discard]:
        had_text, self._said, self._length = self._length, [], 0
        return [Discard(self._step)] if had_text else []
