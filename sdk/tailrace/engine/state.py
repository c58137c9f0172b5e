"""What is known about a run after some prefix of its journal."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal

from msgspec import structs

from tailrace_schemas.approvals import Approval
from tailrace_schemas.conversation import Message, ToolCall, ToolResult, Usage, UserMessage
from tailrace_schemas.erasure import ERASED
from tailrace_schemas.errors import ErrorInfo
from tailrace_schemas.facts import (
    Child,
    HistoryCompacted,
    ModelRequested,
    Passage,
    RunAccepted,
    RunClaimed,
    RunForked,
    RunReleased,
    RunResult,
    RunStarted,
    SessionJoined,
    SideEffect,
    ToolFinished,
    ToolResolved,
    ToolStarted,
)
from tailrace_schemas.money import to_nanos
from tailrace_schemas.spending import Charge, Held, Share

type Phase = Literal["ready", "running", "unknown", "quarantined", "delegated", "done"]
"""ready → running → done, or back to ready for a retry. Unknown is left only by an answer,
quarantined by an extraction, and delegated when its children have ended."""

OWN_MEMORY = "what was remembered"
"""The mildest source of taint: memories in which no outsider had a part."""


@dataclass(slots=True)
class Write:
    """A call that changed something; or, with no call, a child run that did."""

    key: str
    """Its idempotency key, or the child's id."""
    call: ToolCall | None
    content: str
    undoable: bool
    """It has an undo, which has not been begun."""
    below: tuple[str, ...] = ()
    """Of a call that children answered: the keys of their effects."""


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
    quarantined: ToolFinished | None = None
    children: tuple[Child, ...] = ()
    approval: Approval | None = None
    """The latest that was closed."""
    is_edited: bool = False
    preface: str = ""
    undoes: Write | None = None
    """It is not the model's call, but the undo of this one."""
    result: ToolResult | None = None

    @property
    def is_spoilt(self) -> bool:
        """An erasure has changed what the tool would be given."""
        if self.undoes is None:
            return self.call.erased
        return ERASED in self.call.arguments or ERASED in self.undoes.content

    @property
    def bears_on_undo(self) -> bool:
        """It is an undo, or must be undone if it turns out to have happened."""
        may_need_undo = self.in_doubt and self.intent is not None and self.intent.undoable
        return self.undoes is not None or may_need_undo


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
    accepted_at: datetime = field(init=False)
    result: RunResult | None = None

    # Who holds the run.
    claim: RunClaimed | None = None
    claims: int = 0
    released: RunReleased | None = None
    runnable_since: int = 0
    """The ordinal that a valid wake names; 0 while the run needs a person."""
    is_stepped: bool = False
    must_pause: bool = False
    """It is stepped, and has not been advanced since its last step ended."""
    asking: Approval | None = None
    undoing: ErrorInfo | None = None
    """What the run ends with, once it has undone its effects."""
    crashes: int = 0
    """Since the last reply; so too the next three."""
    crashes_outside_model: int = 0
    crashes_alone: int = 0
    crashes_isolated: int = 0
    is_isolated: bool = False
    restored_at: datetime | None = None

    # The conversation.
    setup: RunStarted | None = None
    needs_setup: bool = True
    joined: SessionJoined | None = None
    messages: list[Message] = field(default_factory=list)
    prompt_at: int = 0
    """Where the task's own message is."""
    rewrites: int = 0
    """How often the next request has been other than the last one with more messages."""
    summarised: HistoryCompacted | None = None
    """The latest piece of a summary that is not finished."""
    stored: dict[str, str] = field(default_factory=dict)
    page_chars: int = 0
    longest_result: int = 0
    """Of those that the model has yet to read."""
    placeholders: dict[str, str] = field(default_factory=dict)
    steps: int = 0
    steps_before_setup: int = 0
    repairs: int = 0
    answer: str | None = None
    fork: RunForked | None = None
    unsaid: str | None = None
    """The fork's message, until it has passed the guards."""
    heard_to: int = 0
    """The last entry of its room: of the earlier conversation, and once it starts of steering."""

    # The model.
    models: tuple[str, ...] = ()
    """The alias in use, and then what is left of its fallback chain."""
    context_window: int | None = None
    request: ModelRequested | None = None
    model_failures: int = 0
    outages: int = 0
    outage_began: datetime | None = None
    retry_at: datetime | None = None
    fatal: ErrorInfo | None = None
    proxied: dict[str, Held] = field(default_factory=dict)
    """The holds of the calls that tools have in flight through the model proxy."""

    # The latest reply's calls.
    calls: list[CallState] = field(default_factory=list)
    untrusted_source: str | None = None
    """Where the first untrusted text came from. Set it with `taint`."""
    tainted_by: str | None = None
    """The same, as of the latest reply: results that the model has not read steered nothing."""

    # Memory.
    recalled: UserMessage | None = None
    passages: dict[Passage, None] = field(default_factory=dict)
    """Those that it may cite, the oldest first."""
    has_forgotten: bool = False

    children: dict[str, Child] = field(default_factory=dict)
    child_results: dict[str, RunResult] = field(default_factory=dict)
    share: Share | None = None

    effects: dict[str, SideEffect] = field(default_factory=dict)
    writes: list[Write] = field(default_factory=list)
    usage: Usage = field(default_factory=Usage)
    spent: int = 0

    @property
    def started(self) -> RunStarted:
        assert self.setup is not None
        return self.setup

    @property
    def has_read_outsiders(self) -> bool:
        return self.untrusted_source not in (None, OWN_MEMORY)

    def taint(self, source: str | None) -> None:
        if source is not None and not self.has_read_outsiders:
            self.untrusted_source = source

    @property
    def asked_at(self) -> datetime:
        return self.accepted.asked_at or self.accepted_at

    @property
    def predates_restore(self) -> bool:
        """It may have gone on after the backup, and done things of which there is no record."""
        return self.restored_at is not None and self.asked_at <= self.restored_at

    @property
    def lacks_its_turn(self) -> bool:
        return self.accepted.joins_session and self.joined is None

    @property
    def deadline(self) -> datetime | None:
        """Undoing takes as long as it takes."""
        return self.accepted.deadline if self.undoing is None else None

    @property
    def left(self) -> int:
        """Nanodollars, up to the run's ceiling."""
        return max(0, to_nanos(self.started.ceiling_usd) - self.spent)

    def make_runnable(self) -> None:
        self.claim, self.released, self.runnable_since = None, None, self.ordinal

    def end_step(self) -> None:
        self.must_pause = self.is_stepped

    def charge(self, charge: Charge | None) -> None:
        if charge is not None:
            self.spent += to_nanos(charge.usd)
            if charge.usage is not None:
                self.usage += charge.usage

    def effects_below(self, call: CallState) -> tuple[str, ...]:
        results = filter(None, (self.child_results.get(child.run) for child in call.children))
        return tuple(effect.idempotency_key for result in results for effect in result.effects)

    def set_effect(self, key: str, **changes: Any) -> None:
        self.effects[key] = structs.replace(self.effects[key], **changes)

    def take_up_undo(self, key: str) -> Write:
        write = next(each for each in reversed(self.writes) if each.key == key and each.undoable)
        write.undoable = False
        return write

    def live_children(self) -> list[Child]:
        return [child for run, child in self.children.items() if run not in self.child_results]

    def unknown_call(self) -> CallState | None:
        """The one that the run waits on. A run that is undoing leaves the others unknown."""
        unknown = (call for call in self.calls if call.phase == "unknown")
        return next((call for call in unknown if not self.undoing or call.bears_on_undo), None)
