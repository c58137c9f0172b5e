import json

import pytest

from tailrace.bus.streams import declare_stream
from tailrace.errors import NotFound, RequestError
from tailrace_ledger.server import running
from tailrace_schemas import names, subjects
from tailrace_schemas.ledger import BudgetKey
from tests.ledger.books import budgets, decide, set_budget
from tests.support.waiting import eventually


async def in_force(ledger):
    return [(each.scope, each.name, each.usd, each.source) for each in await budgets(ledger)]


async def test_the_api_overrides_the_file_until_removed(make_settings, bus, clock, new_run):
    def replica(**acme):
        return running(make_settings(tenants={"acme": acme}), bus, clock)

    everything = {
        "budget": {"usd": 9},
        "user_budget": {"usd": 2, "per": "day"},
        "agent_budgets": {"support": {"usd": 5}},
    }
    async with replica(**everything) as ledger:
        await new_run().spend(ledger, "1")
        status = await set_budget(ledger, "tenant", "1.5")
        assert (status.spent_usd, status.per, status.alerts) == ("1.00", "month", (50, 80, 100))
        async with replica(**everything):
            assert await in_force(ledger) == [
                ("agent", "support", "5.00", "config"),
                ("tenant", "", "1.50", "api"),
                ("user", "", "2.00", "config"),
            ]

    async with replica(budget={"usd": 4}) as ledger:
        assert await in_force(ledger) == [("tenant", "", "1.50", "api")]
        assert await decide(ledger, new_run().hold("3")) == "refused"
        await ledger.remove_budget(BudgetKey("acme", "tenant"))
        assert await in_force(ledger) == [("tenant", "", "4.00", "config")]
        assert await decide(ledger, new_run().hold("3.01")) == "refused"
        assert await decide(ledger, new_run().hold("3")) == "granted"
        with pytest.raises(NotFound, match=r"tailrace\.toml"):
            await ledger.remove_budget(BudgetKey("acme", "tenant"))
        assert (await ledger.verify()).mismatches == []


async def test_a_budget_that_could_bind_nothing_is_refused(ledger):
    for mistake, cause in [
        ({"scope": "tenant", "name": "acme"}, "no `name`"),
        ({"scope": "agent"}, "agent's name"),
        ({"scope": "run", "name": "r1"}, "run's id"),
        ({"scope": "run", "name": names.run_id("a"), "per": "day"}, "no `per`"),
        ({"scope": "user", "name": "a\0"}, "control characters"),
        ({"scope": "user", "name": "a" * 257}, "256"),
    ]:
        with pytest.raises(RequestError, match=cause):
            await set_budget(ledger, usd="1", **mistake)
    assert await budgets(ledger, None) == []


async def open_outbox(bus, tenant="acme"):
    await declare_stream(bus, subjects.results_stream(tenant), [subjects.outbox(tenant, ">")])


async def stored_alerts(bus, tenant="acme"):
    stream = subjects.results_stream(tenant)
    count = (await bus.stream_state(stream))["messages"]
    return [json.loads((await bus.stored(stream, seq=n + 1)).data) for n in range(count)]


async def test_each_threshold_alerts_once_a_period(ledger, bus, new_run, clock):
    async def percents():
        await ledger.publish_alerts()
        return [alert["data"]["percent"] for alert in await stored_alerts(bus)]

    await open_outbox(bus)
    await set_budget(ledger, "user", "10", per="day")
    run = new_run()
    await run.spend(ledger, "4.999999999")
    assert await percents() == []
    await run.spend(ledger, "0.000000001")
    await run.spend(ledger, "1")
    assert await percents() == [50]
    await run.spend(ledger, "4")
    assert await decide(ledger, run.hold("1")) == "refused"
    await set_budget(ledger, "user", "10", per="day")
    assert await percents() == [50, 80, 100]
    clock.advance(days=1)
    await run.spend(ledger, "5")
    assert await percents() == [50, 80, 100, 50]

    first = (await stored_alerts(bus))[0]
    assert (first["type"], first["tenant"]) == ("tailrace.budget.alert.v1", "acme")
    assert first["data"] == {
        "scope": "user",
        "name": "ann",
        "percent": 50,
        "usd": "10.00",
        "per": "day",
        "period_start": "2030-03-15",
        "spent_usd": "5.00",
        "refused": False,
    }


async def test_a_refusal_and_a_lowered_budget_alert_but_a_wait_does_not(ledger, bus, new_run):
    await open_outbox(bus)
    await set_budget(ledger, "tenant", "10")
    run = new_run()
    await run.spend(ledger, "1")
    asked = [await decide(ledger, run.hold(usd)) for usd in ("5", "5", "9.5", "9.5")]
    assert asked == ["granted", "wait", "refused", "refused"]
    await set_budget(ledger, "tenant", "2")

    async def published():
        alerts = [alert["data"] for alert in await stored_alerts(bus)]
        raised = [(each["usd"], each["percent"], each["refused"]) for each in alerts]
        return raised == [("10.00", 100, True), ("2.00", 50, False)]

    await eventually(published)


async def test_an_alert_outlives_a_restart_and_is_stored_once(settings, bus, clock, new_run, db):
    await open_outbox(bus, "globex")
    async with running(settings, bus, clock) as ledger:
        for tenant in ("acme", "globex"):
            await set_budget(ledger, "tenant", "1", tenant=tenant, alerts=(10,))
            await new_run(tenant).spend(ledger, "1")
        await ledger.publish_alerts()
        assert len(await stored_alerts(bus, "globex")) == 1

    await open_outbox(bus)
    unsent = await db.fetchrow("SELECT id, data FROM alerts WHERE data IS NOT NULL")
    async with running(settings, bus, clock) as ledger:
        await ledger.publish_alerts()
        # As if the ledger had died between publishing and noting it.
        await db.execute("UPDATE alerts SET data = $2 WHERE id = $1", *unsent)
        await ledger.publish_alerts()
    assert [alert["tenant"] for alert in await stored_alerts(bus)] == ["acme"]
