"""Schedules on a stack, with a clock that the test sets."""

import asyncio
from datetime import UTC, datetime, timedelta

import pytest

from tailrace.client import Client
from tailrace.errors import Unavailable
from tailrace_cli.dev.ports import free_port
from tailrace_gateway.gateway import Gateway
from tailrace_gateway.schedule_firing import DueTime
from tailrace_gateway.schedule_store import FIRINGS_KEPT, ScheduleStore
from tailrace_gateway.scheduler import Scheduler
from tests.gateway.kit import Gate, Inbox, echo, listed
from tests.support.servers import TOKENS
from tests.support.waiting import eventually

HOUR = timedelta(hours=1)
NOON = datetime(2030, 6, 1, 12, tzinfo=UTC)


def utc(text):
    return datetime.fromisoformat(text).replace(tzinfo=UTC)


async def caught_up(schedules, clock, *names):
    async def look():
        for name in names:
            schedule = await schedules.get(name)
            assert all(time > clock.now() for time in schedule.next_times), schedule
        return True

    await eventually(look)


async def history(schedules, name):
    """Oldest first, by hours since noon."""
    firings = (await schedules.get(name)).firings
    return [((each.time - NOON) / HOUR, each.outcome) for each in reversed(firings)]


async def says(schedules, name, words):
    async def look():
        return words in (await schedules.get(name)).reason

    await eventually(look)


@pytest.mark.parametrize(
    ("evening", "nightly", "at"),
    [
        ("2030-03-10 04:50", "30 2 * * *", "2030-03-10T07:00:00Z"),  # 2:30 does not come.
        ("2030-11-03 04:50", "30 1 * * *", "2030-11-03T05:30:00Z"),  # 1:30 comes twice.
    ],
)
async def test_two_gateways_restarts_and_a_change_of_the_clocks_fire_each_time_once(
    stack, clock, schedules, monkeypatch, evening, nightly, at
):
    clock.set(utc(evening))
    await stack.up(echo())
    other = {"gateway": {"port": (port := free_port())}}
    await stack.start("gateway 2", **other)
    results = await Inbox.on(await stack.nats())
    rules = {"timezone": "America/New_York", "overlap": "allow", "missed": "all"}
    await schedules.put("nightly", "echo", "Hi.", cron=nightly, **rules)
    async with Client(f"http://127.0.0.1:{port}", TOKENS["acme"]) as second:
        await second.schedules.put("often", "echo", "Hi.", cron="0,30 * * * *", **rules)
    times = [utc(evening) + timedelta(minutes=10 + 30 * n) for n in range(8)]

    async def reach(n):
        clock.set(times[n])
        await caught_up(schedules, clock, "nightly", "often")

    await reach(0)
    # The leader dies with its tasks accepted, and nothing of that stored.
    with monkeypatch.context() as patch:
        unstored = Gate()
        patch.setattr(ScheduleStore, "record", lambda _, row, __: unstored.pass_through(row))
        clock.set(times[1])
        await unstored.reached()
    await stack.stop("gateway")
    await stack.start("gateway")
    await reach(1)
    await reach(2)
    await stack.stop("gateway")
    await stack.stop("gateway 2")
    clock.set(times[5])  # The clocks change while no gateway is up.
    await stack.start("gateway 2", **other)
    await stack.start("gateway")
    for n in (5, 6, 7):
        await reach(n)

    expected = sorted([f"nightly@{at}", *(f"often@{time:%FT%TZ}" for time in times)])
    assert sorted(run["task_id"] for run in await listed(stack, 9, status="completed")) == expected
    assert sorted(each["data"]["task_id"] for each in await results.take(9)) == expected
    firings = (await schedules.get("often")).firings[::-1]
    assert [(each.time, each.status) for each in firings] == [(t, "completed") for t in times]


async def test_gateways_that_both_believe_they_lead_start_one_run(
    stack, clock, schedules, monkeypatch
):
    gateways, both, begin = [], asyncio.Barrier(2), Gateway.__init__

    def with_both_past_every_check(gateway, *parts):
        begin(gateway, *parts)
        accept = gateway.intake.accept

        async def together(*task, **options):
            await both.wait()
            return await accept(*task, **options)

        gateway.intake.accept = together
        gateways.append(gateway)

    monkeypatch.setattr(Gateway, "__init__", with_both_past_every_check)
    clock.set(NOON - HOUR / 2)
    gate = Gate()
    await stack.up(gate.agent())
    await stack.start("gateway 2", gateway={"port": free_port()})
    made = await schedules.put("hourly", "held", "Hi.", cron="@hourly")
    row = await gateways[1].schedules.store.with_id(made.id)

    clock.set(NOON)
    await DueTime(gateways[1], row, NOON).deal_with()

    await caught_up(schedules, clock, "hourly")
    gate.open()
    await listed(stack, 1, status="completed")
    assert gate.came == ["Hi."] and await history(schedules, "hourly") == [(0, "started")]


async def test_each_rule_for_missed_times(stack, clock, schedules):
    clock.set(NOON - HOUR / 2)
    await stack.up(echo(), without=["runner", "ledger"])
    for rule in ("skip", "latest", "all"):
        await schedules.put(rule, "echo", "Hi.", cron="@hourly", missed=rule, overlap="allow")
        await schedules.put(f"once-{rule}", "echo", "Hi.", at=NOON, missed=rule)
    await schedules.put(
        "lenient", "echo", "Hi.", cron="@hourly", missed="skip", grace=2 * HOUR, overlap="allow"
    )
    await schedules.put("flood", "echo", "Hi.", cron="* * * * *", missed="all", overlap="allow")

    clock.set(NOON + 3.5 * HOUR)
    await caught_up(schedules, clock, *(each.name for each in (await schedules.list()).schedules))

    assert await history(schedules, "skip") == [(0, "missed")]
    assert await history(schedules, "latest") == [(0, "missed"), (3, "started")]
    assert await history(schedules, "all") == [(n, "started") for n in range(4)]
    assert await history(schedules, "lenient") == [(0, "missed"), (2, "started"), (3, "started")]
    assert await history(schedules, "once-skip") == [(0, "missed")]
    assert await history(schedules, "once-latest") == [(0, "started")]
    assert len(await history(schedules, "flood")) == FIRINGS_KEPT
    assert "before 2030-06-01 16:00" in (await schedules.get("skip")).firings[0].reason
    await listed(stack, 1 + 4 + 2 + 2 + 100)


