"""Users' types: their JSON Schema, and checking values against them."""

import traceback
from collections.abc import Callable, Iterator
from contextlib import suppress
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

from tailrace import core_schemas
from tailrace.errors import ConfigError
from tailrace.lenient_schema import LenientSchema
from tailrace_schemas.conversation import JsonSchema

type Place = tuple[str | int, ...]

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
        self.kind = cast("type[T]", kind or str)
        self._owner = owner
        if isinstance(kind, str | dict | list | BaseModel):
            raise ConfigError(
                f"{owner} must be a type, such as a Pydantic model, not a {type(kind).__name__}."
            )
        try:
            self._adapter: TypeAdapter[T] = TypeAdapter(self.kind)
        except PydanticUserError as error:
            raise no_schema(owner, error) from error

    @cached_property
    def schema(self) -> JsonSchema | None:
        return self.schema_by(_WithoutFieldTitles)

    @cached_property
    def lenient_schema(self) -> JsonSchema | None:
        """Wider than `schema`: what fails this one, `parse` would refuse."""
        return self.schema_by(LenientSchema)

    def schema_by(self, generator: type[GenerateJsonSchema]) -> JsonSchema | None:
        if self.is_text:
            return None
        try:
            return self._adapter.json_schema(schema_generator=generator)
        except (PydanticUserError, PydanticUndefinedAnnotation) as error:
            raise no_schema(self._owner, error) from error

    @cached_property
    def _core(self) -> core_schemas.Node:
        return dict(self._adapter.core_schema)  # Reading it builds one that was deferred.

    @cached_property
    def _serializer(self) -> pydantic_core.SchemaSerializer:
        return core_schemas.wire_serializer(self._core)

    @cached_property
    def _restorer(self) -> pydantic_core.SchemaValidator:
        return core_schemas.restoring_validator(self._core)

    @cached_property
    def _needs_names(self) -> bool:
        return core_schemas.publishes_unread_names(self._core)

    @cached_property
    def _may_transform(self) -> bool:
        return core_schemas.runs_users_code(self._core)

    @cached_property
    def _unwritten(self) -> list[str]:
        return list(core_schemas.unwritten_fields(self._core))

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
            raise Misfit(problems_in(error)) from None

    def parse(self, value: object) -> T:
        """From a JSON value, by the rules for JSON: a date may be a string even in strict mode."""
        if not self.is_text:
            return self.parse_json(pydantic_core.to_json(value), by_name=True)
        if not isinstance(value, str):
            raise Misfit(f"expected text, got {type(value).__name__}")
        return cast("T", value)

    def parse_json(self, text: str | bytes, *, by_name: bool | None = None) -> T:
        try:
            return self._adapter.validate_json(text, by_name=by_name or self._needs_names or None)
        except ValidationError as error:
            raise Misfit(problems_in(error)) from None

    def dump(self, value: T) -> Any:
        """As JSON, with each field under the name that `schema` gives it."""
        if self.is_text:
            return value
        return self._serializer.to_python(value, mode="json", by_alias=True, round_trip=True)

    def sendable(self, given: object) -> Any:
        """JSON from which another process's `parse` gets what `accept` gets here."""
        wanted = self.dump(self.accept(given))
        try:
            self._unchanged(self.parse, wanted)
        except Misfit as misfit:
            # What has not been through the validators yet can go as it is.
            raw = pydantic_core.to_jsonable_python(given)
            with suppress(Exception):
                if raw == given or self.dump(self.parse(raw)) == wanted:
                    return raw
            raise Misfit(f"{misfit}. Send the raw values as a dict, not an instance") from None
        return wanted

    def received(self, dumped: Any, *, by_this_type: bool) -> T:
        """The value that another process validated and dumped, unchanged, or else Misfit."""
        for name in self._unwritten if by_this_type else ():
            raise Misfit(f"{name}: its value is excluded from JSON, or masked there")
        if not self._may_transform:
            return self.parse(dumped)
        try:
            return self._unchanged(self.parse, dumped)
        except Misfit:
            if not by_this_type:  # Nothing says whether these validators have been applied.
                raise
        return self._unchanged(self._restore, dumped)

    def _restore(self, dumped: object) -> T:
        try:
            text = pydantic_core.to_json(dumped)
            return cast("T", self._restorer.validate_json(text, by_name=True))
        except ValidationError as error:
            raise Misfit(problems_in(error)) from None

    def _unchanged(self, read: Callable[[Any], T], dumped: Any) -> T:
        try:
            value = read(dumped)
        except Misfit:
            raise
        except Exception as error:
            where = traceback.extract_tb(error.__traceback__)[-1].name  # Pydantic gives no field.
            raise Misfit(f"the validator {where} raised {type(error).__name__}") from error
        for place in _differences(dumped, self.dump(value), ()):
            raise Misfit(f"{_dotted(place)}: validating it a second time would change it")
        return value


def no_schema(owner: str, error: PydanticUserError | PydanticUndefinedAnnotation) -> ConfigError:
    # The rest of Pydantic's message is advice on settings that cannot give a schema either.
    cause = error.message.split(". Set `arbitrary_types_allowed")[0].splitlines()[0]
    return ConfigError(f"{owner} has no JSON Schema: {cause}")


def _differences(sent: Any, read: Any, place: Place) -> Iterator[Place]:
    """One side may have more fields than the other: a type can ignore some, or add defaults."""
    if sent == read or (sent != sent and read != read):  # NaN is not equal to itself.
        return
    if isinstance(sent, list) and isinstance(read, list) and len(sent) == len(read):
        for index, pair in enumerate(zip(sent, read, strict=True)):
            yield from _differences(*pair, (*place, index))
    elif isinstance(sent, dict) and isinstance(read, dict) and _is_nested(sent, read):
        for key in filter(read.__contains__, sent):
            yield from _differences(sent[key], read[key], (*place, key))
    else:
        yield place


def _is_nested(one: dict[str, Any], other: dict[str, Any]) -> bool:
    return one.keys() <= other.keys() or other.keys() <= one.keys()


def _dotted(place: Place) -> str:
    return ".".join(map(str, place))[:200] or "the value"


def problems_in(error: ValidationError) -> str:
    found = error.errors(include_url=False, include_input=False, include_context=False)
    lines = [
        f"{_dotted(problem['loc'])}: {problem['msg'][:300]}" for problem in found[:_PROBLEMS_SHOWN]
    ]
    if len(found) > _PROBLEMS_SHOWN:
        lines.append(f"and {len(found) - _PROBLEMS_SHOWN} more")
    return "; ".join(lines)
