"""How a run that is a turn in a room is put to its model."""

import msgspec

from tailrace.engine.state import RunState
from tailrace_schemas.conversation import ToolSpec
from tailrace_schemas.phrases import Phrases
from tailrace_schemas.rooms import HAND_OFF


def attributed(speaker: str, name: str, text: str) -> str:
    """As JSON, so that no text can end its own message and begin another's."""
    return msgspec.json.encode({speaker: name, "text": text}).decode()


def opening_line(state: RunState, text: str) -> str:
    assert state.accepted.room is not None
    agent = state.accepted.room.handed_by
    return attributed("agent", agent, text) if agent else attributed("person", state.user, text)


def may_hand_to(state: RunState) -> tuple[str, ...]:
    task = state.accepted
    return task.room.may_hand_to if task.room and task.listens else ()


def briefing(state: RunState, phrases: Phrases, tools: tuple[ToolSpec, ...]) -> str:
    """What follows the instructions; nothing outside a room."""
    if not state.accepted.speaks_in_room:
        return ""
    lines = [phrases.in_room.format(agent=state.agent)]
    if any(tool.name == HAND_OFF for tool in tools) and (others := may_hand_to(state)):
        lines.append(phrases.may_hand_to.format(agents=", ".join(others)))
    return " ".join(lines)


def without_idle_handoff(state: RunState, tools: tuple[ToolSpec, ...]) -> tuple[ToolSpec, ...]:
    if may_hand_to(state) or all(tool.name != HAND_OFF for tool in tools):
        return tools
    return tuple(tool for tool in tools if tool.name != HAND_OFF)
