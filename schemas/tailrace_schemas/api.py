"""Bodies of the HTTP API that are not events."""

from datetime import datetime
from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta, Struct

from tailrace_schemas.catalogue import AgentSpec
from tailrace_schemas.conversation import JsonSchema, Message, ToolSpec
from tailrace_schemas.errors import ErrorInfo
from tailrace_schemas.facts import Status
from tailrace_schemas.money import Usd
from tailrace_schemas.phrases import DEFAULT_PHRASES, Phrases
from tailrace_schemas.task import Label, RunBudget


class Submitted(Struct, frozen=True):
    run_id: str


class SubmittedBatch(Struct, frozen=True):
    run_ids: list[str]


class RunPending(Struct, frozen=True, omit_defaults=True):
    """A run that has no result yet."""

    run_id: str
    status: Literal["queued", "running", "waiting", "outcome_unknown"]
    reason: str = ""
    """What it waits for."""


class RunSummary(Struct, frozen=True):
    run_id: str
    task_id: str
    agent: str
    agent_version: str
    user: str | None
    status: Status
    accepted_at: datetime
    finished_at: datetime | None
    cost_usd: Usd | None
    error_code: str | None
    parent: str | None = None
    session: str | None = None


class RunList(Struct, frozen=True):
    runs: list[RunSummary]
    next: str | None
    """Pass as `after` for the next page."""


class SessionSummary(Struct, frozen=True):
    """A session, and its latest run."""

    session: str
    user: str | None
    agent: str
    run_id: str
    status: Status
    accepted_at: datetime


class SessionList(Struct, frozen=True):
    sessions: list[SessionSummary]
    next: str | None


class SessionMessage(Struct, frozen=True):
    """A task's input, or its run's output."""

    role: Literal["user", "assistant"]
    content: Any
    run_id: str
    time: datetime
    error: ErrorInfo | None = None
    """Why there is no output."""


class MessageList(Struct, frozen=True):
    messages: list[SessionMessage]
    next: str | None


class Prompt(Struct, frozen=True, kw_only=True):
    """One request to a model, in no provider's format."""

    run_id: str
    step: int
    request: int
    requests: int
    """How many the step made, with its retries, summaries and extractions."""
    purpose: Literal["turn", "summary", "extraction"]
    alias: str
    model: str
    checksum: int
    """CRC-32 of the body that was sent, without the flags for streaming."""
    streamed: bool
    tenant: str
    instructions: str
    messages: tuple[Message, ...]
    tools: tuple[ToolSpec, ...]
    output_schema: JsonSchema | None
    max_output_tokens: int | None
    phrases: Phrases = DEFAULT_PHRASES


class AgentList(Struct, frozen=True):
    agents: list[AgentSpec]


class Resolution(Struct, frozen=True, forbid_unknown_fields=True):
    """A person's answer to an unknown outcome."""

    outcome: Literal["happened", "not_happened", "fail"]
    result: Any = None
    """What the model is told the tool returned, after `happened`."""


class Continuation(Struct, frozen=True, forbid_unknown_fields=True):
    budget: RunBudget | None = None


class Fork(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """A new run with the past of another, up to just before the model's turn `step`."""

    unaudited: ClassVar = "message", "instructions", "id"

    step: Annotated[int, Meta(ge=1)] | None = None
    """After the last, if absent."""
    message: Annotated[str, Meta(min_length=1)] | None = None
    """At step 1 it replaces the task's input; later it is added."""
    model: Label | None = None
    instructions: str | None = None
    budget: RunBudget | None = None
    id: Label | None = None
    """The same id gives the same fork."""


class NewConsumer(Struct, frozen=True, forbid_unknown_fields=True):
    topic: Literal["results", "approvals", "alerts"] = "results"
    agent: str | None = None
    """Only this agent's results."""


class Consumer(Struct, frozen=True):
    """Bind to it with the tenant's own NATS credential."""

    stream: str
    consumer: str
    pending: int


class ConsumerList(Struct, frozen=True):
    consumers: list[Consumer]


class Switch(Struct, frozen=True, forbid_unknown_fields=True):
    """Stops the runs that match. None matches every tenant, or every agent."""

    tenant: str | None = None
    agent: str | None = None
    reason: str = ""


class SwitchList(Struct, frozen=True):
    switches: list[Switch]
