"""What a run did, and assertions on its tool calls."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec

from tailrace.engine.fold import fold, replay
from tailrace.engine.state import CallState
from tailrace.models.scripted import Call
from tailrace.replay import Recording
from tailrace_schemas.events import Event
from tailrace_schemas.facts import Fact, Outcome, RunAccepted, ToolFinished

type Expected = str | Call
"""A tool's name, or `call(name, ...)` with the arguments that matter."""


class Called(NamedTuple):
    tool: str
    arguments: Any
    """As the model wrote them: parsed, or text if they are not JSON."""
    outcome: Outcome | None = None
    result: str = ""

    @property
    def ran(self) -> bool:
        return self.outcome not in (None, "denied", "invalid")

    def matches(self, expected: Expected) -> bool:
        if isinstance(expected, str):
            return self.tool == expected
        given = self.arguments if isinstance(self.arguments, dict) else {}
        wanted = msgspec.json.decode(expected.arguments)
        return self.tool == expected.tool and all(
            name in given and _text(given[name]) == _text(value) for name, value in wanted.items()
        )

    def __str__(self) -> str:
        return f"{self.tool}({_text(self.arguments)}): {self.outcome or 'not finished'}"


class Trace:
    """Give it to a run as `tracer=`, or make it from a Recording. It shows the latest run."""

    def __init__(self, recording: Recording | None = None) -> None:
        runs = recording.runs.values() if recording else ()
        self._events = [event for events in runs for event in events]

    def record(self, event: Event[Fact]) -> None:
        if isinstance(event.data, RunAccepted) and event.data.parent is None:
            self._events = []
        self._events.append(event)

    @property
    def recording(self) -> Recording:
        if not self._events:  # Else `assert_not_called` would pass on a run that it never saw.
            raise AssertionError("This trace has seen no run. Give it to one as tracer=.")
        return Recording.of(self._events)

    @property
    def calls(self) -> list[Called]:
        """In order, with refused calls and undos. A child's calls are its own."""
        first, *events = self.recording.events
        state = replay([first])
        made: dict[int, CallState] = {}
        endings: dict[int, tuple[Outcome, str]] = {}
        for event in events:
            if isinstance(fact := event.data, ToolFinished):
                endings[id(state.calls[fact.call])] = fact.outcome, fact.content
            made |= {id(each): each for each in fold(state, event).calls}
        return [
            Called(
                f"undo_{each.call.name}" if each.undoes else each.call.name,
                _parsed(each.call.arguments),
                *endings.get(key, ()),
            )
            for key, each in made.items()
        ]

    def assert_calls(self, *expected: Expected) -> None:
        """Exactly these ran, in this order."""
        __tracebackhide__ = True
        ran = [each for each in self.calls if each.ran]
        holds = len(ran) == len(expected) and all(map(Called.matches, ran, expected))
        self._require(holds, "exactly these calls to run", expected)

    def assert_called(self, *expected: Expected) -> None:
        """These ran in this order, whatever else did."""
        __tracebackhide__ = True
        ran = (each for each in self.calls if each.ran)
        holds = all(any(each.matches(wanted) for each in ran) for wanted in expected)
        self._require(holds, "these calls to run, in this order", expected)

    def assert_not_called(self, *expected: Expected) -> None:
        """None of these ran. The model may have asked, and been refused."""
        __tracebackhide__ = True
        ran = [each for each in self.calls if each.ran]
        holds = not any(each.matches(wanted) for each in ran for wanted in expected)
        self._require(holds, "none of these calls to run", expected)

    def assert_denied(self, *expected: Expected) -> None:
        """The model asked for each of these, and code or policy refused it."""
        __tracebackhide__ = True
        denied = [each for each in self.calls if each.outcome == "denied"]
        holds = all(any(each.matches(wanted) for each in denied) for wanted in expected)
        self._require(holds, "these calls to be denied", expected)

    def _require(self, holds: bool, claim: str, expected: Sequence[Expected]) -> None:
        __tracebackhide__ = True
        if not holds:
            wanted = [e if isinstance(e, str) else f"{e.tool}({e.arguments})" for e in expected]
            raise AssertionError(
                f"Expected {claim}:{_listed(wanted)}\nThe model asked for:{_listed(self.calls)}"
            )


def _listed(items: Sequence[object]) -> str:
    return "".join(f"\n  {number}. {item}" for number, item in enumerate(items, 1)) or " none"


def _parsed(arguments: str) -> Any:
    try:
        return msgspec.json.decode(arguments.strip() or "{}")
    except (ValueError, RecursionError):
        return arguments


def _text(value: object) -> str:
    return msgspec.json.encode(value, order="sorted").decode()
