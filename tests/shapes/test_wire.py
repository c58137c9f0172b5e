"""A type means the same in process, on the wire and at the gateway."""

from dataclasses import dataclass
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum, IntEnum
from pathlib import Path
from typing import Annotated, Literal
from uuid import UUID

import jsonschema_rs
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import (
    AfterValidator,
    AliasChoices,
    AliasPath,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    SecretStr,
    StringConstraints,
    create_model,
    model_validator,
)
from typing_extensions import TypedDict

from tailrace import Agent, Client, InvalidInput, InvalidOutput
from tailrace.models.scripted import ScriptedModel
from tailrace.shapes import Misfit, Shape
from tailrace_gateway.catalogue import Registered
from tests.support.servers import TOKENS

Cents = Annotated[int, AfterValidator(lambda dollars: dollars * 100)]


class Line(TypedDict):
    unit_price: Annotated[int, Field(validation_alias="unitPrice")]


@dataclass
class Place:
    post_code: Annotated[str, Field(validation_alias="postCode", serialization_alias="ZIP")]


class Order(BaseModel):
    order_no: str = Field(alias="orderNo")
    total: int = Field(serialization_alias="Total")
    buyer: str = Field(validation_alias="buyerName")
    code: str = Field(validation_alias=AliasChoices(AliasPath("codes", 0), "Code", "c"))
    deep: str = Field(validation_alias=AliasPath("a", "b"))
    lines: list[Line]
    place: Place
    type: dict[str, str] = {"type": "set"}
    parts: "list[Order]" = []


ORDER = {
    "orderNo": "A1",
    "total": 3,
    "buyerName": "Ada",
    "Code": "x",
    "deep": "y",
    "lines": [{"unitPrice": 1}],
    "place": {"postCode": "N1"},
    "type": {"type": "set"},
    "parts": [],
}


class ByName(BaseModel):
    model_config = ConfigDict(validate_by_alias=False, validate_by_name=True)
    order_no: str = Field(alias="orderNo")


class Payment(BaseModel):
    cents: Cents
    tags: Annotated[list[str], BeforeValidator(lambda text: text.split(","))] = []
    day: date = date(2030, 1, 2)
    file: Path = Path("a")
    seen: set[str] = set()


class Price(BaseModel):
    cents: Cents
    day: date | None = None


class Doubling(BaseModel):
    n: int

    @model_validator(mode="after")
    def double(self):
        self.n *= 2
        return self


def parrot(name, kind, output=None):
    echo = ScriptedModel(lambda request: request.messages[0].text)
    return Agent(name, model=echo, input=kind, output=output)


@pytest.mark.parametrize(
    ("kind", "raw"), [(Order, ORDER | {"parts": [ORDER]}), (ByName, {"order_no": "A1"})]
)
def test_each_field_is_written_as_the_schema_names_it(kind, raw):
    shape = Shape(kind, "It")
    value = shape.parse(raw)
    assert jsonschema_rs.is_valid(shape.schema, shape.dump(value))
    assert shape.parse(shape.dump(value)) == value


async def test_a_client_gives_what_a_local_run_does(stack):
    raw = {"cents": 2, "tags": "a,b", "seen": list("abcdef")}
    paying = Agent("paying", model=ScriptedModel([raw]), output=Payment)
    pricing, ordering = parrot("pricing", Price), parrot("ordering", Order, Order)
    order = Shape(Order, "It").parse(ORDER)
    await stack.up(paying, pricing, ordering)
    async with Client(stack.url, TOKENS["acme"]) as client:
        for agent, value in [
            (paying, "Go."),
            (pricing, {"cents": 2}),
            (pricing, {"cents": 2, "day": date(2030, 1, 2)}),
            (ordering, order),
        ]:
            assert (await client.run(agent, value)).output == (await agent.run(value)).output
        assert (await client.run(paying, "Go.")).output.cents == 200
        assert (await client.run("ordering", order)).output == ORDER

        for agent in pricing, "pricing":
            with pytest.raises(InvalidInput, match=r"cents: validating it a second time.*dict"):
                await client.submit(agent, Price(cents=2))
        with pytest.raises(InvalidOutput, match="cents: validating it a second time"):
            await client.run("paying", "Go.", output=create_model("Part", cents=Cents))

        loose = await stack.submit("pricing", {"cents": "3"})
        assert (await client.result(loose)).output == '{"cents":300,"day":null}'


