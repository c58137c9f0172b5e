"""The guardrail that is on by default: size limits, then redaction."""

from typing import TYPE_CHECKING

from tailrace.guards.redaction import TooDeep, is_json, redact_json, redact_text
from tailrace_schemas.checks import Check, Stage, Verdict

if TYPE_CHECKING:
    from tailrace.config import GuardConfig

_ALLOW = Verdict("allow")
_INLINE_CHARACTERS = 32 << 10
"""Below this, a scan of ordinary text costs less than the hand-over to a thread."""
_MOST_PASSES = 8


class DefaultGuardrail:
    """Blocks text that is too large for its stage, and redacts secrets and card numbers."""

    def __init__(self, config: "GuardConfig | None" = None) -> None:
        # Imported here to keep Pydantic and RE2 out of `import tailrace`.
        from tailrace.config import GuardConfig
        from tailrace.guards.rules import default_scanner

        config = config or GuardConfig()
        self._scanner = default_scanner()
        self._limits: dict[Stage, int] = {
            "input": config.max_input_bytes,
            "context": config.max_context_bytes,
            "tool_result": config.max_tool_result_bytes,
            "output": config.max_output_bytes,
        }

    async def check(self, check: Check) -> Verdict:
        """Judge a large text in a thread, so that it stalls nothing else on the event loop."""
        if len(check.text) <= _INLINE_CHARACTERS:
            return self.judge(check)
        import asyncio

        return await asyncio.to_thread(self.judge, check)

    def judge(self, check: Check) -> Verdict:
        text = check.text.encode(errors="surrogatepass")
        what, limit = check.stage.replace("_", " "), self._limits[check.stage]
        if len(text) > limit:
            reason = (
                f"the {what} is too large: {len(text)} bytes; "
                f"the limit is {limit} (guards.max_{check.stage}_bytes)"
            )
            return Verdict("block", reason=reason, code="too_large")
        try:
            redact = redact_json if check.is_json and is_json(text) else redact_text
        except TooDeep:
            reason = f"the {what} is JSON that is nested too deeply to be checked"
            return Verdict("block", reason=reason, code="too_large")

        # Removing one thing can expose its neighbour, so only a text that scans clean is let out.
        # The cap keeps a text built to do that again and again from taking quadratic time.
        kinds: set[str] = set()
        for _ in range(_MOST_PASSES):
            text, found = redact(text, self._scanner)
            if not found:
                if not kinds:
                    return _ALLOW
                return Verdict("redact", text.decode(errors="surrogatepass"), tuple(sorted(kinds)))
            kinds |= found
        reason = f"the {what} still held secrets after it was redacted {_MOST_PASSES - 1} times"
        return Verdict("block", findings=tuple(sorted(kinds)), reason=reason)
