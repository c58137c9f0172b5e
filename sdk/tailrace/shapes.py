"""Users' types: their JSON Schema, and checking values against them."""

from functools import cached_property
from typing import Any, cast

import pydantic_core
from pydantic import PydanticUserError, TypeAdapter, ValidationError
from pydantic.json_schema import GenerateJsonSchema

from tailrace.errors import ConfigError
from tailrace_schemas.conversation import JsonSchema

_PROBLEMS_SHOWN = 8


class Misfit(ValueError):
    """A value does not fit its type. The message says where, and never repeats the value."""


class _WithoutFieldTitles(GenerateJsonSchema):
    """A title that repeats the field's name only costs tokens."""

    def field_title_should_be_set(self, schema: object) -> bool:
        return False


class Shape[T]:
    """A Pydantic type, or plain text if there is none."""

    def __init__(self, kind: type[T] | None, owner: str) -> None:
        self.is_text = kind is None or kind is str
        self._kind = kind
        self._owner = owner

    @cached_property
    def _adapter(self) -> TypeAdapter[T]:
        return TypeAdapter(cast("type[T]", self._kind))

    @cached_property
    def schema(self) -> JsonSchema | None:
        if self.is_text:
            return None
        try:
            return self._adapter.json_schema(schema_generator=_WithoutFieldTitles)
        except PydanticUserError as error:
            raise ConfigError(f"{self._owner} has no JSON Schema: {error.message}") from error

    def parse(self, value: object) -> T:
        """From a JSON value, by the rules for JSON: a date may be a string even in strict mode."""
        if not self.is_text:
            return self.parse_json(pydantic_core.to_json(value))
        if not isinstance(value, str):
            raise Misfit(f"expected text, got {type(value).__name__}")
        return cast("T", value)

    def parse_json(self, text: str | bytes) -> T:
        try:
            return self._adapter.validate_json(text)
        except ValidationError as error:
            raise Misfit(_problems(error)) from None

    def dump(self, value: T) -> Any:
        """The JSON value that `parse` turns back into this one."""
        if self.is_text:
            return value
        return self._adapter.dump_python(value, mode="json", by_alias=True, round_trip=True)


def _problems(error: ValidationError) -> str:
    found = error.errors(include_url=False, include_input=False, include_context=False)
    lines = [
        f"{'.'.join(map(str, problem['loc']))[:200] or 'the value'}: {problem['msg'][:300]}"
        for problem in found[:_PROBLEMS_SHOWN]
    ]
    if len(found) > _PROBLEMS_SHOWN:
        lines.append(f"and {len(found) - _PROBLEMS_SHOWN} more")
    return "; ".join(lines)
