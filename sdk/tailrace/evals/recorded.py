"""What a journal says of a run, and the case that it makes. Pure functions of the events."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import msgspec
from msgspec import structs

from tailrace.errors import InvalidInput
from tailrace.evals.cases import Call, Case
from tailrace.evals.people import rulings_in
from tailrace.guards import restore
from tailrace_schemas import facts
from tailrace_schemas.approvals import Approval
from tailrace_schemas.conversation import ToolCall
from tailrace_schemas.errors import ErrorCode
from tailrace_schemas.events import Event

type Events = Sequence[Event[facts.Fact]]

_DECIDED_BY_THE_AGENT = ErrorCode.GUARD_BLOCKED, ErrorCode.MODEL_REFUSED
"""Failures that a run can be right to end in."""


@dataclass(slots=True)
class _Asked:
    call: ToolCall
    ending: facts.ToolFinished | None = None
    edited: dict[str, Any] | None = None


def calls_in(events: Events, run: str) -> list[Call]:
    """Every call that the run's model asked for, denied ones included, with real values."""
    return [call for call, _ in _calls(events, run)]


def case_from_run(events: Events, *, id: str = "") -> Case:
    """A case that expects what the run did, and answers its calls as they were answered then.

    The run is that of the first event. Events of its children add their calls' results.
    """
    if not events or not isinstance(task := events[0].data, facts.RunAccepted):
        raise InvalidInput("A case needs a run's events, from its acceptance on.")
    first = events[0]
    own = [event.data for event in events if event.run == first.run]
    result = next((fact for fact in own if isinstance(fact, facts.RunResult)), None)
    error = result.error.code if result and result.error else None
    is_whole = result is not None and (error is None or error in _DECIDED_BY_THE_AGENT)
    metadata = {"run": first.run, "agent": first.agent}
    if any(isinstance(fact, facts.SessionJoined) and fact.messages for fact in own):
        metadata["warning"] = "The run continued a session, and the case has only its last turn."
    elif any(isinstance(fact, facts.RunForked | facts.MessageAdded) for fact in own):
        metadata["warning"] = (
            "The run was forked or steered, and the case has only its first input."
        )
    elif not is_whole:
        metadata["warning"] = "The run did not complete, so write what the case should expect."
    asked = [Call(call.tool, call.arguments) for call in calls_in(events, first.run)]
    return Case(
        task.input,
        result.output if result and error is None else None,
        id or first.run,
        tools=[*asked] if is_whole else None,
        error=error if is_whole else None,
        user=first.user or None,
        project=task.project,
        context=task.context,
        untrusted=not task.trusted,
        recorded=[
            made
            for run in dict.fromkeys(event.run for event in events)
            for _, made in _calls(events, run)
            if made
        ],
        approvals=rulings_in(event.data for event in events if isinstance(event.data, Approval)),
        metadata=metadata,
    )


def _calls(events: Events, run: str) -> Iterator[tuple[Call, Call | None]]:
    """Each as it was asked for, and as the tool was given it, if the tool ran."""
    asked: list[_Asked] = []
    latest: list[_Asked] = []
    placeholders: dict[str, str] = {}
    for fact in (event.data for event in events if event.run == run):
        match fact:
            case facts.GuardRuled() | facts.SessionJoined():
                placeholders |= fact.placeholders
            case facts.ModelReplied(aside=False):
                latest = [_Asked(call) for call in fact.reply.calls]
                asked += latest
            case facts.UndoBegun():
                latest = []  # An undo takes the place of a call, and is none of the model's.
            case Approval(edited=dict()) if fact.call < len(latest):
                latest[fact.call].edited = fact.edited
            case facts.ToolFinished() if fact.call < len(latest):
                latest[fact.call].ending = fact
    for each in asked:
        arguments = _value(restore(each.call.arguments, placeholders, True))
        named = arguments if isinstance(arguments, dict) else {}
        if each.ending is None:
            yield Call(each.call.name, named), None
            continue
        result, outcome = restore(each.ending.content, placeholders, True), each.ending.outcome
        # As an object only if a model would be shown the same text again.
        is_same = msgspec.json.encode(value := _value(result)).decode() == result
        shown = value if is_same and isinstance(value, dict | list) else result
        call = Call(each.call.name, named, shown, outcome != "ok")
        made = call if each.edited is None else structs.replace(call, arguments=each.edited)
        yield call, made if outcome in ("ok", "failed") else None


def _value(text: str) -> Any:
    with suppress(ValueError, RecursionError):
        return msgspec.json.decode(text)
    return text
