"""An agent whose every part can be changed, and a world that notices being touched."""

from typing import Annotated

from pydantic import AfterValidator, BaseModel

from tailrace import Agent, Tool, ToolContext
from tailrace.inprocess import MemoryKeyValue
from tailrace.testing import ScriptedModel, Trace, call


class Resolution(BaseModel):
    reply: str
    refunded: float


SCRIPT = [
    [call("find_order", order_id="A1"), call("find_order", order_id="B2")],
    call("refund", order_id="A1", amount=40),
    {"reply": "Refunded.", "refunded": 40},
]


def anything(value):
    return value


def shop(
    world=None,
    *,
    rule=lambda amount: amount <= 50,
    key=lambda order_id: order_id,
    valid_id=anything,
    without=(),
    extra=(),
    **options,
):
    world = [] if world is None else world

    async def find_order(order_id: Annotated[str, AfterValidator(valid_id)]) -> str:
        """Fetch one order."""
        world.append(f"found {order_id}")
        return "It cost 40."

    async def refund(ctx: ToolContext, order_id: str, amount: float) -> str:
        """Give money back."""
        world.append(f"refunded {order_id}")
        return "Done."

    def model(request):
        world.append("asked")
        return SCRIPT[sum(type(each).__name__ == "Reply" for each in request.messages)]

    tools = [Tool(find_order, effect="read"), Tool(refund, effect="irreversible", key=key)]
    tools[1].authorize(rule)
    defaults = {"instructions": "Be brief.", "output": Resolution, "model": ScriptedModel(model)}
    kept = [each for each in tools if each.name not in without]
    return Agent("shop", tools=[*kept, *extra], **defaults | options)


async def recorded(agent, given="Refund A1.", **options):
    trace = Trace()
    await agent.run(given, tracer=trace, keys=MemoryKeyValue(), **options)
    return trace.recording
