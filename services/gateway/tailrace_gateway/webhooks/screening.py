"""A webhook's task waits in Postgres for intake, so its secrets are taken out before that."""

from typing import Any, Final

import msgspec

from tailrace.bus.remote import RemoteGuardrail
from tailrace.door import screen
from tailrace.guards.builtin import Builtin, sized
from tailrace_gateway.gateway import Gateway
from tailrace_gateway.verdicts import Doorkeeper
from tailrace_schemas.checks import Check

_SCREENED: Final = "input", "context"


class Screening:
    def __init__(self, gateway: Gateway) -> None:
        self._builtin = Builtin(gateway.bus.settings.guards)
        self._guardrail = Doorkeeper(RemoteGuardrail(gateway.bus), gateway.pool)

    async def storable(self, tenant: str, task: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
        """The task, and the kinds that were redacted. Raises GuardBlocked or Unavailable.

        A task with no secret needs no guardrail yet. One with a secret is judged there now, since
        a policy may block what intake would no longer find.
        """
        task, agent, found = dict(task), task["agent"], list[str]()
        for stage in _SCREENED:
            is_json = not isinstance(value := task[stage], str)
            text = msgspec.json.encode(value).decode() if is_json else value
            verdict = await sized(self._builtin.judge, Check(tenant, agent, stage, text, is_json))
            if verdict.action != "allow":
                task[stage], verdict = await screen(self._guardrail, tenant, agent, stage, value)
                found += verdict.findings
        return task, found
