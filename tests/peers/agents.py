import asyncio

from pydantic import BaseModel

from tailrace import Agent, Ask, Document, Image, ask_person, tool
from tailrace.models.scripted import ScriptedModel, call
from tailrace_schemas.conversation import Reply, ToolCall, ToolResult, UserMessage


class Line(BaseModel):
    cents: int


class Order(BaseModel):
    lines: list[Line]


def relaying(name, turn, *tools, **options):
    """An agent that takes one turn for each message, and then says what its tool said."""

    def model(asked):
        last = asked.messages[-1]
        if isinstance(last, ToolResult):
            return last.content
        return turn(last.text) if callable(turn) else turn

    return Agent(name, model=ScriptedModel(model), tools=tools, **options)


def _all_said(asked):
    return " ".join(each.text for each in asked.messages if isinstance(each, UserMessage))


ECHO = Agent("echo", model=ScriptedModel(_all_said), description="Says it all again.")
TYPED = Agent(
    "typed", model=ScriptedModel(lambda asked: asked.messages[-1].text), input=Order, output=Order
)


class Claim(BaseModel):
    story: str
    photos: list[Image] = []
    receipt: Document | None = None


def _files_seen(asked):
    last = asked.messages[-1]
    return " ".join([last.text, *(each.media_type for each in last.media)])


VIEWER = Agent("viewer", model=ScriptedModel(_files_seen), input=Claim)
CURIOUS = relaying("curious", call("ask_person", question="Which?"), ask_person())
BOSS = relaying("boss", call("curious", input="Ask."), CURIOUS.as_tool())


def paying(name="payer", *, by_user=True):
    paid = []

    @tool
    def pay(amount: int) -> str:
        paid.append(amount)
        return f"Paid {amount}."

    pay.authorize(lambda amount: Ask("It is money.", by_user=by_user))
    return relaying(name, call("pay", amount=5), pay), paid


def held_up():
    go_on = asyncio.Event()

    @tool(effect="read")
    async def wait() -> str:
        await go_on.wait()
        return "All done now."

    return relaying("slow", call("wait"), wait), go_on


def speaking_between_waits():
    gates = asyncio.Event(), asyncio.Event()

    @tool(effect="read")
    async def wait(gate: int) -> str:
        await gates[gate].wait()
        return "Go on."

    speaking = Reply("tool_calls", "Nearly there.", (ToolCall("last", "wait", '{"gate": 1}'),))
    model = ScriptedModel([call("wait", gate=0), speaking, "All done now."])
    return Agent("slow", model=model, tools=[wait]), gates
