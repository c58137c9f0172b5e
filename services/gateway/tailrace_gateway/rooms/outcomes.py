"""What a room learns from the journal of one of its turns."""

from collections.abc import Sequence
from dataclasses import dataclass

import msgspec

from tailrace.engine.fold import fold, replay
from tailrace.engine.forks import later_writes
from tailrace.engine.state import RunState
from tailrace.guards import restore
from tailrace.ports import Entry
from tailrace_schemas import facts
from tailrace_schemas.errors import ErrorCode
from tailrace_schemas.rooms import HAND_OFF, Text


class Handoff(msgspec.Struct, frozen=True):
    agent: str
    note: Text


@dataclass(slots=True)
class Outcome:
    text: str = ""
    error: ErrorCode | None = None
    read_to: int = 0
    """The last steering message to which a model replied. A run may hear one, and then fail."""
    is_tainted: bool = True
    handoff: Handoff | None = None
    writes: frozenset[str] = frozenset()
    """Digests of those that it made, or may have."""


def outcome_in(entries: Sequence[Entry]) -> Outcome:
    first, *rest = (event for entry in entries for event in entry.events)
    state, outcome = replay([first]), Outcome()
    before = replay([first])
    for event in rest:
        match event.data:
            case facts.ModelReplied(aside=False):
                outcome.read_to = state.heard_to
            case facts.ToolFinished(call=call, tool=tool, outcome="ok") if tool == HAND_OFF:
                outcome.handoff = _handoff_in(state, state.calls[call].call.arguments)
        if fold(state, event).result is not None:
            break
    outcome.is_tainted = state.untrusted_source is not None
    outcome.writes = _writes_of(state, before)
    if (result := state.result) is not None and result.error is not None:
        outcome.error, outcome.handoff = result.error.code, None
    elif result is not None:
        output = result.output
        outcome.text = output if isinstance(output, str) else msgspec.json.encode(output).decode()
    return outcome


def _handoff_in(state: RunState, arguments: str) -> Handoff | None:
    try:
        return msgspec.json.decode(restore(arguments, state.placeholders, True), type=Handoff)
    except msgspec.DecodeError:
        return None  # Another tool of that name.


def _writes_of(state: RunState, before: RunState) -> frozenset[str]:
    if state.setup is None:
        return frozenset()
    state.fork = None  # The room already knows what it was barred from.
    writes = later_writes(state, before, lambda text, js: restore(text, state.placeholders, js))
    return frozenset(write.call for write in writes)
