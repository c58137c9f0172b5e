import asyncio
from contextlib import asynccontextmanager
from itertools import cycle

import pytest

from tailrace import Agent, ConfigError, Tool, ToolContext, second_opinions
from tailrace.config import Settings
from tailrace.testing import ScriptedModel, call, crash_test, crash_test_sync

PEER = ["Yes."]


def payer(effect="write", *, honours_key=False, reconcile=None, tools=(), first=(), **options):
    async def pay(ctx: ToolContext, account: str) -> str:
        if not (honours_key and (ctx.idempotency_key, account) in ctx.deps):
            ctx.deps.append((ctx.idempotency_key, account))
        return "Paid."

    paying = Tool(pay, effect=effect, trusted=True, **options)
    paying.authorize(lambda: True)
    if reconcile:
        paying.reconcile(reconcile)

    @asynccontextmanager
    async def bank():
        yield []

    script = [*first, call("pay", account="a"), call("pay", account="b"), "Done."]
    return Agent("payer", tools=[paying, *tools], model=ScriptedModel(script), lifespan=bank)


def looks(ctx):
    return "Paid." if any(key == ctx.idempotency_key for key, _ in ctx.deps) else None


def payments(bank):
    return [account for _, account in bank]


@pytest.mark.parametrize("effects", [None, payments])
@pytest.mark.parametrize("key", [{}, {"key": lambda account: account}])
async def test_a_write_that_reconciles_is_safe_and_always_completes(effects, key):
    report = await crash_test(payer(reconcile=looks, **key), "Pay.", effects=effects)

    report.assert_safe()
    assert len(report.effects) == 2 and len(report.crashes) >= 12
    assert {crash.ending for crash in report.crashes} == {"completed"}


async def test_without_reconcile_it_is_safe_and_parks():
    report = await crash_test(payer(), "Pay.")
    assert not report.unsafe and len(report.parked) == 4
    assert "after storing tool.started of pay ends as outcome_unknown" in str(report)


@pytest.mark.parametrize("effects", [None, payments])
async def test_a_reconcile_that_always_says_no_repeats_the_write(effects):
    report = await crash_test(payer(reconcile=lambda: None), "Pay.", effects=effects)
    assert len(report.unsafe) == 2
    with pytest.raises(AssertionError, match=r"before storing model\.requested repeats"):
        report.assert_safe()


async def test_a_reconcile_that_always_says_yes_loses_the_write():
    report = await crash_test(payer(reconcile=lambda: "Paid."), "Pay.", effects=payments)
    assert [crash.lost for crash in report.unsafe] == [("a",), ("b",)]


@pytest.mark.parametrize("effect", ["read", "idempotent"])
async def test_a_tool_that_is_not_what_it_declares_is_caught(effect):
    report = await crash_test(payer(effect), "Pay.", effects=payments)
    assert {crash.repeated for crash in report.unsafe} == {("a",), ("b",)}


@pytest.mark.parametrize("waits", [[True, False], [False, True], [False, False, True]])
async def test_no_moment_is_missed_when_the_runs_differ_in_what_they_wait_for(waits):
    """A read that waits, as when its cache is cold, causes appends that another run lacks."""
    turns, caches = cycle(waits), {}

    async def look(ctx: ToolContext) -> str:
        if ctx.run_id not in caches:
            caches[ctx.run_id] = next(turns)
        if caches[ctx.run_id]:
            await asyncio.sleep(0)
        return "Seen."

    for reads in range(2, 6):
        looking = {"tools": [Tool(look, effect="read")], "first": [call("look")] * reads}
        report = await crash_test(payer("idempotent", **looking), "Pay.", effects=payments)
        assert {crash.repeated for crash in report.unsafe} == {("a",), ("b",)}


async def test_the_report_is_the_same_on_a_slow_machine(monkeypatch):
    usual = await crash_test(payer("idempotent"), "Pay.", effects=payments)
    monkeypatch.setattr("tailrace.driver.shift.LINGER_SECONDS", 0)
    assert await crash_test(payer("idempotent"), "Pay.", effects=payments) == usual


async def test_an_idempotent_tool_whose_receiver_honours_the_key_is_safe_in_a_shared_world():
    bank = []
    agent = payer("idempotent", honours_key=True)
    (await crash_test(agent, "Pay.", fresh_deps=lambda: bank, effects=payments)).assert_safe()
    assert len(bank) > 20


async def test_a_business_key_is_not_taken_for_an_earlier_trials_in_a_shared_world():
    bank = []
    agent = payer(honours_key=True, reconcile=looks, key=lambda account: account)
    (await crash_test(agent, "Pay.", fresh_deps=lambda: bank, effects=payments)).assert_safe()
    assert len(bank) > 20


def test_children_are_crashed_too():
    settings = Settings(models={"peer": {"api": "scripted", "model": f"{__name__}:PEER"}})
    asking = {"tools": [second_opinions("peer")], "first": [call("ask_other_models", question="?")]}
    report = crash_test_sync(payer(reconcile=looks, **asking), "Pay.", settings=settings)

    assert {crash.ending for crash in report.crashes} == {"completed"} and not report.unsafe
    assert sum(crash.moment == "after storing run.completed" for crash in report.crashes) == 2


async def test_a_test_that_would_prove_nothing_is_refused():
    with pytest.raises(AssertionError, match="ends as model_rejected"):
        await crash_test(Agent("a", model=ScriptedModel([])), "Hi.")
    with pytest.raises(ConfigError, match="fresh_deps"):
        await crash_test(payer(), "Pay.", deps=[])