@pytest.mark.parametrize(
    ("kind", "raw", "cause"),
    [
        (list[Doubling], [{"n": 1}], "0.n: validating"),
        (create_model("Login", key=SecretStr | None), {"key": "k"}, "key: its value is excluded"),
        (create_model("Hidden", n=(int, Field(0, exclude=True))), {"n": 1}, "n: its value is"),
    ],
)
def test_an_output_that_cannot_be_rebuilt_is_refused_by_its_field(kind, raw, cause):
    shape = Shape(kind, "It")
    with pytest.raises(Misfit, match=cause):
        shape.received(shape.dump(shape.parse(raw)), by_this_type=True)


class Size(IntEnum):
    ONE = 1
    THREE = 3


class Colour(Enum):
    RED = "red"

    @classmethod
    def _missing_(cls, value):
        return cls.RED if value == "yes" else None


class Cat(BaseModel):
    kind: Literal["cat"] = Field(alias="Kind")


class Dog(BaseModel):
    kind: Literal["dog"] = Field(alias="Kind")


KINDS = [
    *(int, float, bool, str, Decimal, date, datetime, time, timedelta, UUID, Size, Colour),
    *(int | None, list[int], set[int], tuple[int, bool], dict[int, float], dict[Size, int]),
    Literal[1, "on"],
    Annotated[int, Field(gt=0)],
    Annotated[str, StringConstraints(strip_whitespace=True, max_length=1)],
    Annotated[str, Field(coerce_numbers_to_str=True)],
    Annotated[list[str], BeforeValidator(lambda text: str(text).split(","))],
    Annotated[Cat | Dog, Field(discriminator="kind")],
]
DOORS = []
for each in KINDS:
    forbidding = ConfigDict(extra="forbid")
    model = create_model("Box", __config__=forbidding, v=(each, Field(alias="V")))
    DOORS.append((Shape(model, "It"), Registered("pool", Agent("a", input=model).spec)))

SAMPLES = [
    *(0, 1, 3, 1.0, 0.5, 86_400, True, None, "3", " 3 ", "3.0", "1_000", "1e3", "-Infinity", "NaN"),
    *("yes", "OFF", "2030-01-02", "2030-01-02T00:00:00Z", "86400", "12:30", "P1D", "1 day"),
    *(UUID(int=7).hex, UUID(int=7).urn, f"{{{UUID(int=7)}}}", {"kind": "cat"}, {"Kind": "dog"}),
    *([1, 1], ["1", "no"], {"1": "2"}),
]


def assert_the_gateway_takes_what_the_type_does(value):
    for shape, gateway in DOORS:
        for name in "vV":
            try:
                shape.parse({name: value})
            except Misfit:
                continue
            gateway.require_fit({name: value})


@pytest.mark.parametrize("value", SAMPLES, ids=repr)
def test_the_gateway_takes_each_lax_form(value):
    assert_the_gateway_takes_what_the_type_does(value)


@given(st.text("013 ._-+eE:Tty", max_size=6) | st.integers() | st.floats(-1e9, 1e9))
def test_the_gateway_refuses_nothing_that_fits(value):
    assert_the_gateway_takes_what_the_type_does(value)


class Strict(BaseModel):
    model_config = ConfigDict(strict=True)
    n: int


@pytest.mark.parametrize(
    ("kind", "value", "cause"),
    [
        (Place, {}, '"postCode" is a required property'),
        (Line, {"unitPrice": "three"}, 'input.unitPrice: the value is not of type "integer"'),
        (Strict, {"n": "3"}, 'input.n: the value is not of type "integer"'),
        (Price, {"cents": 1, "day": "2030-13-45"}, "input.day"),
        (Size, 2, "input: "),
        (Order, ORDER | {"parts": [ORDER | {"total": []}]}, "input.parts.0.total"),
    ],
)
def test_the_gateway_still_refuses_what_cannot_fit(kind, value, cause):
    with pytest.raises(InvalidInput, match=cause):
        Registered("pool", Agent("a", input=kind).spec).require_fit(value)
