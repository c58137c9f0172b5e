"""Writes: keys, unknown outcomes and `reconcile`."""

import asyncio

import pytest

from tailrace import Agent, LimitReached, OutcomeUnknown, ToolFailed, ToolRetry, tool
from tailrace.models.scripted import call
from tailrace.recorder import SYSTEM_CLOCK
from tailrace_schemas.facts import ToolStarted
from tests.kit.probe import Probe, for_ever

pytestmark = pytest.mark.usefixtures("virtual_time")

REFUND = call("refund", order="A1")


class Bank:
    """Its `refund` meets each of these mishaps in turn, and then works."""

    def __init__(self, *mishaps, **options):
        self.mishaps = list(mishaps)
        self.tries = []
        self.refund = tool(self._refund, name="refund", trusted=True, **options)

    async def _refund(self, ctx, order: str):
        self.tries.append(ctx)
        await asyncio.sleep(1)
        if self.mishaps:
            mishap = self.mishaps.pop(0)
            if mishap is for_ever:
                await for_ever()
            raise mishap
        return f"receipt {len(self.tries)}"

    @property
    def keys(self):
        return [ctx.idempotency_key for ctx in self.tries]


def by_order(order):
    return order


def statuses(ending):
    return [effect.status for effect in ending.effects]


async def test_the_intent_is_journaled_before_the_write_starts():
    probe = Probe(call("write"))

    @tool
    async def write(ctx):
        (intent,) = probe.facts(ToolStarted)
        return (intent.idempotency_key, intent.deadline) == (ctx.idempotency_key, ctx.deadline)

    assert statuses(await probe.use(write)) == ["done"]
    assert probe.told == ["true"]


async def test_without_a_business_key_each_call_has_its_own_key_and_a_retry_keeps_it():
    bank = Bank(ToolRetry())
    await Probe([REFUND, REFUND], REFUND).use(bank.refund)
    await Probe(REFUND).use(bank.refund)
    assert bank.keys[0] == bank.keys[1]
    assert (len(bank.keys), len(set(bank.keys))) == (5, 4)


@pytest.mark.parametrize("mishap", [OSError("reset"), for_ever], ids=["raises", "times-out"])
async def test_a_broken_write_is_never_repeated_blindly(mishap):
    bank = Bank(mishap)
    earlier = tool(Bank()._refund, name="earlier")
    with pytest.raises(OutcomeUnknown, match="refund may or may not") as raised:
        await Probe([call("earlier", order="A"), REFUND, REFUND]).use(earlier, bank.refund)
    assert statuses(raised.value) == ["done", "unknown"]
    assert bank.keys == [raised.value.effects[1].idempotency_key]


async def test_the_runs_deadline_during_a_write_leaves_it_unknown():
    with pytest.raises(LimitReached) as raised:
        await Probe(REFUND).run(Agent("a", tools=[Bank(for_ever).refund], timeout=5))
    assert statuses(raised.value) == ["unknown"]


async def test_an_idempotent_write_is_repeated_with_its_key():
    bank = Bank(OSError(), for_ever, effect="idempotent")
    assert statuses(await Probe(REFUND).use(bank.refund)) == ["done"]
    assert bank.keys == bank.keys[:1] * 3


async def test_a_later_refusal_does_not_clear_the_doubt_about_an_earlier_try():
    bank = Bank(OSError(), ToolFailed("No."), effect="idempotent")
    with pytest.raises(OutcomeUnknown):
        await Probe(REFUND).use(bank.refund)


async def test_reconcile_is_asked_after_the_deadline_and_its_answer_is_the_result():
    bank = Bank(OSError())

    @bank.refund.reconcile
    async def find(ctx, order):
        (first,) = bank.tries
        assert SYSTEM_CLOCK.now() > first.deadline
        assert ctx.idempotency_key == first.idempotency_key
        return {"found": order}

    probe = Probe(REFUND)
    assert statuses(await probe.use(bank.refund)) == ["done"]
    assert probe.told == ['{"found":"A1"}']


@pytest.mark.parametrize(
    ("mishaps", "told", "effects"),
    [(1, "receipt 2", ["done"]), (9, "The call did not take effect.", [])],
)
async def test_none_from_reconcile_allows_the_remaining_tries(mishaps, told, effects):
    bank = Bank(*[OSError()] * mishaps)

    @bank.refund.reconcile
    async def find(): ...

    probe = Probe(REFUND)
    assert statuses(await probe.use(bank.refund)) == effects
    assert (probe.told, len(set(bank.keys))) == ([told], 1)


