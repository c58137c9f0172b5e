"""A tool whose arguments are described by JSON Schema, and not by a function's type hints."""

from collections.abc import Callable, Mapping
from inspect import Parameter
from keyword import iskeyword
from typing import Any, Unpack

import msgspec
from msgspec import structs

from tailrace.context import ToolContext
from tailrace.errors import ConfigError
from tailrace.portable.schemas import Checker, properties_of, resolved
from tailrace.shapes import Misfit
from tailrace.signatures import UserFunction
from tailrace.tools import Tool, ToolOptions
from tailrace_schemas.cloudevent_json import decode
from tailrace_schemas.conversation import JsonSchema
from tailrace_schemas.errors import Invalid

_NOT_FOR_MODELS = {"$schema", "$id", "title"}
_BRANCHES = "allOf", "anyOf", "oneOf"

type Handler = Callable[[ToolContext[Any], dict[str, Any]], Any]


class SchemaTool(Tool[[ToolContext[Any], dict[str, Any]], Any]):
    """`handler(ctx, arguments)` gets just what the model sent, once that fits `schema`."""

    def __init__(
        self, handler: Handler, description: str, schema: JsonSchema, **options: Unpack[ToolOptions]
    ) -> None:
        try:
            self._checker = Checker(schema)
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
        if problems := self._checker.problems(arguments):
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


def for_models(schema: JsonSchema) -> JsonSchema:
    """The root as every provider takes it: a plain object, with no reference and no branches.

    That may be wider than the original, against which the arguments are still validated.
    """
    root = resolved(schema, schema)
    forms: dict[str, dict[bytes, Any]] = {}
    for keyword in _BRANCHES:
        for branch in root.get(keyword, ()):
            for name, each in properties_of(resolved(branch, schema)).items():
                forms.setdefault(name, {})[msgspec.json.encode(each)] = each
    properties = {
        name: {"anyOf": [*some.values()]} if len(some) > 1 else some.popitem()[1]
        for name, some in forms.items()
    }
    dropped = _NOT_FOR_MODELS | {*_BRANCHES, "$ref", "not", "enum", "const"}
    kept = {key: value for key, value in root.items() if key not in dropped}
    return kept | {"type": "object", "properties": properties | properties_of(root)}
