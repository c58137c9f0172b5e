"""Claims whose runs were ended without the chance to give them back."""

from decimal import Decimal

from tailrace import Client
from tests.factory.shop import FIX
from tests.support.fake_provider import Delay, call
from tests.support.servers import TOKENS
from tests.support.waiting import eventually


async def test_the_next_run_frees_the_claim_of_a_failed_or_erased_run_and_no_other(shop, stack):
    models = shop.models
    models.work = [Delay(600, call("shell", command=FIX))]
    await stack.up(shop.factory(at_once=1), **shop.tables)
    await stack.start("memory")  # An erasure reaches it too.

    async with Client(stack.url, TOKENS["acme"]) as client:

        async def at_work(**task):
            before, run = len(models.tasks), await client.submit("factory", {}, **task)
            await eventually(lambda: len(models.tasks) > before, timeout=60)
            return run

        async def why_idle():
            return (await client.run("factory", {"issue": 1})).output["why"]

        # A cancel gives the claim back itself, with what it has cost.
        cancelled = Decimal((await client.cancel(await at_work())).cost_usd)
        assert (shop.board.claims(), shop.board.account(1).spent) == ([], cancelled)
        assert cancelled > 0

        shop.github.label(1)
        run = await at_work()
        assert await why_idle() == f"Run {run} has issue 1."
        [claim] = shop.board.claims()
        copy = await client.run("factory-attempt", claim.model_dump(mode="json"))
        assert (copy.output["ending"], copy.cost_usd) == ("stopped", 0)

        failed = await stack.ok("POST", f"/v1/runs/{run}/fail", {})
        assert "has had its attempt" in await why_idle()
        assert 0 < Decimal(failed["cost_usd"]) == shop.board.account(1).spent - cancelled

        shop.github.label(1)
        run = await at_work(user="ada")
        # A factory elsewhere knows nothing of this run, which is no reason to free its claim.
        assert (await shop.outcome(1)).why == f"Run {run} has issue 1."
        await stack.ok("DELETE", "/v1/users/ada")

        async def is_erased():
            return (await stack.http("GET", f"/v1/runs/{run}")).status == 404

        await eventually(is_erased)
        assert "has had its attempt" in await why_idle()
        assert (shop.board.claims(), shop.board.account(1).spent) == ([], 10)