async def test_a_reconcile_that_cannot_tell_leaves_the_outcome_unknown():
    bank = Bank(OSError())

    @bank.refund.reconcile
    async def find():
        raise LookupError("The statement is late.")

    with pytest.raises(OutcomeUnknown, match="The statement is late") as raised:
        await Probe(REFUND).use(bank.refund)
    assert isinstance(raised.value.__cause__, LookupError)
    assert len(bank.tries) == 1


@pytest.mark.parametrize("effect", ["idempotent", "write"])
async def test_a_business_operation_happens_once_across_calls_and_runs(tenant, effect):
    bank = Bank(key=by_order, effect=effect)
    probes = [Probe([REFUND, REFUND]) for _ in range(10)]
    results = await asyncio.gather(*(each.use(bank.refund, tenant=tenant) for each in probes))
    assert len(bank.tries) == 1
    assert all(told.endswith("receipt 1") for probe in probes for told in probe.told)
    effects = [effect for result in results for effect in result.effects]
    assert sorted((each.key, each.reused) for each in effects) == [
        ("A1", False),
        *[("A1", True)] * 9,
    ]


async def test_a_business_key_is_scoped_to_its_tenant_and_never_expires(tenant):
    bank = Bank(key=by_order)
    await Probe([REFUND, call("refund", order="A2")]).use(bank.refund, tenant=tenant)
    await Probe(REFUND).use(bank.refund, tenant=f"{tenant}2")
    await asyncio.sleep(40 * 86_400)
    await Probe(REFUND).use(bank.refund, tenant=tenant)
    assert len(bank.keys) == len(set(bank.keys)) == 3


async def test_a_failed_operation_can_be_made_later(tenant):
    bank = Bank(ToolFailed("Closed today."), key=by_order)
    assert statuses(await Probe(REFUND).use(bank.refund, tenant=tenant)) == []
    assert statuses(await Probe(REFUND).use(bank.refund, tenant=tenant)) == ["done"]


async def test_an_unknown_operation_stays_unknown_to_later_runs_until_reconciled(tenant):
    bank = Bank(OSError(), key=by_order)
    for _ in range(2):
        with pytest.raises(OutcomeUnknown):
            await Probe(REFUND).use(bank.refund, tenant=tenant)

    @bank.refund.reconcile
    async def find():
        return "found"

    assert statuses(await Probe(REFUND).use(bank.refund, tenant=tenant)) == ["done"]
    assert len(bank.tries) == 1


async def test_a_stored_result_is_not_shown_to_a_caller_who_may_not_make_the_call(tenant):
    bank = Bank(key=by_order)

    @bank.refund.authorize
    async def owner(ctx):
        return ctx.user == "ada"

    await Probe(REFUND).use(bank.refund, tenant=tenant, user="ada")
    probe = Probe(REFUND)
    await probe.use(bank.refund, tenant=tenant, user="eve")
    assert probe.outcomes == ["denied"]


async def test_a_stored_result_is_shown_only_to_the_user_whose_call_it_was(tenant):
    bank, shown = Bank(key=by_order), []
    for user in ("ann", "bob", None, "ann"):
        probe = Probe(REFUND)
        assert statuses(await probe.use(bank.refund, tenant=tenant, user=user)) == ["done"]
        shown.append("receipt" in probe.seen_by_model + probe.journaled)
    assert (shown, len(bank.tries)) == ([True, False, False, True], 1)


async def test_reconciling_another_users_call_does_not_make_its_result_ones_own(tenant):
    bank = Bank(OSError(), key=by_order)
    with pytest.raises(OutcomeUnknown):
        await Probe(REFUND).use(bank.refund, tenant=tenant, user="ann")
    bank.refund.reconcile(lambda: "Ann's receipt")
    for user in ("bob", "ann"):
        probe = Probe(REFUND)
        assert statuses(await probe.use(bank.refund, tenant=tenant, user=user)) == ["done"]
        assert ("receipt" in probe.told[0]) == (user == "ann")


@pytest.mark.parametrize("key", [lambda: None, lambda: "", lambda: 1 / 0])
async def test_a_call_whose_key_cannot_be_made_does_not_run(key):
    bank, probe = Bank(key=key), Probe(REFUND)
    await probe.use(bank.refund)
    assert (probe.outcomes, bank.tries) == (["failed"], [])
