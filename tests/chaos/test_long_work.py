"""Trees of runs wait for people and undo their effects, while their processes are killed."""

import asyncio
import json
import random
from collections import Counter
from contextlib import suppress

from tailrace import Conflict
from tailrace.tasks import background
from tests.chaos.product import step
from tests.chaos.sizes import sized
from tests.chaos.stack import TOGETHER, ending
from tests.support.waiting import eventually

BOOK = "write_reconciled"
ENDINGS = {
    "approved": "completed",
    "rejected": "model_rejected",
    "cancelled": "cancelled",
    "denied": "completed",
    "ignored": "completed",
}
LEGS = "out", "back"


async def send_trip(product, trip):
    """A booking, two children that each book and pay, another booking, and the balance."""

    def leg(name):
        calls = [step(BOOK, f"{name}.seat"), step("pay", f"{name}.fare")]
        return json.dumps({"task": name, "tenant": product.tenant, "calls": calls})

    patience = {"patience": 2} if trip.endswith("ignored") else {}
    await product.submit(
        trip,
        step(BOOK, f"{trip}.hotel"),
        ("planner_each", {"inputs": [leg(f"{trip}.{name}") for name in LEGS]}),
        step(BOOK, f"{trip}.car"),
        step("pay", f"{trip}.balance", **patience),
        agent="planner",
        doomed=trip.endswith("rejected"),
    )


class Approver:
    """Does what each trip's name says, says everything twice, and keeps a record."""

    def __init__(self, client):
        self._client = client
        self.allowed = set()

    async def keep_deciding(self):
        while True:
            page = await self._client.approvals.pending()
            await asyncio.gather(*map(self._decide, page.approvals * 2))
            await asyncio.sleep(0.1)

    async def _decide(self, asked):
        operation, approvals = asked.arguments["operation"], self._client.approvals
        with suppress(Conflict):  # Its tree may have been cancelled since it was listed.
            if operation.endswith("cancelled.back.fare"):
                path = f"/v1/runs/{asked.root}/cancel"
                await self._client.request("POST", path, dict, repeatable=True)
            elif operation.endswith("denied.balance"):
                await approvals.deny(asked.id)
            elif not operation.endswith("ignored.balance"):
                self.allowed.add(operation)
                await approvals.approve(asked.id)


async def kill_and_start(stack, victims):
    for victim in victims:
        (stack.nodes["n1"].process if victim == "nats" else stack.services[victim]).kill()
    if "nats" in victims:
        await asyncio.to_thread(stack.nodes["n1"].start)
    services = [victim for victim in victims if victim != "nats"]
    started = await asyncio.gather(*(stack.serve(*victim) for victim in services))
    stack.services.update(zip(services, started, strict=True))


def require_its_story(trip, changes, result):
    """`changes` are the trip's operations, in the order in which the receiver applied them."""
    fate = trip.partition("-")[2]
    assert ending(result) == ENDINGS[fate], (trip, result["error"])
    booked = [each for each in changes if each.endswith(("hotel", "seat", "car"))]
    undone = [each.removeprefix("undo ") for each in booked if each.startswith("undo ")]
    booked = [each for each in booked if not each.startswith("undo ")]
    if ENDINGS[fate] == "completed":
        assert (len(booked), undone) == (4, []), changes
        assert (f"{trip}.balance" in changes) == (fate == "approved"), changes
    else:
        # The two children run side by side, so their seats have no order between them.
        kinds = [[each.rpartition(".")[2] for each in side] for side in (booked, undone)]
        assert sorted(undone) == sorted(booked) and kinds[1] == kinds[0][::-1], changes
        assert sum(effect["status"] == "undone" for effect in result["effects"]) == len(undone)


@sized("trips, faults", short=(10, 2), full=(150, 15))
async def test_no_fault_passes_an_approval_sticks_a_tree_or_spoils_an_undo(
    stack_with, trips, faults
):
    rng, fates = random.Random(1), list(ENDINGS)
    names = [f"{number}-{fates[number % len(fates)]}" for number in range(trips)]
    victims = [("runner",), *TOGETHER, "nats"]
    async with stack_with(tool_timeout=3, runner={"ack_wait": 2}) as stack:
        stack.services["runner",] = await stack.serve("runner")
        product, receiver, approver = stack.acme, stack.receiver, Approver(stack.acme.client)

        # Everything is killed while the first trips are parked, two approvals each.
        first, later = names[:5], names[5:]
        await asyncio.gather(*(send_trip(product, trip) for trip in first))

        async def are_parked():
            return len((await product.client.approvals.pending()).approvals) == 2 * len(first)

        await eventually(are_parked, timeout=90, interval=0.1)
        await kill_and_start(stack, victims)

        # An undo takes effect, and its runner never hears of it.
        stack.gates.arm(("during", "undo 1-rejected.car"))
        async with background(approver.keep_deciding()):
            await eventually(stack.gates.all_reached, timeout=90)
            stack.services["runner",].kill()
            stack.gates.open()
            stack.services["runner",] = await stack.serve("runner")

            struck = Counter()
            for fault in range(faults):
                batch, before = later[fault::faults], len(receiver.log)
                await asyncio.gather(*(send_trip(product, trip) for trip in batch))
                moment = before + rng.randint(1, 3 * len(batch))
                await eventually(lambda at=moment: len(receiver.log) >= at, timeout=90)
                victim = victims[fault % len(victims)]
                struck[victim if victim == "nats" else victim[-1]] += 1
                await kill_and_start(stack, [victim])
            await stack.all_answered()

        changes = [change.operation for change in receiver.changes()]
        paid = {each for each in changes if each.endswith(("fare", "balance"))}
        await stack.audit(
            f"Parked runs, trees and undo on {stack.servers}",
            faults=f"everything once, a runner in an undo, and {dict(struck)}",
            payments=f"{len(paid)} of {len(approver.allowed)} approved",
            undos=sum(each.startswith("undo ") for each in changes),
        )
        assert paid <= approver.allowed
        assert not (await product.client.approvals.pending()).approvals
        for trip in names:
            own = [each for each in changes if each.removeprefix("undo ").startswith(f"{trip}.")]
            require_its_story(trip, own, product.results[trip])
