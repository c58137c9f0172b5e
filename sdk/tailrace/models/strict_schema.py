"""The part of JSON Schema that providers enforce as they generate.

Bounds and patterns are left out, since providers differ on them. The model still reads them in
its instructions, and its answer is validated against the original schema.
"""

from functools import lru_cache
from graphlib import CycleError, TopologicalSorter

import msgspec

from tailrace_schemas.conversation import JsonSchema

_DEFINITIONS = "#/$defs/"
_FORMATS = {"date", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "time", "uuid"}
_INEXPRESSIBLE = {"allOf", "not", "if", "patternProperties", "prefixItems"}


class _Inexpressible(Exception):
    pass


def strict_schema(schema: JsonSchema | None, *, recursion: bool) -> msgspec.Raw | None:
    """The schema with every object closed and every property required.

    None if that would forbid answers that the user wants, such as any entry of a `dict[str, int]`.
    """
    return None if schema is None else _strict(msgspec.json.encode(schema), recursion)


@lru_cache(maxsize=256)
def _strict(encoded: bytes, recursion: bool) -> msgspec.Raw | None:
    schema = msgspec.json.decode(encoded)
    definitions = {_DEFINITIONS + name: each for name, each in schema.get("$defs", {}).items()}
    root = definitions.get(schema.get("$ref"), schema)
    if root.get("type") != "object":
        return None
    uses: dict[str, set[str]] = {reference: set() for reference in ("#", *definitions)}
    try:
        strict = _close(root, uses["#"])
        if definitions:
            strict["$defs"] = {
                reference.removeprefix(_DEFINITIONS): _close(definition, uses[reference])
                for reference, definition in definitions.items()
            }
        if not recursion:
            TopologicalSorter(uses).prepare()
    except (_Inexpressible, CycleError):
        return None
    resolved = all(used <= uses.keys() for used in uses.values())
    return msgspec.Raw(msgspec.json.encode(strict)) if resolved else None


def _close(schema: object, uses: set[str]) -> JsonSchema:
    if not isinstance(schema, dict) or _INEXPRESSIBLE & schema.keys():
        raise _Inexpressible
    if "$ref" in schema:
        uses.add(schema["$ref"])
        return {"$ref": schema["$ref"]}
    strict = {key: schema[key] for key in ("type", "description", "enum") if key in schema}
    if options := schema.get("anyOf") or schema.get("oneOf"):
        if "type" in schema:
            raise _Inexpressible
        return strict | {"anyOf": [_close(option, uses) for option in options]}
    if "type" not in schema:
        raise _Inexpressible
    if "const" in schema:
        strict["enum"] = [schema["const"]]
    if schema.get("format") in _FORMATS:
        strict["format"] = schema["format"]
    types = schema["type"] if isinstance(schema["type"], list) else [schema["type"]]
    if "array" in types:
        strict["items"] = _close(schema.get("items"), uses)
    if "object" in types:
        if "properties" not in schema or schema.get("additionalProperties", False) is not False:
            raise _Inexpressible
        properties = {name: _close(each, uses) for name, each in schema["properties"].items()}
        strict |= {
            "properties": properties,
            "required": list(properties),
            "additionalProperties": False,
        }
    return strict
