"""Tasks that tenants publish on NATS. Each is acknowledged once its run or refusal is stored."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from datetime import datetime
from functools import partial
from typing import NoReturn

from nats.aio.msg import Msg

from tailrace.bus import Bus
from tailrace.bus.pull import PULL_SECONDS, Puller, delivery_of
from tailrace.bus.streams import SECOND
from tailrace.errors import TailraceError, Unavailable
from tailrace.tasks import Spawned, background, until_available, until_beat
from tailrace_gateway.capacity import OverRate
from tailrace_gateway.erasures import Erased
from tailrace_gateway.identity import Caller
from tailrace_gateway.intake import Intake
from tailrace_gateway.intake_order import IntakeOrder, session_of
from tailrace_gateway.roster import Roster
from tailrace_gateway.shredder import Shredder, refused_run
from tailrace_gateway.skipping import PassedTasks, intake_retention
from tailrace_gateway.stored import Stored, discard
from tailrace_gateway.tenants import TASKS_IN_HAND, declare_intake_consumer
from tailrace_schemas import subjects
from tailrace_schemas.cloudevent import from_nats, salvage
from tailrace_schemas.errors import ErrorCode, ErrorInfo, Invalid

log = logging.getLogger("tailrace.gateway")

_ACK = b"+ACK"
_LOOK_BACK_SECONDS = 5.0
_LONGEST_DELAY = 30
"""So that a raised rate soon reaches the tasks that are waiting."""
_IDLE_PULLS_A_SECOND = 50
_LONGEST_PULL = 20


def pull_seconds(tenants: int) -> int:
    """The more tenants, the longer each one's pull stands, or renewing them would be the load."""
    beats = -(-tenants // (_IDLE_PULLS_A_SECOND * PULL_SECONDS))
    return min(max(beats, 1) * PULL_SECONDS, _LONGEST_PULL)


@asynccontextmanager
async def nats_doors(
    bus: Bus, roster: Roster, intake: Intake, shredder: Shredder
) -> AsyncIterator[None]:
    handling = Spawned()
    doors: dict[str, _Door] = {}

    def period() -> int:
        return pull_seconds(len(doors))

    async def keep_one_for_each_tenant() -> NoReturn:
        taking: dict[str, asyncio.Task[NoReturn]] = {}
        async with asyncio.TaskGroup() as group:
            while True:
                for tenant in doors.keys() - roster.keys():
                    del doors[tenant]
                    taking.pop(tenant).cancel()
                for tenant in roster.keys() - doors.keys():
                    doors[tenant] = _Door(bus, intake, shredder, tenant, handling, period)
                    taking[tenant] = group.create_task(doors[tenant].keep_taking())
                await roster.records.moves_from(roster.records.revision)

    async def pull_again_after_reconnecting() -> NoReturn:
        """A server that restarts forgets the pulls, and a long one is slow to be missed."""
        seen = bus.nc.stats["reconnects"]
        while True:
            await asyncio.sleep(until_beat(PULL_SECONDS))
            if seen != (seen := bus.nc.stats["reconnects"]):
                for door in doors.values():
                    door.puller.give_up()

    try:
        async with background(keep_one_for_each_tenant(), pull_again_after_reconnecting()):
            yield
    finally:
        await handling.finish(grace=2)


class _Door:
    """One tenant's. A task that must wait stays in its stream, and holds back no other tenant."""

    def __init__(
        self,
        bus: Bus,
        intake: Intake,
        shredder: Shredder,
        tenant: str,
        handling: Spawned,
        period: Callable[[], int],
    ) -> None:
        self._bus = bus
        self._intake = intake
        self._shredder = shredder
        self._tenant = tenant
        self._handling = handling
        self._in_hand: dict[int, asyncio.Task[bool]] = {}
        self._order = IntakeOrder(bus, tenant, self._in_hand)
        self._last_turn = 0.0
        self._stream = subjects.intake_stream(tenant)
        self._is_work_queue = True
        self._period = period
        # Pulled, since a pushed backlog of large tasks makes the server drop the whole connection.
        self.puller = Puller(bus, self._stream, subjects.INTAKE_CONSUMER)

    async def keep_taking(self) -> NoReturn:
        retention = await until_available(partial(intake_retention, self._bus, self._tenant))
        self._is_work_queue = retention == "workqueue"
        async with background(*[] if self._is_work_queue else [self._keep_looking_back()]):
            await self._keep_pulling()
        raise AssertionError

    async def _keep_looking_back(self) -> NoReturn:
        """A task that is only slow, or with another gateway, comes to no harm by a second try."""
        passed = PassedTasks(self._bus, self._tenant)
        while True:
            await asyncio.sleep(_LOOK_BACK_SECONDS)
            with suppress(Unavailable):
                async for task in passed.since_last_look(2 * TASKS_IN_HAND):
                    self._take(task.seq, task)

    async def _keep_pulling(self) -> NoReturn:
        declared_after = None
        async with self.puller.listening() as puller:
            while True:
                try:
                    if declared_after != (reconnects := self._bus.nc.stats["reconnects"]):
                        await declare_intake_consumer(self._bus, self._tenant)
                        declared_after = reconnects
                    for message in await puller.fetch(TASKS_IN_HAND, until_beat(self._period())):
                        self._take(delivery_of(message)[1], message)
                except Unavailable as error:
                    log.debug("%s", error)
                    await asyncio.sleep(0.2)

    def _take(self, sequence: int, message: Msg | Stored) -> None:
        if sequence not in self._in_hand:  # A slow one is delivered again meanwhile.
            self._in_hand[sequence] = self._handling.start(self._handle(sequence, message))

    async def _handle(self, sequence: int, message: Msg | Stored) -> bool:
        answer = _ACK
        try:
            try:
                sent = message.metadata.timestamp if isinstance(message, Msg) else message.time
                if error := await self._accept(sequence, message, sent):
                    run = refused_run(self._tenant, sequence, sent)
                    task = salvage(message.headers, message.data)
                    await self._intake.refuse(self._tenant, run, task, error)
            except Erased:
                await self._shredder.task_at(self._tenant, sequence)
            if not self._is_work_queue:
                await discard(self._bus, self._stream, sequence)
            self._order.done(sequence)
        except Unavailable as away:
            answer = b'-NAK {"delay": %d}' % int(self._delay_after(away) * SECOND)
        finally:
            del self._in_hand[sequence]
        if isinstance(message, Msg):
            await self._bus.publish(message.reply, answer)
        return answer == _ACK

    async def _accept(
        self, sequence: int, message: Msg | Stored, sent: datetime
    ) -> ErrorInfo | None:
        try:
            event = from_nats(message.headers, message.data)
            self._order.note(sequence, session := session_of(event))
            if session is not None:
                await self._order.turn_of(sequence, session)
            caller = Caller.on_nats(self._tenant)
            await self._intake.accept(caller, event, len(message.data), asked_at=sent)
        except (Unavailable, Erased):
            raise
        except (Invalid, TailraceError) as refusal:
            return refusal.info
        except Exception:
            log.exception("A task of %s could not be accepted", self._tenant)
            return ErrorInfo(ErrorCode.INTERNAL, "The gateway failed on this task; see its log.")
        return None

    def _delay_after(self, away: Unavailable) -> float:
        """Tasks above the rate come back one turn apart, not all for each turn."""
        if not isinstance(away, OverRate):
            return away.retry_after
        now = time.monotonic()
        self._last_turn = min(max(now, self._last_turn) + away.retry_after, now + _LONGEST_DELAY)
        return self._last_turn - now
