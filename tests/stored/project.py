"""The project whose state is kept. Add to it, but change no agent: old runs are resumed on them."""

from pathlib import Path

import pytest

from tailrace import Agent, Memory, ToolContext, Waiting, tool
from tailrace.models.scripted import ScriptedModel, call
from tailrace_schemas.conversation import Reply
from tests.backup.kit import embedding

RELEASES = Path(__file__).with_name("releases")
EXPECTED = "expected.json"


@pytest.fixture
async def settings_overrides(monkeypatch):
    async with embedding(monkeypatch) as memory:
        yield {"memory": memory, "storage": {"retention_days": 36_500}}


@tool(trusted=True, key=lambda hotel: hotel)
def book(ctx: ToolContext[None], hotel: str) -> str:
    """Book a room."""
    return f"Booked {hotel}."


@book.undo
def cancel_booking(hotel: str) -> None:
    pass


@tool(effect="irreversible")
def sign() -> str:
    """Sign the contract."""
    return "Signed."


@tool
def wire() -> str:
    """Wire the money."""
    raise ConnectionError("The line dropped.")


def _agent(name, *turns, **options):
    return Agent(name, model=ScriptedModel(turns), **options)


booker = _agent("booker", call("book", hotel="Lyra"), "Booked.", tools=[book], description="Books.")
AGENTS = [
    booker,
    Agent("chat", model=ScriptedModel(lambda request: f"Message {len(request.messages)}.")),
    _agent("planner", call("booker", input="A room."), "Planned.", tools=[booker]),
    _agent("regretful", call("book", hotel="Vega"), Reply("refused"), tools=[book]),
    _agent("signer", call("sign"), "Signed.", tools=[sign]),
    _agent(
        "nagger", call("sign"), "Signed.", tools=[sign], waiting=Waiting(remind=0.01, escalate=0.02)
    ),
    _agent("wirer", call("wire"), "Wired.", tools=[wire]),
    _agent("diarist", "Noted.", memory=Memory(scope="user", collections=["handbook"])),
]
