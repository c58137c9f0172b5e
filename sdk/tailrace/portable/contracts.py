"""What a caller in any language may assume of a tool, as JSON."""

import inspect
from collections.abc import Callable
from typing import Any, Literal, get_type_hints

from pydantic import PydanticUndefinedAnnotation, PydanticUserError, TypeAdapter

from tailrace.tools import Tool
from tailrace_schemas.conversation import JsonSchema
from tailrace_schemas.money import to_usd

type FailureCode = Literal["invalid", "denied", "failed", "retryable", "unknown"]

_MEANINGS: dict[FailureCode, str] = {
    "invalid": "The arguments do not fit. Nothing happened.",
    "denied": "The call is not permitted. Nothing happened.",
    "failed": "Nothing happened, and the message says why.",
    "retryable": "Nothing happened. Try again, no sooner than `retry_after` seconds.",
    "unknown": "It may or may not have happened.",
}


def contract(tool: Callable[..., Any]) -> dict[str, Any]:
    """The tool's schemas, its effect, and the ways in which a call can fail."""
    tool = as_tool(tool)
    return {
        "name": tool.name,
        "description": tool.spec.description,
        "input_schema": tool.spec.parameters,
        "output_schema": tool.extract.schema if tool.extract else _returned_by(tool),
        "effect": tool.effect,
        "sends": tool.sends,
        "trusted": tool.trusted,
        "scopes": list(tool.scopes),
        "timeout": tool.timeout,
        "retries": tool.retries,
        "cost_usd": to_usd(tool.cost),
        "has_key": tool.key is not None,
        "has_authorize": tool.authorizer is not None,
        "has_reconcile": tool.reconciler is not None,
        "errors": {
            code: meaning
            for code, meaning in _MEANINGS.items()
            if (code, tool.effect) != ("unknown", "read")
        },
    }


def as_tool(given: Callable[..., Any]) -> Tool[..., Any]:
    return given if isinstance(given, Tool) else Tool(given)


def _returned_by(tool: Tool[..., Any]) -> JsonSchema | None:
    """None if its hint gives no schema, which a tool's return does not have to."""
    function = tool.body.layers[-1]
    if "return" not in inspect.get_annotations(function):
        return None
    try:
        hint = get_type_hints(function, include_extras=True)["return"]
        return TypeAdapter(hint).json_schema(mode="serialization") or None
    except (NameError, PydanticUserError, PydanticUndefinedAnnotation):
        return None
