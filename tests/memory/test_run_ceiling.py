"""A provider's embeddings, as the run that asks for them counts them."""

import pytest

from tailrace import Agent, Memory
from tailrace.config import Price
from tailrace.memory import Document
from tailrace.models.scripted import ScriptedModel
from tailrace_schemas.money import to_nanos, to_usd

FREE = Price(input="0", output="0")


@pytest.fixture
async def run(stack, notes, provider):
    await notes.add([Document("a", "The car is in the garage.")])
    memory = Memory(scope="user", collections=["notes"], extract=False)
    await stack.start(
        "runner", Agent("a", model=ScriptedModel(["Yes."], price=FREE), memory=memory)
    )

    async def run(text, **task):
        """The result, and what the provider has billed meanwhile."""
        before = provider.nanos
        result = await stack.result(await stack.submit("a", text, user="ann", **task))
        return result, provider.nanos - before

    return run


async def test_a_runs_cost_covers_its_embeddings_and_its_ceiling_stops_them(stack, provider, run):
    result, billed = await run("Where is the car?")
    assert result["status"] == "completed" and 0 < billed <= to_nanos(result["cost_usd"])

    result, billed = await run("Where is the bus?", budget={"usd": to_usd(100)})
    assert (result["error"]["code"], billed) == ("budget_exceeded", 0)

    # Enough for the queries, and not for the episode, whose loss does not fail the run.
    result, billed = await run("Where is the van?", budget={"usd": to_usd(8000)})
    assert result["status"] == "completed" and 0 < billed <= to_nanos(result["cost_usd"]) <= 8000
    assert to_nanos((await stack.ok("GET", "/v1/usage"))["spent_usd"]) == provider.nanos
