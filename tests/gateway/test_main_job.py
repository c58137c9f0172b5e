"""A task goes in and a result comes out of a real `tailrace dev`, with plain clients only."""

from tailrace_schemas.money import to_nanos
from tests.gateway.products import serve_products
from tests.support.fake_openai import FakeOpenAI
from tests.support.fake_provider import call

AGENTS = '''
from pydantic import BaseModel
from tailrace import Agent, tool

class Question(BaseModel):
    text: str

class Answer(BaseModel):
    reply: str

@tool(effect="read")
async def find_order(order_id: str) -> str:
    """Fetch one order."""
    return f"{order_id} has shipped."

support = Agent("support", tools=[find_order], input=Question, output=Answer)
'''


def script(conversation):
    if conversation.turn == 0:
        return call("find_order", order_id="A1")
    return {"reply": conversation.results[0]}


async def test_plain_clients_get_typed_results_and_the_ledger_equals_the_bill(deployment):
    async with FakeOpenAI(script) as fake:
        results, usage = await serve_products(deployment, AGENTS, fake.base_url, "fake")

    assert [result["output"] for result in results] == [{"reply": "A1 has shipped."}] * 4
    assert (fake.bill.calls, fake.rejections) == (8, [])
    assert to_nanos(usage["spent_usd"]) == fake.bill.nanos
