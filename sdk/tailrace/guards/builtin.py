"""What holds under every policy: size limits, and the redaction of secrets and personal data."""

from collections.abc import Callable, Set
from typing import TYPE_CHECKING, get_args

from tailrace.guards.redaction import TooDeep, decoded, encoded, is_json
from tailrace.guards.rules import PATTERN_KINDS, default_scanner
from tailrace.guards.scrubbing import MOST_PASSES, Find, NeverClean, find_sensitive, scrub
from tailrace_schemas.checks import Check, Stage, Verdict

if TYPE_CHECKING:
    from tailrace.config import GuardConfig

BUILTIN = "builtin"
PRIVATE_STAGES: frozenset[Stage] = frozenset({"memory_write", "telemetry"})
INLINE_BYTES = 32 << 10
"""Below this, a scan of ordinary text costs less than the hand-over to a thread."""

_ALLOW = Verdict("allow")


async def sized[T](work: Callable[[Check], T], check: Check) -> T:
    """Work on a large text in a thread, so that it stalls nothing else on the event loop."""
    if len(check.text) <= INLINE_BYTES:
        return work(check)
    import asyncio

    return await asyncio.to_thread(work, check)


class Builtin:
    def __init__(self, config: "GuardConfig") -> None:
        self._find_secrets = default_scanner().find
        self._limits: dict[Stage, int] = {
            stage: getattr(config, f"max_{stage}_bytes") for stage in get_args(Stage.__value__)
        }

    def judge(self, check: Check) -> Verdict:
        return self._judged(check, self._find_at(check.stage), self._limits[check.stage])

    def without_secrets(self, check: Check) -> Verdict:
        """As `judge`, but it leaves personal data for a policy's rules to see."""
        return self._judged(check, self._find_secrets, self._limits[check.stage])

    def finish(self, check: Check) -> Verdict:
        """As `judge`, for a text that was within its limit before markers were put in."""
        return self._judged(check, self._find_at(check.stage), None)

    def _find_at(self, stage: Stage) -> Find:
        return find_sensitive if stage in PRIVATE_STAGES else self._find_secrets

    def _judged(self, check: Check, find: Find, limit: int | None) -> Verdict:
        text = encoded(check.text)
        if limit is not None and len(text) > limit:
            key = f"guards.max_{check.stage}_bytes"
            return _too_large(
                check, f"is too large: {len(text)} bytes; the limit is {limit} ({key})"
            )
        try:
            text, kinds = scrub(text, check.is_json and is_json(text), find)
        except TooDeep:
            return _too_large(check, "is JSON that is nested too deeply to be checked")
        except NeverClean:
            reason = _about(check, f"still held secrets after it was redacted {MOST_PASSES} times")
            return Verdict("block", reason=reason, policy=BUILTIN, rule="secrets")
        if not kinds:
            return _ALLOW
        found = tuple(sorted(kinds))
        return Verdict("redact", decoded(text), found, policy=BUILTIN, rule=rule_for(kinds))


def rule_for(kinds: Set[str]) -> str:
    return "personal_data" if kinds <= {*PATTERN_KINDS, "placeholder"} else "secrets"


def _about(check: Check, what: str) -> str:
    return f"the {check.stage.replace('_', ' ')} {what}"


def _too_large(check: Check, what: str) -> Verdict:
    reason = _about(check, what)
    return Verdict("block", reason=reason, code="too_large", policy=BUILTIN, rule="size")
