"""Facts that close what a vanished runner left open, end a run, or carry one on."""

from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import Any

from msgspec import structs

from tailrace.engine.children import opinions
from tailrace.engine.state import RunState
from tailrace.errors import Conflict
from tailrace_schemas import facts
from tailrace_schemas.approvals import Approval
from tailrace_schemas.conversation import Effect, Usage
from tailrace_schemas.errors import ErrorCode, ErrorInfo
from tailrace_schemas.facts import Fact
from tailrace_schemas.money import to_usd
from tailrace_schemas.proxied import ProxyAnswered, ProxyRequested
from tailrace_schemas.spending import Charge, Held

_NOT_INHERITED = (
    facts.RunAccepted
    | facts.RunClaimed
    | facts.RunIsolated
    | facts.EmbeddingCounted
    | facts.RunReleased
    | facts.RunMoved
    | facts.RunAdvanced
    | facts.RunResult
    | facts.RunUndoing
    | facts.ModelRequested
    | facts.ModelFailed
    | ProxyRequested
    | ProxyAnswered
)
_INTERRUPTED = "The call was interrupted before its outcome was recorded."


def at_worst(held: Held) -> Charge:
    """The charge for a call whose cost was never learnt."""
    return Charge(held.id, held.usd, held.kind, held.item, estimated=True)


def unanswered(held: Held) -> ProxyAnswered:
    return ProxyAnswered(at_worst(held), error=ErrorInfo(ErrorCode.MODEL_UNAVAILABLE, _INTERRUPTED))


def lost_call(
    index: int, tool: str, effect: Effect, held: Held | None, now: datetime
) -> facts.ToolFinished:
    """It was cut short through no fault of its own."""
    return facts.ToolFinished(
        index,
        tool,
        "retryable" if effect == "read" else "unknown",
        _INTERRUPTED,
        trusted=True,
        retry_at=now if effect in ("read", "idempotent") else None,
        lost=True,
        charge=at_worst(held) if held else None,
    )


def loose_ends(state: RunState, now: datetime) -> list[Fact]:
    """An outcome for each call in flight, once whoever made it can no longer report."""
    ends: list[Fact] = []
    if state.asking is not None:
        ends.append(structs.replace(state.asking, status="withdrawn"))
    if state.request is not None:
        error = ErrorInfo(ErrorCode.MODEL_UNAVAILABLE, _INTERRUPTED)
        ends.append(facts.ModelFailed(error, at_worst(state.request.held), now, lost=True))
    ends += map(unanswered, state.proxied.values())
    for call in state.calls:
        if call.phase == "running" and (intent := call.intent) is not None:
            ends.append(lost_call(call.index, intent.tool, intent.effect, intent.held, now))
    return ends


def result_of(
    state: RunState,
    output: Any = None,
    error: ErrorInfo | None = None,
    extraction: str | None = None,
) -> facts.RunResult:
    status: facts.Ending = "completed"
    if error is not None:
        status = "cancelled" if error.code is ErrorCode.CANCELLED else "failed"
    return facts.RunResult(
        state.run,
        state.accepted.task_id,
        status,
        output,
        error,
        tuple(state.effects.values()),
        state.accepted.context,
        state.usage,
        to_usd(state.spent),
        opinions(state, [child for child in state.children.values() if child.call is None]),
        state.accepted.parent,
        extraction,
        tainted=state.accepted.parent is not None and state.untrusted_source is not None,
    )


def inheritance(past: Iterable[Fact]) -> list[Fact]:
    """What a new run copies to carry on from here: all that happened, and none of its cost."""
    copied: list[Fact] = []
    past = list(past)
    ended = {fact.result.run_id for fact in past if isinstance(fact, facts.ChildFinished)}
    for fact in past:
        match fact:
            case _ if _begins_undo(fact):
                break  # Only a past in which no undo took effect is taken up.
            case Approval(status="pending" | "withdrawn"):
                continue  # The new run asks for itself.
            case facts.ChildrenRequested(children) if any(c.run not in ended for c in children):
                continue  # They would report to the old run, so the new one asks again.
            case facts.ModelReplied() if fact.reply.stop in ("truncated", "refused"):
                continue
            case facts.ModelReplied() | facts.ToolFinished():
                copied.append(structs.replace(fact, charge=None))
            case facts.ToolStarted():
                copied.append(structs.replace(fact, held=None))
            case facts.ChildFinished(result):
                free = structs.replace(result, cost_usd=to_usd(0), usage=Usage())
                copied.append(facts.ChildFinished(free))
            case _ if not isinstance(fact, _NOT_INHERITED):
                copied.append(fact)
    return copied


def _begins_undo(fact: Fact) -> bool:
    is_below = isinstance(fact, facts.ChildrenRequested) and any(c.undoes for c in fact.children)
    return is_below or isinstance(fact, facts.UndoBegun)


def taking_up(past: Sequence[Fact], child: facts.Child, parent: RunState) -> list[Fact]:
    """What follows the acceptance of a child that carries an earlier one on, or undoes it."""
    if child.undoes is None:
        return [*inheritance(past), facts.RunMoved(parent.run)]
    if any(map(_begins_undo, past)):
        raise Conflict(f"{child.undoes} has already undone what it could.")
    undone = ErrorInfo(ErrorCode.CANCELLED, f"This run undid {child.undoes}, as its parent ended.")
    return [*inheritance(past), facts.RunUndoing(undone)]


def status_after(fact: Fact) -> facts.Status:
    """A run's status, given only its latest event."""
    match fact:
        case facts.RunResult():
            return fact.status
        case facts.RunReleased(reason="outcome_unknown"):
            return "outcome_unknown"
        case (
            facts.RunReleased(reason="timer" | "stopped" | "incompatible" | "children")
            | facts.RunReleased(reason="model_step" | "tool_step")
            | facts.ChildFinished()
            | Approval(status="pending")
        ):
            return "waiting"
        case (
            facts.RunAccepted()
            | facts.RunReleased()
            | facts.RunMoved()
            | facts.RunAdvanced()
            | facts.RunForked()
            | facts.RunUndoing()
            | Approval()
            | facts.ToolResolved()
            | facts.SessionJoined()
        ):
            return "queued"
        case _:
            return "running"
