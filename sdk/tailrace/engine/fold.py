"""Applying events to a run. The state is changed in place, so that a run costs linear time."""

from collections.abc import Callable, Iterable
from datetime import datetime
from typing import Any

from msgspec import structs

from tailrace.engine import fold_calls, fold_conversation
from tailrace.engine.state import RunState
from tailrace_schemas import facts, proxied
from tailrace_schemas.approvals import Approval
from tailrace_schemas.events import Event, type_of
from tailrace_schemas.facts import Fact
from tailrace_schemas.money import to_nanos
from tailrace_schemas.routes import RouteDecided


def stamp(state: RunState, fact: Fact, writer: str, now: datetime) -> Event[Fact]:
    """The run's next event."""
    event = envelope(state, type_of(fact), fact, writer, now)
    if isinstance(fact, facts.RunClaimed):
        return structs.replace(event, claim=state.claims + 1, agentversion=fact.agent_version)
    return event


def envelope[Data](
    state: RunState, kind: str, data: Data, writer: str, now: datetime
) -> Event[Data]:
    ordinal = state.ordinal + 1
    return Event(
        f"{state.run}.{ordinal}",
        f"/tailrace/{state.tenant}",
        kind,
        now,
        state.tenant,
        state.user,
        state.run,
        state.agent,
        state.agent_version,
        state.traceparent,
        ordinal,
        writer,
        state.claims,
        data,
    )


def fold(state: RunState, event: Event[Fact]) -> RunState:
    assert event.ordinal == state.ordinal + 1 and state.result is None, event.id
    state.ordinal, state.claims, state.agent_version = (
        event.ordinal,
        event.claim,
        event.agentversion,
    )
    if event.ordinal == 1:
        state.accepted_at = event.time
    _TRANSITIONS[type(event.data)](state, event.data)
    return state


def replay(events: Iterable[Event[Fact]]) -> RunState:
    rest = iter(events)
    first = next(rest)
    state = fold(
        RunState(first.tenant, first.user, first.run, first.agent, first.traceparent), first
    )
    for event in rest:
        fold(state, event)
    return state


def _accepted(state: RunState, fact: facts.RunAccepted) -> None:
    state.accepted = fact
    state.is_stepped = state.must_pause = fact.stepped
    if not fact.trusted:
        state.taint("the task's input")
    if not fact.joins_session:
        state.make_runnable()


def _claimed(state: RunState, fact: facts.RunClaimed) -> None:
    if state.claim is not None:
        state.crashes += 1
        state.crashes_outside_model += state.request is None
        state.crashes_alone += any(
            call.phase == "running" and call.intent is not None and call.intent.alone
            for call in state.calls
        )
        state.crashes_isolated += state.is_isolated and state.request is None
    state.claim, state.released, state.is_isolated = fact, None, False
    if fact.restored_at not in (None, state.restored_at):
        state.restored_at = fact.restored_at
        for call in state.calls:  # An approval from before may have been used since the backup.
            if state.predates_restore and call.approval and call.approval.status == "approved":
                call.approval = None


def _isolated(state: RunState, fact: facts.RunIsolated) -> None:
    state.is_isolated = fact.alone


def _embedding_counted(state: RunState, fact: facts.EmbeddingCounted) -> None:
    state.spent += to_nanos(fact.usd)


def _released(state: RunState, fact: facts.RunReleased) -> None:
    state.claim, state.released = None, fact
    state.runnable_since = 0 if fact.until is None else state.ordinal


def _moved(state: RunState, _: facts.RunMoved) -> None:
    state.needs_setup = True
    state.make_runnable()


def _advanced(state: RunState, _: facts.RunAdvanced) -> None:
    state.must_pause = False
    state.make_runnable()


def _forked(state: RunState, fact: facts.RunForked) -> None:
    """The past's effects stay the other run's, so this one never undoes them."""
    state.fork, state.unsaid, state.needs_setup = fact, fact.message, True
    for key in state.effects:
        state.set_effect(key, reused=True, undoable=False)
    for write in state.writes:
        write.undoable = False
    state.make_runnable()


def _ended(state: RunState, fact: facts.RunResult) -> None:
    state.result, state.claim, state.released, state.runnable_since = fact, None, None, 0


_TRANSITIONS: dict[type[Fact], Callable[[RunState, Any], None]] = {
    facts.RunAccepted: _accepted,
    facts.RunClaimed: _claimed,
    facts.RunIsolated: _isolated,
    facts.EmbeddingCounted: _embedding_counted,
    RouteDecided: lambda *_: None,  # For people. The run goes by its tool's result.
    facts.RunReleased: _released,
    facts.RunMoved: _moved,
    facts.RunAdvanced: _advanced,
    facts.RunForked: _forked,
    facts.RunResult: _ended,
    facts.MessageAdded: fold_conversation.added,
    facts.SessionJoined: fold_conversation.joined,
    facts.GuardRuled: fold_conversation.ruled,
    facts.MemoryRecalled: fold_conversation.recalled,
    facts.MemoryForgotten: fold_conversation.forgotten,
    facts.RunStarted: fold_conversation.started,
    facts.ModelRequested: fold_conversation.requested,
    facts.ModelReplied: fold_conversation.replied,
    facts.ModelFailed: fold_conversation.failed,
    facts.ModelSwitched: fold_conversation.switched,
    facts.OutputRejected: fold_conversation.rejected,
    facts.ResultsStored: fold_conversation.results_stored,
    facts.HistoryCompacted: fold_conversation.compacted,
    facts.ToolStarted: fold_calls.tool_started,
    facts.ToolFinished: fold_calls.tool_finished,
    proxied.ProxyRequested: fold_calls.proxy_requested,
    proxied.ProxyAnswered: fold_calls.proxy_answered,
    facts.ValuesExtracted: fold_calls.extracted,
    facts.ToolResolved: fold_calls.resolved,
    facts.ChildrenRequested: fold_calls.children_requested,
    facts.ChildFinished: fold_calls.child_finished,
    facts.RunUndoing: fold_calls.undoing,
    facts.UndoBegun: fold_calls.undo_begun,
    Approval: fold_calls.approval_changed,
}
