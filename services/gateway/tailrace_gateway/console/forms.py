"""A form for an agent's input, made from its JSON Schema. Intake judges what comes of it."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import msgspec

from tailrace_gateway.console.visit import json_in
from tailrace_gateway.console.wording import as_text
from tailrace_schemas.conversation import JsonSchema

type Control = Literal["line", "text", "integer", "number", "choice", "json"]

_DEEPEST = 3
_MOST_FIELDS = 100
_SHORT = 200


@dataclass(frozen=True)
class Field:
    path: tuple[str, ...]
    """Empty if it is the whole input."""
    label: str
    control: Control
    required: bool
    help: str = ""
    default: str = ""
    choices: Mapping[str, str] = field(default_factory=dict)
    """Each value's JSON, and how it is shown."""


AS_JSON = [Field((), "Input", "json", True)]


def fields_of(schema: JsonSchema | None) -> list[Field]:
    if schema is None:
        return [Field((), "Input", "text", True)]
    fields: list[Field] = []
    for each in _fields(schema, schema, (), (), True):
        fields.append(each)
        if len(fields) > _MOST_FIELDS:
            return AS_JSON
    return fields


def input_from(fields: list[Field], form: Mapping[str, str]) -> Any:
    """The form names each field `f` and its place. One that is left empty is left out."""
    whole: dict[str, Any] = {}
    for place, each in enumerate(fields):
        *above, name = "input", *each.path
        parent = whole
        for key in above:
            parent = parent.setdefault(key, {})
        text = form.get(f"f{place}", "")
        if each.control in ("line", "text"):
            if text or each.required:
                parent[name] = text
        elif text.strip():
            if each.control in ("integer", "number"):
                text = _as_json_writes(text)
            parent[name] = json_in(text, each.label)
    return whole.get("input")


def _as_json_writes(number: str) -> str:
    """A browser also takes `.5` and `007`."""
    return re.sub(r"^(-?)0*(?=[0-9])", r"\1", re.sub(r"^(-?)\.", r"\g<1>0.", number.strip()))


def _fields(
    root: JsonSchema, given: object, path: tuple[str, ...], labels: tuple[str, ...], required: bool
) -> Iterator[Field]:
    schema = _plain(root, given)
    properties, needed = schema.get("properties"), schema.get("required")
    # An object that may be absent is one field, since its own required parts are then not.
    if isinstance(properties, dict) and properties and required and len(path) < _DEEPEST:
        for name, inner in properties.items():
            title = inner.get("title") if isinstance(inner, dict) else None
            label = str(title or name.replace("_", " ").capitalize())
            is_needed = isinstance(needed, list) and name in needed
            yield from _fields(root, inner, (*path, name), (*labels, label), is_needed)
        return
    values = [True, False] if schema.get("type") == "boolean" else schema.get("enum")
    values = [schema["const"]] if "const" in schema else values
    choices = {_json(each): as_text(each) for each in values} if isinstance(values, list) else {}
    control: Control = "choice" if choices else _control(schema, is_whole=not path)
    default = schema.get("default")
    shown = default if isinstance(default, str) and control in ("line", "text") else _json(default)
    label, described = " / ".join(labels) or "Input", str(schema.get("description", ""))
    if isinstance(kind := schema.get("format"), str):
        described = f"{described} Format: {kind}.".strip()
    yield Field(
        path, label, control, required, described, "" if default is None else shown, choices
    )


def _control(schema: JsonSchema, *, is_whole: bool) -> Control:
    match schema.get("type"):
        case "string":
            longest = schema.get("maxLength")
            is_short = "format" in schema or (isinstance(longest, int) and longest <= _SHORT)
            return "line" if is_short and not is_whole else "text"
        case "integer":
            return "integer"
        case "number":
            return "number"
    return "json"


def _plain(root: JsonSchema, given: object) -> JsonSchema:
    """With a reference followed, and "or null" taken off."""
    schema: JsonSchema = dict(given) if isinstance(given, dict) else {}
    if isinstance(options := schema.get("anyOf"), list):
        match [each for each in options if each != {"type": "null"}]:
            case [dict() as only]:
                schema = only | schema
    definitions, name = root.get("$defs"), str(schema.get("$ref")).removeprefix("#/$defs/")
    if isinstance(definitions, dict) and isinstance(found := definitions.get(name), dict):
        schema = found | schema
    return schema


def _json(value: object) -> str:
    return msgspec.json.encode(value).decode()
