"""A JSON Schema for all that a type may accept, so that the gateway refuses nothing that fits.

The published schema describes the canonical form. Pydantic also takes "3" for a number, a field
by its own name, and whatever a validator makes sense of. Where in doubt, this one accepts.
"""

from collections.abc import Mapping
from typing import Any

from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import core_schema as core

from tailrace.core_schemas import alias_paths, fields_of


def _text(pattern: str) -> JsonSchemaValue:
    return {"type": "string", "pattern": pattern}


_NUMBER, _BOOLEAN = {"type": "number"}, {"type": "boolean"}
_NUMERAL = _text(r"^[\s\d_.eE+-]+$|^\s*[+-]?([iI][nN][fF]|[sS]?[nN][aA][nN])")
_TRUTHS = ("0", "1", "f", "t", "n", "y", "no", "yes", "off", "on", "false", "true")
_ANY_CASE = ("".join(f"[{letter}{letter.upper()}]" for letter in word) for word in _TRUTHS)
_ALSO_TAKEN: dict[str, list[JsonSchemaValue]] = {
    "int": [_text(r"^[\s\d_.+-]+$"), _BOOLEAN],
    "float": [_NUMERAL, _BOOLEAN],
    "decimal": [_NUMERAL],
    "bool": [{"enum": [0, 1]}, _text(f"^({'|'.join(_ANY_CASE)})$")],
    "date": [_NUMBER, _text(r"^\d{4}-\d\d-\d\d[Tt _]|^[+-]?[\d.]+([eE][+-]?\d+)?$")],
    "datetime": [_NUMBER],
    "time": [_NUMBER],
    "timedelta": [_NUMBER],
    "uuid": [_text(r"^(urn:uuid:|\{)?[\da-fA-F-]{32,36}\}?$")],
}
_LEFT_TO_THE_TYPE = {"function-before", "function-wrap", "function-plain"}


class LenientSchema(GenerateJsonSchema):
    def generate_inner(self, schema: Any) -> JsonSchemaValue:
        exact = super().generate_inner(schema)
        kind = schema.get("type")
        if (
            kind in _LEFT_TO_THE_TYPE
            or schema.get("custom_init")
            or (kind == "enum" and schema["cls"]._missing_.__module__ != "enum")
            or schema.get("on_error", "raise") != "raise"
        ):
            return {}
        if kind == "literal" and any(each in (0, 1) for each in schema["expected"]):
            return {"anyOf": [exact, {"enum": [0, 1, False, True]}]}  # To Python, True is 1.
        if kind == "enum":
            kind = schema.get("sub_type")
        if kind in _ALSO_TAKEN and not schema.get("strict", self._config.strict):
            return {"anyOf": [exact, *_ALSO_TAKEN[kind]]}
        return exact

    def str_schema(self, schema: core.StringSchema) -> JsonSchemaValue:
        config = self._config
        is_stripped = schema.get("strip_whitespace", config.str_strip_whitespace)
        text = {"type": "string"} if is_stripped else super().str_schema(schema)
        takes_numbers = schema.get("coerce_numbers_to_str", config.coerce_numbers_to_str)
        return {"anyOf": [text, _NUMBER]} if takes_numbers else text

    def set_schema(self, schema: core.SetSchema) -> JsonSchemaValue:
        return _with_repeats(super().set_schema(schema))

    def frozenset_schema(self, schema: core.FrozenSetSchema) -> JsonSchemaValue:
        return _with_repeats(super().frozenset_schema(schema))

    def tagged_union_schema(self, schema: core.TaggedUnionSchema) -> JsonSchemaValue:
        # Not `oneOf`: a value may now fit several.
        return {"anyOf": [self.generate_inner(choice) for choice in schema["choices"].values()]}

    def model_fields_schema(self, schema: core.ModelFieldsSchema) -> JsonSchemaValue:
        return _by_any_name(schema, super().model_fields_schema(schema))

    def dataclass_args_schema(self, schema: core.DataclassArgsSchema) -> JsonSchemaValue:
        return _by_any_name(schema, super().dataclass_args_schema(schema))

    def typed_dict_schema(self, schema: core.TypedDictSchema) -> JsonSchemaValue:
        return _by_any_name(schema, super().typed_dict_schema(schema))


def _with_repeats(array: JsonSchemaValue) -> JsonSchemaValue:
    return {key: rule for key, rule in array.items() if key not in ("uniqueItems", "maxItems")}


def _by_any_name(schema: Mapping[str, Any], exact: JsonSchemaValue) -> JsonSchemaValue:
    required = exact.get("required", [])
    for name, field in fields_of(schema).items():
        names = list(dict.fromkeys([*(path[0] for path in alias_paths(field)), name]))
        if len(names) == 1:
            continue
        if published := next((each for each in names if each in required), None):
            required.remove(published)
            exact.setdefault("allOf", []).append(
                {
                    "if": {"anyOf": [{"required": [each]} for each in names]},
                    "else": {"required": [published]},
                }
            )
        for each in names:
            exact["properties"].setdefault(each, {})
    return exact
