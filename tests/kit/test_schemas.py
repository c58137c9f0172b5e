"""A tool's schema comes from its hints and its docstring, and is enforced before the call."""

import functools
import inspect
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from enum import Enum
from typing import Annotated, Any, Literal

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel, Field

from tailrace import ToolContext, tool
from tailrace.models.scripted import Call, call
from tailrace.shapes import Misfit
from tests.kit.probe import Probe


class Colour(Enum):
    RED = "red"


class Node(BaseModel):
    children: list["Node"] = []


@dataclass
class Point:
    x: int


def test_hints_and_defaults_make_the_schema():
    @tool
    def search(
        ctx: ToolContext[None],
        text: Annotated[str, Field(min_length=1, description="What to find.")],
        limit: int = Field(5, le=20, description="At most."),
        *,
        order: Literal["new", "old"] = "new",
    ): ...

    assert search.spec.parameters == {
        "type": "object",
        "additionalProperties": False,
        "required": ["text"],
        "properties": {
            "text": {"type": "string", "minLength": 1, "description": "What to find."},
            "limit": {"type": "integer", "maximum": 20, "default": 5, "description": "At most."},
            "order": {"type": "string", "enum": ["new", "old"], "default": "new"},
        },
    }
    assert search.parse_arguments('{"text": "a"}') == {"text": "a", "limit": 5, "order": "new"}


@pytest.mark.parametrize(
    ("parameters", "rest"),
    [
        ("Args:\n    order: Its id.\n\n", "Returns:\n    The order.\n\nNever guess an id."),
        ("Parameters\n----------\norder : str\n    Its id.\n\n", "Notes\n-----\nNever guess."),
        (":param order: Its id.\n", ":returns: The order."),
    ],
    ids=["google", "numpy", "sphinx"],
)
def test_a_docstring_describes_the_arguments_and_loses_nothing_else(parameters, rest):
    def find(order: str): ...

    find.__doc__ = f"Find an order.\n\n{parameters}{rest}"
    spec = tool(find).spec
    assert spec.description == f"Find an order.\n\n{rest}"
    assert spec.parameters["properties"]["order"]["description"] == "Its id."


@given(st.lists(st.sampled_from([*"\n :@-", "Args:", "Parameters", "param", "a", "Returns:"])))
def test_any_docstring_is_accepted(pieces):
    def find(a: str): ...

    find.__doc__ = "Find.\n" + "".join(pieces)
    assert tool(find).spec.description.startswith("Find.")


async def test_arguments_arrive_as_their_types():
    got = []

    @tool
    def draw(colour: Colour, tree: Node, at: Point, day: date, price: Decimal):
        got.extend([colour, tree, at, day, price])

    tree = {"children": [{}]}
    turn = call("draw", colour="red", tree=tree, at={"x": 1}, day="2030-01-02", price="0.10")
    await Probe(turn).use(draw)
    assert got == [Colour.RED, Node(children=[Node()]), Point(1), date(2030, 1, 2), Decimal("0.10")]
    assert draw.spec.parameters["$defs"].keys() == {"Colour", "Node", "Point"}


async def test_an_argument_may_have_any_name():
    @tool
    def odd(ctx: str, json: int, schema: int, _id: int, model_config: int, self: int, context: int):
        return [ctx, json, schema, _id, model_config, self, context]

    given = {"json": 1, "schema": 2, "_id": 3, "model_config": 4, "self": 5, "context": 6}
    probe = Probe(call("odd", ctx="a", **given))
    await probe.use(odd)
    assert probe.told == ['["a",1,2,3,4,5,6]']
    assert odd(ctx="a", **given) == ["a", 1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("{}", "amount: Field required"),
        ('{"amount": "lots"}', "amount: Input should be a valid number"),
        ('{"amount": NaN}', "finite"),
        ('{"amount": "nan"}', "finite"),
        ('{"amount": 1, "admin": true}', "admin: Extra inputs"),
        ('{"amount": 1', "Invalid JSON"),
        ("[1]", "should be an object"),
        pytest.param("[" * 300, "Invalid JSON", id="deep"),
    ],
)
async def test_bad_arguments_go_back_to_the_model_and_never_to_the_tool(arguments, cause):
    @tool
    def pay(amount: float): ...

    probe = Probe(Call("pay", arguments))
    assert (await probe.use(pay)).effects == ()
    assert probe.outcomes == ["invalid"]
    assert cause in probe.told[0]


@tool
def count(n: int = 0): ...


@given(st.text() | st.text('{}[]":,n1 '))
def test_any_text_is_valid_arguments_or_a_misfit(text):
    try:
        assert type(count.parse_arguments(text)["n"]) is int
    except Misfit as misfit:
        assert str(misfit)


class Shop:
    async def find(self, ctx: ToolContext[None], order: str):
        """Find it."""
        return f"{ctx.user}:{order}"


class Finder:
    """Find it."""

    async def __call__(self, ctx, order: str):
        return f"{ctx.user}:{order}"


def find(ctx: Any, order: str, separator: str):
    """Find it."""
    return f"{ctx.user}{separator}{order}"


def logged(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


def by_keyword(*, ctx: ToolContext[None], order: str):
    """Find it."""
    return f"{ctx.user}:{order}"


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (Shop().find, "find"),
        (Finder(), "Finder"),
        (functools.partial(find, separator=":"), "find"),
        (functools.partial(Shop.find, Shop()), "find"),
        (logged(Shop().find), "find"),
        (by_keyword, "by_keyword"),
    ],
    ids=["method", "object", "partial", "positional-partial", "decorated", "keyword-only"],
)
async def test_any_callable_can_be_a_tool(function, name):
    probe = Probe(call(name, order="A1"))
    await probe.use(function, user="ada")
    (spec,) = probe.request.tools
    assert (spec.description, list(spec.parameters["properties"])) == ("Find it.", ["order"])
    assert probe.told == ["ada:A1"]


async def test_a_model_cannot_override_what_a_partial_binds():
    probe = Probe(call("find", order="A1", separator="!"))
    await probe.use(functools.partial(find, separator=":"))
    assert probe.outcomes == ["invalid"]


async def test_a_tool_is_still_the_function_that_it_was():
    @tool(effect="read", name="sum")
    async def add(a: int, b: int = 1) -> int:
        """Add."""
        return a + b

    assert await add(1, b=2) == 3
    assert (add.__name__, add.__doc__, add.spec.name) == ("add", "Add.", "sum")
    assert str(inspect.signature(add)) == "(a: int, b: int = 1) -> int"
    assert inspect.iscoroutinefunction(add)
    assert not inspect.iscoroutinefunction(count)
