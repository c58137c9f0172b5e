"""Rooms: conversations of several people and agents."""

import re
from datetime import datetime
from typing import Annotated, ClassVar, Literal

from msgspec import UNSET, Meta, Struct, UnsetType

from tailrace_schemas import names
from tailrace_schemas.errors import ErrorCode, Invalid
from tailrace_schemas.task import Label, RunBudget, is_label

ROOM_ID = re.compile(r"room_[0-9a-f]{32}")
HAND_OFF = "hand_off"
"""The tool with which an agent passes the conversation to another."""

MAX_TEXT_CHARS = 16_000
MAX_AGENTS = 16
MAX_SEATS = 200
DEFAULT_HANDOFFS = 4

type Seat = Literal["owner", "participant", "approver", "observer"]
type EntryKind = Literal[
    "message",  # Of a person.
    "started",  # An agent's turn.
    "waiting",  # The turn waits for an approval.
    "reply",  # The turn has completed.
    "failed",  # It has ended with no answer.
    "handoff",
    "seated",  # Someone's seat has changed.
    "erased",
]

AgentName = Annotated[str, Meta(pattern=f"^{names.AGENT.pattern}$")]
Agents = Annotated[tuple[AgentName, ...], Meta(max_length=MAX_AGENTS)]
Handoffs = Annotated[int, Meta(ge=0, le=32, description="In a row, after one person's message.")]
Text = Annotated[str, Meta(min_length=1, max_length=MAX_TEXT_CHARS)]
RepeatId = Annotated[Label | None, Meta(description="Sending the same id again does nothing more.")]
Speaker = Annotated[Label | None, Meta(description="The person for whom a product acts.")]


def _require_labels(*labels: str | None) -> None:
    # In Python, the `$` of the type's pattern lets a final newline through.
    if not all(label is None or is_label(label) for label in labels):
        raise Invalid(ErrorCode.INVALID_REQUEST, "a name cannot end with a line break")


class NewRoom(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    unaudited: ClassVar = "title", "seats", "id"

    agents: Agents = ()
    seats: Annotated[dict[Label, Seat], Meta(max_length=MAX_SEATS)] = {}
    lead: Annotated[
        AgentName | None, Meta(description="Answers the messages that mention nobody.")
    ] = None
    title: Label | None = None
    max_handoffs: Handoffs = DEFAULT_HANDOFFS
    id: RepeatId = None

    def __post_init__(self) -> None:
        _require_labels(self.title, *self.seats)


class RoomChange(Struct, frozen=True, forbid_unknown_fields=True):
    agents: Agents | UnsetType = UNSET
    lead: AgentName | UnsetType | None = UNSET
    max_handoffs: Handoffs | UnsetType = UNSET


class Seating(Struct, frozen=True, forbid_unknown_fields=True):
    unaudited: ClassVar = ("person",)

    person: Label
    seat: Annotated[Seat | None, Meta(description="Null takes the person out of the room.")]

    def __post_init__(self) -> None:
        _require_labels(self.person)


class NewMessage(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    text: Text
    to: Annotated[
        Agents | None, Meta(description="The agents to address, whatever the text mentions.")
    ] = None
    steer: Annotated[
        bool, Meta(description="False waits for a turn of its own if the agent is at work.")
    ] = True
    budget: Annotated[RunBudget | None, Meta(description="For each run that it begins.")] = None
    user: Speaker = None
    id: RepeatId = None


class StopTurn(Struct, frozen=True, forbid_unknown_fields=True):
    agent: AgentName


class RoomFork(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    unaudited: ClassVar = "message", "instructions", "id"

    at: Annotated[int, Meta(ge=0, description="The last entry to copy.")] | None = None
    message: Annotated[Text | None, Meta(description="Posted in the new room.")] = None
    agent: Annotated[
        AgentName | None, Meta(description="Whose model or instructions change; else the lead's.")
    ] = None
    model: Label | None = None
    instructions: Annotated[str, Meta(max_length=100_000)] | None = None
    user: Speaker = None
    id: RepeatId = None


class Entry(Struct, frozen=True, omit_defaults=True):
    """One step of a room's record. They are numbered from 1, with no gap."""

    seq: int
    kind: EntryKind
    time: datetime
    user: str | None = None
    """Who wrote it or was seated; or, with `agent`, whose rights and budget the agent has."""
    agent: str | None = None
    text: str = ""
    to: tuple[str, ...] = ()
    """The agents that it addresses."""
    mentions: tuple[str, ...] = ()
    """The people that it mentions."""
    run_id: str | None = None
    answers: tuple[int, ...] = ()
    """The entry that began the turn and, once that has ended, those that steered it."""
    error: ErrorCode | None = None
    approval: str | None = None
    seat: Seat | None = None


class EntryList(Struct, frozen=True):
    entries: list[Entry]
    next: int | None
    """Pass as `after` for the next page."""


class Room(Struct, frozen=True):
    id: str
    title: str | None
    agents: tuple[str, ...]
    lead: str | None
    max_handoffs: int
    seats: dict[str, Seat]
    seats_decide: bool
    """It was set up by a credential that may decide approvals, so its owners and approvers may."""
    working: dict[str, str]
    """The run of each agent that is taking a turn."""
    last_seq: int
    origin: str | None
    created_at: datetime
    active_at: datetime


class RoomList(Struct, frozen=True):
    rooms: list[Room]
    next: str | None
    """Pass as `after` for the next page."""


class RoomTurn(Struct, frozen=True, omit_defaults=True):
    """What a run's acceptance says of the room in which it is a turn."""

    id: str
    may_hand_to: tuple[str, ...] = ()
    handed_by: str | None = None
    """The agent whose note is the run's input. Otherwise that is the user's own message."""


class Listening(Struct, frozen=True):
    """A run's question to its room."""

    tenant: str
    run: str
    after: int
    earlier: bool
    """It asks for the conversation before its turn, and not for messages that steer it."""


class Said(Struct, frozen=True):
    seq: int
    speaker: Literal["person", "agent"]
    name: str
    text: str
    trusted: bool
    """It came from the run's own user, with the same rights, and from nobody else."""
