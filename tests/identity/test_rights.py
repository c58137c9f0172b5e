"""A run holds no more than its caller, and no longer."""

import pytest

from tailrace import Agent, tool
from tailrace.bus.authority import RIGHTS
from tailrace.models.scripted import ScriptedModel, call
from tests.gateway.kit import Gate, Inbox, publish
from tests.support.stack import task_event
from tests.support.waiting import eventually, impatient

REFUNDS = {"roles": ["product"], "scopes": ["orders:refund"]}


class Shop:
    """Its agent waits at the gate, and then tries one refund."""

    def __init__(self):
        self.gate, self.refunds = Gate(), 0

        @tool(scopes=["orders:refund"])
        async def refund() -> str:
            """Refund."""
            self.refunds += 1
            return "Refunded."

        async def script(request):
            if len(request.messages) > 1:
                return "Done."
            await self.gate.pass_through("model")
            return call("refund")

        self.agent = Agent("clerk", model=ScriptedModel(script), tools=[refund])


@pytest.fixture
async def shop(stack):
    shop = Shop()
    await stack.up(shop.agent)
    return shop


async def accepted(stack, run):
    data = (await stack.events(run))[0]["data"]
    return data["principal"], data["scopes"]


async def test_a_tool_needs_its_scope_from_the_caller(stack, shop, acme):
    shop.gate.open()
    key = await acme.key(**REFUNDS)
    plain = await key.mint("ann")
    run = await plain.submit("clerk")
    await stack.result(run)
    assert shop.refunds == 0
    assert await accepted(stack, run) == (key.made["id"], plain.made["scopes"])

    entitled = await key.mint("ann", scopes=["runs:submit", "orders:refund"])
    await stack.result(await entitled.submit("clerk"))
    assert shop.refunds == 1


async def test_a_task_on_nats_has_the_rights_of_the_tenants_account(stack, shop):
    shop.gate.open()
    client = await stack.nats()
    inbox = await Inbox.on(client)
    await publish(client, task_event("clerk"))
    [result] = await inbox.take(1)
    assert (shop.refunds, await accepted(stack, result["run"])) == (1, ("nats:acme", ["*"]))


async def test_expiry_leaves_a_run_its_rights_and_revocation_does_not(stack, shop, acme, db):
    brief, doomed = await acme.key(**REFUNDS), await acme.key(**REFUNDS)
    tokens = [await key.mint("ann", **REFUNDS) for key in (brief, doomed)]
    runs = [await token.submit("clerk") for token in tokens]
    await shop.gate.reached(2)
    await acme.revoke(doomed)
    expire = "UPDATE keys SET expires_at = now(), revision = revision + 10^12 WHERE id = $1"
    await db.execute(expire, brief.made["id"])
    await eventually(lambda: brief.gets(401))
    shop.gate.open()
    effects = [(await stack.result(run))["effects"] for run in runs]
    assert ([len(made) for made in effects], shop.refunds) == ([1, 0], 1)


async def test_no_write_is_made_while_no_gateway_answers(stack, shop, acme, caplog):
    run = await acme.submit("clerk")
    await shop.gate.reached()
    await stack.stop("gateway")
    with impatient(RIGHTS):
        shop.gate.open()
        await eventually(lambda: "Still waiting: The gateway" in caplog.text)
    assert shop.refunds == 0
    await stack.start("gateway")
    await stack.result(run)
    assert shop.refunds == 1


async def test_a_continuation_has_what_both_callers_hold(stack, shop, acme):
    strong, weak = await acme.key(**REFUNDS), await acme.key(roles=["product"])
    pairs = [(strong, weak), (weak, acme), (acme, strong)]
    runs = [await first.submit("clerk", user="ann") for first, _ in pairs]
    await shop.gate.reached(3)
    for run in runs:
        await acme.ok("POST", f"/v1/runs/{run}/fail")
    shop.gate.open()
    elsewhere = await acme.mint("ann", roles=["product"], agents=["other"])
    assert (await elsewhere.http("POST", f"/v1/runs/{runs[0]}/continue")).status == 403

    effects = []
    for run, (_, second) in zip(runs, pairs, strict=True):
        new = (await second.ok("POST", f"/v1/runs/{run}/continue"))["run_id"]
        effects.append(len((await stack.result(new))["effects"]))
    assert effects == [0, 0, 1]
    assert (await accepted(stack, new))[0] == strong.made["id"]
