"""The start of a run: its model, prompt, tools, rights and ceiling are frozen."""

from functools import lru_cache
from typing import Any

import msgspec

from tailrace.budget import run_ceiling
from tailrace.delegates import Delegate
from tailrace.door import blocked
from tailrace.driver.containment import contained
from tailrace.driver.learning import set_up_extraction
from tailrace.driver.recalling import recalled
from tailrace.driver.shift import Shift
from tailrace.engine.rooms import briefing, opening_line, without_idle_handoff
from tailrace.errors import ConfigError, InvalidInput, RunError
from tailrace.guards.scrubbing import redact_secrets
from tailrace.media import detach, kinds_in
from tailrace.program import Program
from tailrace.prompts import Fragment
from tailrace.registry import shortcoming, unfit
from tailrace.scrubber import scrub
from tailrace.shapes import Misfit
from tailrace.signatures import UserFunction
from tailrace.text import encodable
from tailrace_schemas import facts, scopes
from tailrace_schemas.conversation import Media, ToolSpec

_INSTRUCTIONS_SECONDS = 30

_redact_once = lru_cache(maxsize=1024)(redact_secrets)


async def set_up(shift: Shift) -> None:
    agent, hosted, task = shift.agent, shift.hosted, shift.state.accepted
    if task.learns_from is not None:
        await set_up_extraction(shift)
        return
    media: list[Media] = []
    prompt = task.input if task.as_text else _prompt(shift, media)
    if shift.state.setup is None and task.speaks_in_room:
        prompt = await _masked(shift, opening_line(shift.state, prompt), True)
    elif shift.state.setup is None:
        prompt = await _masked(shift, prompt, not (task.as_text or agent.input.is_text))
    schema = None if task.as_text else agent.output.schema
    fork = shift.state.fork
    instructions = agent.instructions
    if fork is not None and fork.instructions is not None:
        instructions = (fork.instructions,)
    parts = [await _rendered(shift, part) for part in instructions]
    unsaid = shift.state.unsaid and await _masked(shift, shift.state.unsaid, False)
    if schema is not None:
        parts.append(
            agent.phrases.answer_format.format(schema=msgspec.json.encode(schema).decode())
        )
    tools = _harmless_tools(shift) if task.model else agent.spec.tools
    tools = without_idle_handoff(shift.state, tools)
    parts.append(briefing(shift.state, agent.phrases, tools))
    chosen = task.model or (fork and fork.model)
    alias = _usable(shift, chosen) if chosen else hosted.alias
    if (memory := shift.memory) is not None:
        if memory.scope is None:
            useless = {each.name for each in memory.declared.tools} - {memory.declared.search.name}
            tools = tuple(spec for spec in tools if spec.name not in useless)
        # No await comes between this and the start, so they are stored together.
        if shift.state.setup is None and (known := await recalled(shift, memory)):
            shift.recorder.record(known)
    shift.recorder.record(
        facts.RunStarted(
            alias,
            "\n\n".join(filter(None, parts)),
            prompt,
            tools,
            schema,
            agent.limits,
            run_ceiling(task.budget_usd, agent.budget),
            scopes.intersection(task.scopes, agent.scopes),
            () if chosen else hosted.fallbacks,
            agent.max_output_tokens,
            tuple(media),
            hosted.fragments,
            agent.phrases,
            described_by=_outside_author(shift, tools),
        )
    )
    if fork is not None and unsaid:
        shift.recorder.record(facts.MessageAdded(unsaid, fork.by, replaces_task=fork.step == 1))


def _outside_author(shift: Shift, specs: tuple[ToolSpec, ...]) -> str | None:
    tools = (shift.agent.tools.get(spec.name) for spec in specs)
    return next((tool.described_by for tool in tools if tool and tool.described_by), None)


def _prompt(shift: Shift, media: list[Media]) -> Any:
    agent, given = shift.agent, shift.state.accepted.input
    try:
        is_delegated = shift.state.accepted.parent and not shift.state.accepted.model
        if is_delegated or not shift.hosted.input_is_valid:
            given = agent.input.dump(agent.input.parse(given))
    except Misfit as misfit:
        raise InvalidInput(f"The input does not fit agent {agent.name}: {misfit}") from None
    if kinds_in(agent.input.schema):
        given = detach(given, agent.phrases.attachment, media)
    return given if agent.input.is_text else msgspec.json.encode(given).decode()


async def _masked(shift: Shift, prompt: str, is_json: bool) -> str:
    """With placeholders, if the door found that the policy wants them."""
    if not shift.state.accepted.masked:
        return prompt
    verdict = await shift.check("input", prompt, is_json)
    if verdict.action in ("block", "ask"):
        raise blocked("input", verdict)
    return verdict.text if verdict.action == "redact" else prompt


def _usable(shift: Shift, alias: str) -> str:
    try:
        if isinstance(shift.agent, Program):  # Its tools were never meant for a model's hands.
            raise ConfigError(f"{shift.agent.name} is a program, which {alias} cannot take over.")
        if problem := shortcoming(shift.agent, shift.hosted.model(alias)):
            raise unfit(shift.agent, f"{alias} {problem}")
    except ConfigError as error:
        raise RunError(error.message, code=error.code) from None
    return alias


def _harmless_tools(shift: Shift) -> tuple[ToolSpec, ...]:
    """A second opinion changes nothing, sends nothing, and asks nobody else."""
    tools = ((spec, shift.agent.tools.get(spec.name)) for spec in shift.agent.spec.tools)
    return tuple(
        spec
        for spec, tool in tools
        if tool
        and tool.effect == "read"
        and not (tool.sends or tool.opinions_of or tool.is_question or isinstance(tool, Delegate))
    )


async def _rendered(shift: Shift, part: str | Fragment | UserFunction) -> str:
    """Without secrets. Those known by value go first, and each time, as more become known."""
    if not isinstance(part, UserFunction):
        text = part if isinstance(part, str) else part.text(shift.hosted.fragments)
        return text and _redact_once(scrub(text, shift.state.tenant))
    context = shift.context(_INSTRUCTIONS_SECONDS)
    ended = await contained(part.call(context, {}), _INSTRUCTIONS_SECONDS)
    if isinstance(ended.value, str):
        return redact_secrets(context.without_secrets(encodable(ended.value)))
    error = ended.error or TypeError(f"it returned {type(ended.value).__name__}, not text")
    detail = await shift.explain(error, context, part.name)
    raise RunError(f"The instructions function failed. {detail}") from error
