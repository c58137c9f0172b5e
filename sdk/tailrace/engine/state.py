"""What is known about a run after some prefix of its journal."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Literal

from tailrace_schemas.conversation import Message, ToolCall, ToolResult, Usage
from tailrace_schemas.errors import ErrorInfo
from tailrace_schemas.facts import (
    ModelRequested,
    RunAccepted,
    RunClaimed,
    RunReleased,
    RunResult,
    RunStarted,
    SideEffect,
    ToolResolved,
    ToolStarted,
)

type Phase = Literal["ready", "running", "unknown", "done"]
"""ready → running → done, or back to ready for a retry; unknown is left only by an answer."""


@dataclass(slots=True)
class CallState:
    index: int
    call: ToolCall
    phase: Phase = "ready"
    tries: int = 0
    retry_at: datetime | None = None
    intent: ToolStarted | None = None
    in_doubt: bool = False
    """Some try may have taken effect. A later try's failure says nothing about that one."""
    resolution: ToolResolved | None = None
    result: ToolResult | None = None


@dataclass(slots=True)
class RunState:
    tenant: str
    user: str
    run: str
    agent: str
    traceparent: str
    agent_version: str = ""
    ordinal: int = 0
    accepted: RunAccepted = field(init=False)
    result: RunResult | None = None

    # Who holds the run.
    claim: RunClaimed | None = None
    claims: int = 0
    released: RunReleased | None = None
    runnable_since: int = 0
    """The ordinal that a valid wake names; 0 while the run needs a person."""
    crashes: int = 0
    """Since the last reply; so too the next two."""
    crashes_outside_model: int = 0
    crashes_alone: int = 0

    # The conversation.
    setup: RunStarted | None = None
    needs_setup: bool = True
    messages: list[Message] = field(default_factory=list)
    steps: int = 0
    steps_before_setup: int = 0
    repairs: int = 0
    request: ModelRequested | None = None
    model_failures: int = 0
    retry_at: datetime | None = None
    answer: str | None = None
    fatal: ErrorInfo | None = None

    # The latest reply's calls.
    calls: list[CallState] = field(default_factory=list)
    untrusted_source: str | None = None
    """Where the first untrusted text came from."""
    tainted_by: str | None = None
    """The same, as of the latest reply: results that the model has not read steered nothing."""

    effects: dict[str, SideEffect] = field(default_factory=dict)
    usage: Usage = field(default_factory=Usage)
    spent: int = 0

    @property
    def started(self) -> RunStarted:
        assert self.setup is not None
        return self.setup

    def unknown_call(self) -> CallState | None:
        return next((call for call in self.calls if call.phase == "unknown"), None)
