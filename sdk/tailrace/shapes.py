"""Users' types: their JSON Schema, and checking values against them."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any, cast

import pydantic_core
from pydantic import (
    BaseModel,
    PydanticUndefinedAnnotation,
    PydanticUserError,
    TypeAdapter,
    ValidationError,
)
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
        self._owner = owner
        if isinstance(kind, str | dict | list | BaseModel):
            raise ConfigError(
                f"{owner} must be a type, such as a Pydantic model, not a {type(kind).__name__}."
            )
        try:
            self._adapter: TypeAdapter[T] = TypeAdapter(cast("type[T]", kind or str))
        except PydanticUserError as error:
            raise no_schema(owner, error) from error

    @cached_property
    def schema(self) -> JsonSchema | None:
        if self.is_text:
            return None
        try:
            return self._adapter.json_schema(schema_generator=_WithoutFieldTitles)
        except (PydanticUserError, PydanticUndefinedAnnotation) as error:
            raise no_schema(self._owner, error) from error

    @cached_property
    def _reads_its_aliases(self) -> bool:
        """False if some field is written under a name that it is not read by."""
        return not any(_one_way_aliases(self._adapter.core_schema))

    def accept(self, value: object) -> T:
        """From the caller's own value. An instance has been validated, and is not again."""
        try:
            plain = pydantic_core.to_jsonable_python(value)
        except ValueError as error:
            raise Misfit(f"it cannot be written as JSON ({type(error).__name__})") from None
        if self.is_text or plain == value:
            return self.parse(value)
        try:
            return self._adapter.validate_python(value, by_name=True)
        except ValidationError as error:
            raise Misfit(_problems(error)) from None

    def parse(self, value: object) -> T:
        """From a JSON value, by the rules for JSON: a date may be a string even in strict mode."""
        if not self.is_text:
            return self.parse_json(pydantic_core.to_json(value), by_name=True)
        if not isinstance(value, str):
            raise Misfit(f"expected text, got {type(value).__name__}")
        return cast("T", value)

    def parse_json(self, text: str | bytes, *, by_name: bool | None = None) -> T:
        try:
            return self._adapter.validate_json(text, by_name=by_name)
        except ValidationError as error:
            raise Misfit(_problems(error)) from None

    def dump(self, value: T) -> Any:
        """The JSON value that `parse` turns back into this one."""
        if self.is_text:
            return value
        by_alias = self._reads_its_aliases
        return self._adapter.dump_python(value, mode="json", by_alias=by_alias, round_trip=True)


def no_schema(owner: str, error: PydanticUserError | PydanticUndefinedAnnotation) -> ConfigError:
    # The rest of Pydantic's message is advice on settings that cannot give a schema either.
    cause = error.message.split(". Set `arbitrary_types_allowed")[0].splitlines()[0]
    return ConfigError(f"{owner} has no JSON Schema: {cause}")


def _one_way_aliases(schema: object) -> Iterator[str]:
    if isinstance(schema, dict):
        written = schema.get("serialization_alias")
        if isinstance(written, str) and written != schema.get("validation_alias"):
            yield written
        schema = list(schema.values())
    if isinstance(schema, list | tuple):
        for part in schema:
            yield from _one_way_aliases(part)


def _problems(error: ValidationError) -> str:
    found = error.errors(include_url=False, include_input=False, include_context=False)
    lines = [
        f"{'.'.join(map(str, problem['loc']))[:200] or 'the value'}: {problem['msg'][:300]}"
        for problem in found[:_PROBLEMS_SHOWN]
    ]
    if len(found) > _PROBLEMS_SHOWN:
        lines.append(f"and {len(found) - _PROBLEMS_SHOWN} more")
    return "; ".join(lines)
