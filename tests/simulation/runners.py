"""The work queue, and the little that a runner process does around `answer_wake`."""

import asyncio
from dataclasses import dataclass
from itertools import count

from tailrace.driver import Host, Hosted
from tailrace_runner.claims import Delivery, answer_wake
from tailrace_schemas.facts import RunReleased
from tests.simulation.agents import instant
from tests.simulation.loop import Process

ACK_WAIT = 5.0
_DRAIN_SECONDS = 2.0


@dataclass(slots=True)
class _Wake:
    run: str
    ordinal: int
    deliveries: int = 0


class Queue:
    """As in JetStream, an ack or a heartbeat for any delivery counts for the whole message."""

    def __init__(self, world):
        self._world = world
        self._sequences = count(1)
        self.unacked = {}

    def publish(self, run, ordinal):
        sequence = next(self._sequences)
        self.unacked[sequence] = _Wake(run, ordinal)
        self._deliver(sequence)

    def ack(self, sequence):
        self.unacked.pop(sequence, None)

    def _deliver(self, sequence):
        world, wake = self._world, self.unacked[sequence]
        if pulling := [runner for runner in world.runners if runner.pulling]:
            wake.deliveries += 1
            runner = world.dice.choice(pulling)
            runner.soon(runner.take, wake.run, Delivery(wake.ordinal, sequence, wake.deliveries))
        if world.dice.fault("heartbeats lost"):  # Two live runners will now race for the run.
            world.loop.outside(world.dice.uniform(0, 0.6), self._expire, sequence, False)
        else:
            world.loop.outside(ACK_WAIT, self._expire, sequence, True)

    def _expire(self, sequence, hears_beats):
        if sequence not in self.unacked:
            return
        world = self._world
        if hears_beats and any(sequence in r.leases and not r.stopped for r in world.runners):
            world.loop.outside(ACK_WAIT, self._expire, sequence, True)
        else:
            world.seen["wake redelivered"] += 1
            self._deliver(sequence)


@dataclass(slots=True)
class _Lease:
    run: str
    delivery: Delivery
    task: asyncio.Task | None = None
    evicted: bool = False


class Runner(Process):
    def __init__(self, world):
        super().__init__(world.loop)
        self.world = world
        self.name = f"runner-{len(world.processes)}"
        self.leases = {}
        self.pulling = True
        self._host = Host(
            *(world.guardrail, world.ledger, world.keys),
            can_park=True,
            can_ask=True,
            interruption=self._handover,
        )
        if world.dice.random() < world.plan.warm:  # Other runs have been here.
            self._host.gates.instant.add(instant)
        hosted = Hosted(
            world.agent, "smart", lambda _: world.provider, self, fallbacks=world.fallbacks
        )
        self._agents = {world.agent.name: hosted}
        world.processes.append(self)
        world.runners.append(self)
        if world.dice.fault("runner without the agent"):
            self._agents = {}
            world.loop.outside(world.dice.uniform(0, 5), self._drain)

    def before_step(self):
        dice = self.world.dice
        if dice.fault("crash"):
            self._die()
        elif dice.fault("freeze"):
            self.stopped = True
            self.loop.outside(dice.a_while(), self.resume)
        elif dice.fault("drain"):
            self._drain()

    async def die_if(self, fatal):
        if fatal:
            self.world.kills += 1
            self._die()
            await asyncio.sleep(0)

    def _die(self):
        self.stopped = True
        self.world.runners.remove(self)
        self._be_replaced()

    def _be_replaced(self):
        if self.pulling:
            self.pulling = False
            self.loop.outside(self.world.dice.uniform(0, 2), Runner, self.world)

    def _drain(self):
        self._be_replaced()
        self.loop.outside(_DRAIN_SECONDS, self.soon, self._give_up)

    def _give_up(self):
        for lease in self.leases.values():
            lease.task.cancel()

    def _handover(self, state):
        return None if self.pulling else RunReleased("handover", self.loop.now())

    def take(self, run, delivery):
        if lease := self.leases.get(delivery.sequence):
            lease.delivery.count = max(lease.delivery.count, delivery.count)
            return
        lease = self.leases[delivery.sequence] = _Lease(run, delivery)
        lease.task = self.spawn(self._serve(lease))
        lease.task.add_done_callback(lambda task: self._free(task, delivery.sequence))

    def _free(self, task, sequence):
        del self.leases[sequence]
        if not task.cancelled() and task.exception():
            self.loop.errors.append(task.exception())

    def evict(self, run, ordinal):
        for lease in self.leases.values():
            if lease.run == run and lease.delivery.ordinal < ordinal:
                lease.evicted = True
                lease.task.cancel()

    async def _serve(self, lease):
        world, recorder = self.world, None
        # A new run's first delivery carries its acceptance, however old that is by now.
        carried = lease.delivery.count == lease.delivery.ordinal == 1

        async def read_run():
            nonlocal carried, recorder
            journal = world.journal
            entries = journal.runs[lease.run][:1] if carried else await journal.read(lease.run)
            carried, recorder = False, world.recorder_over(entries)
            return recorder

        try:
            spent = await answer_wake(self._host, self._agents, self.name, lease.delivery, read_run)
        except asyncio.CancelledError:
            if lease.evicted:
                self._ack(lease)
            raise
        world.audit.replays_to(recorder)
        if spent:
            self._ack(lease)

    def _ack(self, lease):
        dice = self.world.dice
        if not dice.fault("ack lost"):
            delay = dice.a_while() if dice.fault("ack late") else 0.001
            self.loop.outside(delay, self.world.queue.ack, lease.delivery.sequence)
