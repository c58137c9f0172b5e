"""Whether today's agent can carry on a run that an earlier version began."""

from collections.abc import Sequence
from typing import Any

from tailrace_schemas.conversation import JsonSchema, ToolSpec
from tailrace_schemas.facts import RunStarted

_ONLY_DESCRIBE = {"title", "description", "examples", "default", "deprecated"}


def incompatibility(
    began: RunStarted, tools: Sequence[ToolSpec], output_schema: JsonSchema | None
) -> str | None:
    """Why not, if not. The run's model still sees the old schemas, so what they allow must fit."""
    current = {tool.name: tool for tool in tools}
    for old in began.tools:
        new = current.get(old.name)
        if new is None:
            return f"the tool {old.name} is gone"
        if new.effect != old.effect:
            return f"the effect of {old.name} changed from {old.effect} to {new.effect}"
        if not _admits(new.parameters, old.parameters):
            return f"the arguments of {old.name} were renamed or narrowed"
    if not _admits(output_schema, began.output_schema):
        return "the output type was changed or narrowed"
    return None


def _admits(new: Any, old: Any) -> bool:
    """True only if `new` surely allows all that `old` does; in doubt, False."""
    if not isinstance(new, dict) or not isinstance(old, dict):
        return bool(new == old)
    if "anyOf" in new:
        rest = {key: value for key, value in new.items() if key != "anyOf"}
        return all(
            _admits(rest, old | was) and any(_admits(option, was) for option in new["anyOf"])
            for was in old.get("anyOf", [old])
        )
    return all(
        _keyword_admits(keyword, value, old)
        for keyword, value in new.items()
        if keyword not in _ONLY_DESCRIBE
    )


def _keyword_admits(keyword: str, new: Any, schema: JsonSchema) -> bool:
    old = schema.get(keyword)
    match keyword:
        case "required":
            return set(new) <= set(old or ())
        case "properties" | "$defs":
            return all(name in new and _admits(new[name], was) for name, was in (old or {}).items())
        case "enum":
            allowed = [schema["const"]] if "const" in schema else old
            return allowed is not None and all(value in new for value in allowed)
        case "items" | "additionalProperties":
            return new is True or _admits(new, old)
        case "type":
            return bool(new == old or (new, old) == ("number", "integer"))
        case "maximum" | "exclusiveMaximum" | "maxLength" | "maxItems":
            return old is not None and new >= old
        case "minimum" | "exclusiveMinimum" | "minLength" | "minItems":
            return old is not None and new <= old
        case _:
            return bool(new == old)
