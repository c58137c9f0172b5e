"""Reading and rewriting Pydantic's core schemas, for what its own options cannot express."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from pydantic_core import SchemaSerializer, SchemaValidator, core_schema, to_json

type Node = dict[str, Any]

# These hold the user's own values, which may look like schemas.
_OPAQUE = {"config", "custom_error_context", "default", "expected", "members", "metadata"}


def fields_of(node: Mapping[str, Any]) -> dict[str, Node]:
    if node["type"] == "dataclass-args":
        return {field["name"]: field for field in node["fields"]}
    return node["fields"] if node["type"] in ("model-fields", "typed-dict") else {}


def alias_paths(field: Node) -> list[list[Any]]:
    alias = field.get("validation_alias")
    if not isinstance(alias, list):
        return [] if alias is None else [[alias]]
    return alias if isinstance(alias[0], list) else [alias]


def _published_alias(field: Node) -> str | None:
    alias = field.get("validation_alias")
    if isinstance(alias, list):  # A path has no name in a JSON Schema; of choices, the first has.
        return next((way[0] for way in alias if isinstance(way, list) and len(way) == 1), None)
    return alias


def publishes_unread_names(schema: Node) -> bool:
    """True if the JSON Schema has a field by its own name, and Pydantic reads only its alias."""
    fields = (field for node in _nodes(schema) for field in fields_of(node).values())
    return any(alias_paths(field) and not _published_alias(field) for field in fields)


def wire_serializer(schema: Node) -> SchemaSerializer:
    """Writes each field under the name that the JSON Schema gives it, and sets in order."""

    def change(node: Node) -> None:
        for name, field in fields_of(node).items():
            field["serialization_alias"] = _published_alias(field) or name
        if node.get("config", {}).get("validate_by_alias") is False:
            for name, field in next(filter(None, map(fields_of, _nodes(node))), {}).items():
                field["serialization_alias"] = name
        if node["type"] in ("set", "frozenset") and "serialization" not in node:
            node["serialization"] = core_schema.wrap_serializer_function_ser_schema(
                lambda items, write: sorted(write(items), key=to_json), when_used="json"
            )

    return SchemaSerializer(_rewritten(schema, change), _use_prebuilt=False)


def restoring_validator(schema: Node) -> SchemaValidator:
    """For values that have been validated once: the user's validators may no longer alter them."""

    def change(node: Node) -> None:
        if node["type"] in ("function-before", "function-after") and _is_users(node["function"]):
            function = _without_effect(node["function"]["function"], node["type"])
            node["function"] = node["function"] | {"function": function}

    return SchemaValidator(_rewritten(schema, change), _use_prebuilt=False)


def runs_users_code(schema: Node) -> bool:
    return any(
        _is_users(node) or node.get("post_init") or node.get("custom_init")
        for node in _nodes(schema)
    )


def unwritten_fields(schema: Node) -> Iterator[str]:
    """Those whose value JSON does not carry: excluded ones, and secrets, which become stars."""
    for node in _nodes(schema):
        for name, field in fields_of(node).items():
            functions = (getattr(inner.get("function"), "__name__", "") for inner in _nodes(field))
            if field.get("serialization_exclude") or any(
                function.startswith("_serialize_secret") for function in functions
            ):
                yield name


def _is_users(node: Node) -> bool:
    function = node.get("function")
    function = getattr(function, "func", function)  # Pydantic's own are often partials.
    home = (getattr(function, "__module__", None) or "").partition(".")[0]
    return callable(function) and home != "pydantic"


def _without_effect(validator: Callable[..., Any], kind: str) -> Callable[..., Any]:
    def validate(value: Any, *info: Any) -> Any:
        try:
            result = validator(value, *info)
        except Exception:
            if kind == "function-after":
                raise
            return value  # It expects the raw form. The field's own type still judges this one.
        # A change of type rebuilds what JSON could not carry.
        return value if type(result) is type(value) else result

    return validate


def _is_node(part: object) -> bool:
    return isinstance(part, dict) and isinstance(part.get("type"), str)


def _nodes(part: Any) -> Iterator[Node]:
    if _is_node(part):
        yield part
        part = [inner for key, inner in part.items() if key not in _OPAQUE]
    if isinstance(part, dict | list | tuple):
        for inner in part.values() if isinstance(part, dict) else part:
            yield from _nodes(inner)


def _rewritten(part: Any, change: Callable[[Node], None]) -> Any:
    if type(part) in (list, tuple):
        return type(part)(_rewritten(inner, change) for inner in part)
    if not isinstance(part, dict):
        return part
    kept = _OPAQUE if _is_node(part) else ()
    copy = {key: inner if key in kept else _rewritten(inner, change) for key, inner in part.items()}
    if _is_node(copy):
        change(copy)
    return copy
