"""Events to store, and ways to make the bus lose things."""

import secrets
from datetime import UTC, datetime

from tailrace.errors import Unavailable
from tailrace_schemas.events import OUTPUT_REJECTED, Event
from tailrace_schemas.facts import OutputRejected

LARGE = 'é"' * 700_000
_TIME = datetime(2030, 1, 1, tzinfo=UTC)


def new_run():
    return f"run_{secrets.token_hex(16)}"


def events(run, *texts, tenant="acme", writer="w"):
    return [
        Event(
            id=f"{run}.{ordinal}",
            source="/tests",
            type=OUTPUT_REJECTED,
            time=_TIME,
            tenant=tenant,
            user="",
            run=run,
            agent="agent",
            agentversion="1",
            traceparent="",
            ordinal=ordinal,
            writer=writer,
            claim=0,
            data=OutputRejected(text),
        )
        for ordinal, text in enumerate(texts, 1)
    ]


def lose_answer(monkeypatch, bus, number):
    """The bus's store of this number, from now, is carried out but reported as failed."""
    store, calls = bus.store, 0

    async def losing(*arguments):
        nonlocal calls
        position = await store(*arguments)
        calls += 1
        if calls == number:
            raise Unavailable("The answer was lost.")
        return position

    monkeypatch.setattr(bus, "store", losing)
