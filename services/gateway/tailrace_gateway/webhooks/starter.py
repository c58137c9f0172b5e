"""The leading gateway takes each stored webhook through intake, in the order of their coming."""

import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from datetime import timedelta
from functools import partial

import msgspec

from tailrace.errors import TailraceError, Unavailable
from tailrace.postgres import Connection
from tailrace.recorder import SYSTEM_CLOCK
from tailrace.tasks import background
from tailrace_gateway.audit import outcome_of
from tailrace_gateway.chores import Chore, Chores, Subject, keep_dropping
from tailrace_gateway.erasures import Erased
from tailrace_gateway.gateway import Gateway
from tailrace_gateway.refusals import without_secrets
from tailrace_gateway.webhooks.replies import Replies
from tailrace_gateway.webhooks.sender import Sender
from tailrace_gateway.webhooks.senders import senders_in, source_of
from tailrace_gateway.webhooks.triggers import CHANNEL, Triggers, Waiting
from tailrace_schemas.cloudevent import Incoming
from tailrace_schemas.errors import Invalid
from tailrace_schemas.task import TASK_REQUESTED

log = logging.getLogger("tailrace.gateway")

_ACT = "POST /v1/tasks"
_SWEEP_SECONDS = 3600


class Starter:
    """One term as leader."""

    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self._senders = senders_in(gateway.bus.settings)
        self._triggers = Triggers(gateway.pool)
        self._replies = Replies(gateway)
        self._chores = Chores()

    @asynccontextmanager
    async def starting(self, db: Connection) -> AsyncIterator[None]:
        async with self._chores.announced(db, CHANNEL, self._starting):
            for tenant, sender in await self._triggers.senders_waiting():
                self._chores.see_to(*self._starting(tenant, sender))
            retention = self._gateway.bus.settings.storage.retention
            async with background(keep_dropping(self._drop_older, retention, _SWEEP_SECONDS)):
                yield

    def _starting(self, tenant: str, sender: str) -> tuple[Subject, Chore]:
        return (tenant, sender), partial(self._start_all, tenant, sender)

    async def _start_all(self, tenant: str, name: str) -> None:
        """Unavailable comes out, and the chore is tried again for as long as it takes."""
        sender = self._senders.get(name)
        while trigger := await self._triggers.oldest(tenant, name):
            if sender is None or sender.config.tenant != tenant:
                log.warning("%s is not started: %s is no longer a sender.", trigger.run, name)
                await self._triggers.forget(trigger.run)
            else:
                await self._start(sender, trigger)

    async def _start(self, sender: Sender, trigger: Waiting) -> None:
        gateway, caller, origin = self._gateway, sender.caller(trigger.user), trigger.origin
        details = {"run": trigger.run, "agent": origin.agent}
        try:
            await gateway.identities.confirm(caller)
            task = msgspec.json.decode(trigger.task)
            event = Incoming(origin.task_id, source_of(sender.name), TASK_REQUESTED, task, None)
            await gateway.intake.accept(
                caller, event, len(trigger.task), asked_at=trigger.received_at
            )
        except Unavailable:
            raise
        except Exception as refusal:
            if isinstance(refusal, TailraceError | Invalid):
                details["error"] = without_secrets(refusal.info.message)[:500]
            else:
                log.exception("The task of %s could not be accepted", trigger.run)
            if isinstance(refusal, Erased):
                caller = sender.caller()
            else:
                await self._replies.refusal(caller.tenant, trigger, outcome_of(refusal))
            await gateway.audit.record(caller, _ACT, details, outcome_of(refusal))
            await self._triggers.forget(trigger.run)  # As with any task, it may be sent again.
        else:
            await gateway.audit.record(caller, _ACT, details)
            await self._triggers.settle(trigger.run)

    async def _drop_older(self, age: timedelta) -> None:
        await self._triggers.drop_older(SYSTEM_CLOCK.now() - age)
