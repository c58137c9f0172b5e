"""Holding cases to an agent's types and tools, before anything is spent on them.

A CSV cell is text, and only the agent's schema says whether `007` is a number.
"""

import difflib
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from typing import Any, NoReturn

import jsonschema_rs
from msgspec import structs

from tailrace.agent import Agent
from tailrace.errors import InvalidInput
from tailrace.evals.cases import Call, Case, as_json, brief
from tailrace.evals.datasets import yes_or_no
from tailrace.evals.files import parse_json
from tailrace_schemas.conversation import JsonSchema

_TEXT: JsonSchema = {"type": "string"}
_OF_THE_TYPE = "type", "enum", "const", "format"
_DECIMAL = ["number", "string"]


def fitted(cases: Iterable[Case], agent: Agent[Any, Any], tools: Collection[str]) -> list[Case]:
    """Each with an id, and with values of the agent's types. Raises InvalidInput."""
    by_name: dict[str, Case] = {}
    for case in cases:
        try:
            fit = _fit(case, agent, tools)
        except ValueError as error:
            raise InvalidInput(f"Case {case.name!r}: {error}.") from None
        if fit.name in by_name:
            raise InvalidInput(f"Case {fit.name!r} is there twice. Give each an id of its own.")
        by_name[fit.name] = structs.replace(fit, id=fit.name)
    if not by_name:
        raise InvalidInput("An eval needs at least one case.")
    return list(by_name.values())


def validator(schema: JsonSchema) -> jsonschema_rs.Validator:
    try:
        return jsonschema_rs.Draft202012Validator(schema, retriever=_fetch_nothing)
    except (ValueError, jsonschema_rs.ReferencingError) as error:
        raise ValueError(f"the schema is not valid: {str(error).splitlines()[0]}") from None


def _fetch_nothing(uri: str) -> NoReturn:
    raise ValueError("a schema may refer only to itself")


def _fit(case: Case, agent: Agent[Any, Any], tools: Collection[str]) -> Case:
    calls = [Call(each) if isinstance(each, str) else each for each in case.tools or ()]
    # A call that is only expected or recorded may be of a tool that has since been removed.
    for name in [*case.returns, *case.forbidden]:
        if name not in tools:
            raise ValueError(f"there is no tool {name!r}, only {', '.join(tools) or 'none'}")
    for ruling in case.approvals:
        if ruling.decision == "answer" and not ruling.text:
            raise ValueError(f"the answer to {ruling.tool} has no text")
        if ruling.edited is not None and ruling.decision != "approve":
            raise ValueError(f"edited arguments for {ruling.tool} go with the decision approve")
    if case.schema is not None:
        validator(case.schema)
    given = _Typing(agent.input.schema or _TEXT, is_expected=False).of(case.input, "input")
    try:
        agent.input.parse(given)
    except ValueError as misfit:
        raise ValueError(f"the input does not fit agent {agent.name}: {misfit}") from None
    expected = _Typing(agent.output.schema or _TEXT, is_expected=True).of(case.expected, "expected")
    return structs.replace(
        case, input=given, expected=expected, tools=None if case.tools is None else [*calls]
    )


class _Typing:
    def __init__(self, root: JsonSchema, *, is_expected: bool) -> None:
        self._root = root
        self._is_expected = is_expected
        """It may leave fields out, so nothing else will validate it."""

    def of(self, value: object, place: str) -> Any:
        return None if value is None else self._typed(as_json(value), self._root, place)

    def _typed(self, value: Any, schema: JsonSchema, place: str) -> Any:
        options = list(self._options(schema))
        if self._is_expected and [option.get("type") for option in options[:2]] == _DECIMAL:
            del options[1]  # As a number, 42 equals "42.00", and "4,2" is refused.
        if isinstance(value, str):
            value = self._read(value, {option.get("type") for option in options})
        kind = "object" if isinstance(value, dict) else "array" if isinstance(value, list) else ""
        alike = [option for option in options if kind and option.get("type") == kind]
        if len(alike) == 1 and kind == "object":
            return dict(self._field(name, each, alike[0], place) for name, each in value.items())
        if len(alike) == 1:
            items = alike[0].get("items", {})
            return [self._typed(each, items, f"{place}.{at}") for at, each in enumerate(value)]
        if not alike and not any(self._allows(option, value) for option in options):
            wanted = " or ".join(map(_described, options))
            raise ValueError(f"{place} is {brief(value, 60)}, but must be {wanted}")
        return value

    def _field(self, name: str, value: Any, schema: JsonSchema, place: str) -> tuple[str, Any]:
        fields, others = schema.get("properties", {}), schema.get("additionalProperties")
        if name not in fields and not others:  # A spreadsheet's headings come in any case.
            name = next((each for each in fields if each.casefold() == name.casefold()), name)
        # An input may have fields that its type ignores, but one like a known field is a slip.
        is_unknown = name not in fields and fields and not others
        if is_unknown and (self._is_expected or difflib.get_close_matches(name, fields, 1, 0.8)):
            raise ValueError(f"{place} has no field {name!r}, only {', '.join(fields)}")
        inner = fields.get(name, others)
        return name, self._typed(value, inner if isinstance(inner, dict) else {}, f"{place}.{name}")

    def _options(self, schema: JsonSchema) -> Iterator[JsonSchema]:
        if "$ref" in schema:
            yield from self._options(self._root["$defs"][schema["$ref"].rpartition("/")[2]])
        elif choices := schema.get("anyOf") or schema.get("oneOf"):
            for choice in choices:
                yield from self._options(choice)
        else:
            yield schema

    def _read(self, text: str, types: set[str | None]) -> Any:
        if text == "null" and "null" in types:
            return None
        if None in types or "string" in types:
            return text
        with suppress(ValueError):
            return yes_or_no(text) if types <= {"boolean", "null"} else parse_json(text)
        return text

    def _allows(self, option: JsonSchema, value: object) -> bool:
        if not self._is_expected and option.get("type") != "object":
            return True  # Its own validators judge it, and may take more than its schema says.
        kept = {key: each for key, each in option.items() if key in _OF_THE_TYPE}
        return jsonschema_rs.is_valid(kept, value, validate_formats=kept.get("format") == "date")


def _described(option: JsonSchema) -> str:
    if "enum" in option or "const" in option:
        return f"one of {brief(option.get('enum') or [option['const']])}"
    if option.get("type") == "object":
        return f"an object, with fields among {', '.join(option.get('properties', ())) or 'any'}"
    if option.get("format") == "date":
        return "a date like 2025-12-31"
    kind = str(option.get("type", "another value"))
    return {
        "string": "text (in quotes)",
        "number": "a number like 1234.5",
        "integer": "a whole number like 1234",
        "boolean": "true or false",
        "array": "a JSON list",
    }.get(kind, kind)
