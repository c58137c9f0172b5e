"""A travel agent whose tools keep a book of all that they do."""

from pydantic import BaseModel

from tailrace import Agent, ToolFailed, tool
from tailrace.models.scripted import ScriptedModel
from tests.support.waiting import eventually


class Booking(BaseModel):
    reference: str


def scripted(name, *turns, **options):
    """After its turns, it answers with the last thing that it was told."""

    async def script(request):
        done = sum(type(message).__name__ == "Reply" for message in request.messages)
        if done >= len(turns):
            last = request.messages[-1]
            return getattr(last, "content", None) or last.text
        turn = turns[done]
        return await turn(request) if callable(turn) else turn

    return Agent(name, model=ScriptedModel(script), **options)


class Travel:
    def __init__(self, keyed=False):
        self.log, self.keys = [], []
        self.before_booking_returns = self.before_cancelling = self._nothing

        @tool(trusted=True, timeout=2, **({"key": lambda what: what} if keyed else {}))
        async def book(ctx, what: str) -> Booking:
            """Book."""
            self.log.append(f"book {what}")
            self.keys.append(ctx.idempotency_key)
            await self.before_booking_returns(what)
            return Booking(reference=what.upper())

        @book.undo(timeout=2)
        async def cancel(ctx, what: str, result: Booking) -> None:
            assert ctx.undone_key in self.keys and ctx.idempotency_key not in self.keys
            await self.before_cancelling(what)
            if what == "nonrefundable":
                raise ToolFailed("No refunds.")
            self.log.append(f"cancel {result.reference}")

        @tool(effect="irreversible", trusted=True)
        async def pay(amount: int) -> str:
            """Pay."""
            self.log.append(f"pay {amount}")
            return "Paid."

        self.book, self.cancel, self.pay = book, cancel, pay

    async def _nothing(self, what):
        pass

    def agent(self, *turns, name="travel", tools=(), **options):
        return scripted(name, *turns, tools=[self.book, self.pay, *tools], **options)


async def pending(stack, count=1, **query):
    async def look():
        approvals = (await stack.ok("GET", "/v1/approvals", **query))["approvals"]
        assert len(approvals) == count, approvals
        return [approvals]

    return (await eventually(look))[0]


def decide(stack, approval, decision="approve", **options):
    headers, who = options.pop("headers", None), options.pop("who", "acme")
    body = {"decision": decision, **options}
    return stack.http("POST", f"/v1/approvals/{approval['id']}", body, who=who, headers=headers)


def statuses(effects):
    return [each["status"] if isinstance(each, dict) else each.status for each in effects]
