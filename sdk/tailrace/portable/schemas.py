"""JSON Schemas that someone else may have written: none can make a check take long."""

from collections.abc import Iterator
from itertools import islice
from typing import Any
from urllib.parse import unquote

import jsonschema_rs
import msgspec

from tailrace.shapes import Misfit
from tailrace_schemas.cloudevent_json import deeper_than
from tailrace_schemas.conversation import JsonSchema

MAX_SCHEMA_BYTES = 64 << 10
MAX_SCHEMA_DEPTH = 32
MAX_UNFOLDED_PARTS = 100_000

_PROBLEMS_SHOWN = 8
_OF_THE_SAME_VALUE = "allOf", "anyOf", "oneOf", "not", "if", "then", "else"
_IF_PRESENT = "dependentSchemas", "dependencies"
_OF_ANY_ITEM = "items", "prefixItems", "additionalItems", "unevaluatedItems", "contains"


class Checker:
    """Making one raises Misfit for a schema that no tool can have."""

    def __init__(self, schema: JsonSchema) -> None:
        encoded = msgspec.json.encode(schema)
        if len(encoded) > MAX_SCHEMA_BYTES:
            raise Misfit(f"its schema is larger than {MAX_SCHEMA_BYTES >> 10} KiB")
        if deeper_than(encoded, MAX_SCHEMA_DEPTH):
            raise Misfit(f"its schema is nested more than {MAX_SCHEMA_DEPTH} deep")
        self._schema, self._recurs = schema, _recurs(schema)
        try:
            self._validator = jsonschema_rs.validator_for(schema, offline=True, mask="the value")
        except (ValueError, jsonschema_rs.ReferencingError) as error:
            reason = str(error).partition("\n")[0][:200]
            raise Misfit(f"its schema is not valid: {reason}") from None
        if resolved(schema, schema).get("type", "object") != "object":
            raise Misfit("its schema is not an object's")

    def problems(self, value: Any) -> list[str]:
        if self._recurs and not _is_affordable(self._schema, value):
            return ["the value: it is too large or too deep to check against a recursive schema"]
        return [
            f"{'.'.join(map(str, error.instance_path))[:200] or 'the value'}: {error.message[:300]}"
            for error in islice(self._validator.iter_errors(value), _PROBLEMS_SHOWN)
        ]


def holding(name: str, schema: JsonSchema, **others: JsonSchema) -> JsonSchema:
    """An object with that field. References are from the root, so the definitions move there."""
    inner = dict(schema)
    definitions = {"$defs": inner.pop("$defs")} if "$defs" in inner else {}
    return {"type": "object", "properties": {name: inner, **others}, **definitions}


def properties_of(schema: JsonSchema, keyword: str = "properties") -> dict[str, Any]:
    found = schema.get(keyword)
    return found if isinstance(found, dict) else {}


def resolved(part: object, schema: JsonSchema) -> JsonSchema:
    """With the definition that it names, if it names one."""
    if not isinstance(part, dict):
        return {}
    match str(part.get("$ref")).split("/"):
        case ["#", "$defs" | "definitions" as home, name]:
            named = properties_of(schema, home).get(name)
            return named | part if isinstance(named, dict) else part
    return part


def _recurs(schema: JsonSchema) -> bool:
    """It raises for forty definitions that each name the next twice, which would take hours."""
    waiting: list[tuple[Any, tuple[str, ...]]] = [(schema, ())]
    recurs = False
    for _ in range(MAX_UNFOLDED_PARTS):
        if not waiting:
            return recurs
        part, within = waiting.pop()
        if isinstance(part, dict):
            if any(isinstance(part.get(key), str) for key in ("$dynamicRef", "$recursiveRef")):
                raise Misfit("its schema has a dynamic reference")
            if (reference := part.get("$ref")) in within:
                recurs = True
            elif isinstance(reference, str):
                if len(within) > MAX_SCHEMA_DEPTH:
                    break
                waiting.append((_target(reference, schema), (*within, reference)))
            part = part.values()
        waiting += ((each, within) for each in part if isinstance(each, dict | list))
    raise Misfit("its schema is too large once its references are followed")


def _is_affordable(schema: JsonSchema, value: Any) -> bool:
    """Counts what a check could visit, which may double with each level of the value."""
    waiting: list[tuple[Any, Any, tuple[str, ...]]] = [(schema, value, ())]
    left = MAX_UNFOLDED_PARTS
    while waiting:
        part, value, within = waiting.pop()
        if not isinstance(part, dict):
            continue
        same = [each for keyword in _OF_THE_SAME_VALUE for each in _listed(part.get(keyword))]
        same += [each for keyword in _IF_PRESENT for each in properties_of(part, keyword).values()]
        if isinstance(reference := part.get("$ref"), str) and reference not in within:
            same.append(_target(reference, schema))
            within = (*within, reference)
        found = [(each, value, within) for each in same]
        found += ((each, inner, ()) for each, inner in islice(_inside(part, value), left + 1))
        if "unevaluatedProperties" in part or "unevaluatedItems" in part:
            found *= 2  # The rest is checked again, to learn what it has covered.
        if (left := left - len(found)) < 0:
            return False
        waiting += found
    return True


def _inside(part: JsonSchema, value: Any) -> Iterator[tuple[Any, Any]]:
    """Each member of the value, with each schema that might be applied to it."""
    if isinstance(value, list):
        for keyword in _OF_ANY_ITEM:
            if isinstance(given := part.get(keyword), list):
                yield from zip(given, value, strict=False)
            elif given is not None:
                yield from ((given, item) for item in value)
    elif isinstance(value, dict):
        named, patterned = properties_of(part), properties_of(part, "patternProperties").values()
        rest = part.get("additionalProperties", part.get("unevaluatedProperties"))
        for name, member in value.items():
            yield from ((each, member) for each in (named.get(name, rest), *patterned))


def _listed(given: object) -> list[Any]:
    return given if isinstance(given, list) else [] if given is None else [given]


def _target(reference: str, schema: JsonSchema) -> Any:
    document, *steps = unquote(reference).split("/")
    if document != "#":
        raise Misfit("its schema refers to another document, or to an anchor")
    found: Any = schema
    try:
        for step in steps:
            name = step.replace("~1", "/").replace("~0", "~")
            found = found[int(name) if isinstance(found, list) else name]
    except (LookupError, TypeError, ValueError):
        raise Misfit("its schema refers to a part that it does not have") from None
    return found if isinstance(found, dict) else {}
