"""Sparing a run the round trip for a check whose answer the guardrail has just given away.

Where a tenant has no policy, only the built-in guards apply. The guardrail's verdict says so with a
waiver, and while that lasts a short text in which those guards find nothing is allowed here.
Anything else is the guardrail's to judge.
"""

import time
from importlib.metadata import version

from msgspec import structs

from tailrace.config import GuardConfig
from tailrace.guards.builtin import Builtin
from tailrace.ports import Guardrail
from tailrace.telemetry import served
from tailrace_schemas.checks import WAIVER_SECONDS, Check, Verdict


class WaivedGuardrail:
    def __init__(self, remote: Guardrail) -> None:
        self._remote = remote
        self._builtin = Builtin(GuardConfig())  # The waiver has the limit that counts.
        self._release = version("tailrace")
        self._waivers: dict[str, tuple[float, int]] = {}
        """By tenant: until when, and for how many characters."""

    async def check(self, check: Check) -> Verdict:
        # Counted from the question, so that a slow answer cannot stretch it.
        now = time.monotonic()
        until, longest = self._waivers.get(check.tenant, (0.0, 0))
        if now < until and len(check.text) <= longest and _is_routine(check):
            began = time.time_ns()
            if (verdict := self._builtin.judge(check)).action == "allow":
                served.answered_here("runner", began, check, verdict)
                return verdict
        verdict = await self._remote.check(structs.replace(check, release=self._release))
        if verdict.waiver:
            self._waivers[check.tenant] = now + WAIVER_SECONDS, verdict.waiver
        return verdict


def _is_routine(check: Check) -> bool:
    """A call that changes anything or sends data out always has the guardrail's own word."""
    if check.stage == "tool_arguments":
        return check.effect == "read" and not check.sends
    return check.stage in ("tool_result", "output") and not (check.partial or check.placeholders)
