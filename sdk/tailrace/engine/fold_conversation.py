"""Transitions of the conversation, and of the requests that carry it to a model."""

from msgspec import structs

from tailrace.engine.fitting import with_summary
from tailrace.engine.requests import prompt_digest
from tailrace.engine.state import OWN_MEMORY, CallState, RunState
from tailrace_schemas import facts
from tailrace_schemas.conversation import Reply, ToolResult, UserMessage
from tailrace_schemas.errors import ErrorCode, ErrorInfo

_FATAL_STOPS = {
    "truncated": ErrorInfo(
        ErrorCode.OUTPUT_TRUNCATED,
        "The model's reply was cut short, so nothing in it was used. "
        "Raise max_output_tokens for this model, or ask for less.",
    ),
    "refused": ErrorInfo(ErrorCode.MODEL_REFUSED, "The model declined to answer."),
}


def joined(state: RunState, fact: facts.SessionJoined) -> None:
    state.joined, state.messages = fact, list(fact.messages)
    state.taint(fact.untrusted_source)
    state.passages = dict.fromkeys(fact.passages)
    state.placeholders |= fact.placeholders
    state.make_runnable()


def ruled(state: RunState, fact: facts.GuardRuled) -> None:
    state.placeholders |= fact.placeholders


def recalled(state: RunState, fact: facts.MemoryRecalled) -> None:
    outsider = "a retrieved document" if fact.passages else "a memory of untrusted origin"
    state.taint(OWN_MEMORY if fact.trusted else outsider)
    state.passages |= dict.fromkeys(fact.passages)
    if fact.message:
        state.recalled = UserMessage(fact.message)
        state.messages.append(state.recalled)


def forgotten(state: RunState, _: facts.MemoryForgotten) -> None:
    state.has_forgotten = True


def started(state: RunState, fact: facts.RunStarted) -> None:
    bound_to = state.joined.prompt_digest if state.joined else ""
    if state.setup is None:
        state.prompt_at, state.heard_to = len(state.messages), 0
        state.messages.append(UserMessage(fact.prompt, fact.media))
    else:
        bound_to = prompt_digest(state)
    if fact.media:  # Whoever attached it seldom wrote it.
        state.taint("an attachment to the task")
    if fact.described_by:
        state.taint(f"the descriptions from {fact.described_by}")
    state.setup, state.needs_setup, state.summarised = fact, False, None
    state.steps_before_setup, state.repairs = state.steps, 0
    _use_models(state, (fact.model, *fact.fallbacks))
    if bound_to and bound_to != prompt_digest(state):
        _drop_signatures(state)
    repeatable = {tool.name for tool in fact.tools if tool.effect == "idempotent"}
    for call in state.calls:
        if call.in_doubt and call.call.name not in repeatable:
            call.phase = "unknown"  # It was to be tried again, which is no longer safe.


def _use_models(state: RunState, models: tuple[str, ...]) -> None:
    state.models, state.context_window, state.retry_at = models, None, None
    state.model_failures, state.outages, state.outage_began = 0, 0, None
    state.rewrites += 1


def _drop_signatures(state: RunState) -> None:
    """A provider's signatures on its reasoning bind the prompt and all the messages before."""
    state.rewrites += 1
    state.messages = [
        structs.replace(message, native=None) if isinstance(message, Reply) else message
        for message in state.messages
    ]


def added(state: RunState, fact: facts.MessageAdded) -> None:
    state.answer = state.unsaid = None
    state.heard_to = max(state.heard_to, fact.seq)
    if not fact.trusted:
        state.taint("what someone else said in the room")
    if fact.replaces_task:
        state.messages[state.prompt_at] = UserMessage(fact.text)
        state.rewrites += 1
    else:
        state.messages.append(UserMessage(fact.text))


def requested(state: RunState, fact: facts.ModelRequested) -> None:
    state.request, state.retry_at = fact, None


def replied(state: RunState, fact: facts.ModelReplied) -> None:
    state.charge(fact.charge)
    state.request, state.model_failures, state.outages, state.outage_began = None, 0, 0, None
    state.crashes = state.crashes_outside_model = state.crashes_alone = state.crashes_isolated = 0
    state.end_step()
    if fact.aside:
        return
    state.steps += 1
    state.tainted_by, state.longest_result = state.untrusted_source, 0
    reply = fact.reply
    state.messages.append(reply)
    state.fatal = _FATAL_STOPS.get(reply.stop)
    if reply.stop == "tool_calls":
        state.calls = [CallState(index, call) for index, call in enumerate(reply.calls)]
    elif reply.stop == "end":
        state.answer = reply.text


def failed(state: RunState, fact: facts.ModelFailed) -> None:
    state.charge(fact.charge)
    state.request, state.retry_at = None, fact.retry_at
    state.context_window = fact.context_window or state.context_window
    if fact.outage:
        state.outages += 1
        state.outage_began = state.outage_began or fact.retry_at
    elif not fact.lost:
        state.model_failures += 1
    if fact.retry_at is None:
        state.fatal = fact.error


def switched(state: RunState, fact: facts.ModelSwitched) -> None:
    state.fatal = None
    _use_models(state, state.models[state.models.index(fact.model) :])
    _drop_signatures(state)


def rejected(state: RunState, fact: facts.OutputRejected) -> None:
    state.answer = None
    state.repairs += 1
    state.messages.append(UserMessage(fact.feedback))


def results_stored(state: RunState, fact: facts.ResultsStored) -> None:
    if not state.stored:  # The request gains a tool.
        _drop_signatures(state)
    for cut in fact.results:
        whole = state.messages[cut.message]
        assert isinstance(whole, ToolResult)
        state.stored.setdefault(cut.handle, whole.content)
        shown = whole.content[: cut.shown] + cut.notice
        state.messages[cut.message] = structs.replace(whole, content=shown)
    state.page_chars, state.longest_result = fact.page_chars, 0
    state.rewrites += 1


def compacted(state: RunState, fact: facts.HistoryCompacted) -> None:
    if fact.read_to is not None:
        state.summarised = fact
        return
    state.messages, state.summarised = with_summary(state, fact.messages, fact.summary), None
    state.prompt_at = 1 + max(0, state.prompt_at - fact.messages)
    _drop_signatures(state)
