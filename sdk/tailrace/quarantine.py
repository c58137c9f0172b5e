"""Which types are too narrow to carry an instruction, and so may leave a quarantine as trusted."""

from collections.abc import Iterator
from typing import Any

from pydantic.json_schema import GenerateJsonSchema

from tailrace.patterns import most_letters
from tailrace.shapes import Shape
from tailrace_schemas.conversation import JsonSchema

_NARROW_FORMATS = {"date", "date-time", "time", "duration", "uuid", "uuid4", "ipv4", "ipv6"}
_LONGEST_CODE = 64


class _DecimalsAsNumbers(GenerateJsonSchema):
    """A Decimal may be written as a string, but only a number comes out of it."""

    def decimal_schema(self, schema: object) -> JsonSchema:
        return {"type": "number"}


def free_text_in(shape: Shape[Any]) -> str | None:
    """The first place where a value of this type could hold a sentence."""
    schema = shape.schema_by(_DecimalsAsNumbers) or {"type": "string"}
    parts = {"the value": schema, **schema.get("$defs", {})}
    return next((at for name, part in parts.items() for at in _free_text(part, name)), None)


def _free_text(schema: Any, place: str) -> Iterator[str]:
    if schema is False or (schema is not True and {"enum", "const", "$ref"} & schema.keys()):
        return
    if schema is True or not {"type", "anyOf", "oneOf"} & schema.keys():
        yield place
        return
    for option in (*schema.get("anyOf", ()), *schema.get("oneOf", ())):
        yield from _free_text(option, place)
    match schema.get("type"):
        case "string" if not _is_narrow(schema):
            yield place
        case "array":
            items = schema.get("prefixItems") or [schema.get("items", True)]
            yield from (at for item in items for at in _free_text(item, place))
        case "object":
            if schema.get("additionalProperties") or "properties" not in schema:
                yield place  # Its keys are free text.
            for name, field in schema.get("properties", {}).items():
                yield from _free_text(field, name)


def _is_narrow(schema: JsonSchema) -> bool:
    if schema.get("format") in _NARROW_FORMATS:
        return True
    letters = most_letters(schema.get("pattern", ""))
    return letters is not None and min(letters, schema.get("maxLength", letters)) <= _LONGEST_CODE
