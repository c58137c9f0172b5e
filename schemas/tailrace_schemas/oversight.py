"""For those who watch a deployment: its runners and queues, guards' verdicts, and the console."""

from datetime import datetime
from typing import Annotated

from msgspec import Meta, Struct

from tailrace_schemas.checks import Action, DryRun, Stage
from tailrace_schemas.task import Label

PRESENCE_SECONDS = 3.0


class Presence(Struct, frozen=True):
    """What a runner says of itself every few seconds."""

    id: Label
    name: Label
    versions: Annotated[dict[Label, Label], Meta(max_length=4096)]
    started_at: Annotated[datetime, Meta(tz=True)]
    slots: int
    busy: int
    has_left: bool = False


class LiveRunner(Struct, frozen=True):
    name: str
    """As in the claims that it makes."""
    version: str
    """Of the agent, as this runner has it."""
    started_at: datetime
    slots: int
    busy: int | None
    """Only the operator is told, as it counts every tenant's runs."""


class AgentActivity(Struct, frozen=True):
    """The counts are of the tenant's own runs."""

    agent: str
    pool: str
    runners: list[LiveRunner]
    queued: int
    running: int
    waiting: int
    """For a timer, children or a person."""
    oldest_queued_at: datetime | None
    """When that run was accepted."""
    stopped: bool


class Activity(Struct, frozen=True):
    agents: list[AgentActivity]


class Ruling(Struct, frozen=True):
    """A guard's verdict that was more than a plain `allow`. It never quotes what was found."""

    run_id: str | None
    """None for a task that was blocked at the door, which has no run."""
    ordinal: int
    time: datetime
    agent: str
    stage: Stage
    action: Action
    policy: str
    rule: str
    findings: tuple[str, ...]
    dry_run: tuple[DryRun, ...]


class RulingList(Struct, frozen=True):
    verdicts: list[Ruling]
    next: str | None
    """Pass as `after` for the next page."""


class ConsoleLink(Struct, frozen=True):
    path: str
    """Put the gateway's address before it. It signs one browser in, once."""
    expires_at: datetime
