"""What holds under every policy: size limits, and the redaction of secrets and personal data."""

from collections.abc import Callable, Set
from copy import copy
from typing import TYPE_CHECKING, get_args

from tailrace.guards.cards import names_a_card
from tailrace.guards.redaction import TooDeep, decoded, encoded, is_json, shifted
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
        self._find_secrets: Find = default_scanner().find
        self._limits: dict[Stage, int] = {
            stage: getattr(config, f"max_{stage}_bytes") for stage in get_args(Stage.__value__)
        }

    def judge(self, check: Check) -> Verdict:
        return self.oversized(check) or self.finish(check)

    def without_secrets(self, check: Check) -> Verdict:
        """As `judge`, but it leaves personal data for a policy's rules to see."""
        return self.oversized(check) or self._judged(check, self._find_secrets)

    def finish(self, check: Check) -> Verdict:
        """As `judge`, for a text that was within its limit before markers were put in."""
        return self._judged(check, self._find_at(check.stage))

    def oversized(self, check: Check) -> Verdict | None:
        limit = self._limits[check.stage]
        if len(check.text) <= limit // 4 or (size := len(encoded(check.text))) <= limit:
            return None
        key = f"guards.max_{check.stage}_bytes"
        return _too_large(check, f"is too large: {size} bytes; the limit is {limit} ({key})")

    def after(self, lead: bytes) -> "Builtin":
        """The same guards for a text that follows `lead`, which has been judged already."""
        following = copy(self)
        following._find_secrets = lambda text: [
            *shifted(self._find_secrets(lead + text), len(lead))
        ]
        return following

    def _find_at(self, stage: Stage) -> Find:
        return find_sensitive if stage in PRIVATE_STAGES else self._find_secrets

    def _judged(self, check: Check, find: Find) -> Verdict:
        text = encoded(check.text)
        # A number that becomes a string breaks its schema, so in a run its key must call for it.
        numbers = (lambda _: True) if check.stage in PRIVATE_STAGES else names_a_card
        try:
            text, kinds = scrub(text, check.is_json and is_json(text), find, numbers)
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
