"""The two ends of a run: freezing its prompt, and checking its answer."""

import re
from typing import Any

import msgspec

from tailrace.budget import DEFAULT_RUN_CEILING
from tailrace.door import blocked
from tailrace.driver.containment import contained
from tailrace.driver.session import Session, encodable
from tailrace.errors import ConfigError, InvalidInput, InvalidOutput, RunError
from tailrace.media import detach, kinds_in
from tailrace.prompts import Fragment
from tailrace.shapes import Misfit
from tailrace.signatures import UserFunction
from tailrace_schemas import facts, scopes
from tailrace_schemas.conversation import Media, ToolSpec
from tailrace_schemas.money import to_nanos

_INSTRUCTIONS_SECONDS = 30
_CODE_FENCE = re.compile(r"```(?:json)?[ \t]*\n(.*)```", re.DOTALL | re.IGNORECASE)


async def set_up(session: Session) -> None:
    agent, hosted, task = session.agent, session.hosted, session.state.accepted
    media: list[Media] = []
    prompt = task.input if task.as_text else _prompt(session, media)
    if session.state.setup is None:
        prompt = await session.masked_input(prompt, not (task.as_text or agent.input.is_text))
    schema = None if task.as_text else agent.output.schema
    parts = [await _rendered(session, part) for part in agent.instructions]
    if schema is not None:
        parts.append(
            agent.phrases.answer_format.format(schema=msgspec.json.encode(schema).decode())
        )
    ceilings = filter(None, [task.budget_usd, agent.budget.usd if agent.budget else None])
    session.recorder.record(
        facts.RunStarted(
            _usable(session, task.model) if task.model else hosted.alias,
            "\n\n".join(filter(None, parts)),
            prompt,
            _harmless_tools(session) if task.model else agent.spec.tools,
            schema,
            agent.limits,
            min(ceilings, key=to_nanos, default=DEFAULT_RUN_CEILING),
            scopes.intersection(task.scopes, agent.scopes),
            () if task.model else hosted.fallbacks,
            agent.max_output_tokens,
            tuple(media),
            hosted.fragments,
            agent.phrases,
        )
    )


def _prompt(session: Session, media: list[Media]) -> Any:
    agent, given = session.agent, session.state.accepted.input
    try:
        if not session.hosted.input_is_valid:
            given = agent.input.dump(agent.input.parse(given))
    except Misfit as misfit:
        raise InvalidInput(f"The input does not fit agent {agent.name}: {misfit}") from None
    if kinds_in(agent.input.schema):
        given = detach(given, agent.phrases.attachment, media)
    return given if agent.input.is_text else msgspec.json.encode(given).decode()


def _usable(session: Session, alias: str) -> str:
    try:
        session.hosted.model(alias)
    except ConfigError as error:
        raise RunError(error.message, code=error.code) from None
    return alias


def _harmless_tools(session: Session) -> tuple[ToolSpec, ...]:
    tools = (session.agent.tools.get(spec.name) for spec in session.agent.spec.tools)
    return tuple(
        tool.spec
        for tool in tools
        if tool and tool.effect == "read" and not tool.sends and not tool.opinions_of
    )


async def _rendered(session: Session, part: str | Fragment | UserFunction) -> str:
    if isinstance(part, str):
        return part
    if isinstance(part, Fragment):
        return part.versions[part.version(session.hosted.fragments)]
    context = session.context(_INSTRUCTIONS_SECONDS)
    ended = await contained(part.call(context, {}), _INSTRUCTIONS_SECONDS)
    if isinstance(ended.value, str):
        return context.without_secrets(encodable(ended.value))
    error = ended.error or TypeError(f"it returned {type(ended.value).__name__}, not text")
    detail = await session.explain(error, context, part.name)
    raise RunError(f"The instructions function failed. {detail}") from error


def unfenced(text: str) -> str:
    fenced = _CODE_FENCE.fullmatch(text.strip())
    return fenced[1] if fenced else text


async def check_answer(session: Session, answer: str) -> None:
    state = session.state
    is_json = state.started.output_schema is not None
    answer = unfenced(answer) if is_json else answer
    text = session.restored(answer, is_json)
    if text != answer:  # The guard has seen only the placeholders.
        verdict = await session.check("output", text, is_json)
        if verdict.action in ("block", "ask"):
            raise blocked("output", verdict)
        text = verdict.text if verdict.action == "redact" else text
    shape = session.agent.output
    try:
        value = shape.parse_json(text) if is_json else text
    except Misfit as misfit:
        if state.repairs >= state.started.limits.max_repairs:
            raise InvalidOutput(
                f"The answer did not fit the output type after {state.repairs} repairs: {misfit}"
            ) from None
        feedback = session.phrases.repair.format(problems=misfit)
        session.recorder.record(facts.OutputRejected(feedback))
    else:
        session.recorder.end(output=shape.dump(value) if is_json else text)
        session.ending.output = value
