"""A chat sends files beside its text. An agent takes them as fields of its input."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from tailrace.errors import InvalidInput
from tailrace.portable.schemas import properties_of, resolved
from tailrace_gateway.restating import input_from
from tailrace_schemas.catalogue import AgentSpec
from tailrace_schemas.conversation import JsonSchema


class File(NamedTuple):
    media_type: str
    data: str
    """Base64."""
    name: str = ""


class _Slot(NamedTuple):
    field: str
    is_list: bool
    media_types: list[str]


def media_types_of(agent: AgentSpec) -> list[str]:
    slots = _slots(agent.input_schema or {})
    return list(dict.fromkeys(each for slot in slots for each in slot.media_types))


def input_of(said: object, files: list[File], agent: AgentSpec) -> object:
    """Each file goes in the first field that has room for it, and text in the first for text."""
    given = input_from(said, agent) if isinstance(said, str) else said
    if not files:
        return given
    schema = agent.input_schema or {}
    fields: dict[str, Any] = dict(given) if isinstance(given, dict) else _holding(said, schema)
    slots = [slot for slot in _slots(schema) if slot.field not in fields]
    for number, file in enumerate(files, 1):
        for slot in slots:
            if file.media_type in slot.media_types and slot.is_list:
                fields.setdefault(slot.field, []).append(file._asdict())
                break
            if file.media_type in slot.media_types and slot.field not in fields:
                fields[slot.field] = file._asdict()
                break
        else:
            kind = file.media_type[:80]
            raise InvalidInput(f"The input of {agent.name} has no place for file {number}: {kind}.")
    return fields


def _holding(text: object, schema: JsonSchema) -> dict[str, object]:
    if text == "":
        return {}
    for name, part in _fields(schema).items():
        if any(form.get("type") == "string" for form in _forms(part, schema)):
            return {name: text}
    raise InvalidInput("The agent's input has no field for text that comes with a file.")


def _slots(schema: JsonSchema) -> Iterator[_Slot]:
    for name, part in _fields(schema).items():
        for form in _forms(part, schema):
            is_list = form.get("type") == "array"
            for each in _forms(form.get("items"), schema) if is_list else [form]:
                if "x-attachment" in each:
                    kinds = properties_of(properties_of(each), "media_type")
                    yield _Slot(name, is_list, kinds.get("enum") or [kinds.get("const", "")])


def _fields(schema: JsonSchema) -> dict[str, object]:
    return properties_of(resolved(schema, schema))


def _forms(part: object, schema: JsonSchema) -> list[JsonSchema]:
    whole = resolved(part, schema)
    return [resolved(each, schema) for each in whole.get("anyOf", [whole])]
