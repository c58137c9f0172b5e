"""Which model an agent gets: an alias, or the first alias of a task class that can do its job."""

from collections.abc import Callable, Mapping
from typing import Any

from tailrace.agent import Agent
from tailrace.config import ModelConfig
from tailrace.errors import ConfigError
from tailrace.media import kinds_in
from tailrace.ports import Model, ModelRequest
from tailrace_schemas.conversation import UserMessage

type Models = Callable[[str], Model]
"""By alias. Raises ConfigError."""


def route(
    agent: Agent[Any, Any], wanted: str, aliases: Mapping[str, ModelConfig], models: Models
) -> tuple[str, ...]:
    """The alias to use, and then its fallback chain. Every one of them can do the agent's job."""
    in_class = [alias for alias, config in aliases.items() if wanted in config.classes]
    problems = []
    for alias in [wanted] if wanted in aliases or not in_class else in_class:
        if problem := shortcoming(agent, models(alias)):
            problems.append(f"{alias} {problem}")
            continue
        chain = aliases[alias].fallback if alias in aliases else ()
        for fallback in chain:
            if problem := shortcoming(agent, models(fallback)):
                raise unfit(agent, f"{fallback}, a fallback of {alias}, {problem}")
        return tuple(dict.fromkeys([alias, *chain]))
    raise unfit(agent, "; ".join(problems))


def unfit(agent: Agent[Any, Any], problems: str) -> ConfigError:
    return ConfigError(
        f"The agent {agent.name} has no model that can do its job: {problems}. Choose another "
        "model or, if this one can, say so in its `capabilities` or `max_output_tokens`."
    )


def shortcoming(agent: Agent[Any, Any], model: Model) -> str | None:
    can, spec = model.capabilities, agent.spec
    media, output = kinds_in(spec.input_schema), agent.max_output_tokens or can.max_output_tokens
    if spec.tools and not can.tools:
        return "cannot call tools"
    if spec.output_schema is not None and not can.structured_output:
        return "has no structured output"
    if "image" in media and not can.vision:
        return "cannot read images"
    if "document" in media and not can.documents:
        return "cannot read documents"
    if output > can.max_output_tokens:
        return f"writes at most {can.max_output_tokens} tokens, not {output}"
    if can.context_window is not None:
        fixed = "\n\n".join(part for part in agent.instructions if isinstance(part, str))
        request = ModelRequest("", fixed, [UserMessage(".")], spec.tools, spec.output_schema)
        if (needed := model.prepare(request).input_tokens + output) > can.context_window:
            return (
                f"has a window of {can.context_window} tokens, and the instructions, tools and "
                f"output alone may take {needed}"
            )
    return None
