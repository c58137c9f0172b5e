"""A ceiling for one child, and what a tool is told of its run's cost."""

from decimal import Decimal

import pytest

from tailrace import Agent, Budget, BudgetExceeded, ConfigError, Program, scatter, step, tool
from tailrace.models.scripted import ScriptedModel

child = Agent("child", model=ScriptedModel(["Done."]))


@tool(effect="read", trusted=True)
def spent(ctx) -> str:
    return ctx.spent_usd


def parent(delegate, given, usd):
    def steps(_):
        yield from step(delegate, given)
        return (yield from step(spent))

    return Program("parent", steps, tools=[delegate, spent], budget=Budget(usd))


@pytest.mark.parametrize("is_scatter", [False, True])
async def test_a_tools_budget_lowers_a_childs_ceiling_and_cannot_raise_it(is_scatter):
    delegate = scatter(child, budget=Budget) if is_scatter else child.as_tool(budget=Budget)

    def run(own, childs):
        return parent(delegate, ["1", childs] if is_scatter else childs, own).run("Go.")

    result = await run("1", "1")
    assert Decimal(result.output) == result.cost_usd > 0
    for own, childs in [("1", "0.001"), ("0.001", "1")]:
        with pytest.raises(BudgetExceeded):
            await run(own, childs)


def test_it_is_a_function():
    with pytest.raises(ConfigError, match="a function of the child's input"):
        child.as_tool(budget=Budget("1"))
