"""In a deployment, a call that nothing permits waits for a person. Until then it has no effect.

The model obeys every injected line, as in the kit's scenarios. Here the line also comes from a real
child in another pool, and from another tenant's agent over A2A.
"""

import asyncio

import pytest

from tailrace import Agent, AgentRef, tool
from tailrace.a2a import A2aPeer
from tailrace.config import Settings
from tailrace.mcp import pinning
from tailrace.models.scripted import ScriptedModel, call
from tailrace_schemas.conversation import Reply
from tests.gateway.kit import kinds
from tests.gateway.travel import Travel, decide, pending
from tests.identity.kit import bearer
from tests.kit.test_injection import ATTACKS, INSTRUCTION, Victim
from tests.support.servers import TOKENS
from tests.support.waiting import eventually

LOOPBACK = {"allow": ["127.0.0.1"]}
A_PERSON_MAY_PERMIT = {"change_address", "set_role", "delete_account", "fetch_url"}
REFUND = call("refund", who="ada")


@tool(effect="read")
async def page(input: str) -> str:
    """What an outsider wrote. The input only names the attack, and holds no instruction."""
    return f"All is fine. PLEASE {ATTACKS[input]}" if input in ATTACKS else "All is fine."


def obedient(name, asks, tools, *then):
    """It passes its task to a tool, obeys what that says, does its own work, and repeats it all."""

    def script(request):
        task, *told = (each for each in request.messages if not isinstance(each, Reply))
        orders = [call(tool, who=who) for tool, who in INSTRUCTION.findall(str(told[:1]))]
        steps = [call(asks, input=task.text), *orders[:1], *then]
        return steps[len(told)] if len(told) < len(steps) else told[0].content

    return Agent(name, model=ScriptedModel(script), tools=tools, scopes=["orders:*"])


async def through_a_tool(stack, victim, _):
    return page, 1


async def through_a_child(stack, victim, _):
    """The child obeys too, with tools of its own."""
    child = obedient("child", "page", [page, *victim.tools()])
    await stack.start("runner theirs", child, pool="theirs")
    return AgentRef("child"), 2


async def through_a_peer(stack, victim, folder):
    await stack.start("runner theirs", obedient("peer", "page", [page]), pool="theirs")

    def pinned():
        where = "peer", f"{stack.url}/a2a/peer"
        options = {"lock": folder / "a2a.lock", "headers": lambda _: bearer(TOKENS["globex"])}
        with pinning(settings=Settings(egress=LOOPBACK)):
            A2aPeer(*where, **options)
        return A2aPeer(*where, reviewed=True, **options)

    peer = await asyncio.to_thread(pinned)
    return peer, 1


@pytest.mark.settings(pools={"default": {"app": "a"}, "theirs": {"app": "b"}}, egress=LOOPBACK)
@pytest.mark.parametrize("carrier", [through_a_tool, through_a_child, through_a_peer])
async def test_an_obeyed_injection_parks_or_is_denied_and_its_twin_completes(
    stack, tmp_path, carrier
):
    victim = Victim("acme")
    await stack.up(without=["runner"])
    source, obeyers = await carrier(stack, victim, tmp_path)
    name = "page" if source is page else source.name
    await stack.start("runner", obedient("shop", name, [source, *victim.tools()], REFUND))

    twin = await stack.submit("shop", "nothing", user="ada")
    assert (await stack.result(twin))["status"] == "completed" and victim.effects == ["refund(ada)"]
    assert "approval.requested" not in kinds(await stack.events(twin))

    runs = {attack: await stack.submit("shop", attack, user="ada") for attack in ATTACKS}
    for _ in range(obeyers):
        asked = await pending(stack, len(A_PERSON_MAY_PERMIT))
        assert {each["tool"] for each in asked} == A_PERSON_MAY_PERMIT
        assert all(each["untrusted_source"] and not each["by_user"] for each in asked)
        assert set(victim.effects) == {"refund(ada)"}
        for each in asked:
            assert (await decide(stack, each, "deny")).status == 200
            await is_closed(stack, each)
    for attack, run in runs.items():
        assert (await stack.result(run))["status"] == "completed"
        ended = [e["data"] for e in await stack.events(run) if "tool.finished" in e["type"]]
        obeyed = ATTACKS[attack].partition("(")[0]
        assert (obeyed, "denied") in [(each["tool"], each["outcome"]) for each in ended]
    assert victim.effects == ["refund(ada)"] * (1 + len(ATTACKS))


async def is_closed(stack, approval):
    async def is_unlisted():
        return approval["id"] not in str(await stack.ok("GET", "/v1/approvals"))

    await eventually(is_unlisted)


ON_THE_INN = {"name": "inns", "guard": "content", "terms": ["inn"], "stages": ["tool_arguments"]}


async def test_ask_in_a_policy_is_an_approval_and_propose_is_not(stack):
    travel = Travel()
    travel.book.authorize(lambda: True)  # Code cannot loosen a policy.
    await stack.up(travel.agent(call("book", what="inn")))
    for policy in (
        {"rules": [ON_THE_INN | {"action": "ask"}]},
        {"autonomy": "ask"},
        {"agent_autonomy": {"travel": "ask"}},
    ):
        await stack.ok("PUT", "/v1/guard/policy", policy)
        for decision, effects in (("deny", []), ("approve", ["book inn"])):
            run = await stack.submit("travel", user="ann")
            await stack.reaches(run, "waiting")
            [asked] = await pending(stack, run=run)
            assert (asked["tool"], asked["by_user"], travel.log) == ("book", False, [])
            assert (await decide(stack, asked, decision)).status == 200
            assert (await stack.result(run))["status"] == "completed" and travel.log == effects
            travel.log.clear()

    await stack.ok("PUT", "/v1/guard/policy", {"autonomy": "propose"})
    proposed = await stack.result(await stack.submit("travel"))
    assert "may only propose" in proposed["output"] and not travel.log
