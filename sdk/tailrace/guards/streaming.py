"""The verdict on a piece of a stream: how much of it is settled, and that much redacted.

A stream is cut only at a quiet point: no match is under way there, and nothing just before it was
redacted. So each side gets the findings that it would get in the whole text, and the end of one
side is all that the other needs to be shown.
"""

import asyncio
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import cast

from msgspec import structs

from tailrace.guards.builtin import INLINE_BYTES, Builtin, sized
from tailrace.guards.compiled import Step
from tailrace.guards.escapes import finished, raw_offsets
from tailrace.guards.finders import Subject
from tailrace.guards.redaction import EDGE, Finding, decoded, encoded, fragment_view, shifted
from tailrace.guards.rules import default_horizon
from tailrace.guards.scanner import NEAR
from tailrace.guards.trial import Rules, Trial
from tailrace_schemas.checks import Check, Verdict

_NOTHING_YET = Verdict("allow")
_CLEAN_TAIL = NEAR + 8
"""A marker is another neighbour than what it replaced, and `Check.before` has no markers."""
_MOST_RETREATS = 8
"""From one match under way to the one before it. The cap keeps the work linear."""


class Piece:
    def __init__(self, builtin: Builtin, check: Check, timeout: float, rules: Rules) -> None:
        self._builtin = builtin
        self._check = check
        self._timeout = timeout
        enforced = [step for steps in rules for step in steps if not step.dry_run]
        self._steps = [step for step in enforced if step.action != "allow"]
        self._horizons = [default_horizon(), *(step.finder.horizon for step in self._steps)]
        # What becomes of a finding can depend on the rest: on whether it turns out to be JSON, or
        # on an `allow` rule that matches later. Then only text without findings is settled.
        self._may_redact = not check.is_json and len(self._steps) == len(enforced)
        self._leads = self._readings(encoded(check.before))

    async def verdict(self) -> Verdict:
        if self._check.stage != "output" or None in self._horizons:
            return _NOTHING_YET
        if refusal := self._builtin.oversized(self._check):
            return refusal
        settled = await self._quiet_part(self._check.text)
        if not settled:
            return _NOTHING_YET
        readings = dict.fromkeys(zip(self._leads, self._readings(encoded(settled)), strict=True))
        for lead, text in readings:
            verdict = await self._judged(lead, decoded(text))
            if verdict.action == "allow":
                continue
            if not self._may_redact:
                return _NOTHING_YET
            if verdict.action != "redact":
                return verdict
            if not await self._stays_quiet(settled, verdict.text):
                return _NOTHING_YET
        return structs.replace(verdict, settled=len(settled))

    def _readings(self, text: bytes) -> Sequence[bytes]:
        """As plain text; and for JSON also as scanners, and as users' patterns, are shown it."""
        if not self._check.is_json:
            return (text,)
        view = fragment_view(text)
        return text, view, view.replace(EDGE, b'"')

    async def _quiet_part(self, text: str) -> str:
        inline = min([INLINE_BYTES, *(step.finder.inline_bytes for step in self._steps)])
        if len(text) <= inline:
            return self._up_to_quiet(text)
        return await asyncio.to_thread(self._up_to_quiet, text)

    def _up_to_quiet(self, given: str) -> str:
        text = encoded(given)
        for _ in range(_MOST_RETREATS):
            cut = self._first_open(text)
            if cut == len(text):
                return decoded(text)
            while cut and text[cut] & 0xC0 == 0x80:  # Inside a character.
                cut -= 1
            text = text[:cut]
        return ""

    def _first_open(self, text: bytes) -> int:
        plain, *views = (
            min(horizon(lead + each, len(lead)) for horizon in self._horizons if horizon)
            - len(lead)
            for lead, each in zip(self._leads, self._readings(text), strict=True)
        )
        return min(plain, finished(text), *raw_offsets(text, [min(views)])) if views else plain

    async def _judged(self, lead: bytes, text: str) -> Verdict:
        builtin = self._builtin.after(lead)
        check = Check(self._check.tenant, self._check.agent, "output", text)
        if not self._steps:
            return await sized(builtin.judge, check)
        steps = [_after(lead, step) for step in self._steps]
        return await Trial(builtin, check, self._timeout, reversible=False).verdict([steps])

    async def _stays_quiet(self, settled: str, redacted: str) -> bool:
        """Rules read the text again after its secrets are gone, and after everything is."""
        if not redacted.endswith(settled[-_CLEAN_TAIL:]):
            return False
        check = structs.replace(self._check, text=settled)
        halfway = await sized(self._builtin.after(self._leads[0]).without_secrets, check)
        return all([await self._quiet_part(text) == text for text in {halfway.text, redacted}])


def _after(lead: bytes, step: Step) -> Step:
    def find(it: Subject) -> Iterable[Finding]:
        found = step.finder.find(replace(it, view=lead + it.view, judged=len(lead)))
        # Only users' own guards are awaited, and those have no horizon.
        return shifted(cast(Iterable[Finding], found), len(lead))

    return replace(step, finder=replace(step.finder, find=find))
