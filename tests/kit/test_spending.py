"""The run's ceiling, and tools that cost money."""

from decimal import Decimal

import pytest

from tailrace import Agent, Budget, BudgetExceeded, ToolFailed, tool
from tailrace.models.scripted import call
from tailrace_schemas.facts import RunStarted, ToolFinished
from tests.kit.probe import Probe


@pytest.mark.parametrize(
    ("own", "given", "ceiling"),
    [
        (None, None, "5.00"),
        (Budget(50), None, "50.00"),
        (None, Budget(50), "50.00"),
        (Budget("0.5"), Budget(50), "0.50"),
        (Budget(50), Budget(Decimal("0.5")), "0.50"),
    ],
)
async def test_the_lower_budget_is_the_ceiling(own, given, ceiling):
    probe = Probe()
    await probe.run(Agent("a", budget=own), budget=given)
    assert probe.facts(RunStarted)[0].ceiling_usd == ceiling


@pytest.mark.parametrize("usd", [0, "0.001"])
async def test_a_model_call_that_could_pass_the_ceiling_is_not_sent(usd):
    probe = Probe()
    with pytest.raises(BudgetExceeded, match="ceiling"):
        await probe.run(Agent("a"), budget=Budget(usd))
    assert probe.request is None


@pytest.mark.parametrize("effect", ["read", "write"])
async def test_paid_calls_stop_at_the_default_ceiling(effect):
    made = []

    @tool(effect=effect, cost="2")
    async def search():
        made.append(1)

    with pytest.raises(BudgetExceeded) as raised:
        await Probe([call("search")] * 5).use(search)
    assert len(made) == 2
    assert 4 < Decimal(raised.value.result.cost_usd) <= 5


@pytest.mark.parametrize(
    ("reported", "error", "charged"),
    [
        (None, None, "1.00"),
        ("0.25", None, "0.25"),
        ("0", None, "0.00"),
        (None, ToolFailed("No."), "0"),
        ("0.25", ToolFailed("No."), "0.25"),
        (None, OSError(), "1.00"),
        ("1.50", None, "1.50"),
        ("1.50", OSError(), "1.50"),
    ],
)
async def test_what_a_paid_call_is_charged(reported, error, charged):
    @tool(effect="read", cost=1, charge_as="embedding")
    async def embed(ctx):
        if reported:
            ctx.report_cost(reported)
        if error:
            raise error

    probe = Probe(call("embed"))
    result = await probe.use(embed)
    charge = probe.facts(ToolFinished)[0].charge
    assert (Decimal(charge.usd), charge.kind) == (Decimal(charged), "embedding")
    assert 0 < result.cost_usd - Decimal(charged) < Decimal("0.01")


async def test_a_tool_that_has_passed_its_cost_is_held_at_what_it_reported(caplog):
    @tool(effect="read", cost="0.10")
    async def search(ctx):
        ctx.report_cost("2")

    with pytest.raises(BudgetExceeded, match=r"could cost \$2\.00") as raised:
        await Probe([call("search")] * 5).use(search)
    assert 4 < Decimal(raised.value.result.cost_usd) <= 5
    assert "search reported $2.00, above its cost= of $0.10" in caplog.text
