"""The data of each journal event. Together they are the whole truth about a run."""

from datetime import datetime
from typing import Any, Literal

from msgspec import Struct

from tailrace_schemas.conversation import Effect, JsonSchema, Reply, ToolSpec, Usage
from tailrace_schemas.errors import ErrorInfo
from tailrace_schemas.money import Usd
from tailrace_schemas.spending import Charge, Held

type Ending = Literal["completed", "failed", "cancelled"]
type Status = Literal[
    "queued", "running", "waiting", "outcome_unknown", "completed", "failed", "cancelled"
]

type Outcome = Literal["ok", "failed", "retryable", "invalid", "denied", "unknown"]
"""How an attempt at a tool call ended. All but `ok` and `unknown` mean that nothing happened."""

type ReleaseReason = Literal[
    "handover", "timer", "stopped", "stalled", "incompatible", "outcome_unknown"
]


class RunAccepted(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The task, as redacted at the door, and all that is fixed for the run's life."""

    task_id: str
    task_source: str
    pool: str
    input: Any
    trusted: bool = True
    context: Any = None
    session: str | None = None
    project: str | None = None
    budget_usd: Usd | None = None
    deadline: datetime | None = None
    redacted: tuple[str, ...] = ()
    principal: str = ""
    scopes: tuple[str, ...] = ()
    root: str | None = None
    parent: str | None = None
    origin: str | None = None
    """The run whose past this one copies."""
    previous_in_session: str | None = None


class RunClaimed(Struct, frozen=True):
    """A runner takes the run. Only a later delivery of the same wake may take it from there."""

    runner: str
    wake: int
    delivery: int
    agent_version: str
    step_seconds: float
    """The longest that one step of this agent may take; silence beyond it is a stall."""


class Limits(Struct, frozen=True):
    max_steps: int
    max_calls_per_turn: int
    max_repairs: int
    max_model_attempts: int


class RunStarted(Struct, frozen=True):
    """The prompt and the tools, frozen for the run. Only a move leads to a second."""

    model: str
    instructions: str
    prompt: str
    tools: tuple[ToolSpec, ...]
    output_schema: JsonSchema | None
    limits: Limits
    ceiling_usd: Usd


class ModelRequested(Struct, frozen=True):
    """Written before the request is sent. Its messages are those of the events before it."""

    step: int
    held: Held


class ModelReplied(Struct, frozen=True, omit_defaults=True):
    reply: Reply
    latency_ms: int
    charge: Charge | None = None
    """Absent only in a past that was copied from another run."""
    redacted: tuple[str, ...] = ()


class ModelFailed(Struct, frozen=True, omit_defaults=True):
    error: ErrorInfo
    charge: Charge
    retry_at: datetime | None = None
    """Absent when another attempt would be useless."""
    lost: bool = False
    """The runner went away during the call; the provider is not to blame."""


class OutputRejected(Struct, frozen=True):
    """The answer did not fit the schema; the model is told so and tries again."""

    feedback: str


class ToolStarted(Struct, frozen=True, omit_defaults=True):
    """The intent record, written before a call that changes something or costs money."""

    call: int
    """The call's place in the latest reply."""
    tool: str
    effect: Effect
    idempotency_key: str
    deadline: datetime
    business_key: str | None = None
    held: Held | None = None
    alone: bool = False
    """No other suspect run's tool ran in the process, so a crash now counts against this run."""


class ToolFinished(Struct, frozen=True, omit_defaults=True):
    call: int
    tool: str
    outcome: Outcome
    content: str
    trusted: bool
    latency_ms: int = 0
    retry_at: datetime | None = None
    """If present the model is not told, and the call is made again from then on."""
    by: Literal["call", "reconcile", "person", "earlier_call"] = "call"
    """How the outcome was learnt."""
    lost: bool = False
    """The runner went away during the call, so it does not count as one of the tool's tries."""
    charge: Charge | None = None
    redacted: tuple[str, ...] = ()
    detail: str = ""
    """For people, never for the model."""


class ToolResolved(Struct, frozen=True):
    """A person's answer to an unknown outcome."""

    call: int
    tool: str
    happened: bool
    content: str
    by: str


class RunReleased(Struct, frozen=True, omit_defaults=True):
    """No runner holds the run any more. It is woken at `until`, or by a person if that is None."""

    reason: ReleaseReason
    until: datetime | None
    message: str = ""


class RunMoved(Struct, frozen=True):
    """The run goes on with the agent as it is now defined, and with fresh caps."""

    by: str


class SideEffect(Struct, frozen=True, omit_defaults=True):
    tool: str
    status: Literal["done", "undone", "unknown"]
    idempotency_key: str
    key: str | None = None
    """The business key, if the tool declares one."""
    reused: bool = False
    """An earlier call had done it, and this run was given that result."""


class RunResult(Struct, frozen=True):
    run_id: str
    task_id: str
    status: Ending
    output: Any
    error: ErrorInfo | None
    effects: tuple[SideEffect, ...]
    context: Any
    usage: Usage
    cost_usd: Usd


type Fact = (
    RunAccepted
    | RunClaimed
    | RunStarted
    | ModelRequested
    | ModelReplied
    | ModelFailed
    | OutputRejected
    | ToolStarted
    | ToolFinished
    | ToolResolved
    | RunReleased
    | RunMoved
    | RunResult
)


def held_in(fact: Fact) -> Held | None:
    return fact.held if isinstance(fact, ModelRequested | ToolStarted) else None


def charge_in(fact: Fact) -> Charge | None:
    return fact.charge if isinstance(fact, ModelReplied | ModelFailed | ToolFinished) else None
