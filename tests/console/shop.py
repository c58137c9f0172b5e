"""A small shop's agents, and one of everything that the console shows."""

import asyncio
from typing import Literal

from pydantic import BaseModel, Field

from tailrace import Agent, Budget, ask_person, tool
from tailrace.models.scripted import ScriptedModel, call
from tailrace_schemas.conversation import ToolResult
from tests.support.deliveries import failed_delivery
from tests.support.waiting import eventually

MARKUP = (
    '"><img src=x id=injected><script>document.title="ran"</script></pre></textarea>'
    "![logo](/from-markdown.png) {{ 7 * 7 }}"
)
OPENING = "The kettle in this order arrived cracked, and the depot's photo confirms it. " * 2
CLOSING = "I have refunded $64.00 to the original card. It should arrive within three days."

SETTINGS = {
    "tenants": {
        "acme": {
            "budget": {"usd": "250"},
            "user_budget": {"usd": "20", "per": "day"},
            "agent_budgets": {"support": {"usd": "120"}},
            "policy": {
                "rules": [
                    {
                        "name": "hide-contacts",
                        "guard": "personal_data",
                        "kinds": ["email"],
                        "action": "redact",
                    },
                    {
                        "name": "no-phones",
                        "guard": "personal_data",
                        "kinds": ["phone"],
                        "action": "block",
                    },
                ]
            },
        }
    },
}

refunded = []


class Valve:
    """While a test holds it, each half of a streamed reply waits for a `step`."""

    def __init__(self):
        self.turns = None

    def hold(self):
        self.turns = asyncio.Semaphore(0)

    def step(self):
        self.turns.release()

    async def passed(self):
        if self.turns is not None:
            await self.turns.acquire()


valve = Valve()


class _Halting:
    def __init__(self, prepared):
        self._prepared = prepared

    def __getattr__(self, name):
        return getattr(self._prepared, name)

    async def send(self, on_text=None):
        completion = await self._prepared.send()
        if on_text is not None and completion.reply.text:
            for half in completion.reply.text.partition(CLOSING)[:2]:
                await valve.passed()
                on_text(half)
        return completion


class HaltingModel(ScriptedModel):
    def prepare(self, request):
        return _Halting(super().prepare(request))


class Ticket(BaseModel):
    order_id: str = Field(max_length=20, description="As on the receipt.")
    complaint: str
    urgency: Literal["normal", "urgent"] = "normal"
    items: int | None = None


@tool(effect="read", trusted=False)
async def look_up_order(order_id: str) -> str:
    """Fetch an order, with the customer's own note."""
    return f"{order_id}: one kettle, $64.00. Note from ada@example.com: it arrived cracked."


@tool(effect="irreversible")
async def refund(order_id: str, dollars: int) -> str:
    """Return money to the card that paid."""
    refunded.append((order_id, dollars))
    return "Refunded."


@tool(effect="write")
async def book_courier(address: str) -> str:
    """Book a collection."""
    raise ConnectionResetError("The courier's server hung up.")


@tool(effect="read", trusted=False)
async def read_page(address: str) -> str:
    """Read a page that an outsider wrote."""
    return MARKUP


@tool(effect="irreversible")
async def publish(text: str) -> str:
    """Publish a text."""
    return text


@book_courier.authorize
def may_book() -> bool:
    return True


def _support(request):
    done = sum(isinstance(message, ToolResult) for message in request.messages)
    turns = call("look_up_order", order_id="A-1001"), call("refund", order_id="A-1001", dollars=64)
    return turns[done] if done < 2 else OPENING + CLOSING


