"""Typed input and output."""

import json
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from typing import Annotated, Literal

import pytest
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, computed_field

from tailrace import Agent, InvalidInput, InvalidOutput, RunError
from tailrace_schemas.facts import ModelRequested, RunResult
from tests.kit.probe import Probe


class Invoice(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")
    total: Decimal
    due: date

    @computed_field
    def year(self) -> int:
        return self.due.year


class Aliased(BaseModel):
    order_id: str = Field(alias="orderId")


class ReadAs(BaseModel):
    order_id: str = Field("", validation_alias="orderId")


class WrittenAs(BaseModel):
    order_id: str = Field("", serialization_alias="orderId")


class Refusal(BaseModel):
    kind: Literal["refusal"]


@dataclass
class Point:
    x: int


class Transformed(BaseModel):
    cents: Annotated[int, AfterValidator(lambda dollars: dollars * 100)]
    tags: Annotated[list[str], BeforeValidator(lambda text: text.split(","))]


INVOICE = Invoice(total=Decimal("0.10"), due=date(2030, 1, 2))
VALUES = [
    (Invoice, {"total": "0.10", "due": "2030-01-02"}, INVOICE),
    (Aliased, {"orderId": "A"}, Aliased(orderId="A")),
    (ReadAs, {"orderId": "A"}, ReadAs(orderId="A")),
    (WrittenAs, {"order_id": "A"}, WrittenAs(order_id="A")),
    (list[WrittenAs], [{"order_id": "A"}], [WrittenAs(order_id="A")]),
    (Aliased | Refusal, {"kind": "refusal"}, Refusal(kind="refusal")),
    (Point | None, None, None),
    (dict[str, Point], {"a": {"x": 1}}, {"a": Point(1)}),
    (Literal["yes", "no"], "yes", "yes"),
    (int, 0, 0),
]


@pytest.mark.parametrize(("kind", "written", "value"), VALUES)
async def test_output_is_typed_here_and_for_whoever_reads_the_result(kind, written, value):
    agent, probe = Agent("a", output=kind), Probe(json.dumps(written))
    assert (await probe.run(agent)).output == value
    assert agent.output.parse(probe.facts(RunResult)[0].output) == value


@pytest.mark.parametrize(("kind", "written", "value"), VALUES)
async def test_input_is_an_instance_or_its_json(kind, written, value):
    agent = Agent("a", input=kind)
    for given in written, value:
        probe = Probe()
        await probe.run(agent, given)
        assert agent.input.parse_json(probe.prompt, by_name=True) == value


async def test_a_validator_that_transforms_is_applied_once():
    agent = Agent("a", input=Transformed, output=Transformed)
    written = {"cents": 2, "tags": "a,b"}
    for given in written, Transformed(**written):
        probe = Probe(written)
        output = (await probe.run(agent, given)).output
        assert json.loads(probe.prompt) == output.model_dump() == {"cents": 200, "tags": ["a", "b"]}


async def test_text_is_never_parsed():
    text = '```json\n{"a": 1}\n```'
    probe = Probe(text)
    assert (await probe.run(Agent("a"), text)).output == probe.prompt == text


@pytest.mark.parametrize(
    ("kind", "given", "cause"),
    [
        (Point, {"x": "private"}, "x: Input should be a valid integer"),
        (Point, Refusal(kind="refusal"), "Point"),
        (Point, object(), "cannot be written as JSON"),
        (None, {"x": 1}, "expected text, got dict"),
        (None, b"bytes", "expected text, got bytes"),
        pytest.param(None, "\ud800", "cannot be written as JSON", id="surrogate"),
    ],
)
async def test_bad_input_is_refused_before_anything_is_recorded(kind, given, cause):
    probe = Probe()
    with pytest.raises(InvalidInput, match=cause) as raised:
        await probe.run(Agent("a", input=kind), given)
    assert "private" not in str(raised.value)
    assert probe.events == []


async def test_a_misfit_gets_a_repair_turn_that_names_the_field():
    probe = Probe({"x": "one"}, '```json\n{"x": 1}\n```')
    assert (await probe.run(Agent("a", output=Point))).output == Point(1)
    assert "x: Input should be a valid integer" in probe.request.messages[2].text


@pytest.mark.parametrize("repairs", [0, 2])
async def test_repair_is_bounded(repairs):
    probe = Probe()
    with pytest.raises(InvalidOutput, match="Invalid JSON") as raised:
        await probe.run(Agent("a", output=Point, max_repairs=repairs))
    assert len(probe.facts(ModelRequested)) == repairs + 1
    assert Decimal(raised.value.result.cost_usd) > 0


@pytest.mark.parametrize("side", ["input", "output"])
async def test_a_validator_with_a_bug_fails_the_run_and_is_its_cause(side):
    broken = Annotated[int, AfterValidator(lambda n: n / 0)]
    with pytest.raises(RunError, match="ZeroDivisionError") as raised:
        await Probe("1").run(Agent("a", **{"input": int, side: broken}), 1)
    assert isinstance(raised.value.__cause__, ZeroDivisionError)