async def test_each_rule_for_overlap(stack, clock, schedules):
    clock.set(NOON - HOUR / 2)
    gate = Gate()
    await stack.up(gate.agent())
    for rule in ("skip", "wait", "cancel", "allow"):
        await schedules.put(rule, "held", rule, cron="@hourly", overlap=rule)
    for hours in range(3):
        clock.set(NOON + hours * HOUR)
        await caught_up(schedules, clock, "skip", "cancel", "allow")
        await gate.reached(4 + 2 * hours)
    await says(schedules, "wait", "Waiting for run_")
    assert gate.came.count("wait") == 1

    gate.open()
    await caught_up(schedules, clock, "wait")

    await listed(stack, 7, status="completed")
    assert await history(schedules, "skip") == [(0, "started"), (1, "skipped"), (2, "skipped")]
    assert await history(schedules, "wait") == [(0, "started"), (1, "missed"), (2, "started")]
    assert await history(schedules, "allow") == [(n, "started") for n in range(3)]
    statuses = [each.status for each in (await schedules.get("cancel")).firings]
    assert statuses == ["completed", "cancelled", "cancelled"]


async def test_a_pause_skips_its_times_and_a_replacement_loses_and_repeats_none(
    stack, clock, schedules, monkeypatch
):
    clock.set(NOON - HOUR / 2)
    await stack.up(echo(), without=["runner", "ledger"])
    rules = {"cron": "@hourly", "missed": "all", "overlap": "allow"}
    made = await schedules.put("hourly", "echo", "Old.", **rules)
    await schedules.put("once", "echo", "Hi.", at=NOON)
    await schedules.put("gone", "echo", "Hi.", at=NOON)
    await schedules.delete("gone")
    for name in ("hourly", "once"):
        assert (await schedules.pause(name)).next_times == []
    clock.set(NOON + 1.5 * HOUR)
    assert (await schedules.put("hourly", "echo", "Old.", **rules)).state == "paused"
    assert (await schedules.resume("hourly")).next_times[0] == NOON + 2 * HOUR
    await schedules.resume("once")
    await caught_up(schedules, clock, "once")
    assert (await schedules.put("once", "echo", "Hi.", at=NOON)).state == "finished"

    async def away(*_, **__):
        raise Unavailable("The journal is away.")

    with monkeypatch.context() as patch:
        patch.setattr("tailrace_gateway.intake.Intake.accept", away)
        clock.set(NOON + 2 * HOUR)
        await says(schedules, "hourly", "The journal is away.")
        replaced = await schedules.put("hourly", "echo", "New.", **rules)
    await caught_up(schedules, clock, "hourly")

    assert replaced.id == made.id and await history(schedules, "hourly") == [(2, "started")]
    [firing] = (await schedules.get("hourly")).firings
    assert (await stack.events(firing.run_id))[0]["data"]["input"] == "New."
    await listed(stack, 2)


async def test_a_refusal_or_a_disabled_tenant_is_noted_and_the_schedule_goes_on(
    stack, clock, schedules, operator
):
    clock.set(NOON - HOUR / 2)
    await stack.up(echo(), without=["runner", "ledger"])
    await schedules.put("hourly", "echo", "Hi.", cron="@hourly")
    await stack.register(echo("other"))
    clock.set(NOON)
    await caught_up(schedules, clock, "hourly")
    assert (await schedules.get("hourly")).firings[0].code == "unknown_agent"

    await stack.register(echo())
    await operator.ok("POST", "/v1/tenants/acme/disable")
    clock.set(NOON + HOUR)
    async with Client(stack.url, operator.token, tenant="acme") as overseer:
        await caught_up(overseer.schedules, clock, "hourly")
    await operator.ok("POST", "/v1/tenants/acme/enable")
    clock.set(NOON + 2 * HOUR)
    await caught_up(schedules, clock, "hourly")

    assert await history(schedules, "hourly") == [(0, "refused"), (1, "skipped"), (2, "started")]


async def test_nothing_is_read_until_it_is_due_and_a_finished_one_expires(
    stack, clock, schedules, monkeypatch
):
    looked_at, attempt = [], Scheduler._attempt

    async def noted(scheduler, key):
        await attempt(scheduler, key)
        looked_at.append(key[1])

    monkeypatch.setattr(Scheduler, "_attempt", noted)
    clock.set(NOON - HOUR / 2)
    await stack.up(echo(), without=["runner", "ledger"])
    await eventually(lambda: looked_at)
    yearly = await schedules.put("yearly", "echo", "Hi.", cron="@yearly")
    await schedules.put("once", "echo", "Hi.", at=NOON)
    clock.set(NOON)
    await caught_up(schedules, clock, "once")

    clock.set(NOON + timedelta(days=stack.settings.storage.retention_days) + HOUR)

    async def only_one_is_left():
        return [each.name for each in (await schedules.list()).schedules] == ["yearly"]

    await eventually(only_one_is_left)
    assert looked_at.count(yearly.id) == 1
