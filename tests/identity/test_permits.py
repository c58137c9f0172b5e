"""What a permit covers within its own tenant, and for how long."""

import time

import msgspec
import pytest
from msgspec.structs import replace

from tailrace.bus import connect_pool, seals
from tailrace.bus.authority import RIGHTS
from tailrace.bus.calls import Caller
from tailrace.bus.journal import JetStreamJournal
from tailrace.bus.pool import PoolBus, permit_in_hand
from tailrace.bus.pull import Puller
from tailrace.bus.remote import CHECK, RESERVE, RemoteKeys
from tailrace.bus.work import Wake
from tailrace.config import runner_of
from tailrace.driver.operations import Record
from tailrace.errors import AccessDenied, InvalidInput, Unavailable
from tailrace.memory import memory_remote as memory
from tailrace.memory import retrieval_remote as retrieval
from tailrace.recorder import SYSTEM_CLOCK
from tailrace_schemas import names, subjects
from tailrace_schemas import remembering_calls as calls
from tailrace_schemas.checks import Check
from tailrace_schemas.identity import RightsQuery
from tailrace_schemas.remembering import Recall, WorkingValue
from tailrace_schemas.retrieval import Search
from tailrace_schemas.retrieval_calls import CollectionKey, Find, Scope
from tailrace_schemas.spending import Hold, Share
from tests.gateway.kit import Gate, echo
from tests.support.waiting import eventually

pytestmark = pytest.mark.settings(pools={"default": {"app": "a"}, "billing": {"app": "b"}})

ANNS = seals.Permit("acme", "run_1", bounds=seals.Bounds("ann", "clerk", "p", "key:1", ("s",)))
OWN = [
    *(Scope("acme", user="ann"), Scope("acme", agent="clerk"), Scope("acme", project="p")),
    *(Scope("acme", "ann", agent="clerk"), Scope("acme", "ann", project="p")),
]
OTHERS = [
    *(Scope("acme", user="bob"), Scope("acme", agent="hr"), Scope("acme", project="q")),
    *(Scope("acme"), Scope("globex", user="ann"), Scope("acme", user="bob", agent="clerk")),
    Scope("acme", "ann", agent="hr"),
]


def covers(method, question, permit=ANNS):
    return method.for_pools(permit, question)


def write(scope, user="ann", agent="clerk"):
    return calls.Write(scope, "id", SYSTEM_CLOCK.now(), user, agent)


def changes(write):
    return {
        memory.REMEMBER: calls.Remember(write, []),
        memory.FORGET: calls.Forget(write, None, only_own=True),
        memory.SET_PROFILE: calls.SetProfile(write, {}),
        memory.SET_WORKING: calls.SetWorking(write, "key", WorkingValue(1, 1)),
    }


@pytest.mark.parametrize("scope", OWN + OTHERS, ids=str)
def test_a_permit_covers_only_its_runs_memory(scope):
    reads = {memory.PROFILE: scope, memory.WORKING: scope}
    reads[memory.RECALL] = calls.Question(scope, Recall("q"), "ann")
    asked = reads | changes(write(scope))
    assert {covers(*each) for each in asked.items()} == {scope in OWN}
    find = Find(CollectionKey(scope, "docs"), Search("q"))
    assert covers(retrieval.SEARCH, find) == (scope == Scope("acme"))
    methods = [*vars(memory).values(), *vars(retrieval).values()]
    open_to_pools = {each for each in methods if getattr(each, "for_pools", None)}
    assert open_to_pools == {*asked, retrieval.SEARCH, memory.LOOK_UP}


def test_in_a_shared_scope_a_run_acts_only_as_its_own_user():
    shared = Scope("acme", agent="clerk")
    for forged in (write(shared, user="bob"), write(shared, user=""), write(shared, agent="hr")):
        assert not any(covers(*each) for each in changes(forged).items())
    for reader in ("bob", None):
        assert not covers(memory.RECALL, calls.Question(shared, Recall("q"), reader))
    assert not covers(memory.FORGET, calls.Forget(write(shared), None))
    nobodys = replace(ANNS, bounds=seals.Bounds(agent="clerk"))
    assert not covers(memory.FORGET, calls.Forget(write(shared, ""), None, True), nobodys)
    assert not covers(memory.PROFILE, Scope("acme"), nobodys)


def test_a_permit_covers_only_its_runs_money_policy_and_caller():
    hold = Hold("run_1.w.1", "acme", "ann", "clerk", "run_1", 1, 0, 9, "w", 1, (Share("s", "1"),))
    others = {"user": "bob", "agent": "hr", "principal": "key:2", "shares": (Share("t", "1"),)}
    for method, question in {
        RESERVE: hold,
        CHECK: Check("acme", "clerk", "input", "Hi."),
        RIGHTS: RightsQuery("acme", "key:1"),
    }.items():
        assert covers(method, question)
        for field in others.keys() & question.__struct_fields__:
            assert not covers(method, replace(question, **{field: others[field]}))
    assert not covers(RESERVE, replace(hold, shares=()))


