"""The agents that the client's and the commands' tests deploy. Files are their witnesses."""

import asyncio
from datetime import date
from pathlib import Path

from pydantic import BaseModel, Field

from tailrace import Agent, tool
from tailrace.models.scripted import ScriptedModel, call
from tailrace.ports import CallFailed
from tailrace_schemas.errors import ErrorCode
from tests.support.waiting import eventually


class Stay(BaseModel):
    first_night: date = Field(alias="firstNight")
    nights: int


class Note(BaseModel):
    text: str
    urgent: bool = False


@tool(effect="read", trusted=True, timeout=100)
async def wait_for(name: str) -> str:
    """Return once the file exists."""
    gate, reached = Path(name), Path(f"{name}.reached")
    await asyncio.to_thread(reached.touch)
    await eventually(gate.exists, timeout=100)
    return "open"


@tool(effect="write", trusted=True, timeout=1)
def pay(account: str) -> str:
    """Log a payment. The first one to an account named `lost-...` loses its answer."""
    log = Path(f"{account}.paid")
    first = not log.exists()
    with log.open("a") as file:
        file.write("paid\n")
    if first and account.startswith("lost"):
        raise ConnectionError("The line went dead.")
    return "paid " + "." * 20_000 * account.startswith("wordy")


@tool(effect="read")
def repeat(text: str, times: int) -> str:
    return text * times


def using(name, arguments):
    """A model that calls one tool, with arguments made from the prompt, and says the result."""

    def script(request):
        if len(request.messages) == 1:
            return call(name, **arguments(request.messages[0].text))
        return request.messages[-1].content[:200]

    return ScriptedModel(script, max_output_tokens=100)


_overloaded_for = set()


def stumbling(request):
    """Fails once, then answers outside the schema, then gets it right."""
    prompt = request.messages[0].text
    if prompt not in _overloaded_for:
        _overloaded_for.add(prompt)
        raise CallFailed("Overloaded.", code=ErrorCode.MODEL_UNAVAILABLE, maybe_billed=False)
    return {"wrong": 1} if len(request.messages) == 1 else Note(text="right")


parrot = ScriptedModel(lambda request: request.messages[0].text)

echo = Agent("echo", model=parrot)
stay = Agent("stay", model=parrot, input=Stay, output=Stay)
note = Agent("note", model=parrot, input=Note, output=Note)
clumsy = Agent("clumsy", model=ScriptedModel(stumbling), output=Note)
gated = Agent("gated", model=using("wait_for", lambda text: {"name": text}), tools=[wait_for])
payer = Agent("payer", model=using("pay", lambda text: {"account": text}), tools=[pay])
quoter = Agent(
    "quoter", model=using("repeat", lambda text: {"text": text, "times": 1}), tools=[repeat]
)
hoarder = Agent(
    "hoarder",
    model=ScriptedModel(
        [call("repeat", text="word ", times=600_000), "Read."], max_output_tokens=10
    ),
    tools=[repeat],
)
