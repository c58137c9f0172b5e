"""Agents of Pydantic AI and LangGraph, hosted as ours."""

import pydantic_ai
import pytest
from langchain_openai import ChatOpenAI
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import interrupt
from pydantic import BaseModel

from tailrace import Agent, Ask, Budget, BudgetExceeded, ConfigError, RunError, ask_person, tool
from tailrace.portable.langgraph import host_langgraph
from tailrace.portable.lending import Borrower, Failure, call_for, lendable
from tailrace.portable.pydantic_ai import host_pydantic_ai
from tailrace_gateway.mcp_tools import tool_of
from tailrace_schemas.money import to_nanos
from tests.proxy.clients import FAKES, Run
from tests.support.fake_openai import FakeOpenAI
from tests.support.fake_provider import call


class Weather(BaseModel):
    degrees: int


def tolerant(provider):
    class Tolerant(provider):
        """The fakes know only the fields that Tailrace itself sends."""

        def read(self, received):
            for name in ("tool_choice", "include"):
                received.body.pop(name, None)
            return super().read(received)

    return Tolerant


@pytest.mark.parametrize("provider", FAKES)
async def test_a_pydantic_ai_agent_keeps_its_tools_and_type_and_gains_a_budget(provider):
    theirs = pydantic_ai.Agent("test", output_type=Weather, deps_type=int)

    @theirs.tool
    def measure(ctx: pydantic_ai.RunContext[int]) -> int:
        """Read the thermometer."""
        return ctx.deps

    def script(said):
        return call("final_result", degrees=int(said.results[0])) if said.turn else call("measure")

    hosted = host_pydantic_ai("weather", theirs)
    async with tolerant(provider)(script) as fake:
        result = await Run(fake)(hosted, deps=21)
        with pytest.raises(BudgetExceeded):
            await Run(fake)(hosted, deps=21, budget=Budget("0.001"))
    assert (result.output, to_nanos(f"{result.cost_usd:f}")) == (
        Weather(degrees=21),
        fake.bill.nanos,
    )


def graph_of(access):
    model = ChatOpenAI(model="smart", base_url=access.openai_url, api_key=access.token)

    async def answer(state):
        if state["messages"][-1].text == "Ask me.":
            interrupt("May I?")
        return {"messages": [await model.ainvoke(state["messages"])]}

    return StateGraph(MessagesState).add_node(answer).add_edge(START, "answer").compile()


async def test_a_graph_is_billed_and_no_approval_is_skipped():
    hosted = host_langgraph("graph", graph_of, models=["smart"], effect="read")
    async with FakeOpenAI(["Hello."]) as fake:
        result = await Run(fake)(hosted)
        with pytest.raises(RunError, match="failed with RunError"):
            await Run(fake)(hosted, "Ask me.")
        with pytest.raises(RunError, match="untrusted text"):
            await Run(fake)(hosted, untrusted=True)
        with pytest.raises(RunError, match="No model has the alias 'other'"):
            await Run(fake)(host_langgraph("graph", graph_of, models=["other"]))
    assert (result.output, to_nanos(f"{result.cost_usd:f}")) == ("Hello.", fake.bill.nanos)


@pytest.mark.parametrize("given", [Agent("child"), Agent("child").as_tool(), ask_person()])
def test_agents_and_questions_cannot_be_lent(given):
    with pytest.raises(ConfigError, match="only a run"):
        lendable(given)


@pytest.mark.parametrize("rule", [None, lambda: Ask("Sure?"), lambda: Ask("Sure?", by_user=True)])
async def test_a_lent_call_that_needs_a_person_is_denied(rule):
    @tool(effect="irreversible")
    def launch() -> None:
        pytest.fail("It ran.")

    if rule:
        launch.authorize(rule)
    with pytest.raises(Failure, match="needs a person's approval"):
        await call_for(Borrower(user="ann"), lendable(launch), {})


def test_mcp_shows_an_agents_description():
    assert tool_of(Agent("a", description="Knows trains.").spec).description.endswith(
        "Knows trains."
    )
