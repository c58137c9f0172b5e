"""What an agent's code knows of the room that it is in, and the tool with which it hands off."""

from dataclasses import dataclass, field
from typing import Annotated, Any

from pydantic import Field

from tailrace.context import ToolContext
from tailrace.errors import ConfigError, ToolFailed
from tailrace.tools import Tool
from tailrace_schemas.phrases import Phrases
from tailrace_schemas.rooms import HAND_OFF, MAX_TEXT_CHARS


@dataclass(frozen=True, slots=True)
class InRoom:
    """`ctx.room`."""

    id: str
    may_hand_to: tuple[str, ...]
    phrases: Phrases = field(repr=False)


def hand_off(
    description: str = "Pass the conversation to another agent in this room, with a note for it.",
) -> Tool[..., Any]:
    """A tool that is offered only in a room, while the room's bound allows another handoff.

    It only records the wish. The room acts on that once the run has completed.
    """

    async def pass_on(
        ctx: ToolContext[Any],
        agent: str,
        note: Annotated[str, Field(min_length=1, max_length=MAX_TEXT_CHARS)],
    ) -> str:
        if (room := ctx.room) is None:
            raise ConfigError("Only a run in a room can hand off.")
        if agent not in room.may_hand_to:
            raise ToolFailed(room.phrases.may_hand_to.format(agents=", ".join(room.may_hand_to)))
        return room.phrases.handed_off.format(agent=agent)

    pass_on.__doc__ = description
    return Tool(pass_on, effect="read", name=HAND_OFF, trusted=True)
