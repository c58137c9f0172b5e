"""Hints that are strings."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import TYPE_CHECKING

import pytest
from pydantic import BaseModel

from tailrace import ConfigError, ToolContext, tool

if TYPE_CHECKING:
    from sqlite3 import Connection

Plain = ToolContext[dict]
type Aliased = ToolContext[Connection]


class Order(BaseModel):
    id: str


def arguments_of(function):
    return list(tool(function).spec.parameters["properties"])


def test_only_the_arguments_types_must_exist_at_run_time():
    def find(c: ToolContext[Connection], order: Order) -> Connection: ...

    assert tool(find).parse_arguments('{"order": {"id": "A"}}') == {"order": Order(id="A")}


def test_the_context_is_known_by_its_type():
    def plain(c: Plain, a: int): ...
    def aliased(ctx: Aliased, a: int): ...
    def not_it(ctx: str, a: int): ...

    assert arguments_of(plain) == arguments_of(aliased) == ["a"]
    assert arguments_of(not_it) == ["ctx", "a"]


def test_types_defined_inside_a_function():
    class Line(BaseModel):
        count: int

    @dataclass
    class Place:
        city: str

    def make():
        @tool(effect="read")
        def ship(lines: list[Line], to: Place): ...

        return ship

    parsed = make().parse_arguments('{"lines": [{"count": 1}], "to": {"city": "Oslo"}}')
    assert parsed == {"lines": [Line(count=1)], "to": Place("Oslo")}


def test_partials_methods_and_objects_find_their_modules_types():
    class Finder:
        def __call__(self, order: Order): ...

    def find(db: Connection, order: Order): ...

    for function in Finder(), Finder().__call__, functools.partial(find, None):
        assert arguments_of(function) == ["order"]


def test_an_argument_of_a_missing_type_is_named():
    def query(db: Connection): ...

    with pytest.raises(ConfigError, match=r"'db' of query .* not defined at run time.*Connection"):
        tool(query)
