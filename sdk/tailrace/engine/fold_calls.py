"""Transitions of tool calls and of the children that answer some of them."""

from msgspec import structs

from tailrace.engine.state import CallState, RunState
from tailrace_schemas import facts
from tailrace_schemas.conversation import ToolResult
from tailrace_schemas.facts import SideEffect
from tailrace_schemas.money import to_nanos


def tool_started(state: RunState, fact: facts.ToolStarted) -> None:
    call = state.calls[fact.call]
    call.phase, call.intent, call.retry_at = "running", fact, None
    if fact.effect != "read":
        unknown = SideEffect(fact.tool, "unknown", fact.idempotency_key, fact.business_key)
        state.effects.setdefault(fact.idempotency_key, unknown)


def tool_finished(state: RunState, fact: facts.ToolFinished) -> None:
    state.charge(fact.charge)
    call = state.calls[fact.call]
    call.tries += fact.by == "call" and not fact.lost
    call.resolution, call.retry_at = None, fact.retry_at
    if fact.outcome == "unknown":
        call.in_doubt = True
    elif fact.outcome == "ok" or fact.by != "call":
        call.in_doubt = False
    if not call.in_doubt:
        _settle_effect(state, call, fact)

    if fact.retry_at is not None:
        call.phase = "ready"
    elif call.in_doubt:
        call.phase = "unknown"
    elif fact.quarantined:
        call.phase, call.quarantined = "quarantined", fact
    else:
        if not fact.trusted:
            state.taint(f"the result of {fact.tool}")
        is_error = fact.outcome != "ok"
        _tell_model(
            state, call, ToolResult(call.call.id, fact.tool, fact.content, is_error, fact.media)
        )


def _settle_effect(state: RunState, call: CallState, fact: facts.ToolFinished) -> None:
    effect = state.effects.get(call.intent.idempotency_key) if call.intent else None
    if effect is None or effect.status != "unknown":
        return
    if fact.outcome == "ok":
        done = structs.replace(effect, status="done", reused=fact.by == "earlier_call")
        state.effects[effect.idempotency_key] = done
    else:
        del state.effects[effect.idempotency_key]


def _tell_model(state: RunState, call: CallState, result: ToolResult) -> None:
    call.phase, call.result = "done", result
    state.longest_result = max(state.longest_result, len(result.content))
    # Providers want a turn's results together and in the order of its calls.
    results = [each.result for each in state.calls if each.result is not None]
    if len(results) == len(state.calls):
        state.messages += results
        state.calls = []


def extracted(state: RunState, fact: facts.ValuesExtracted) -> None:
    call = state.calls[fact.call]
    _tell_model(state, call, ToolResult(call.call.id, call.call.name, fact.content, not fact.ok))


def resolved(state: RunState, fact: facts.ToolResolved) -> None:
    call = state.calls[fact.call]
    call.resolution = fact
    if fact.happened and call.intent is not None:
        key = call.intent.idempotency_key
        state.effects[key] = structs.replace(state.effects[key], status="done")
    state.make_runnable()


def children_requested(state: RunState, fact: facts.ChildrenRequested) -> None:
    state.share = fact.share
    for child in fact.children:
        state.children[child.run] = child
        if child.call is not None:
            state.calls[child.call].phase = "delegated"
            state.calls[child.call].children += (child,)


def child_finished(state: RunState, fact: facts.ChildFinished) -> None:
    result = state.child_results[fact.result.run_id] = fact.result
    state.spent += to_nanos(result.cost_usd)
    state.usage += result.usage
    for effect in result.effects:
        state.effects.setdefault(effect.idempotency_key, effect)
    if not state.live_children():
        state.make_runnable()
