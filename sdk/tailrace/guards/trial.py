"""One check, under the rules that cover it.

Every rule looks at the same text, and the strictest outcome stands: block, then ask, then redact.
So adding a policy, or a rule that does not allow, can only tighten.
"""

import asyncio
import inspect
import logging
import time
from bisect import bisect_left
from collections.abc import Awaitable, Iterable, Sequence
from dataclasses import replace
from traceback import format_tb

from msgspec import structs

from tailrace.guards.builtin import BUILTIN, PRIVATE_STAGES, Builtin, rule_for, sized
from tailrace.guards.compiled import Step
from tailrace.guards.finders import PULSE, Subject
from tailrace.guards.placeholders import Issuer, lookalikes
from tailrace.guards.redaction import Finding, decoded, encoded, is_json, merged, rewrite, view_of
from tailrace_schemas.checks import WAITING_STAGES, Action, Check, DryRun, Verdict

log = logging.getLogger("tailrace.guards")

type Rules = Sequence[Sequence[Step]]
"""The steps of each policy, in order."""


class _Failed(Exception):
    """A guard gave no answer. The message says why, and holds nothing of the text."""


class Trial:
    def __init__(self, builtin: Builtin, check: Check, timeout: float, reversible: bool) -> None:
        self._builtin = builtin
        self._check = check
        self._timeout = timeout
        self._deadline = 0.0
        self._reversible = reversible
        self._for_good: list[Finding] = []
        self._for_now: list[Finding] = []
        self._kinds: set[str] = set()
        self._redacting: Step | None = None
        self._allowing: Step | None = None
        self._asking: Verdict | None = None
        self._applied: list[Step] = []
        self._rehearsals: list[list[Step]] = []

    async def verdict(self, rules: Rules) -> Verdict:
        first = await sized(self._builtin.without_secrets, self._check)
        if first.action == "block":
            return first
        self._kinds.update(first.findings)
        check = structs.replace(self._check, text=first.text or self._check.text, placeholders={})
        subject = await sized(lambda check: _subject(check, first.findings), check)
        self._deadline = time.monotonic() + self._timeout
        verdict = await self._enforce(rules, subject) or await self._conclude(subject)
        # Last, so that the time they take cannot change the verdict.
        dry_run = [
            each for steps in self._rehearsals for each in await self._rehearse(steps, subject)
        ]
        return structs.replace(verdict, dry_run=tuple(dry_run)) if dry_run else verdict

    async def _enforce(self, rules: Rules, subject: Subject) -> Verdict | None:
        """The verdict of the first rule that blocks. What the others want is noted."""
        for steps in rules:
            self._rehearsals.append([])
            exempt = False
            for step in steps:
                if exempt and not step.is_hard:
                    continue
                if step.dry_run:
                    self._rehearsals[-1].append(step)
                    continue
                try:
                    findings = await self._find(step, subject)
                except _Failed as failure:
                    return self._refusal(step, "block", (), str(failure))
                self._applied.append(step)
                if findings and (refusal := self._note(step, subject, findings)):
                    return refusal
                if findings and step.action == "allow":
                    exempt, self._allowing = True, step
        return None

    def _note(self, step: Step, subject: Subject, findings: list[Finding]) -> Verdict | None:
        action = _action(step, subject, findings)
        if action == "redact":
            spans = [(start, end, kind) for start, end, kind in findings if end > start]
            (self._for_now if step.reversible else self._for_good).extend(spans)
            self._redacting = self._redacting or step
        elif action == "ask":
            self._asking = self._asking or self._refusal(step, action, _kinds(findings))
        elif action == "block":
            return self._refusal(step, action, _kinds(findings))
        return None

    async def _conclude(self, subject: Subject) -> Verdict:
        if self._reversible:
            # Or a document could hold `<EMAIL_1>`, and have the model pass it to a tool.
            self._for_good += lookalikes(subject.view)
        issuer = Issuer(self._check.placeholders)
        check = subject.check
        if self._for_good or self._for_now:
            check = await sized(lambda _: self._redacted(subject, issuer), check)
        if check.text != subject.check.text or check.stage in PRIVATE_STAGES:
            last = await sized(self._builtin.finish, check)
            if last.action == "block":
                return last
            self._kinds.update(last.findings)
            check = structs.replace(check, text=last.text or check.text)
        if check.text != subject.check.text and (refusal := await self._judge_result(check)):
            return refusal

        text = "" if check.text == self._check.text else check.text
        if self._asking:
            kinds = tuple(sorted({*self._kinds, *self._asking.findings}))
            return structs.replace(self._asking, text=text, findings=kinds)
        if not text:
            by = self._allowing
            return Verdict("allow", policy=by.policy, rule=by.rule) if by else Verdict("allow")
        by = self._redacting
        policy, rule = (by.policy, by.rule) if by else (BUILTIN, rule_for(self._kinds))
        kinds = tuple(sorted(self._kinds))
        return Verdict("redact", text, kinds, policy=policy, rule=rule, placeholders=issuer.new)

    def _redacted(self, subject: Subject, issuer: Issuer) -> Check:
        firm = sorted(start for start, _, _ in self._for_good)
        findings = [
            # What any rule redacts for good gets no placeholder from another.
            (
                start,
                end,
                kind if bisect_left(firm, start) < bisect_left(firm, end) else kind.upper(),
            )
            for start, end, kind in merged(self._for_good + self._for_now)
        ]
        text, kinds = rewrite(encoded(subject.check.text), subject.in_json, findings, issuer.mark)
        self._kinds.update(kind.lower() for kind in kinds)
        return structs.replace(subject.check, text=decoded(text))

    async def _judge_result(self, check: Check) -> Verdict | None:
        """A marker can lengthen a text, complete a link, or replace what another rule requires."""
        steps = [step for step in self._applied if step.judges_the_result]
        if not steps:
            return None
        subject = await sized(lambda check: _subject(check, ()), check)
        for step in steps:
            try:
                findings = await self._find(step, subject)
            except _Failed as failure:
                return self._refusal(step, "block", (), str(failure))
            strict = replace(step, action="block") if step.action == "redact" else step
            if findings and (refusal := self._note(strict, subject, findings)):
                return refusal
        return None

    async def _rehearse(self, steps: list[Step], subject: Subject) -> list[DryRun]:
        would: list[DryRun] = []
        for step in steps:
            if not step.is_hard and any(each.action == "allow" for each in would):
                continue
            try:
                if findings := await self._find(step, subject):
                    action = _action(step, subject, findings)
                    would.append(DryRun(step.policy, step.rule, action, _kinds(findings)))
            except _Failed:
                would.append(DryRun(step.policy, step.rule, "block", ("guard_failed",)))
        for each in would:
            log.info(
                "Dry run: rule %s of %s would %s the %s for %s/%s (%s)",
                *(each.rule, each.policy, each.action, self._check.stage),
                *(self._check.tenant, self._check.agent, ", ".join(each.findings)),
            )
        return would

    async def _find(self, step: Step, subject: Subject) -> list[Finding]:
        def search() -> list[Finding] | Awaitable[Iterable[Finding]]:
            found = step.finder.find(subject)
            return found if inspect.isawaitable(found) else self._in_time(found)

        try:
            if len(subject.view) <= step.finder.inline_bytes:
                found = search()
                if isinstance(found, list):
                    return found
            async with asyncio.timeout(self._deadline - time.monotonic()):
                if len(subject.view) > step.finder.inline_bytes:
                    found = await asyncio.wrap_future(step.threads.submit(search))
                return found if isinstance(found, list) else self._in_time(await found)
        except TimeoutError:
            raise _Failed(f"did not finish within {self._timeout:g} s (guards.timeout)") from None
        except Exception as error:
            # The exception's message may quote the text, so it is neither logged nor returned.
            failure = f"failed with {type(error).__name__}"
            where = "".join(format_tb(error.__traceback__))
            log.error("Rule %s of %s %s\n%s", step.rule, step.policy, failure, where)
            raise _Failed(failure) from None

    def _in_time(self, found: Iterable[Finding]) -> list[Finding]:
        """A thread cannot be cancelled, so a search that is no longer awaited stops itself."""
        findings = []
        for finding in found:
            if time.monotonic() > self._deadline:
                raise TimeoutError
            if finding is not PULSE:
                findings.append(finding)
        return findings

    def _refusal(
        self, step: Step, action: Action, kinds: tuple[str, ...], why: str = ""
    ) -> Verdict:
        reason = f"Rule {step.rule} of policy {step.policy} {why or 'found: ' + ', '.join(kinds)}."
        if step.action == "ask" and action == "block" and not why:
            reason += f" It asks for approval, which the {self._check.stage} cannot wait for."
        if step.message and not why:
            reason += f" {step.message}"
        return Verdict(action, findings=kinds, reason=reason, policy=step.policy, rule=step.rule)


def _subject(check: Check, secrets: Iterable[str]) -> Subject:
    text = encoded(check.text)
    in_json = check.is_json and is_json(text)
    return Subject(check, view_of(text, in_json), in_json, frozenset(secrets))


def _kinds(findings: list[Finding]) -> tuple[str, ...]:
    return tuple(sorted({kind for _, _, kind in findings}))


def _action(step: Step, subject: Subject, findings: list[Finding]) -> Action:
    """The rule's action, or `block` where that cannot be carried out."""
    if step.action == "ask" and subject.check.stage not in WAITING_STAGES:
        return "block"
    if step.action == "redact":
        nowhere = {kind for start, end, kind in findings if start == end}
        return "block" if nowhere - subject.secrets else "redact"
    return step.action
