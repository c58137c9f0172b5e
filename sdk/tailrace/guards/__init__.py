"""Guards: what is checked, and redacted, before text reaches a journal, a model or a result."""

from importlib import import_module
from typing import TYPE_CHECKING

from tailrace.guards.custom import Guard
from tailrace.guards.placeholders import restore
from tailrace.guards.scrubbing import redact_for_telemetry, scan

if TYPE_CHECKING:
    from tailrace.guards.default import DefaultGuardrail, guardrail_for
else:

    def __getattr__(name: str) -> object:
        # Loaded on first use, as they bring in Pydantic and RE2.
        if name not in ("DefaultGuardrail", "guardrail_for"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.default"), name)


__all__ = [
    "DefaultGuardrail",
    "Guard",
    "guardrail_for",
    "redact_for_telemetry",
    "restore",
    "scan",
]
