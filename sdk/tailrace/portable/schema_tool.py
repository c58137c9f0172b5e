"""A tool whose arguments are described by JSON Schema, and not by a function's type hints."""

from collections.abc import Callable, Mapping
from inspect import Parameter
from itertools import islice
from keyword import iskeyword
from typing import Any, Unpack
from urllib.parse import unquote

import jsonschema_rs
import msgspec
from msgspec import structs

from tailrace.context import ToolContext
from tailrace.errors import ConfigError
from tailrace.shapes import Misfit
from tailrace.signatures import UserFunction
from tailrace.tools import Tool, ToolOptions
from tailrace_schemas.cloudevent_json import decode, deeper_than
from tailrace_schemas.conversation import JsonSchema
from tailrace_schemas.errors import Invalid

MAX_SCHEMA_BYTES = 64 << 10
MAX_SCHEMA_DEPTH = 32
MAX_UNFOLDED_PARTS = 100_000

_PROBLEMS_SHOWN = 8
_NOT_FOR_MODELS = {"$schema", "$id", "title"}
_BRANCHES = "allOf", "anyOf", "oneOf"

type Handler = Callable[[ToolContext[Any], dict[str, Any]], Any]


class SchemaTool(Tool[[ToolContext[Any], dict[str, Any]], Any]):
    """`handler(ctx, arguments)` gets just what the model sent, once that fits `schema`."""

    def __init__(
        self, handler: Handler, description: str, schema: JsonSchema, **options: Unpack[ToolOptions]
    ) -> None:
        try:
            self._validator = validator_of(schema)
        except Misfit as misfit:
            raise ConfigError(f"Tool {options.get('name')!r}: {misfit}.") from None
        shown = for_models(schema)
        self._body = _Body(handler, shown["properties"])

        def without_arguments() -> None: ...

        without_arguments.__name__ = self._body.name = options.get("name", self._body.name)
        super().__init__(without_arguments, **options)  # type: ignore[arg-type]
        self.body, self._function = self._body, handler
        self.spec = structs.replace(self.spec, description=description, parameters=shown)

    def parse_arguments(self, text: str) -> dict[str, Any]:
        try:
            arguments = decode(text.strip().encode(errors="replace") or b"{}", "the value")
        except Invalid as invalid:
            raise Misfit(invalid.info.message) from None
        if not isinstance(arguments, dict):
            raise Misfit("the value: it is not a JSON object")
        problems = [
            f"{'.'.join(map(str, error.instance_path))[:200] or 'the value'}: {error.message[:300]}"
            for error in islice(self._validator.iter_errors(arguments), _PROBLEMS_SHOWN)
        ]
        if problems:
            raise Misfit("; ".join(problems))
        return arguments

    def _hook(self, function: Callable[..., Any], role: str) -> UserFunction:
        hook = _Hook(function, self._body.defaults)
        hook.require_subset_of(self._body, role)
        return hook


class _Body(UserFunction):
    """Its arguments stay in one dict, since their names need not be Python's."""

    def __init__(self, handler: Handler, properties: Mapping[str, Any]) -> None:
        super().__init__(handler)
        self.defaults = {
            name: each.get("default") if isinstance(each, dict) else None
            for name, each in properties.items()
        }
        self._names = {name for name in properties if name.isidentifier() and not iskeyword(name)}
        self.parameters = [
            Parameter(name, Parameter.KEYWORD_ONLY) for name in properties if name in self._names
        ]

    def call_now(self, context: ToolContext[Any], arguments: Mapping[str, Any]) -> Any:
        return self.function(context, dict(arguments))


class _Hook(UserFunction):
    """An argument that the model left out has its schema's default, or else is None."""

    def __init__(self, function: Callable[..., Any], defaults: dict[str, Any]) -> None:
        super().__init__(function)
        self._defaults = defaults

    def call_now(self, context: ToolContext[Any], arguments: Mapping[str, Any]) -> Any:
        return super().call_now(context, {**self._defaults, **arguments})


def validator_of(schema: JsonSchema) -> jsonschema_rs.Validator:
    """Raise Misfit for a schema that no tool can have. Someone else may have written it."""
    encoded = msgspec.json.encode(schema)
    if len(encoded) > MAX_SCHEMA_BYTES:
        raise Misfit(f"its schema is larger than {MAX_SCHEMA_BYTES >> 10} KiB")
    if deeper_than(encoded, MAX_SCHEMA_DEPTH):
        raise Misfit(f"its schema is nested more than {MAX_SCHEMA_DEPTH} deep")
    _require_bounded(schema)
    try:
        validator = jsonschema_rs.validator_for(schema, offline=True, mask="the value")
    except (ValueError, jsonschema_rs.ReferencingError) as error:
        reason = str(error).partition("\n")[0][:200]
        raise Misfit(f"its schema is not valid: {reason}") from None
    if _resolved(schema, schema).get("type", "object") != "object":
        raise Misfit("its schema is not an object's")
    return validator


def _require_bounded(schema: JsonSchema) -> None:
    """Forty definitions that each name the next twice would stall a runner for hours."""
    waiting: list[tuple[Any, tuple[str, ...]]] = [(schema, ())]
    for _ in range(MAX_UNFOLDED_PARTS):
        if not waiting:
            return
        part, within = waiting.pop()
        if isinstance(part, dict):
            if any(isinstance(part.get(key), str) for key in ("$dynamicRef", "$recursiveRef")):
                raise Misfit("its schema has a dynamic reference")
            if isinstance(reference := part.get("$ref"), str) and reference not in within:
                if len(within) > MAX_SCHEMA_DEPTH:
                    break
                waiting.append((_target(reference, schema), (*within, reference)))
            part = part.values()
        waiting += ((each, within) for each in part if isinstance(each, dict | list))
    raise Misfit("its schema is too large once its references are followed")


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


def for_models(schema: JsonSchema) -> JsonSchema:
    """The root as every provider takes it: a plain object, with no reference and no branches.

    That may be wider than the original, against which the arguments are still validated.
    """
    root = _resolved(schema, schema)
    forms: dict[str, dict[bytes, Any]] = {}
    for keyword in _BRANCHES:
        for branch in root.get(keyword, ()):
            for name, each in _properties(_resolved(branch, schema)).items():
                forms.setdefault(name, {})[msgspec.json.encode(each)] = each
    properties = {
        name: {"anyOf": [*some.values()]} if len(some) > 1 else some.popitem()[1]
        for name, some in forms.items()
    }
    dropped = _NOT_FOR_MODELS | {*_BRANCHES, "$ref", "not", "enum", "const"}
    kept = {key: value for key, value in root.items() if key not in dropped}
    return kept | {"type": "object", "properties": properties | _properties(root)}


def _properties(schema: JsonSchema) -> dict[str, Any]:
    found = schema.get("properties")
    return found if isinstance(found, dict) else {}


def _resolved(part: object, schema: JsonSchema) -> JsonSchema:
    """With the definition that it names, if it names one."""
    if not isinstance(part, dict):
        return {}
    match str(part.get("$ref")).split("/"):
        case ["#", "$defs" | "definitions" as home, name]:
            named = _properties({"properties": schema.get(home)}).get(name)
            return named | part if isinstance(named, dict) else part
    return part
