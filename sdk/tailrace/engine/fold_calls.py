"""Transitions of tool calls, and of the people and children that answer some of them."""

from msgspec import json, structs

from tailrace.engine.children import fatal_to_parent, is_own
from tailrace.engine.state import CallState, RunState, Write
from tailrace_schemas import facts
from tailrace_schemas.approvals import Approval
from tailrace_schemas.conversation import ToolResult
from tailrace_schemas.facts import SideEffect
from tailrace_schemas.money import to_nanos
from tailrace_schemas.proxied import ProxyAnswered, ProxyRequested


def tool_started(state: RunState, fact: facts.ToolStarted) -> None:
    call = state.calls[fact.call]
    call.phase, call.intent, call.retry_at = "running", fact, None
    if call.undoes is not None:
        state.set_effect(call.undoes.key, status="unknown")
    elif fact.effect != "read":
        unknown = SideEffect(fact.tool, "unknown", fact.idempotency_key, fact.business_key)
        state.effects.setdefault(fact.idempotency_key, unknown)


def tool_finished(state: RunState, fact: facts.ToolFinished) -> None:
    state.charge(fact.charge)
    call = state.calls[fact.call]
    call.tries += fact.by == "call" and not fact.lost
    call.resolution, call.retry_at, call.preface = None, fact.retry_at, fact.preface
    if fact.outcome == "unknown":
        call.in_doubt = True
    elif fact.outcome == "ok" or fact.by != "call":
        call.in_doubt = False
    if not call.in_doubt:
        _settle_effect(state, call, fact)

    if fact.retry_at is not None:
        call.phase = "ready"
        return
    if state.is_stepped and not _has_reads_beside(state, call):
        state.end_step()
    if call.in_doubt:
        call.phase = "unknown"
    elif fact.quarantined:
        call.phase, call.quarantined = "quarantined", fact
    else:
        if not fact.trusted:
            state.taint(f"the result of {fact.tool}")
        _tell_model(state, call, fact.content, fact.outcome != "ok", fact)


def _has_reads_beside(state: RunState, call: CallState) -> bool:
    """Reads that go together are one step, which ends with the last of them."""
    reads = {tool.name for tool in state.started.tools if tool.effect == "read"}
    left = (each for each in state.calls if each is not call and each.phase in ("ready", "running"))
    following = next(left, None)
    return following is not None and {call.call.name, following.call.name} <= reads


def _settle_effect(state: RunState, call: CallState, fact: facts.ToolFinished) -> None:
    happened = fact.outcome == "ok"
    if call.undoes is not None:
        state.set_effect(call.undoes.key, status="undone" if happened else "done")
        return
    if call.children and (below := state.effects_below(call)):
        state.writes.append(Write("", call.call, fact.content, undoable=False, below=below))
    intent = call.intent
    effect = state.effects.get(intent.idempotency_key) if intent else None
    if intent is None or effect is None or effect.status != "unknown":
        return
    if happened:
        _done(state, call, fact.content, reused=fact.by == "earlier_call")
    else:
        del state.effects[effect.idempotency_key]


def _done(state: RunState, call: CallState, content: str, reused: bool) -> None:
    assert call.intent is not None
    key, undoable = call.intent.idempotency_key, call.intent.undoable and not reused
    state.set_effect(key, status="done", reused=reused, undoable=undoable)
    state.writes.append(Write(key, call.call, content, undoable))


def _tell_model(
    state: RunState,
    call: CallState,
    content: str,
    is_error: bool,
    fact: facts.ToolFinished | None = None,
) -> None:
    media = fact.media if fact else ()
    result = ToolResult(call.call.id, call.call.name, call.preface + content, is_error, media)
    call.phase, call.result = "done", result
    state.longest_result = max(state.longest_result, len(result.content))
    # Providers want a turn's results together and in the order of its calls.
    results = [each.result for each in state.calls if each.result is not None]
    if len(results) == len(state.calls) and state.undoing is None:
        state.messages += results
        state.calls = []


def proxy_requested(state: RunState, fact: ProxyRequested) -> None:
    state.proxied[fact.held.id] = fact.held


def proxy_answered(state: RunState, fact: ProxyAnswered) -> None:
    state.proxied.pop(fact.charge.hold, None)
    state.charge(fact.charge)


def extracted(state: RunState, fact: facts.ValuesExtracted) -> None:
    _tell_model(state, state.calls[fact.call], fact.content, not fact.ok)


def resolved(state: RunState, fact: facts.ToolResolved) -> None:
    call = state.calls[fact.call]
    call.resolution = fact
    if fact.happened and call.undoes is not None:
        state.set_effect(call.undoes.key, status="undone")
    elif fact.happened:
        _done(state, call, fact.content, reused=False)
    state.make_runnable()


def approval_changed(state: RunState, approval: Approval) -> None:
    """While it is pending the run is parked: no runner holds it, and no wake is valid."""
    call = state.calls[approval.call]
    if approval.status == "pending":
        state.claim, state.released, state.runnable_since = None, None, 0
        state.asking = approval
        state.end_step()
        return
    state.asking = None
    call.approval = None if approval.status == "withdrawn" else approval
    if approval.edited is not None:
        call.call = structs.replace(call.call, arguments=json.encode(approval.edited).decode())
        call.is_edited, call.intent = True, None  # An earlier try's keys name another operation.
    state.make_runnable()


def children_requested(state: RunState, fact: facts.ChildrenRequested) -> None:
    state.share = fact.share
    state.end_step()
    for child in fact.children:
        state.children[child.run] = child
        if child.undoes is not None:
            state.take_up_undo(child.undoes)
        elif child.call is not None:
            call = state.calls[child.call]
            call.phase = "delegated"
            if child.origin is None:
                call.children += (child,)
            else:
                call.children = tuple(child if c.run == child.origin else c for c in call.children)
                for write in state.writes:  # Its effects are now its successor's to undo.
                    write.undoable &= write.key != child.origin


def child_finished(state: RunState, fact: facts.ChildFinished) -> None:
    result = state.child_results[fact.result.run_id] = fact.result
    state.spent += to_nanos(result.cost_usd)
    state.usage += result.usage
    for effect in result.effects:
        known = state.effects.get(effect.idempotency_key)
        if known is None or not effect.reused:
            state.effects[effect.idempotency_key] = effect
    if any(effect.undoable and effect.status == "done" for effect in result.effects):
        # One that failed has undone what it could, unless it was left to be continued.
        is_owed = result.error is None or not is_own(state, state.children[result.run_id])
        state.writes.append(Write(result.run_id, None, "", undoable=is_owed))
    state.fatal = state.fatal or fatal_to_parent(state, result)
    if not state.live_children():
        state.make_runnable()


def undoing(state: RunState, fact: facts.RunUndoing) -> None:
    state.undoing, state.fatal, state.retry_at = fact.error, None, None
    state.crashes = state.crashes_outside_model = state.crashes_alone = state.crashes_isolated = 0
    if fact.given_up is not None:
        state.calls[fact.given_up].phase = "done"
    state.make_runnable()


def undo_begun(state: RunState, fact: facts.UndoBegun) -> None:
    write = state.take_up_undo(fact.idempotency_key)
    assert write.call is not None
    state.calls.append(CallState(len(state.calls), write.call, undoes=write))
