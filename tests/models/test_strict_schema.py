import json
from datetime import date
from enum import Enum
from typing import Annotated, Any, Literal

import jsonschema_rs
import pytest
from pydantic import BaseModel, Field, TypeAdapter, create_model

from tailrace.models.strict_schema import strict_schema
from tests.models.asking import ask


class Colour(Enum):
    RED = "red"


class Cat(BaseModel):
    kind: Literal["cat"]


class Dog(BaseModel):
    kind: Literal["dog"]


class Rich(BaseModel):
    colour: Colour = Field(Colour.RED, description="Beside a reference.")
    pet: Annotated[Cat | Dog, Field(discriminator="kind")]
    score: Annotated[int, Field(ge=1, le=5)] | None = None
    tags: Annotated[list[Annotated[str, Field(max_length=9)]], Field(min_length=2)]
    format: date


class Tree(BaseModel):
    children: list["Tree"]


def holding(kind):
    return create_model("Holder", value=(kind, ...))


OPENAI = {"openai-chat", "openai-responses"}


@pytest.mark.parametrize(
    ("kind", "native_for"),
    [
        (Rich, {"anthropic", "gemini", *OPENAI}),
        (Tree, OPENAI),
        (holding(Tree), OPENAI),
        (list[Cat], set()),
        (int, set()),
        (Cat | Dog, set()),
        (dict[str, int], set()),
        (holding(dict[str, int]), set()),
        (holding(Any), set()),
        (holding(list), set()),
        (holding(tuple[int, str]), set()),
    ],
)
async def test_every_schema_works_and_is_native_where_it_can_be(api, connect, kind, native_for):
    model = await connect(fake := api(["{}"]))
    await ask(model, output_schema=TypeAdapter(kind).json_schema())
    assert (fake.requests[0].conversation.output_schema is not None) == (fake.api in native_for)


def test_the_strict_form_keeps_the_shape():
    strict = json.loads(bytes(strict_schema(Rich.model_json_schema(), recursion=False)))
    good = Rich(pet=Dog(kind="dog"), tags=["a", "b"], format=date.min).model_dump(mode="json")
    assert jsonschema_rs.is_valid(strict, good)
    for change in ({"pet": {"kind": "eel"}}, {"colour": "blue"}, {"score": "1"}, {"more": 1}):
        assert not jsonschema_rs.is_valid(strict, good | change)
