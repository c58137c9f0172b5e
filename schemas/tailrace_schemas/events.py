"""The CloudEvent around each fact, and the table of event types."""

from datetime import datetime
from typing import Any

from msgspec import Raw, Struct, json, structs

from tailrace_schemas import facts, proxied
from tailrace_schemas.approvals import Approval
from tailrace_schemas.facts import Fact, RunResult
from tailrace_schemas.routes import RouteDecided

FORMAT_VERSION = 1
CONTENT_TYPE = "application/cloudevents+json"

RUN_ACCEPTED = "tailrace.run.accepted.v1"
RUN_CLAIMED = "tailrace.run.claimed.v1"
RUN_ISOLATED = "tailrace.run.isolated.v1"
RUN_STARTED = "tailrace.run.started.v1"
RUN_RELEASED = "tailrace.run.released.v1"
RUN_MOVED = "tailrace.run.moved.v1"
RUN_ADVANCED = "tailrace.run.advanced.v1"
RUN_COMPLETED = "tailrace.run.completed.v1"
RUN_FAILED = "tailrace.run.failed.v1"
RUN_CANCELLED = "tailrace.run.cancelled.v1"
MODEL_REQUESTED = "tailrace.model.requested.v1"
MODEL_REPLIED = "tailrace.model.replied.v1"
MODEL_FAILED = "tailrace.model.failed.v1"
PROXY_REQUESTED = "tailrace.proxy.requested.v1"
PROXY_ANSWERED = "tailrace.proxy.answered.v1"
OUTPUT_REJECTED = "tailrace.output.rejected.v1"
TOOL_STARTED = "tailrace.tool.started.v1"
TOOL_FINISHED = "tailrace.tool.finished.v1"
TOOL_RESOLVED = "tailrace.tool.resolved.v1"
TOOL_EXTRACTED = "tailrace.tool.extracted.v1"
MODEL_SWITCHED = "tailrace.model.switched.v1"
SESSION_JOINED = "tailrace.session.joined.v1"
GUARD_RULED = "tailrace.guard.ruled.v1"
MEMORY_RECALLED = "tailrace.memory.recalled.v1"
MEMORY_FORGOTTEN = "tailrace.memory.forgotten.v1"
EMBEDDING_COUNTED = "tailrace.embedding.counted.v1"
ROUTE_DECIDED = "tailrace.route.decided.v1"
RESULTS_STORED = "tailrace.history.stored.v1"
HISTORY_COMPACTED = "tailrace.history.compacted.v1"
CHILDREN_REQUESTED = "tailrace.children.requested.v1"
CHILD_FINISHED = "tailrace.child.finished.v1"
RUN_FORKED = "tailrace.run.forked.v1"
RUN_UNDOING = "tailrace.run.undoing.v1"
UNDO_BEGUN = "tailrace.undo.begun.v1"
MESSAGE_ADDED = "tailrace.message.added.v1"
APPROVAL_REQUESTED = "tailrace.approval.requested.v1"
APPROVAL_REMINDED = "tailrace.approval.reminded.v1"
APPROVAL_ESCALATED = "tailrace.approval.escalated.v1"
APPROVAL_CLOSED = "tailrace.approval.closed.v1"

TEXT_DELTA = "tailrace.text.delta.v1"
"""Not in the journal. Its `ordinal` is that of the request whose reply it is part of."""

RESULT_TYPES = {"completed": RUN_COMPLETED, "failed": RUN_FAILED, "cancelled": RUN_CANCELLED}
APPROVAL_TYPES = {
    "requested": APPROVAL_REQUESTED,
    "reminded": APPROVAL_REMINDED,
    "escalated": APPROVAL_ESCALATED,
    "closed": APPROVAL_CLOSED,
}

FACT_TYPES: dict[str, type[Fact]] = {
    RUN_ACCEPTED: facts.RunAccepted,
    RUN_CLAIMED: facts.RunClaimed,
    RUN_ISOLATED: facts.RunIsolated,
    RUN_STARTED: facts.RunStarted,
    MODEL_REQUESTED: facts.ModelRequested,
    MODEL_REPLIED: facts.ModelReplied,
    MODEL_FAILED: facts.ModelFailed,
    PROXY_REQUESTED: proxied.ProxyRequested,
    PROXY_ANSWERED: proxied.ProxyAnswered,
    OUTPUT_REJECTED: facts.OutputRejected,
    TOOL_STARTED: facts.ToolStarted,
    TOOL_FINISHED: facts.ToolFinished,
    TOOL_RESOLVED: facts.ToolResolved,
    TOOL_EXTRACTED: facts.ValuesExtracted,
    MODEL_SWITCHED: facts.ModelSwitched,
    SESSION_JOINED: facts.SessionJoined,
    GUARD_RULED: facts.GuardRuled,
    MEMORY_RECALLED: facts.MemoryRecalled,
    MEMORY_FORGOTTEN: facts.MemoryForgotten,
    EMBEDDING_COUNTED: facts.EmbeddingCounted,
    ROUTE_DECIDED: RouteDecided,
    RESULTS_STORED: facts.ResultsStored,
    HISTORY_COMPACTED: facts.HistoryCompacted,
    CHILDREN_REQUESTED: facts.ChildrenRequested,
    CHILD_FINISHED: facts.ChildFinished,
    RUN_RELEASED: facts.RunReleased,
    RUN_MOVED: facts.RunMoved,
    RUN_ADVANCED: facts.RunAdvanced,
    RUN_FORKED: facts.RunForked,
    RUN_UNDOING: facts.RunUndoing,
    UNDO_BEGUN: facts.UndoBegun,
    MESSAGE_ADDED: facts.MessageAdded,
    **dict.fromkeys(APPROVAL_TYPES.values(), Approval),
    **dict.fromkeys(RESULT_TYPES.values(), RunResult),
}

_TYPE_OF = {fact: name for name, fact in FACT_TYPES.items()}
_DECODERS: dict[str, json.Decoder[Any]] = {
    name: json.Decoder(fact) for name, fact in FACT_TYPES.items()
}


class Event[Data](Struct, frozen=True):
    """A CloudEvent about one run. Its id is `<run>.<ordinal>`, the same on every delivery."""

    id: str
    source: str
    type: str
    time: datetime
    tenant: str
    user: str
    """Empty if the task named none."""
    run: str
    agent: str
    agentversion: str
    traceparent: str
    ordinal: int
    """The event's place in its run, from 1 and without gaps."""
    writer: str
    claim: int
    """How many claims the run had had when this was written."""
    data: Data
    formatversion: int = FORMAT_VERSION
    specversion: str = "1.0"


def type_of(fact: Fact) -> str:
    if isinstance(fact, Approval):
        latest = ("requested", *fact.notices)[-1]
        return APPROVAL_TYPES[latest if fact.status == "pending" else "closed"]
    return RESULT_TYPES[fact.status] if isinstance(fact, RunResult) else _TYPE_OF[type(fact)]


def fact_of(event: Event[Raw]) -> Fact:
    """Decode an event's data. Readers that skip most events decode only those they want."""
    fact: Fact = _DECODERS[event.type].decode(event.data)
    return fact


def opened(event: Event[Raw]) -> Event[Fact]:
    whole: Event[Any] = event
    return structs.replace(whole, data=fact_of(event))
