import enum
from typing import Annotated, Literal

import jsonschema_rs
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import structs
from pydantic import BaseModel, Field, create_model

from tailrace.engine.compatibility import incompatibility
from tailrace.shapes import Shape
from tailrace_schemas.conversation import ToolSpec
from tests.engine.runs import setup

REFUND = ToolSpec("refund", "Refund.", {"type": "object"}, "write")


def compatible(old, new):
    return incompatibility(structs.replace(setup(()), output_schema=old), (), new) is None


def fields(**hints):
    return Shape(create_model("Fields", **hints), "").schema


@pytest.mark.parametrize(
    ("tools", "output", "problem"),
    [
        ([structs.replace(REFUND, description="New."), ToolSpec("more", "", {})], None, None),
        ([], None, "the tool refund is gone"),
        (
            [structs.replace(REFUND, effect="idempotent")],
            None,
            "the effect of refund changed from write to idempotent",
        ),
        (
            [structs.replace(REFUND, parameters={"type": "object", "required": ["why"]})],
            None,
            "the arguments of refund were renamed or narrowed",
        ),
        ([REFUND], {"type": "integer"}, "the output type was changed or narrowed"),
    ],
)
def test_the_problem_is_named(tools, output, problem):
    assert incompatibility(setup((REFUND,)), tools, output) == problem


def nested(*sizes):
    class Parcel(BaseModel):
        size: enum.StrEnum("Size", sizes)

    return list[Parcel]


@pytest.mark.parametrize(
    ("narrow", "wide"),
    [
        (int, float),
        (int, int | None),
        (int | str, int | str | None),
        (Literal["a"], Literal["a", "b"]),
        (Literal["a", "b"], str),
        (list[int], list[int | str]),
        (dict[str, int], dict[str, float]),
        (Annotated[int, Field(le=5)], Annotated[int, Field(le=9)]),
        (Annotated[str, Field(min_length=2)], str),
        (nested("s", "m"), nested("s", "m", "l")),
        (int, (int, 0)),
    ],
)
def test_a_field_may_be_widened_and_not_narrowed(narrow, wide):
    assert compatible(fields(x=narrow), fields(x=wide))
    assert not compatible(fields(x=wide), fields(x=narrow))


def test_a_field_may_be_added_only_with_a_default_and_never_removed():
    assert compatible(fields(x=int), fields(x=int, y=(int, 0)))
    assert not compatible(fields(x=int), fields(x=int, y=int))
    assert not compatible(fields(x=int, y=(int, 0)), fields(x=int))


def test_true_is_not_one():
    assert not compatible({"enum": [True]}, {"enum": [1]})
    assert not compatible({"const": True}, {"const": 1})


SCALARS = [None, True, 0, 1, 2, 1.5, "", "a", "ab"]
VALUES = [
    *SCALARS,
    *([each] for each in SCALARS),
    *({name: each} for name in "ab" for each in SCALARS),
    *([], {}, [0, "a"], {"a": 1, "b": "a"}),
]
TYPES = "null", "boolean", "integer", "number", "string", "array", "object"


def keyword(chance, depth):
    """One keyword. An object says what else it allows, as the check's own assumption requires."""
    inner = lambda: schema(chance, depth + 1)  # noqa: E731
    choices = [
        lambda: {"type": chance.choice(TYPES)},
        lambda: {"enum": chance.sample(SCALARS, chance.randint(1, 3))},
        lambda: {"const": chance.choice(SCALARS)},
        lambda: {chance.choice(("minimum", "maximum", "exclusiveMinimum")): chance.randrange(3)},
        lambda: {chance.choice(("minLength", "maxLength", "maxItems")): chance.randrange(3)},
        lambda: {"required": [chance.choice("ab")]},
        lambda: {"items": inner()},
        lambda: {"prefixItems": [inner()]},
        lambda: {"anyOf": [inner(), inner()]},
        lambda: {"properties": {chance.choice("ab"): inner()}},
        lambda: {"additionalProperties": chance.choice((False, inner()))},
    ]
    return chance.choice(choices if depth < 2 else choices[:6])()


def schema(chance, depth=0):
    made = {"additionalProperties": True}
    for _ in range(chance.randrange(4)):
        made |= keyword(chance, depth)
    return made


def edited(chance, old):
    """Two unrelated schemas are hardly ever compatible, so the new one is the old one changed."""
    new = {}
    for name, value in old.items():
        if chance.random() < 0.2:
            continue
        if name == "properties":
            value = {key: edited(chance, each) for key, each in value.items()}
        elif name in ("anyOf", "prefixItems"):
            value = [edited(chance, each) for each in value]
        elif isinstance(value, dict):
            value = edited(chance, value)
        new[name] = value
    return new | keyword(chance, 1) if chance.random() < 0.5 else new


@settings(max_examples=100)
@given(st.randoms(use_true_random=True))
def test_if_it_says_compatible_then_whatever_was_valid_is_still_valid(chance):
    changes_accepted = 0
    for _ in range(150):
        old = schema(chance)
        new = edited(chance, old)
        assert compatible(old, old)
        if new != old and compatible(old, new):
            changes_accepted += 1
            was, now = (jsonschema_rs.Draft202012Validator(each).is_valid for each in (old, new))
            assert [value for value in VALUES if was(value) and not now(value)] == [], (old, new)
    assert changes_accepted
