"""Every transition of a run. The state is changed in place, so that a run costs linear time."""

from collections.abc import Callable, Iterable
from datetime import datetime
from typing import Any

from msgspec import structs

from tailrace.engine.state import CallState, RunState
from tailrace_schemas import facts
from tailrace_schemas.conversation import Reply, ToolResult, UserMessage
from tailrace_schemas.errors import ErrorCode, ErrorInfo
from tailrace_schemas.events import Event, type_of
from tailrace_schemas.facts import Fact, SideEffect
from tailrace_schemas.money import to_nanos
from tailrace_schemas.spending import Charge

_FATAL_STOPS = {
    "truncated": ErrorInfo(
        ErrorCode.OUTPUT_TRUNCATED,
        "The model's reply was cut short, so nothing in it was used. "
        "Raise max_output_tokens for this model, or ask for less.",
    ),
    "refused": ErrorInfo(ErrorCode.MODEL_REFUSED, "The model declined to answer."),
}


def stamp(state: RunState, fact: Fact, writer: str, now: datetime) -> Event[Fact]:
    """The run's next event."""
    ordinal = state.ordinal + 1
    claims, version = state.claims, state.agent_version
    if isinstance(fact, facts.RunClaimed):
        claims, version = claims + 1, fact.agent_version
    return Event(
        f"{state.run}.{ordinal}",
        f"/tailrace/{state.tenant}",
        type_of(fact),
        now,
        state.tenant,
        state.user,
        state.run,
        state.agent,
        version,
        state.traceparent,
        ordinal,
        writer,
        claims,
        fact,
    )


def fold(state: RunState, event: Event[Fact]) -> RunState:
    assert event.ordinal == state.ordinal + 1 and state.result is None, event.id
    state.ordinal, state.claims, state.agent_version = (
        event.ordinal,
        event.claim,
        event.agentversion,
    )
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


def _make_runnable(state: RunState) -> None:
    state.claim, state.released, state.runnable_since = None, None, state.ordinal


def _accepted(state: RunState, fact: facts.RunAccepted) -> None:
    state.accepted = fact
    if not fact.trusted:
        state.untrusted_source = "the task's input"
    _make_runnable(state)


def _claimed(state: RunState, fact: facts.RunClaimed) -> None:
    if state.claim is not None:
        state.crashes += 1
        state.crashes_outside_model += state.request is None
        state.crashes_alone += any(
            call.phase == "running" and call.intent is not None and call.intent.alone
            for call in state.calls
        )
    state.claim, state.released = fact, None


def _released(state: RunState, fact: facts.RunReleased) -> None:
    state.claim, state.released = None, fact
    state.runnable_since = 0 if fact.until is None else state.ordinal


def _moved(state: RunState, _: facts.RunMoved) -> None:
    state.needs_setup = True
    _make_runnable(state)


def _started(state: RunState, fact: facts.RunStarted) -> None:
    earlier = state.setup
    if earlier is None:
        state.messages.append(UserMessage(fact.prompt))
    elif (earlier.instructions, earlier.tools) != (fact.instructions, fact.tools):
        # A provider's signatures on its reasoning bind the prompt that it was made under.
        state.messages = [
            structs.replace(message, native=None) if isinstance(message, Reply) else message
            for message in state.messages
        ]
    state.setup, state.needs_setup = fact, False
    state.steps_before_setup, state.repairs = state.steps, 0
    repeatable = {tool.name for tool in fact.tools if tool.effect == "idempotent"}
    for call in state.calls:
        if call.in_doubt and call.call.name not in repeatable:
            call.phase = "unknown"  # It was to be tried again, which is no longer safe.


def _charged(state: RunState, charge: Charge | None) -> None:
    if charge is not None:
        state.spent += to_nanos(charge.usd)
        if charge.usage is not None:
            state.usage += charge.usage


def _requested(state: RunState, fact: facts.ModelRequested) -> None:
    state.request, state.retry_at = fact, None


def _replied(state: RunState, fact: facts.ModelReplied) -> None:
    _charged(state, fact.charge)
    state.request, state.model_failures = None, 0
    state.crashes = state.crashes_outside_model = state.crashes_alone = 0
    state.steps += 1
    state.tainted_by = state.untrusted_source
    reply = fact.reply
    state.messages.append(reply)
    state.fatal = _FATAL_STOPS.get(reply.stop)
    if reply.stop == "tool_calls":
        state.calls = [CallState(index, call) for index, call in enumerate(reply.calls)]
    elif reply.stop == "end":
        state.answer = reply.text


def _failed(state: RunState, fact: facts.ModelFailed) -> None:
    _charged(state, fact.charge)
    state.request, state.retry_at = None, fact.retry_at
    state.model_failures += not fact.lost
    if fact.retry_at is None:
        state.fatal = fact.error


def _rejected(state: RunState, fact: facts.OutputRejected) -> None:
    state.answer = None
    state.repairs += 1
    state.messages.append(UserMessage(fact.feedback))


def _tool_started(state: RunState, fact: facts.ToolStarted) -> None:
    call = state.calls[fact.call]
    call.phase, call.intent, call.retry_at = "running", fact, None
    if fact.effect != "read":
        unknown = SideEffect(fact.tool, "unknown", fact.idempotency_key, fact.business_key)
        state.effects.setdefault(fact.idempotency_key, unknown)


def _tool_finished(state: RunState, fact: facts.ToolFinished) -> None:
    _charged(state, fact.charge)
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
    else:
        _tell_model(state, call, fact)


def _settle_effect(state: RunState, call: CallState, fact: facts.ToolFinished) -> None:
    effect = state.effects.get(call.intent.idempotency_key) if call.intent else None
    if effect is None or effect.status != "unknown":
        return
    if fact.outcome == "ok":
        done = structs.replace(effect, status="done", reused=fact.by == "earlier_call")
        state.effects[effect.idempotency_key] = done
    else:
        del state.effects[effect.idempotency_key]


def _tell_model(state: RunState, call: CallState, fact: facts.ToolFinished) -> None:
    call.phase = "done"
    call.result = ToolResult(call.call.id, fact.tool, fact.content, fact.outcome != "ok")
    if not fact.trusted and state.untrusted_source is None:
        state.untrusted_source = f"the result of {fact.tool}"
    # Providers want a turn's results together and in the order of its calls.
    results = [each.result for each in state.calls if each.result is not None]
    if len(results) == len(state.calls):
        state.messages += results
        state.calls = []


def _resolved(state: RunState, fact: facts.ToolResolved) -> None:
    call = state.calls[fact.call]
    call.resolution = fact
    if fact.happened and call.intent is not None:
        key = call.intent.idempotency_key
        state.effects[key] = structs.replace(state.effects[key], status="done")
    _make_runnable(state)


def _ended(state: RunState, fact: facts.RunResult) -> None:
    state.result, state.claim, state.released, state.runnable_since = fact, None, None, 0


_TRANSITIONS: dict[type[Fact], Callable[[RunState, Any], None]] = {
    facts.RunAccepted: _accepted,
    facts.RunClaimed: _claimed,
    facts.RunReleased: _released,
    facts.RunMoved: _moved,
    facts.RunStarted: _started,
    facts.ModelRequested: _requested,
    facts.ModelReplied: _replied,
    facts.ModelFailed: _failed,
    facts.OutputRejected: _rejected,
    facts.ToolStarted: _tool_started,
    facts.ToolFinished: _tool_finished,
    facts.ToolResolved: _resolved,
    facts.RunResult: _ended,
}
