"""The pull loop: takes wakes while there are free slots, and hands runs over when it drains."""

import asyncio
import logging
import os
import socket
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass
from datetime import timedelta

import msgspec
from nats.aio.msg import Msg

from tailrace.bus.authority import RemoteAuthority
from tailrace.bus.calls import Caller
from tailrace.bus.control import stop_switches, switch_stopping
from tailrace.bus.journal import JetStreamJournal
from tailrace.bus.pool import PoolBus
from tailrace.bus.pull import PULL_SECONDS, Puller, delivery_of
from tailrace.bus.records import decode_event
from tailrace.bus.remote import RemoteBudget, RemoteGuardrail, RemoteKeys
from tailrace.bus.rooms import HEAR
from tailrace.bus.standing import STANDING
from tailrace.bus.work import Eviction, Wake
from tailrace.driver import Host, Hosted
from tailrace.driver.host import Gates
from tailrace.engine.state import RunState
from tailrace.errors import Unavailable
from tailrace.memory.memory_remote import RemoteMemories
from tailrace.ports import Entry
from tailrace.recorder import SYSTEM_CLOCK, Recorder
from tailrace.tasks import Spawned, background, until_available, until_beat
from tailrace.telemetry.metrics import Labels
from tailrace_runner.claims import Delivery, answer_wake
from tailrace_runner.heartbeat import Heartbeat
from tailrace_runner.paused import PausedRuns
from tailrace_runner.permits import holding
from tailrace_runner.presence import present
from tailrace_runner.proxy_tunnel import ProxyTunnel
from tailrace_runner.steps import SLOTS, StepMetrics
from tailrace_runner.waivers import WaivedGuardrail
from tailrace_schemas import subjects
from tailrace_schemas.events import Event, opened
from tailrace_schemas.facts import RunReleased, TextDelta

log = logging.getLogger("tailrace.runner")

_MOST_PER_PULL = 256
_SHORT_PULL_SECONDS = 0.5
"""A runner that is told to stop first waits for its pull to end. So only one at rest pulls long."""
_PULLS_BEFORE_REST = 8
_DELIVERIES_IF_ABSENT = 5
"""A run with no journal was removed, unless a deposed leader answered. So look again later."""
_ASIDE = timedelta(seconds=1)
"""How long a run that the gateway has asked for is left to it."""
_decode_wake = msgspec.json.Decoder(Wake).decode


@dataclass(slots=True)
class _Lease:
    wake: Wake
    delivery: Delivery
    reply: str
    task: asyncio.Task[None] | None = None
    evicted: bool = False

    def evict(self) -> None:
        assert self.task is not None
        self.evicted = True
        self.task.cancel()