support = Agent(
    "support",
    description="Settles complaints about orders.",
    instructions="You settle complaints. Look the order up before you promise anything.",
    model=HaltingModel(_support),
    input=Ticket,
    tools=[look_up_order, refund],
    budget=Budget(usd="0.50"),
)
greeter = Agent("greeter", model=ScriptedModel(lambda _: "Hello. How can I help?"))
manager = Agent(
    "manager", model=ScriptedModel([call("greeter", input="Greet."), "Done."]), tools=[greeter]
)
dispatcher = Agent(
    "dispatcher",
    model=ScriptedModel([call("book_courier", address="1 Mill Lane"), "It is booked."]),
    tools=[book_courier],
)
curious = Agent(
    "curious",
    model=ScriptedModel(
        [call("ask_person", question="Which colour?", options=["red", "blue"]), "Noted."]
    ),
    tools=[ask_person()],
)
parrot = Agent(
    "parrot",
    instructions=MARKUP.replace("{{ 7 * 7 }}", ""),
    model=ScriptedModel([call("read_page", address=MARKUP), call("publish", text=MARKUP), MARKUP]),
    tools=[read_page, publish],
)
AGENTS = support, greeter, manager, dispatcher, curious, parrot
TICKET = {"order_id": "A-1001", "complaint": "My kettle arrived cracked."}


async def approval_of(stack, run):
    async def pending():
        return (await stack.ok("GET", "/v1/approvals", run=run))["approvals"]

    return (await eventually(pending))[0]["id"]


async def approved(stack, run):
    approval = await approval_of(stack, run)
    await stack.ok("POST", f"/v1/approvals/{approval}", {"decision": "approve"})
    await stack.result(run)
    return approval


async def furnish(stack, user, text):
    """The address of each page, by a name for it. `text` goes wherever a person's text can."""
    ticket = TICKET | {"complaint": text}
    ended = await stack.submit("support", ticket, user=user, session=text[:200])
    decided = await approved(stack, ended)
    waiting = await stack.submit("support", ticket, user=user)
    parent = await stack.submit("manager", text, user=user)
    question = await stack.submit("curious", text, user=user)
    unknown = await stack.submit("dispatcher", text, user=user)
    await stack.reaches(unknown, "outcome_unknown")
    await stack.result(parent)
    wanted = {"title": text[:200], "agents": ["greeter"], "lead": "greeter"}
    room = (await stack.ok("POST", "/v1/rooms", wanted | {"seats": {user: "owner"}}))["id"]
    await stack.ok("POST", f"/v1/rooms/{room}/messages", {"text": text, "user": user})
    task = {"agent": "greeter", "input": text}
    await stack.ok("PUT", "/v1/schedules/new-year", {"task": task, "cron": "0 9 1 1 *"})
    await stack.ok("POST", "/v1/memory", {"memories": [{"kind": "fact", "text": text}]}, agent="a")
    document = {"id": "returns.md", "title": text[:200], "text": f"Returns are free. {text}"}
    await stack.ok("POST", "/v1/collections/policies/documents", {"documents": [document]})
    await failed_delivery(stack, user)
    return {
        "runs": "/runs",
        "run": f"/runs/{ended}",
        "waiting run": f"/runs/{waiting}",
        "parent run": f"/runs/{parent}",
        "event": f"/runs/{ended}/events/1",
        "prompt": f"/runs/{ended}/prompt?step=3",
        "fork": f"/runs/{ended}/fork",
        "case": f"/runs/{ended}/case",
        "approval": f"/inbox/{await approval_of(stack, waiting)}",
        "decided": f"/inbox/{decided}",
        "question": f"/inbox/{await approval_of(stack, question)}",
        "unknown": f"/inbox/{unknown}",
        "spend": "/spend?by=user",
        "agents": "/agents",
        "agent": "/agents/support",
        "rooms": "/rooms",
        "room": f"/rooms/{room}",
        "memories": "/memory?of=agent&name=a",
        "documents": "/memory/documents?in=policies&q=returns",
        "document": "/memory/document?in=policies&id=returns.md&start=0&end=17",
        "erase": "/memory/erase",
        "schedules": "/schedules",
        "schedule": "/schedules/new-year",
        "verdicts": "/verdicts",
        "deliveries": "/deliveries",
    }