@pytest.fixture
async def pool(stack):
    await stack.up(echo())
    await stack.register(echo("invoice"), pool="billing")
    async with connect_pool(await stack.settings_of(runner_of("billing")), "billing") as pool:
        yield pool


async def next_wake(pool):
    async with Puller(pool, subjects.work_stream("billing"), "billing").listening() as puller:
        while not (messages := await puller.fetch(1)):
            pass
    return msgspec.json.decode(messages[0].data, type=Wake)


def lapsed(bus, permit):
    return bus.sealer.permit(permit.tenant, permit.run, permit.bounds, time.time() - 1)


async def checked(pool, permit):
    permit_in_hand.set(permit)
    return await Caller(pool, CHECK)(Check("acme", "invoice", "input", "Hi."))


async def renewal(pool, permit):
    async def once_indexed():
        try:
            return [await pool.renewed(permit)]
        except Unavailable:
            return None

    return (await eventually(once_indexed))[0]


async def test_a_permit_lapses_and_is_renewed_only_until_its_run_ends(stack, bus, pool):
    run = await stack.submit("invoice", user="ann", project="p")
    wake = await next_wake(pool)
    permit, old = wake.permit, lapsed(bus, wake.permit)
    assert msgspec.structs.astuple(permit.bounds)[:3] == ("ann", "invoice", "p")
    assert 0 < permit.seconds_left <= seals.PERMIT_SECONDS
    bobs = replace(permit.bounds, user="bob")
    for altered in (replace(permit, bounds=bobs), replace(old, until=permit.until)):
        with pytest.raises(AccessDenied):
            await checked(pool, altered)
        assert await pool.renewed(altered) is None
    with pytest.raises(Unavailable, match="lapsed"):
        await checked(pool, old)
    with pytest.raises(Unavailable):
        await JetStreamJournal(pool).read("acme", run)
    assert await checked(pool, await renewal(pool, old))
    assert await pool.renewed(lapsed(bus, replace(permit, bounds=bobs))) is None

    await stack.ok("POST", f"/v1/runs/{run}/cancel")

    async def is_refused():
        return await pool.renewed(old) is None

    await eventually(is_refused)


async def test_another_users_result_is_hidden_and_what_is_done_stays_done(stack, bus, pool):
    await stack.submit("invoice", user="ann")
    anns = (await next_wake(pool)).permit
    bobs = bus.sealer.permit("acme", anns.run, seals.Bounds("bob"), time.time() + 900)
    keys, person = RemoteKeys(pool), names.person("acme", "ann")
    done = Record("done", anns.run, None, "Paid to Ann.", person=person)
    pending, free = (msgspec.json.encode(Record(state)) for state in ("pending", "free"))

    permit_in_hand.set(anns)
    begun = await keys.swap("acme.k", pending, 0)
    await keys.swap("acme.k", msgspec.json.encode(done), begun)
    for permit, seen in ((anns, done), (bobs, replace(done, content=""))):
        permit_in_hand.set(permit)
        found = await keys.get("acme.k")
        assert msgspec.json.decode(found.value, type=Record) == seen
        assert [await keys.swap("acme.k", free, stale) for stale in (0, begun)] == [None, None]
        for revision in (found.revision, begun + 1):
            with pytest.raises(AccessDenied):
                await keys.swap("acme.k", free, revision)
    with pytest.raises(InvalidInput):
        await keys.swap("acme.other", b"junk", 0)


@pytest.fixture
def renewals(monkeypatch):
    asked, renewed = [], PoolBus.renewed

    async def counted(bus, permit):
        asked.append(permit.until)
        return await renewed(bus, permit)

    monkeypatch.setattr(PoolBus, "renewed", counted)
    return asked


async def test_a_short_run_renews_nothing_and_a_long_one_outlives_its_permit(
    stack, renewals, monkeypatch
):
    gate = Gate()
    await stack.up(echo(), gate.agent())
    await stack.result(await stack.submit("echo"))
    assert renewals == []
    monkeypatch.setattr(seals, "PERMIT_SECONDS", 0.5)
    run = await stack.submit("held")
    await gate.reached()
    await eventually(lambda: renewals and renewals[0] / 1000 < time.time())
    gate.open()
    assert (await stack.result(run))["output"] == "Done."


async def test_wakes_that_lapsed_in_the_queue_are_served_or_dropped(stack, bus, monkeypatch):
    await stack.up(echo(), without=["runner"])
    monkeypatch.setattr(seals, "PERMIT_SECONDS", -1)
    waiting, cancelled = [await stack.submit("echo") for _ in range(2)]

    async def has_queued(count):
        return (await bus.stream_state(subjects.work_stream("default")))["messages"] == count

    await eventually(lambda: has_queued(2))
    await stack.ok("POST", f"/v1/runs/{cancelled}/cancel")
    monkeypatch.undo()
    await stack.start("runner")
    assert (await stack.result(waiting))["output"] == "Hi."
    await eventually(lambda: has_queued(0))
