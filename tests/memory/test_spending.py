"""A provider's embeddings, as the ledger sees them."""

import asyncio
from datetime import UTC, datetime, timedelta

import pytest

from tailrace.bus.journal import JetStreamJournal
from tailrace.errors import BudgetExceeded, ConfigError, ModelError
from tailrace.memory import Document
from tailrace.postgres import open_schema
from tailrace_ledger.sweeping import sweep
from tailrace_memory.metering import Meter
from tailrace_schemas.money import to_nanos
from tests.support.waiting import eventually

MANY = [Document(f"n{n}", f"Entry code{n}. {'word ' * 20}") for n in range(400)]


async def audited(stack):
    """What acme has spent and holds, in a ledger that passes its own check."""
    assert (await stack.ok("POST", "/v1/ledger/verify", who="operator"))["mismatches"] == []
    usage = await stack.ok("GET", "/v1/usage")
    return to_nanos(usage["spent_usd"]), to_nanos(usage["held_usd"])


async def test_documents_and_queries_are_charged_as_billed(stack, notes, provider):
    await notes.add(MANY[:100])
    await notes.search("entry")

    assert await audited(stack) == (provider.nanos, 0)
    [row] = (await stack.ok("GET", "/v1/usage", by="kind,model"))["rows"]
    assert (row["kind"], row["model"], row["calls"]) == ("embedding", "fake-small", 3)
    assert (await stack.ok("GET", "/v1/runs"))["runs"] == []


@pytest.mark.settings(tenants={"acme": {"budget": {"usd": "0.0013"}}})
async def test_a_budget_stops_an_ingest_which_goes_on_once_it_is_raised(stack, notes, provider):
    with pytest.raises(BudgetExceeded):
        await notes.add(MANY)
    assert 0 < len(provider.texts) < len(MANY) and provider.nanos <= to_nanos("0.0013")
    assert (await notes.search("code399", mode="keyword"))[0].document_id == "n399"

    operator = {"who": "operator", "headers": {"Tailrace-Tenant": "acme"}}
    await stack.ok("PUT", "/v1/budgets", {"scope": "tenant", "usd": "1"}, **operator)
    await notes.add(MANY)
    assert len(provider.texts) == len(MANY)
    assert await audited(stack) == (provider.nanos, 0)


async def test_a_call_of_unknown_cost_is_charged_at_its_bound(stack, notes, provider):
    provider.faults = [429]
    await notes.add(MANY[:1])
    assert await audited(stack) == (provider.nanos, 0)

    provider.faults = ["drop", "short", "no usage"]
    await notes.add(MANY[1:3])
    spent, held = await audited(stack)
    assert (spent > provider.nanos, held) == (True, 0)

    provider.faults = [401]
    with pytest.raises(ModelError, match="HTTP 401"):
        await notes.search("entry")
    assert await audited(stack) == (spent, 0)


async def test_another_model_behind_the_same_name_is_refused(notes, provider):
    await notes.add(MANY[:1])
    provider.dimensions["fake-small"] = 8
    with pytest.raises(ConfigError, match="8 dimensions, but the stored ones have 256"):
        await notes.search("entry")


async def test_a_call_lost_in_a_crash_is_charged_and_its_journal_removed_in_time(
    stack, notes, provider, bus, db
):
    provider.allowed = 0
    await stack.ok(
        "POST",
        "/v1/collections/notes/documents",
        {"documents": [{"id": "a", "text": "Lost."}]},
        wait="false",
    )
    await eventually(lambda: provider.held)
    await stack.stop("memory")
    async with open_schema(bus.settings, "ledger", "tailrace_ledger") as ledger:
        await sweep(ledger, JetStreamJournal(bus), datetime.now(UTC) + timedelta(hours=1))
    _, bound = await audited(stack)
    assert bound >= provider.nanos > 0

    run = await db.fetchval("SELECT run FROM metered_calls")
    async with open_schema(bus.settings, "memory", "tailrace_memory") as pool:
        for journal_is_kept in (True, False):
            await db.execute("UPDATE metered_calls SET due_at = now()")
            await Meter(bus, pool).tidy()
            assert await audited(stack) == (bound, 0)
            assert bool(await JetStreamJournal(bus).read("acme", run)) is journal_is_kept


async def test_nothing_is_sent_while_the_ledger_is_away(stack, notes, provider):
    await notes.add(MANY[:1])
    await stack.stop("ledger")
    searching = asyncio.create_task(notes.search("unpaid"))
    assert await notes.search("entry", mode="keyword")
    assert "unpaid" not in provider.texts

    await stack.start("ledger")
    assert await searching
    assert await audited(stack) == (provider.nanos, 0)
