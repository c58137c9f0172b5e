"""A session is a chain of runs, each of which begins with the conversation that the last left."""

from collections.abc import Sequence

import msgspec

from tailrace.engine.leftovers import without_handles, without_rejected
from tailrace.engine.requests import prompt_digest
from tailrace.engine.state import CallState, RunState
from tailrace_schemas.conversation import Message, Reply, ToolResult, UserMessage
from tailrace_schemas.facts import SessionJoined

_QUOTED_CHARS = 2000
_PASSAGES_KEPT = 1000
_NO_PROMPT = "-"
"""Matches no digest: signatures on reasoning also bound a message that is now left out."""


def joining(previous: RunState | None, ended_since: Sequence[RunState] = ()) -> SessionJoined:
    """`ended_since` are older runs that waited for a person when `previous` began."""
    if previous is None:
        return SessionJoined()
    notes = [_late_result(run) for run in ended_since]
    runs = sorted((previous, *ended_since), key=lambda run: not run.has_read_outsiders)
    sources = (run.untrusted_source for run in runs)
    digest = previous.joined.prompt_digest if previous.joined else ""
    if previous.setup is not None:
        digest = prompt_digest(previous) if previous.recalled is None else _NO_PROMPT
    return SessionJoined(
        previous.run,
        (*conversation_of(previous), *notes),
        digest,
        next(filter(None, sources), None),
        previous.placeholders,
        tuple(previous.passages)[-_PASSAGES_KEPT:],
    )


def conversation_of(state: RunState) -> list[Message]:
    """The run's messages, as any provider accepts them: every call has a result.

    What memory said is left out. The next run asks it afresh, and it may have been forgotten.
    """
    kept = (m for m in state.messages if m is not state.recalled)
    said = [m for m in kept if not isinstance(m, Reply) or _was_used(m)]
    said = without_rejected(state, without_handles(state, said))
    said += [call.result or _unfinished(state, call) for call in state.calls if not call.undoes]
    undone = [effect.tool for effect in state.effects.values() if effect.status == "undone"]
    if undone and state.result is not None:
        note = state.started.phrases.undone
        text = note.format(status=state.result.status, tools=", ".join(undone))
        said.append(UserMessage(text, recap=True))
    return said


def _was_used(reply: Reply) -> bool:
    return reply.stop not in ("truncated", "refused") and bool(reply.text or reply.calls)


def _unfinished(state: RunState, call: CallState) -> ToolResult:
    phrases = state.started.phrases
    if call.phase == "quarantined":
        content = phrases.not_extracted
    elif call.phase == "delegated" and state.result is None:
        content = phrases.left_waiting
    elif call.in_doubt or call.phase in ("running", "delegated"):
        content = phrases.left_unknown
    else:
        content = phrases.left_waiting if state.result is None else phrases.left_unrun
    return ToolResult(call.call.id, call.call.name, content, is_error=True)


def _late_result(run: RunState) -> UserMessage:
    assert run.result is not None
    outcome = run.result.error.message if run.result.error else run.answer
    effects = [f"{effect.tool}: {effect.status}" for effect in run.result.effects]
    return UserMessage(
        run.started.phrases.late_result.format(
            request=run.started.prompt[:_QUOTED_CHARS],
            status=run.result.status,
            outcome=f"{(outcome or '')[:_QUOTED_CHARS]} {msgspec.json.encode(effects).decode()}",
        ),
        recap=True,
    )
