"""Tasks that tenants publish on NATS. Each is acknowledged once its run or refusal is stored."""

import logging
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial

from msgspec import structs
from nats.aio.msg import Msg

from tailrace.bus import Bus
from tailrace.bus.streams import SECOND
from tailrace.errors import TailraceError, Unavailable
from tailrace.tasks import Spawned
from tailrace_gateway.intake import Intake
from tailrace_schemas import names, subjects
from tailrace_schemas.cloudevent import from_nats, salvage
from tailrace_schemas.errors import ErrorCode, ErrorInfo, Invalid

log = logging.getLogger("tailrace.gateway")


class NatsDoor:
    def __init__(self, bus: Bus, intake: Intake) -> None:
        self._bus = bus
        self._intake = intake
        self._handling = Spawned()

    @asynccontextmanager
    async def open(self) -> AsyncIterator[None]:
        async with AsyncExitStack() as stack:
            stack.push_async_callback(self._handling.finish, grace=2)
            for tenant in self._bus.settings.tenants:
                subject, receive = subjects.intake_delivery(tenant), partial(self._receive, tenant)
                await stack.enter_async_context(
                    self._bus.subscribed(subject, receive, queue=subjects.INTAKE_CONSUMER)
                )
            yield

    async def _receive(self, tenant: str, message: Msg) -> None:
        self._handling.start(self._handle(tenant, message))

    async def _handle(self, tenant: str, message: Msg) -> None:
        try:
            if error := await self._accept(tenant, message):
                await self._refuse(tenant, message, error)
        except Unavailable as away:
            # The task stays in the tenant's own stream, and holds back only that tenant's next.
            delay = b'-NAK {"delay": %d}' % int(away.retry_after * SECOND)
            await self._bus.publish(message.reply, delay)
        else:
            await self._bus.publish(message.reply, b"+ACK")

    async def _accept(self, tenant: str, message: Msg) -> ErrorInfo | None:
        try:
            await self._intake.accept(
                tenant, from_nats(message.headers, message.data), len(message.data)
            )
        except Unavailable:
            raise
        except (Invalid, TailraceError) as refusal:
            return refusal.info
        except Exception:
            log.exception("A task of %s could not be accepted", tenant)
            return ErrorInfo(ErrorCode.INTERNAL, "The gateway failed on this task; see its log.")
        return None

    async def _refuse(self, tenant: str, message: Msg, error: ErrorInfo) -> None:
        task = salvage(message.headers, message.data)
        if error.code is ErrorCode.UNKNOWN_AGENT:
            task = structs.replace(task, agent=names.NO_AGENT)
        stored = message.metadata
        delivery = f"{stored.sequence.stream} {stored.timestamp.isoformat()}"
        await self._intake.refuse(tenant, delivery, task, error)