class Runner:
    def __init__(self, bus: PoolBus, agents: Mapping[str, Hosted], gates: Gates) -> None:
        self._bus = bus
        self._pool = bus.pool
        self._agents = agents
        self._config = bus.settings.runner
        self._name = f"{socket.gethostname()}:{os.getpid()}"
        self._journal = JetStreamJournal(bus)
        self._switches = stop_switches(bus)
        self._proxy = ProxyTunnel(bus)
        self._host = Host(
            WaivedGuardrail(RemoteGuardrail(bus)),
            RemoteBudget(bus),
            RemoteKeys(bus),
            can_park=True,
            can_ask=True,
            authority=RemoteAuthority(bus),
            gates=gates,
            tracer=StepMetrics(agents),
            interruption=self._interruption,
            on_text=self._publish_text,
            memory=RemoteMemories(bus, patience=0),
            hear=Caller(bus, HEAR),
            proxy=self._proxy,
            standing=Caller(bus, STANDING),
        )
        self._leases: dict[int, _Lease] = {}
        self._paused = PausedRuns(self._journal, self._config.slots)
        self._asked_for: set[str] = set()
        self._runs = Spawned()
        self._slot_freed = asyncio.Event()
        self._draining = False

    @asynccontextmanager
    async def working(self) -> AsyncIterator[None]:
        puller = Puller(self._bus, subjects.work_stream(self._pool), self._pool)
        async with (
            self._switches.mirroring(),
            self._proxy.open(),
            self._bus.subscribed(subjects.evict(self._pool), self._evict),
            Heartbeat(self._bus.settings, self._held).beating(),
            present(self._bus, self._name, self._agents, lambda: len(self._leases)),
        ):
            try:
                async with puller.listening():
                    async with background(self._pull(puller)):
                        with SLOTS.read_by(self._slots):
                            yield
                    await puller.run_out()
            finally:
                self._draining = True
                log.info("Draining: %d runs finish their step and move on.", len(self._leases))
                for message in puller.leftovers():
                    # Handed over like the rest. nats-server 2.9 would lose a NAK to this runner's
                    # own last pull request, and the run would wait out ack_wait.
                    self._take(message)
                await self._runs.finish(grace=self._config.drain)

    async def _slots(self) -> dict[Labels, float]:
        used = len(self._leases)
        return {(self._pool, "used"): used, (self._pool, "free"): self._config.slots - used}

    def _held(self) -> set[str]:
        return {lease.reply for lease in self._leases.copy().values()}  # Read from another thread.

    def _publish_text(self, event: Event[TextDelta]) -> None:
        subject = subjects.pool_text(self._pool, self._bus.seal(event.tenant, event.run))
        self._runs.start(self._bus.publish(subject, msgspec.json.encode(event)))

    def _interruption(self, state: RunState) -> RunReleased | None:
        # The switch comes first: a tool that is let finish in a drain must still obey it.
        if switch := switch_stopping(self._switches.items, state.tenant, state.agent):
            # The pause keeps the run from bouncing while the gateway has yet to see the switch.
            until = SYSTEM_CLOCK.now() + timedelta(seconds=1)
            return RunReleased("stopped", until, f"The stop switch is on. {switch.reason}".strip())
        if state.run in self._asked_for:
            return RunReleased("handover", SYSTEM_CLOCK.now() + _ASIDE)
        if self._draining:
            return RunReleased("handover", SYSTEM_CLOCK.now())
        return None

    async def _pull(self, puller: Puller) -> None:
        idle_pulls = 0
        while True:
            room = self._config.slots - len(self._leases)
            if room <= 0:
                self._slot_freed.clear()
                await self._slot_freed.wait()
                continue
            idle_pulls = 0 if self._leases else idle_pulls + 1
            period = PULL_SECONDS if idle_pulls > _PULLS_BEFORE_REST else _SHORT_PULL_SECONDS
            try:
                for message in await puller.fetch(min(room, _MOST_PER_PULL), until_beat(period)):
                    self._take(message)
            except Unavailable as error:
                log.info("%s", error)
                await asyncio.sleep(0.2)

    def _take(self, message: Msg) -> None:
        count, sequence, _ = delivery_of(message)
        if lease := self._leases.get(sequence):
            lease.delivery.count, lease.reply = max(count, lease.delivery.count), message.reply
            return
        try:
            wake = _decode_wake(message.data)
        except msgspec.DecodeError as error:
            log.error("Dropping message %d of the work queue: %s", sequence, error)
            self._runs.start(self._bus.publish(message.reply, b"+TERM"))
            return
        delivery = Delivery(wake.ordinal, sequence, count, wake.restored_at)
        lease = _Lease(wake, delivery, message.reply)
        self._leases[sequence] = lease
        lease.task = self._runs.start(self._serve(lease))
        lease.task.add_done_callback(lambda _: self._free(sequence))

    def _free(self, sequence: int) -> None:
        self._asked_for.discard(self._leases.pop(sequence).wake.run)
        self._slot_freed.set()

    async def _serve(self, lease: _Lease) -> None:
        wake = lease.wake
        carried = wake.events if lease.delivery.count == 1 else ()
        recorder: Recorder | None = None

        async def read_run() -> Recorder | None:
            nonlocal carried, recorder
            if carried:
                entry = Entry(wake.position, [opened(decode_event(raw)) for raw in carried])
                carried, recorder = (), Recorder.over(self._journal, [entry])
            else:
                recorder = await self._read(wake)
            return recorder

        try:
            with holding(self._bus, wake.permit, on_ended=lease.evict):
                spent = await answer_wake(
                    self._host, self._agents, self._name, lease.delivery, read_run
                )
        except asyncio.CancelledError:
            await self._bus.publish(lease.reply, b"+ACK" if lease.evicted else b"-NAK")
            raise
        if recorder is not None:
            self._paused.keep(recorder)
        if spent and not (recorder is None and lease.delivery.count < _DELIVERIES_IF_ABSENT):
            # Ack after the append: a crash in between only costs a redelivery.
            await self._bus.publish(lease.reply, b"+ACK")

    async def _read(self, wake: Wake) -> Recorder | None:
        if resumed := await self._paused.resume(wake.tenant, wake.run):
            return resumed
        entries = await until_available(lambda: self._journal.read(wake.tenant, wake.run))
        return Recorder.over(self._journal, entries) if entries else None

    async def _evict(self, message: Msg) -> None:
        eviction = msgspec.json.decode(message.data, type=Eviction)
        for lease in self._leases.values():
            if lease.wake.run == eviction.run and lease.wake.ordinal < eviction.ordinal:
                if eviction.gently:
                    self._asked_for.add(eviction.run)
                else:
                    lease.evict()
