"""What a sender is told when its request is refused."""

from functools import cache

from tailrace.guards import DefaultGuardrail
from tailrace_schemas.checks import Check


@cache
def _guardrail() -> DefaultGuardrail:
    return DefaultGuardrail()


def without_secrets(message: str) -> str:
    """A refusal quotes names from a request that no guard has seen, and it will be logged.

    This is done in process, so that bad input gets its answer while the guardrail is away.
    """
    verdict = _guardrail().judge(Check("", "", "output", message))
    return {"allow": message, "redact": verdict.text, "block": verdict.reason}[verdict.action]
