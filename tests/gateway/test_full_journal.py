"""A journal that accepted runs have filled to its limit."""

import asyncio
from contextlib import suppress

import pytest

from tailrace.bus import connect
from tailrace.bus.connection import Refused
from tailrace.bus.journal import JetStreamJournal
from tailrace_gateway import ballast
from tailrace_gateway.strays import Strays
from tailrace_schemas import names, subjects
from tests.gateway.kit import Gate, Inbox
from tests.support.waiting import eventually

pytestmark = pytest.mark.settings(storage={"partitions": 1, "journal_bytes": 1_000_000})
JOURNAL = subjects.journal_stream(0)


def filler(bus):
    return JetStreamJournal(bus).locate("acme", names.run_id("filler"))[1]


async def fill(bus, size, times=1000):
    with suppress(Refused):
        for _ in range(times):
            await bus.store(filler(bus), b'{"previous":0}'.ljust(size))


async def test_runs_can_be_cancelled_when_no_runner_can_append(stack, bus, monkeypatch):
    monkeypatch.setattr(ballast, "_REST_SECONDS", 0.05)
    # The filler belongs to no run, so the gateway would make room by removing it.
    monkeypatch.setattr(Strays, "keep_removing", lambda _: asyncio.Event().wait())
    gate, laid = Gate(), ballast.Ballast(bus, 0)
    await stack.up(gate.agent())
    inbox = await Inbox.on(await stack.nats())
    runs = [await stack.submit("held") for _ in range(3)]
    await gate.reached(3)
    await fill(bus, 250_000, times=3)

    async def has(pieces):
        return await laid.pieces() == pieces

    await eventually(lambda: has(5))
    for run in runs:
        state = await bus.stream_state(JOURNAL)
        await fill(bus, max(1_000_000 - state["bytes"] - 400, 1000), times=1)
        assert (await stack.ok("POST", f"/v1/runs/{run}/cancel"))["status"] == "cancelled"
    assert await laid.pieces() < 5
    assert {event["run"] for event in await inbox.take(3)} == set(runs)
    assert (await bus.stream_state(JOURNAL))["first_seq"] == 1

    await bus.api(f"STREAM.PURGE.{JOURNAL}", {"filter": filler(bus)})
    await eventually(lambda: has(0))


async def test_a_limit_below_what_is_stored_drops_nothing(bus, make_settings, caplog):
    await fill(bus, 250_000, times=3)
    async with connect(make_settings(storage={"journal_bytes": 300_000}), "test"):
        assert (await bus.stream_state(JOURNAL))["messages"] == 3
    assert "keeps its limit" in caplog.text
