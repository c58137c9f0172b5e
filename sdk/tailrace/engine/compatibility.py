"""Whether today's agent can carry on a run that an earlier version began."""

from collections.abc import Sequence
from typing import Any

from msgspec import json

from tailrace_schemas.conversation import JsonSchema, ToolSpec
from tailrace_schemas.facts import RunStarted

_ONLY_DESCRIBE = {"title", "description", "examples", "default", "deprecated"}
_MEMBERS = {"properties", "additionalProperties"}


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
    """True only if `new` surely allows all that `old` does; in doubt, False.

    A model is taken not to write properties that the old schema neither names nor describes.
    """
    if _text(new) == _text(old):
        return True
    if not isinstance(new, dict) or not isinstance(old, dict):
        return new is True or old is False
    if "anyOf" in new:
        rest = {key: value for key, value in new.items() if key != "anyOf"}
        return all(
            _admits(rest, old | was) and any(_admits(option, was) for option in new["anyOf"])
            for was in old.get("anyOf", [old])
        )
    return _members_admit(new, old) and all(
        _keyword_admits(keyword, value, old)
        for keyword, value in new.items()
        if keyword not in _ONLY_DESCRIBE and keyword not in _MEMBERS
    )


def _members_admit(new: JsonSchema, old: JsonSchema) -> bool:
    """A property that one schema names may fall under the other's `additionalProperties`."""
    new_named, new_rest = new.get("properties", {}), new.get("additionalProperties", True)
    old_named, old_rest = old.get("properties", {}), old.get("additionalProperties")
    if "properties" in new and not old_named.keys() <= new_named.keys():
        return False  # Even if it were let through, the code would no longer see it.
    return (
        all(_admits(new_named.get(name, new_rest), was) for name, was in old_named.items())
        and _admits(new_rest, old_rest)
        and all(
            old_rest is None or _admits(now, old_rest)
            for name, now in new_named.items()
            if name not in old_named
        )
    )


def _text(value: Any) -> bytes:
    """For comparing as JSON, where true is not 1."""
    return json.encode(value, order="sorted")


def _keyword_admits(keyword: str, new: Any, schema: JsonSchema) -> bool:
    old = schema.get(keyword)
    match keyword:
        case "required":
            return set(new) <= set(old or ())
        case "$defs":
            return all(name in new and _admits(new[name], was) for name, was in (old or {}).items())
        case "enum":
            allowed = [schema["const"]] if "const" in schema else old
            return allowed is not None and set(map(_text, allowed)) <= set(map(_text, new))
        case "items":
            return all(_admits(new, was) for was in [old, *schema.get("prefixItems", ())])
        case "type":
            return bool(new == old or (new, old) == ("number", "integer"))
        case "maximum" | "exclusiveMaximum" | "maxLength" | "maxItems":
            return old is not None and new >= old
        case "minimum" | "exclusiveMinimum" | "minLength" | "minItems":
            return old is not None and new <= old
        case _:
            return keyword in schema and _text(new) == _text(old)
