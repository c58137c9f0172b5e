"""What a run leaves in memory: its episode, and the facts that a later run extracts from it."""

import logging
from contextlib import suppress
from typing import Any

import msgspec

from tailrace.config.harness import HarnessConfig
from tailrace.driver.recalling import recalled
from tailrace.driver.shift import Shift
from tailrace.engine.learning import extraction_id
from tailrace.errors import BudgetExceeded, GuardBlocked, RequestError, RunError, TailraceError
from tailrace.memory import wording
from tailrace.memory.of_run import RunMemory
from tailrace_schemas import facts
from tailrace_schemas.errors import ErrorCode, ErrorInfo
from tailrace_schemas.remembering import Episode
from tailrace_schemas.routes import RouteDecided

log = logging.getLogger("tailrace")

_REQUEST_CHARS = 4000
_OUTCOME_CHARS = 2000
_EXTRACTED_TOKENS = 4096
_LEAVE_NO_EPISODE = ErrorCode.DEADLINE_EXCEEDED, ErrorCode.GUARD_BLOCKED


def _leaves_memories(shift: Shift, memory: RunMemory) -> bool:
    """A run that was asked to forget something must not remember having been asked."""
    state = shift.state
    is_a_task = state.setup is not None and state.accepted.parent is None
    return is_a_task and memory.scope is not None and not state.has_forgotten


def _may_add_facts(shift: Shift, memory: RunMemory) -> bool:
    return memory.declared.scope == "user" or not shift.state.has_read_outsiders


async def leave_episode(shift: Shift, output: Any = None, error: ErrorInfo | None = None) -> None:
    """Before the result is recorded, so that no crash can come between the two and lose it."""
    memory = shift.memory
    if memory is None or not _leaves_memories(shift, memory):
        return
    if error is not None and (error.code in _LEAVE_NO_EPISODE or shift.state.undoing):
        return
    phrases = shift.phrases
    said = phrases.no_opinion.format(code=error.code) if error else _as_text(output)
    text = phrases.episode.format(
        request=wording.clipped(_as_text(shift.state.accepted.input), _REQUEST_CHARS),
        outcome=wording.clipped(said, _OUTCOME_CHARS),
    )
    # A policy or an erasure wants it not kept, or the run cannot pay to have it embedded.
    with suppress(GuardBlocked, RequestError, BudgetExceeded):
        step = memory.for_step("run", "failed" if error else "completed")
        await step.remember(Episode(text, memory.said_at))


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else wording.quoted(value)


def extraction_after(shift: Shift) -> str | None:
    memory = shift.memory
    if memory is None or not memory.declared.extract or not _leaves_memories(shift, memory):
        return None
    return extraction_id(shift.state) if _may_add_facts(shift, memory) else None


def extracting(shift: Shift) -> RunMemory:
    if shift.memory is None or shift.memory.scope is None:
        message = f"The agent {shift.agent.name} no longer has this memory."
        raise RunError(message, code=ErrorCode.MISCONFIGURED)
    return shift.memory


async def set_up_extraction(shift: Shift) -> None:
    """It has no tools, so whatever it reads, all it can do is propose facts for its own scope."""
    memory, agent, hosted, task = extracting(shift), shift.agent, shift.hosted, shift.state.accepted
    schema, alias = memory.declared.learnt.schema, _routed(shift, memory.declared.extract_with)
    if alias is None:
        shift.recorder.end(output=_nothing_kept())
        return
    assert task.budget_usd is not None
    instructions = agent.phrases.extract_facts.format(
        today=memory.said_at.date(), schema=msgspec.json.encode(schema).decode()
    )
    if shift.state.setup is None and (known := await recalled(shift, memory)):
        shift.recorder.record(known)
    most = hosted.model(alias).capabilities.max_output_tokens
    shift.recorder.record(
        facts.RunStarted(
            alias,
            instructions,
            task.input,
            (),
            schema,
            agent.limits,
            task.budget_usd,
            fallbacks=hosted.fallbacks if alias == hosted.alias else (),
            max_output_tokens=min(_EXTRACTED_TOKENS, most),
            phrases=agent.phrases,
        )
    )


def _routed(shift: Shift, chosen: str | None) -> str | None:
    """The alias to extract with, or None if policy skips it."""
    from tailrace.harness.extraction import route_extraction  # Most runs need no harness.
    from tailrace.harness.router import explained

    hosted = shift.hosted
    policy = hosted.settings.harness if hosted.settings else HarnessConfig()
    routing = route_extraction(policy, shift.state.tenant, hosted.model, chosen, hosted.alias)
    shift.recorder.record(RouteDecided(routing, None, None))
    if routing.route is not None:
        return routing.route.model
    if routing.action != "skip":
        raise RunError(explained(routing), code=ErrorCode.MISCONFIGURED)
    log.warning("Run %s extracts no facts. %s", shift.state.run, explained(routing))
    return None


def _nothing_kept() -> dict[str, list[str]]:
    return {"remembered": [], "profile": []}


async def keep_learnt(shift: Shift, learnt: Any) -> dict[str, list[str]]:
    """Return the run's output: ids and names, since the facts themselves may be forgotten."""
    memory = extracting(shift).for_step("extraction", "")
    kept = _nothing_kept()
    if not _may_add_facts(shift, memory):
        return kept
    # A new fact only adds, but a profile field replaces what the user said.
    change = None if shift.state.has_read_outsiders else getattr(learnt, "profile", None)
    try:
        if learnt.facts:
            stated = [each.as_fact(memory.said_at) for each in learnt.facts]
            kept["remembered"] = (await memory.remember(*stated)).ids
        if change and (fields := change.model_dump(mode="json", exclude_none=True)):
            await memory.set_profile(fields)
            kept["profile"] = list(fields)
    except TailraceError as error:
        raise RunError(f"What was learnt is not kept. {error.message}", code=error.code) from None
    return kept
