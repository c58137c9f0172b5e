"""The data of each journal event. Together they are the whole truth about a run."""

from datetime import datetime
from typing import Any, Literal

from msgspec import Struct

from tailrace_schemas.approvals import Approval
from tailrace_schemas.checks import Action, DryRun, Stage
from tailrace_schemas.conversation import Effect, JsonSchema, Media, Message, Reply, ToolSpec, Usage
from tailrace_schemas.errors import ErrorInfo
from tailrace_schemas.money import Usd
from tailrace_schemas.phrases import DEFAULT_PHRASES, Phrases
from tailrace_schemas.proxied import ProxyAnswered, ProxyRequested
from tailrace_schemas.rooms import RoomTurn
from tailrace_schemas.routes import RouteDecided
from tailrace_schemas.spending import Charge, Held, Share
from tailrace_schemas.task import RunBudget

type Ending = Literal["completed", "failed", "cancelled"]
type Status = Literal[
    "queued", "running", "waiting", "outcome_unknown", "completed", "failed", "cancelled"
]

type Outcome = Literal["ok", "failed", "retryable", "invalid", "denied", "unknown"]
"""How an attempt at a tool call ended. All but `ok` and `unknown` mean that nothing happened."""

type ReleaseReason = Literal[
    "handover",
    "timer",
    "stopped",
    "stalled",
    "incompatible",
    "outcome_unknown",
    "children",
    "model_step",
    "tool_step",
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
    masked: bool = False
    """The model is to see placeholders for some of the input. They are made when the run starts,
    since a session's earlier runs decide which are taken."""
    dry_run: tuple[DryRun, ...] = ()
    principal: str = ""
    scopes: tuple[str, ...] = ()
    root: str | None = None
    parent: str | None = None
    origin: str | None = None
    """The run whose past this one copies."""
    stream: bool = False
    stepped: bool = False
    """It is released before each model or tool step, until it is advanced."""
    models: tuple[str, ...] = ()
    """Aliases to ask for second opinions."""
    model: str | None = None
    """Makes this run a second opinion: it uses this alias, and only tools that read."""
    as_text: bool = False
    """Input and output are plain text, whatever the agent's types."""
    shares: tuple[Share, ...] = ()
    levels_below: int | None = None
    """How many more levels of children the runs above it allow."""
    learns_from: datetime | None = None
    """Makes this run an extraction of facts from its parent, which was accepted at this time."""
    room: RoomTurn | None = None
    """Its children and copies keep this, as they too may hold what was said there."""
    asked_at: datetime | None = None
    """When its work was asked for, if that was earlier: a stored task's time, or its root's."""

    @property
    def speaks_in_room(self) -> bool:
        return self.room is not None and self.parent is None

    @property
    def listens(self) -> bool:
        """It is the turn itself, and not a child or a copy, so the room's messages reach it."""
        return self.speaks_in_room and self.origin is None

    @property
    def joins_session(self) -> bool:
        """It waits for its turn in the session, and for the conversation up to then."""
        return self.session is not None and self.parent is None and self.origin is None


class Passage(Struct, frozen=True, array_like=True):
    """A part of a document that a model was shown, and so may cite."""

    document: str
    start: int
    end: int


class Quote(Struct, frozen=True, omit_defaults=True):
    """A user's words that a run read in a memory common to all. An erasure finds them so."""

    author: str
    """A digest."""
    line: str
    parts: tuple[str, ...] = ()
    """Those that may be repeated by themselves, such as a relation's object."""


class MemoryRecalled(Struct, frozen=True, omit_defaults=True):
    """The run read something from memory or a collection, and so is tainted."""

    trusted: bool
    """No outsider had a part in writing any of it. That matters only to memory's own tools."""
    memories: tuple[str, ...] = ()
    passages: tuple[Passage, ...] = ()
    message: str = ""
    """As the run starts: what the model is told, just before the task."""
    quotes: tuple[Quote, ...] = ()


class MemoryForgotten(Struct, frozen=True):
    """The run is removing memories, and so will leave none of its own."""


class EmbeddingCounted(Struct, frozen=True):
    """The most that the run's next call to memory costs. The memory service pays the provider."""

    usd: Usd


class SessionJoined(Struct, frozen=True, omit_defaults=True):
    """The run's turn has come. It holds the conversation so far, so it needs no other journal."""

    previous: str | None = None
    messages: tuple[Message, ...] = ()
    prompt_digest: str = ""
    """Of the instructions and tools that the providers' signatures in the messages bind."""
    untrusted_source: str | None = None
    placeholders: dict[str, str] = {}
    passages: tuple[Passage, ...] = ()


class GuardRuled(Struct, frozen=True, omit_defaults=True):
    """A verdict that was more than a plain `allow`. It never quotes what was found."""

    stage: Stage
    action: Action
    policy: str = ""
    rule: str = ""
    findings: tuple[str, ...] = ()
    dry_run: tuple[DryRun, ...] = ()
    placeholders: dict[str, str] = {}
    """Except for these: the real values that tools are to be given."""


class RunClaimed(Struct, frozen=True, omit_defaults=True):
    """A runner takes the run. Only a later delivery of the same wake may take it from there."""

    runner: str
    wake: int
    delivery: int
    agent_version: str
    step_seconds: float
    """The longest that one step of this agent may take; silence beyond it is a stall."""
    restored_at: datetime | None = None
    """When a backup was last restored. A run that was asked for before then asks before a write."""


class RunIsolated(Struct, frozen=True):
    """While `alone`, no other run's code runs in the process, so a crash is this run's fault."""

    alone: bool


class Limits(Struct, frozen=True):
    max_steps: int
    max_calls_per_turn: int
    max_repairs: int
    max_model_attempts: int
    max_result_chars: int = 100_000
    max_depth: int = 5


class RunStarted(Struct, frozen=True, omit_defaults=True):
    """The prompt and the tools, frozen for the run. Only a move leads to a second."""

    model: str
    instructions: str
    prompt: str
    tools: tuple[ToolSpec, ...]
    output_schema: JsonSchema | None
    limits: Limits
    ceiling_usd: Usd
    scopes: tuple[str, ...] = ()
    """What both the caller and the agent may do."""
    fallbacks: tuple[str, ...] = ()
    max_output_tokens: int | None = None
    media: tuple[Media, ...] = ()
    fragments: dict[str, str] = {}
    """The version of each named part of the instructions."""
    phrases: Phrases = DEFAULT_PHRASES
    described_by: str | None = None
    """An outsider who wrote one of the tools' descriptions."""


class Aside(Struct, frozen=True, omit_defaults=True):
    """A request of the kit's own, outside the conversation and with no tools."""

    purpose: Literal["summary", "extraction"]
    instructions: str
    text: str
    max_output_tokens: int
    output_schema: JsonSchema | None = None
    media: tuple[Media, ...] = ()


class ModelRequested(Struct, frozen=True, omit_defaults=True):
    """Written before the request is sent. Its messages are those of the events before it."""

    step: int
    held: Held
    checksum: int = 0
    """CRC-32 of the request's body, which shows that a later rendering of it is exact."""
    aside: Aside | None = None


class ModelReplied(Struct, frozen=True, omit_defaults=True):
    reply: Reply
    latency_ms: int
    charge: Charge | None = None
    """Absent only in a past that was copied from another run."""
    aside: bool = False
    redacted: tuple[str, ...] = ()
    shown: str | None = None
    """Of a streamed reply that has placeholders: its text with the real values, guarded again."""


class ModelFailed(Struct, frozen=True, omit_defaults=True):
    error: ErrorInfo
    charge: Charge
    retry_at: datetime | None = None
    """Absent when another attempt would be useless."""
    lost: bool = False
    """The runner went away during the call; the provider is not to blame."""
    outage: bool = False
    """The provider was away, which uses up none of the run's attempts."""
    context_window: int | None = None
    """After the prompt proved too long: the window to assume from now on."""


class ModelSwitched(Struct, frozen=True):
    """The run moves to the next alias of its fallback chain, and stays there."""

    model: str
    reason: ErrorInfo


class StoredResult(Struct, frozen=True):
    message: int
    handle: str
    shown: int
    notice: str


class ResultsStored(Struct, frozen=True):
    """Tool results are cut short in the conversation. The model can page through the rest."""

    results: tuple[StoredResult, ...]
    page_chars: int


class HistoryCompacted(Struct, frozen=True):
    """A summary replaces the first messages, except the task's own."""

    messages: int
    summary: str
    read_to: int | None = None
    """If present, it covers only so many characters of them, and replaces nothing yet."""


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
    undoable: bool = False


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
    media: tuple[Media, ...] = ()
    quarantined: bool = False
    """The model is not shown this, only the values that are extracted from it."""
    preface: str = ""
    """Told to the model before the result: that a person changed the arguments."""


class ValuesExtracted(Struct, frozen=True):
    """What the model is told in place of a quarantined result."""

    call: int
    content: str
    ok: bool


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
    ending: ErrorInfo | None = None
    """The run's children are being ended, and then it ends with this."""
    undo: bool = True
    """With `ending`: effects are undone on the way."""


class RunUndoing(Struct, frozen=True, omit_defaults=True):
    """The run has failed or was cancelled. It undoes its effects, and then ends with this error."""

    error: ErrorInfo
    given_up: int | None = None
    """A call whose outcome stays unknown."""


class UndoBegun(Struct, frozen=True):
    """The undo of this effect becomes the run's next call."""

    idempotency_key: str
    tool: str


class EarlierWrite(Struct, frozen=True, omit_defaults=True):
    call: str
    """A digest of the tool's name and its arguments."""
    idempotency_key: str
    content: str | None = None
    """None if it may have happened, or may yet."""


class RunForked(Struct, frozen=True, omit_defaults=True):
    """What came before is a copy of another run's past. From here on the two differ."""

    step: int
    by: str
    message: str | None = None
    model: str | None = None
    instructions: str | None = None
    later_writes: tuple[EarlierWrite, ...] = ()
    """What the other run did after this point, and this one must not do again."""


class MessageAdded(Struct, frozen=True, omit_defaults=True):
    """The model is told this at its next step."""

    text: str
    by: str
    replaces_task: bool = False
    seq: int = 0
    """Its place in the run's room, if it was said there."""
    trusted: bool = True


class RunMoved(Struct, frozen=True):
    """The run goes on with the agent as it is now defined, and with fresh caps."""

    by: str


class RunAdvanced(Struct, frozen=True):
    """A stepped run may take the step that it was released at."""

    by: str


class SideEffect(Struct, frozen=True, omit_defaults=True):
    tool: str
    status: Literal["done", "undone", "unknown"]
    idempotency_key: str
    key: str | None = None
    """The business key, if the tool declares one."""
    reused: bool = False
    """An earlier call had done it, and this run was given that result."""
    undoable: bool = False
    """Its tool declares an undo."""


class Opinion(Struct, frozen=True):
    model: str
    run_id: str
    status: Ending
    output: Any
    error: ErrorInfo | None
    cost_usd: Usd


class RunResult(Struct, frozen=True, omit_defaults=True):
    run_id: str
    task_id: str
    status: Ending
    output: Any
    error: ErrorInfo | None
    effects: tuple[SideEffect, ...]
    context: Any
    usage: Usage
    cost_usd: Usd
    """With that of its children; so too the usage and the effects."""
    opinions: tuple[Opinion, ...] = ()
    parent: str | None = None
    """A child's result goes to its parent, and not to the product."""
    extraction: str | None = None
    """The run that follows, to extract facts from this one. It is charged apart."""
    tainted: bool = False
    """Of a child: it has read untrusted text."""


class Child(Struct, frozen=True, omit_defaults=True):
    run: str
    agent: str
    input: Any
    call: int | None = None
    """The call that it answers; None if the task asked for it."""
    model: str | None = None
    as_text: bool = False
    deadline: datetime | None = None
    """In place of its parent's, and no later."""
    vital: bool = False
    """If it fails, so does its parent."""
    origin: str | None = None
    """An earlier child, whose past it takes up."""
    undoes: str | None = None
    """The same child, if that is only to undo its effects."""
    budget: RunBudget | None = None
    """A ceiling below its parent's share."""


class ChildrenRequested(Struct, frozen=True):
    """The run is released in the same append, and the gateway begins these."""

    children: tuple[Child, ...]
    share: Share


class ChildFinished(Struct, frozen=True):
    result: RunResult


class TextDelta(Struct, frozen=True):
    """A piece of a reply as it is written. It is published at most once, and never journaled."""

    offset: int
    text: str


type Fact = (
    RunAccepted
    | SessionJoined
    | GuardRuled
    | MemoryRecalled
    | MemoryForgotten
    | EmbeddingCounted
    | RouteDecided
    | RunIsolated
    | ModelSwitched
    | ResultsStored
    | HistoryCompacted
    | ValuesExtracted
    | ChildrenRequested
    | ChildFinished
    | RunClaimed
    | RunStarted
    | ModelRequested
    | ModelReplied
    | ModelFailed
    | ProxyRequested
    | ProxyAnswered
    | OutputRejected
    | ToolStarted
    | ToolFinished
    | ToolResolved
    | RunReleased
    | RunMoved
    | RunAdvanced
    | RunForked
    | MessageAdded
    | Approval
    | RunUndoing
    | UndoBegun
    | RunResult
)


def held_in(fact: Fact) -> Held | None:
    return fact.held if isinstance(fact, ModelRequested | ToolStarted | ProxyRequested) else None


def charge_in(fact: Fact) -> Charge | None:
    charging = ModelReplied, ModelFailed, ToolFinished, ProxyAnswered
    return fact.charge if isinstance(fact, charging) else None
